//! Counts one consumer's deliveries, and those of them that wait for the broker to take a publish.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::model::{Error, ErrorKind};

/// A publish that takes longer than this is stuck.
pub(crate) const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct Progress {
    /// All deliveries so far.
    pub(crate) arrived: u64,
    unsettled: usize,
    /// By delivery: how many of its publishes are stuck, and the latest cause.
    stuck: BTreeMap<u64, (usize, Error)>,
}

/// A moment at which every delivery that has had its turn is stuck.
pub(crate) struct Standstill {
    pub(crate) arrived: u64,
    pub(crate) stuck: usize,
    pub(crate) waiting: usize,
    pub(crate) cause: Error,
}

impl Progress {
    pub(super) fn arrived(&mut self) {
        self.arrived += 1;
        self.unsettled += 1;
    }

    pub(super) fn settled(&mut self) {
        self.unsettled -= 1;
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.unsettled == 0
    }

    /// One more of the delivery's publishes is stuck: its move, or one of its handler's.
    pub(crate) fn stuck(&mut self, delivery: u64, cause: &Error) {
        let before = self.stuck.get(&delivery).map_or(0, |(count, _)| *count);
        self.stuck.insert(delivery, (before + 1, cause.clone()));
    }

    pub(crate) fn unstuck(&mut self, delivery: u64) {
        match self.stuck.get_mut(&delivery) {
            Some((publishes @ 2.., _)) => *publishes -= 1,
            _ => drop(self.stuck.remove(&delivery)),
        }
    }

    /// `waiting` is how many wait for their turn, and `others_wait` that the rest wait as well.
    pub(super) fn standstill(&self, waiting: usize, others_wait: bool) -> Option<Standstill> {
        // By a fixed rule, so that the cause doesn't change from one look to the next.
        let causes = self.stuck.values().map(|(_, cause)| cause);
        let cause = causes.min_by_key(|cause| cause.message())?;
        (others_wait || self.stuck.len() + waiting >= self.unsettled).then(|| Standstill {
            arrived: self.arrived,
            stuck: self.stuck.len(),
            waiting,
            cause: cause.clone(),
        })
    }
}

/// The cause, while the broker has given none.
pub(crate) fn unconfirmed() -> Error {
    let text = "no confirm yet; the broker may have a memory or disk alarm";
    Error::new(ErrorKind::Blocked, text)
}
