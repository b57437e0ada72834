//! All that happened in a run, as seen from outside the library.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::network::Fault;
use crate::format::record::Delivery;
use crate::support::lock;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Entry {
    /// The message's number and the attempt's.
    Began(usize, u32),
    Failed(usize, u32),
    /// It succeeded, or the handler discarded it.
    Done(usize),
    /// The handler was given something other than what was published.
    Altered(usize),
    /// Deliveries stayed unacked with no handler running.
    HeldWhileWaiting,
    Fault(Fault),
}

#[derive(Default)]
pub(super) struct Story {
    pub(super) entries: Vec<(Duration, Entry)>,
    /// What was left in each queue, and how many of its messages were unacked.
    pub(super) queues: BTreeMap<String, (Vec<Delivery>, usize)>,
}

/// Its clones write one story.
#[derive(Clone)]
pub(super) struct Journal {
    began: Instant,
    entries: Arc<Mutex<Vec<(Duration, Entry)>>>,
}

impl Journal {
    pub(super) fn new() -> Self {
        Self {
            began: Instant::now(),
            entries: Arc::default(),
        }
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    pub(super) fn note(&self, entry: Entry) {
        lock(&self.entries).push((self.elapsed(), entry));
    }

    pub(super) fn entries(&self) -> Vec<(Duration, Entry)> {
        lock(&self.entries).clone()
    }
}

impl Story {
    pub(super) fn times(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<Duration> {
        let entries = self.entries.iter().filter(|(_, entry)| wanted(entry));
        entries.map(|(at, _)| *at).collect()
    }

    /// The messages with this number that ended up in that queue.
    pub(super) fn copies(&self, queue: &str, number: usize) -> Vec<&Delivery> {
        let left = self
            .queues
            .get(queue)
            .into_iter()
            .flat_map(|(ready, _)| ready);
        left.filter(|it| it.body == number.to_string()).collect()
    }
}

impl fmt::Display for Story {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, entry) in &self.entries {
            writeln!(f, "{:>9.3} {entry:?}", at.as_secs_f64())?;
        }
        for (queue, (ready, unacked)) in &self.queues {
            let bodies = Vec::from_iter(ready.iter().map(|it| &it.body));
            writeln!(f, "{queue}: {bodies:?}, and {unacked} unacked")?;
        }
        Ok(())
    }
}
