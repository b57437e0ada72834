//! Counts one consumer's deliveries, and those of them that wait for the broker to take a publish.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crate::{Error, ErrorKind, lock};

/// A publish that takes longer than this is stuck.
pub(crate) const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct Progress {
    /// All deliveries so far. It wraps.
    arrived: AtomicUsize,
    unsettled: AtomicUsize,
    /// The unsettled ones that wait for their turn to run.
    queued: AtomicUsize,
    /// By delivery: how many of its publishes are stuck, and the latest cause.
    stuck: Mutex<HashMap<usize, (usize, Error)>>,
}

/// A moment at which every delivery that has had its turn is stuck.
pub(crate) struct Standstill {
    pub(crate) arrived: usize,
    pub(crate) stuck: usize,
    pub(crate) queued: usize,
    pub(crate) cause: Error,
}

/// Counts until it is dropped.
pub(crate) struct Counted<'a>(&'a AtomicUsize);

/// Marks a delivery as stuck until it is dropped.
pub(crate) struct Stuck<'a> {
    progress: &'a Progress,
    delivery: usize,
}

impl Progress {
    pub(crate) fn unsettled(&self) -> Counted<'_> {
        self.arrived.fetch_add(1, Ordering::Relaxed);
        Counted::new(&self.unsettled)
    }

    pub(crate) fn queued(&self) -> Counted<'_> {
        Counted::new(&self.queued)
    }

    /// `delivery` is from `Message::delivery_id`.
    pub(crate) fn stuck(&self, delivery: usize, cause: &Error) -> Stuck<'_> {
        let mut stuck = lock(&self.stuck);
        let publishes = stuck.get(&delivery).map_or(0, |(publishes, _)| *publishes);
        stuck.insert(delivery, (publishes + 1, cause.clone()));
        Stuck {
            progress: self,
            delivery,
        }
    }

    pub(crate) fn standstill(&self) -> Option<Standstill> {
        let stuck = lock(&self.stuck);
        // By a fixed rule, so that the cause doesn't change from one look to the next.
        let causes = stuck.values().map(|(_, cause)| cause);
        let cause = causes.min_by_key(|cause| cause.message())?;
        let queued = self.queued.load(Ordering::Relaxed);
        (stuck.len() + queued >= self.unsettled.load(Ordering::Relaxed)).then(|| Standstill {
            arrived: self.arrived.load(Ordering::Relaxed),
            stuck: stuck.len(),
            queued,
            cause: cause.clone(),
        })
    }
}

/// The cause, while the broker has given none.
pub(crate) fn unconfirmed() -> Error {
    Error::new(
        ErrorKind::Blocked,
        "no confirm yet; the broker may have a memory or disk alarm",
    )
}

impl<'a> Counted<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Drop for Stuck<'_> {
    fn drop(&mut self) {
        let mut stuck = lock(&self.progress.stuck);
        match stuck.get_mut(&self.delivery) {
            Some((publishes @ 2.., _)) => *publishes -= 1,
            _ => drop(stuck.remove(&self.delivery)),
        }
    }
}
