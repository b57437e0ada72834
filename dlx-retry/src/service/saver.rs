//! Has the broker write a chosen delay's holding queue, which we have just declared, to disk.
//!
//! RabbitMQ confirms a new queue's messages at once, but keeps the queue's name in a buffer for a
//! second. If every node is killed in between, the queue loses its messages, and takes no more
//! until it is deleted. Making or deleting any other quorum queue empties that buffer, so we do both
//! with a spare one. A declaration doesn't say whether it made its queue, so this follows each one.
//!
//! A worker's start does without. Most starts make no queue, many come while a node is down, and the
//! broker can then fail to remove the spare one.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::model::Error;
use crate::transport::Cooldown;

/// By then the broker has emptied the buffer unasked: see `auto_save` in its `ra_directory`.
const TIME_TO_SAVE: Duration = Duration::from_millis(1250);

pub(super) struct Saver {
    /// When the last spare queue was begun.
    last: Mutex<Option<Instant>>,
    refusals: Cooldown,
}

impl Default for Saver {
    fn default() -> Self {
        Self {
            last: Mutex::default(),
            refusals: Cooldown::new(Duration::from_secs(60), Duration::from_secs(3600)),
        }
    }
}

impl Saver {
    /// `make_spare` declares and deletes a [spare queue](crate::format::topology::Names::spare_queue).
    /// Callers that wait together share one. If it is refused or slow, waiting does as well.
    pub(super) async fn save(&self, make_spare: impl Future<Output = Result<(), Error>>) {
        let declared = Instant::now();
        let spare_is_made = async {
            let mut last = self.last.lock().await;
            if last.is_none_or(|began| began <= declared) {
                self.refusals.check()?;
                let began = Instant::now();
                let made = make_spare.await;
                self.refusals.note(&made);
                made.map(|()| *last = Some(began))?;
            }
            Ok::<_, Error>(())
        };
        let saved = async {
            if spare_is_made.await.is_err() {
                std::future::pending().await
            }
        };
        let _ = timeout(TIME_TO_SAVE, saved).await;
    }
}
