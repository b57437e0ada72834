//! What becomes of a delivery: ack, nack or move.

#[cfg(test)]
mod tests;

use std::time::{Duration, SystemTime};

use crate::format::delay::Wait;
use crate::format::record::{Arrival, History};
use crate::format::schedule::{Holding, Schedule, step_key};
use crate::format::topology::DELIVERY_LIMIT;
use crate::model::{Disposition, Policy, Reason};

/// After this many interruptions a message is a suspect. Any dropped connection causes one.
pub(super) const SUSPICION: u32 = 2;
/// A suspect that is interrupted more often than this between two moves is taken to end the process
/// before it can be moved.
const UNLUCKY_INTERRUPTIONS: u32 = 8;
/// How long a message that the parking lot refused waits for its next try.
const PARKING_RETRY: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Ack,
    /// Dead-letter it into this holding queue.
    Nack(Holding),
    Move(Move),
}

impl Verdict {
    /// Whether the message is not to be run again.
    pub(crate) fn is_final(self) -> bool {
        match self {
            Self::Ack => true,
            Self::Nack(_) => false,
            Self::Move(plan) => matches!(plan.to, Destination::ParkingLot(_)),
        }
    }
}

/// Publish a copy, wait for its confirm, and then ack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Move {
    pub(crate) to: Destination,
    /// For a chosen delay: what is left of it after that holding queue's.
    pub(crate) rest: Option<Duration>,
    pub(crate) failures: u32,
    pub(crate) interruptions: u32,
    pub(crate) if_stuck: IfStuck,
}

impl Move {
    /// The whole delay, if it begins in this holding queue.
    pub(crate) fn delay_by(self, holding: Holding) -> Duration {
        holding.delay + self.rest.unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Destination {
    Holding(Holding),
    /// The back of the work queue.
    WorkQueue,
    /// What stands in for that, if the work queue might drop messages.
    AsideQueue,
    Suspects,
    /// The work queue, for a suspect. Whoever gets it is active, and moves it back to the others.
    ActiveWorker,
    /// The ordered queue. With no delay, it stays due when it was.
    Ordered {
        place: u64,
        delay: Option<Duration>,
    },
    ParkingLot(Reason),
}

/// What to do while the copy cannot be published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IfStuck {
    Wait,
    /// Wait, but nack into this holding queue before such messages fill the prefetch window.
    Nack(Holding),
    /// Wait while the consumer is paused, and then run the handler.
    RunOnceResumed,
    /// The move was only bookkeeping: run the handler.
    Run,
    /// The move was only bookkeeping: let the broker requeue it.
    Requeue,
}

/// What is known of the work queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct QueueCapabilities {
    /// This worker has declared it, and the ladder behind it, so a nack loses nothing.
    pub(crate) ladder: bool,
    /// This worker has declared it as a quorum queue, so it counts deliveries, up to our limit.
    pub(crate) counts_deliveries: bool,
}

/// A delivery, and all that bears on it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeliveryFacts<'a> {
    pub(crate) history: &'a History,
    /// The key that it was delivered with.
    pub(crate) routing_key: &'a str,
    pub(crate) has_route: bool,
    /// Whether it came from the suspects queue.
    pub(crate) is_suspect: bool,
    /// Whether no other handler in the process runs beside it.
    pub(crate) isolated: bool,
    pub(crate) policy: &'a Policy,
    pub(crate) schedule: &'a Schedule,
    pub(crate) capabilities: QueueCapabilities,
}

impl DeliveryFacts<'_> {
    /// The move that its headers call for instead of running the handler, if any.
    pub(crate) fn triage_headers(&self) -> Option<Move> {
        let History {
            failures, arrival, ..
        } = *self.history;
        if self.history.unreadable {
            return Some(
                self.unchanged(Destination::ParkingLot(Reason::Unreadable), IfStuck::Wait),
            );
        }
        if self.history.federated && arrival != Arrival::Resubmitted {
            return Some(self.park(Reason::Federated, failures));
        }
        if let Some(reason) = self.history.to_be_parked {
            return Some(self.park(reason, failures.saturating_sub(self.history.trips)));
        }
        if let Some(remaining) = self.history.remaining {
            return Some(self.hold(Wait::next_of(remaining)));
        }
        if !self.has_route {
            return Some(self.park(Reason::Unrouted, failures));
        }
        if failures > self.policy.retry_limit() {
            return Some(self.park(Reason::Exhausted, failures));
        }
        if arrival == Arrival::Bounced {
            let holding = self.schedule.holding(failures, 0);
            return Some(self.unchanged(Destination::Holding(holding), IfStuck::Wait));
        }
        if failures > 1 && self.nack_was_misrouted() && self.routing_key == step_key(2) {
            // It has waited only the first step's delay.
            let holding = self.schedule.holding(failures, 0);
            return Some(self.unchanged(Destination::Holding(holding), IfStuck::Run));
        }
        None
    }

    /// The move to make instead of running the handler, if any.
    ///
    /// `survived` says that this process saw the last interruption and survived it.
    pub(crate) fn triage(&self, survived: bool) -> Option<Move> {
        if let Some(plan) = self.triage_headers() {
            return Some(plan);
        }
        if self.history.is_passed_on && !self.is_suspect {
            return Some(Move {
                interruptions: self.history.noted_interruptions,
                ..self.unchanged(Destination::Suspects, IfStuck::Wait)
            });
        }
        if !self.history.redelivered && !self.is_suspect {
            return None;
        }
        let (counted, noted) = (self.interruptions(), self.history.noted_interruptions);
        let counts = self.capabilities.counts_deliveries;
        let with_count = |to, interruptions, if_stuck| Move {
            interruptions,
            ..self.unchanged(to, if_stuck)
        };
        if survived {
            // Clear the count before someone who doesn't know better reads it, or it reaches a
            // delivery limit that we cannot see.
            let marked = self.is_suspect || counted >= if counts { SUSPICION } else { 1 };
            let noted = if self.is_suspect { 0 } else { noted };
            return marked.then(|| with_count(Destination::WorkQueue, noted, IfStuck::Run));
        }
        let charged = match self.is_suspect {
            // It runs only with a count of 0, so all but the first came while it was being moved.
            true => counted.min(1) + counted.saturating_sub(UNLUCKY_INTERRUPTIONS),
            false => counted.max(u32::from(!counts)),
        };
        // A policy can give the suspects queue a delivery limit too, so its count goes in a header.
        let interruptions = charged.saturating_add(noted);
        Some(match self.is_suspect {
            // The first came while it ran beside other work, so it proves nothing.
            true if interruptions > self.policy.crashes => {
                self.unchanged(Destination::ParkingLot(Reason::Crash), IfStuck::Wait)
            }
            true if counted == 0 && (noted == 0 || self.isolated) => return None,
            true => with_count(Destination::Suspects, interruptions, IfStuck::Wait),
            false if interruptions >= SUSPICION => {
                self.unchanged(Destination::Suspects, IfStuck::Wait)
            }
            false if counts => return None,
            // This queue may keep no count, or delete the message at its own limit. So we count.
            false => with_count(Destination::WorkQueue, interruptions, IfStuck::Run),
        })
    }

    /// The move for a suspect that this worker may not run. `triage` is what it would do otherwise.
    pub(crate) fn pass_on(&self, triage: Option<Move>) -> Move {
        let interruptions = match triage {
            Some(plan) if plan.to != Destination::Suspects => return plan,
            Some(plan) => plan.interruptions,
            None => 0,
        };
        Move {
            interruptions,
            ..self.unchanged(Destination::ActiveWorker, IfStuck::Wait)
        }
    }

    /// How often the message has been interrupted since its last move, by the broker's count.
    pub(crate) fn interruptions(&self) -> u32 {
        let counted = self.history.counted_interruptions();
        // A requeue or a timeout is no crash, but must end all the same if it keeps happening.
        match self.is_suspect {
            true => counted,
            false => counted.max(self.history.acquired_count),
        }
    }

    /// Whether a process has ended while holding it, on a queue that may delete it at its limit.
    pub(crate) fn may_be_deleted(&self, survived: bool) -> bool {
        let may_delete = self.is_suspect || !self.capabilities.counts_deliveries;
        may_delete && !survived && self.history.delivery_count > 0
    }

    /// Whether that keeps happening.
    pub(crate) fn is_near_delivery_limit(&self, survived: bool) -> bool {
        self.may_be_deleted(survived) && self.history.delivery_count >= SUSPICION
    }

    /// Whether its last nack was routed by another key than its own, as a `dead-letter-routing-key`
    /// policy does. The ladder then leads every nack to the first step.
    pub(crate) fn nack_was_misrouted(&self) -> bool {
        let ladder = self.schedule.ladder();
        self.history.key_replaced
            || (ladder.len() > 1 && self.history.first_step_repeated == Some(ladder[0]))
    }

    /// The holding queues in which a copy may wait while `to` won't take it, the best first.
    pub(crate) fn detours(&self, to: Destination) -> Vec<Holding> {
        let mut holdings: Vec<_> = self.schedule.holdings().collect();
        holdings.sort_by_key(|holding| holding.delay);
        let candidates: Vec<_> = match to {
            // Late, but never early.
            Destination::Holding(wanted) => {
                holdings.retain(|other| other.delay >= wanted.delay && *other != wanted);
                holdings
            }
            Destination::WorkQueue | Destination::AsideQueue => holdings,
            // It comes back through the work queue, again and again, so that must drop nothing.
            Destination::ParkingLot(_) if self.capabilities.counts_deliveries => {
                let retry = self.schedule.holding_for(PARKING_RETRY);
                retry.into_iter().chain(holdings.pop()).collect()
            }
            _ => Vec::new(),
        };
        candidates.into_iter().take(3).collect()
    }

    /// The verdict on a failed attempt. `roll` is any random number.
    pub(crate) fn judge(&self, disposition: Disposition, now: SystemTime, roll: usize) -> Verdict {
        let failures = self.history.failures.saturating_add(1);
        let park = |reason| Verdict::Move(self.park(reason, failures));
        let wait = match disposition {
            Disposition::Discard => return Verdict::Ack,
            Disposition::Permanent => return park(Reason::Permanent),
            Disposition::Undecodable => return park(Reason::Undecodable),
            Disposition::Postpone(delay) => return Verdict::Move(self.postpone(delay, now)),
            _ if failures > self.policy.retry_limit() => return park(Reason::Exhausted),
            Disposition::Retry => self.schedule.holding(failures, roll).into(),
            Disposition::RetryAfter(delay) => match self.schedule.wait_for(delay) {
                Some(wait) => wait,
                None => return park(Reason::TooOld),
            },
        };
        let nack = self.safe_nack();
        if nack == Some(wait.holding) && wait.rest.is_zero() {
            return Verdict::Nack(wait.holding);
        }
        // Jitter can be given up, but the handler's own delay cannot be cut short.
        let nack =
            nack.filter(|step| disposition == Disposition::Retry || step.delay >= wait.total());
        Verdict::Move(Move {
            rest: (disposition != Disposition::Retry).then_some(wait.rest),
            failures,
            if_stuck: nack.map_or(IfStuck::Wait, IfStuck::Nack),
            ..self.hold(wait)
        })
    }

    /// How to give back a delivery at no cost: `None` if the broker's own requeue leaves no mark
    /// that matters, which keeps its place in the queue.
    pub(crate) fn hand_back(&self) -> Option<Move> {
        let unmarked =
            self.capabilities.counts_deliveries && !self.is_suspect && self.interruptions() == 0;
        (!unmarked).then(|| self.to_the_back())
    }

    /// The move for a delivery that arrives during a pause, or that no consumer has room for.
    pub(crate) fn set_aside(&self) -> Move {
        Move {
            interruptions: self.history.noted_interruptions,
            ..self.unchanged(Destination::AsideQueue, IfStuck::RunOnceResumed)
        }
    }

    /// The move from the aside queue once the work queue has room, and for a delivery that a pause
    /// skips. In an alarm it is run instead, since only handling such messages may clear the alarm.
    pub(crate) fn move_unrun(&self) -> Move {
        Move {
            interruptions: self.history.noted_interruptions,
            ..self.unchanged(Destination::WorkQueue, IfStuck::Run)
        }
    }

    /// The move for a failure that uses no retry, and waits as long as one would, or `at_least`.
    pub(crate) fn wait_uncharged(&self, asked: Disposition, at_least: Option<Duration>) -> Move {
        let step = self
            .schedule
            .holding(self.history.failures.saturating_add(1), 0);
        let delay = match asked {
            Disposition::RetryAfter(delay) => delay,
            _ => step.delay,
        };
        let wait = (self.schedule).wait_for(delay.max(at_least.unwrap_or_default()));
        self.hold(wait.unwrap_or(step.into()))
    }

    /// The move that takes it where a nack would have.
    pub(crate) fn move_instead_of_nack(&self, holding: Holding) -> Move {
        Move {
            failures: self.history.failures.saturating_add(1),
            ..self.unchanged(Destination::Holding(holding), IfStuck::Wait)
        }
    }

    pub(crate) fn to_the_back(self) -> Move {
        // Each requeue is a delivery, and at its limit the broker parks or deletes the message.
        // A policy can make that limit as low as one.
        let spare = self.history.delivery_count == 0;
        self.unchanged(
            Destination::WorkQueue,
            if spare {
                IfStuck::Requeue
            } else {
                IfStuck::Wait
            },
        )
    }

    pub(crate) fn unchanged(&self, to: Destination, if_stuck: IfStuck) -> Move {
        Move {
            to,
            rest: None,
            failures: self.history.failures,
            interruptions: 0,
            if_stuck,
        }
    }

    fn hold(&self, wait: Wait) -> Move {
        Move {
            rest: Some(wait.rest),
            ..self.unchanged(Destination::Holding(wait.holding), IfStuck::Wait)
        }
    }

    fn postpone(&self, delay: Duration, now: SystemTime) -> Move {
        let age = self
            .history
            .first_failure
            .and_then(|first| now.duration_since(first).ok());
        let in_time = age.unwrap_or_default() < self.policy.max_age;
        match self.schedule.wait_for(delay).filter(|_| in_time) {
            Some(wait) => self.hold(wait),
            None => self.unchanged(Destination::ParkingLot(Reason::TooOld), IfStuck::Wait),
        }
    }

    fn park(&self, reason: Reason, failures: u32) -> Move {
        let if_stuck = self.safe_nack().map_or(IfStuck::Wait, IfStuck::Nack);
        Move {
            failures,
            ..self.unchanged(Destination::ParkingLot(reason), if_stuck)
        }
    }

    /// The step that a nack would lead to, if it would lose nothing, be counted, and be the right one.
    fn safe_nack(&self) -> Option<Holding> {
        let history = self.history;
        let step = self.schedule.holding(history.failures.saturating_add(1), 0);
        let safe = self.capabilities.ladder
            && !self.is_suspect
            && !history.needs_rewrite
            && history.arrival != Arrival::Bounced
            // On 4.x, trips round the ladder can raise the count that the delivery limit is on.
            && history.trips.max(history.delivery_count) < DELIVERY_LIMIT / 2
            && step.step == Some(self.schedule.step_reached_by(self.routing_key));
        safe.then_some(step)
    }
}
