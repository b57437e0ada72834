//! When a consumer may read its aside queue, and when its handlers may start.
//!
//! A work queue may have a single active consumer, and AMQP doesn't tell the others that they stand
//! by. So a worker reads the aside queue only once the work queue has delivered to it. Until then,
//! if nobody reads it, it moves a waiting message to the work queue, which delivers that to a worker
//! that is active.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::engine::Source;
use crate::service::{Driver, Hold};
use crate::support::lock;

/// The longest that one queue's start holds up the worker's handlers.
const START_PATIENCE: Duration = Duration::from_secs(5);

/// What a consumer's two feeds share.
pub(super) struct Standby {
    /// Whether the work queue has delivered since it was last lost.
    is_active: AtomicBool,
    has_been_active: AtomicBool,
    changed: Notify,
    work_queue_starting: Mutex<Option<StartHold>>,
    aside_queue_starting: Mutex<Option<StartHold>>,
}

/// Keeps handlers from starting, and so from crashing, until a queue's redeliveries have been seen.
struct StartHold {
    _hold: Arc<Mutex<Option<Hold>>>,
    _timer: AbortOnDropHandle<()>,
}

impl StartHold {
    fn new(driver: &Driver) -> Self {
        let hold = Arc::new(Mutex::new(Some(driver.queue.group.barrier.hold())));
        let timed = Arc::downgrade(&hold);
        let timer = tokio::spawn(async move {
            sleep(START_PATIENCE).await;
            timed.upgrade().inspect(|hold| *lock(hold) = None);
        });
        Self {
            _hold: hold,
            _timer: AbortOnDropHandle::new(timer),
        }
    }
}

impl Standby {
    pub(super) fn new(driver: &Driver) -> Self {
        Self {
            is_active: AtomicBool::new(false),
            has_been_active: AtomicBool::new(false),
            changed: Notify::new(),
            work_queue_starting: Some(StartHold::new(driver)).into(),
            aside_queue_starting: Mutex::default(),
        }
    }

    /// Any redeliveries that were waiting in that queue at the start have now reached the service.
    pub(super) fn has_started(&self, source: Source) {
        match source {
            Source::WorkQueue => *lock(&self.work_queue_starting) = None,
            _ => *lock(&self.aside_queue_starting) = None,
        }
    }

    pub(super) fn work_queue_delivered(&self, driver: &Driver) {
        let has_aside_feed = driver.queue.has_aside_queue() && driver.ordering.is_none();
        if !self.has_been_active.swap(true, SeqCst) && has_aside_feed {
            *lock(&self.aside_queue_starting) = Some(StartHold::new(driver));
        }
        self.is_active.store(true, SeqCst);
        self.changed.notify_waiters();
    }

    pub(super) fn work_queue_lost(&self) {
        self.is_active.store(false, SeqCst);
        self.changed.notify_waiters();
    }

    pub(super) fn is_active(&self) -> bool {
        self.is_active.load(SeqCst)
    }

    pub(super) async fn until_active(&self, active: bool) {
        loop {
            let changed = self.changed.notified();
            if self.is_active() == active {
                return;
            }
            changed.await;
        }
    }
}
