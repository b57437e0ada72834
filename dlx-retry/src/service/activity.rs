//! Lets the idle consumers of a large worker poll and repair rarely.
//!
//! They wait longer the more consumers there are, so that together they ask about as much of the
//! broker as a few busy ones do. A delivery ends the wait.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout_at};

/// A worker with no more consumers than this never waits longer.
const ALWAYS_BUSY: usize = 4;

pub(crate) struct Activity {
    /// How many further intervals an idle consumer waits.
    skipped_rounds: u32,
    events: AtomicU64,
    is_awaited: AtomicBool,
    stays_busy: AtomicBool,
    woke: Notify,
}

/// Paces one recurring chore.
pub(crate) struct Rounds<'a> {
    activity: &'a Activity,
    last: Instant,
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

    pub(crate) fn rounds(&self) -> Rounds<'_> {
        Rounds {
            activity: self,
            last: Instant::now(),
            events: self.events.load(SeqCst),
            jitter: 0.75 + fastrand::f64() / 2.0,
        }
    }
}

impl Rounds<'_> {
    /// Waits until `interval` after the last round, or longer if nothing has happened since.
    pub(crate) async fn next(&mut self, interval: Duration) {
        let activity = self.activity;
        // Far beyond any use, and small enough to add to an instant.
        let interval = interval.min(Duration::from_secs(u32::MAX.into()));
        sleep_until(self.last + interval).await;
        let woke = activity.woke.notified();
        if activity.skipped_rounds > 0 && !activity.stays_busy.load(SeqCst) {
            activity.is_awaited.store(true, SeqCst);
            if activity.events.load(SeqCst) == self.events {
                let skipped = interval.max(Duration::from_secs(1)) * activity.skipped_rounds;
                let _ = timeout_at(self.last + interval + skipped.mul_f64(self.jitter), woke).await;
            }
        }
        (self.last, self.events) = (Instant::now(), activity.events.load(SeqCst));
    }

    /// As `next`, counted from now.
    pub(crate) async fn after(&mut self, interval: Duration) {
        self.last = Instant::now();
        self.next(interval).await;
    }
}
