//! Remembers the deliveries that were held for long, to know them when they come back.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::{Duration, Instant};

use super::SLOW;
use crate::format::record::Received;

const SETTLED_KEPT: usize = 1024;

#[derive(Default)]
pub(super) struct SlowDeliveries {
    /// By their arrival and id.
    unsettled: BTreeMap<(Instant, u64), SlowDelivery>,
    /// The last that were settled, and how long each was held.
    settled: VecDeque<(SlowDelivery, Duration)>,
    /// When the user's loop may last have come out of a long wait.
    loop_resumed: Option<Instant>,
}

#[derive(Clone, Copy)]
pub(super) struct SlowDelivery {
    identity: Identity,
    pub(super) arrived: Instant,
    /// Whether its return would show that the broker's timeout is no longer than we held it.
    ///
    /// A loop that runs fewer calls than it prefetches hands us a delivery only when another ends,
    /// and the broker's timeout has been running meanwhile. And a duplicate that timed out in another
    /// process can pass for this one. Up to the second attempt, the time of the first failure tells
    /// duplicates apart.
    pub(super) is_reliable: bool,
    taken_back: bool,
}

#[derive(Clone, Copy)]
struct Identity {
    /// The same for each delivery of one copy.
    hash: u64,
    acquired_count: u32,
}

impl SlowDeliveries {
    pub(super) fn add(&mut self, message: &Received, arrived: Instant, through_a_loop: bool) {
        let follows_a_wait = self.loop_resumed.is_some_and(|at| at + SLOW >= arrived);
        let may_have_waited = through_a_loop && follows_a_wait;
        let slow = SlowDelivery {
            identity: Identity::of(message),
            arrived,
            is_reliable: message.history.failures <= 1 && !may_have_waited,
            taken_back: false,
        };
        self.unsettled.insert((arrived, message.id), slow);
    }

    pub(super) fn loop_resumed(&mut self, now: Instant) {
        self.loop_resumed = Some(now);
    }

    /// One that we `requeued` comes back whatever the broker's timeout.
    pub(super) fn settle(
        &mut self,
        message: &Received,
        arrived: Instant,
        now: Instant,
        requeued: bool,
    ) {
        self.loop_resumed(now);
        let slow = self.unsettled.remove(&(arrived, message.id));
        if let Some(slow) = slow.filter(|slow| !slow.taken_back && !requeued) {
            if self.settled.len() == SETTLED_KEPT {
                self.settled.pop_front();
            }
            self.settled.push_back((slow, now - arrived));
        }
    }

    /// The delivery that has come back as `message`, and how long it was held. Each is found once.
    pub(super) fn find(
        &mut self,
        message: &Received,
        now: Instant,
    ) -> Option<(SlowDelivery, Duration)> {
        let again = Identity::of(message);
        let mut unsettled = self.unsettled.values_mut();
        if let Some(slow) = unsettled.find(|slow| again.follows(slow.identity) && !slow.taken_back)
        {
            slow.taken_back = true;
            return Some((*slow, now.saturating_duration_since(slow.arrived)));
        }
        let mut settled = self.settled.iter();
        let index = settled.rposition(|(slow, _)| again.follows(slow.identity))?;
        self.settled.remove(index)
    }

    /// The arrival of the oldest that came since then, and is still held.
    pub(super) fn oldest_since(&self, since: Instant) -> Option<Instant> {
        let (_, oldest) = self.unsettled.range((since, 0)..).next()?;
        Some(oldest.arrived)
    }

    pub(super) fn has_come_back(&self, message: &Received, arrived: Instant) -> bool {
        let slow = self.unsettled.get(&(arrived, message.id));
        slow.is_some_and(|slow| slow.taken_back)
    }
}

impl Identity {
    fn of(message: &Received) -> Self {
        let (delivered, history) = (&message.delivery, &message.history);
        let copy = (
            message.fingerprint(),
            (&delivered.exchange, &delivered.routing_key),
            (history.failures, history.first_failure),
            history.noted_interruptions,
        );
        Self {
            hash: BuildHasherDefault::<DefaultHasher>::default().hash_one(copy),
            acquired_count: history.acquired_count,
        }
    }

    fn follows(self, earlier: Self) -> bool {
        self.hash == earlier.hash && self.acquired_count > earlier.acquired_count
    }
}
