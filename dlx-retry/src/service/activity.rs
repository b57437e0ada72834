//! Lets the idle consumers of a large worker poll and repair rarely.
//!
//! They wait longer the more consumers there are, so that together they ask about as much of the
//! broker as a few busy ones do. A delivery ends the wait.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

/// A worker with no more consumers than this never waits longer.
const ALWAYS_BUSY: usize = 4;

pub(crate) struct Activity {
    /// How many further intervals an idle consumer waits.
    skipped_rounds: u32,
    events: AtomicU64,
    is_awaited: AtomicBool,
    stays_busy: AtomicBool,
    expects_work: AtomicBool,
    woke: Notify,
}

/// Paces one recurring chore.
pub(crate) struct Rounds<'a> {
    activity: &'a Activity,
    events: u64,
    /// Spreads the rounds of consumers that started together.
    jitter: f64,
}

impl Activity {
    pub(super) fn new(consumers: usize) -> Self {
        Self {
            skipped_rounds: (consumers.saturating_sub(1) / ALWAYS_BUSY) as u32,
            events: AtomicU64::new(0),
            is_awaited: AtomicBool::new(false),
            stays_busy: AtomicBool::new(false),
            expects_work: AtomicBool::new(false),
            woke: Notify::new(),
        }
    }

    /// Counts a delivery or another sign of work, and gives a number that no other has.
    pub(super) fn note(&self) -> u64 {
        let number = self.events.fetch_add(1, SeqCst);
        if self.is_awaited.load(SeqCst) {
            self.is_awaited.store(false, SeqCst);
            self.woke.notify_waiters();
        }
        number
    }

    /// For a consumer whose queues go missing, as under an `expires` policy.
    pub(super) fn stay_busy(&self) {
        self.stays_busy.store(true, SeqCst);
        self.note();
    }

    /// Whether messages wait that no delivery will announce. While they do, the consumer is busy.
    pub(super) fn expect_work(&self, is_expected: bool) {
        if self.expects_work.swap(is_expected, SeqCst) != is_expected {
            self.note();
        }
    }

    pub(crate) fn rounds(&self) -> Rounds<'_> {
        Rounds {
            activity: self,
            events: self.events.load(SeqCst),
            jitter: 0.75 + fastrand::f64() / 2.0,
        }
    }
}

impl Rounds<'_> {
    /// Waits this long, or longer if nothing has happened since the last round.
    pub(crate) async fn after(&mut self, interval: Duration) {
        // Far beyond any use, and small enough to add to an instant.
        let interval = interval.min(Duration::from_secs(u32::MAX.into()));
        sleep(interval).await;
        let skipped = interval.max(Duration::from_secs(1)) * self.activity.skipped_rounds;
        let _ = timeout(skipped.mul_f64(self.jitter), self.until_busy()).await;
        self.begin();
    }

    /// Begins a round, and gives whether the consumer has been busy since the last.
    pub(super) fn begin(&mut self) -> bool {
        let was_busy = self.is_busy();
        self.events = self.activity.events.load(SeqCst);
        was_busy
    }

    pub(super) async fn until_busy(&self) {
        let woke = self.activity.woke.notified();
        self.activity.is_awaited.store(true, SeqCst);
        if !self.is_busy() {
            woke.await;
        }
    }

    fn is_busy(&self) -> bool {
        let activity = self.activity;
        activity.skipped_rounds == 0
            || activity.stays_busy.load(SeqCst)
            || activity.expects_work.load(SeqCst)
            || activity.events.load(SeqCst) != self.events
    }
}
