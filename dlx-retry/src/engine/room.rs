//! How many waiting messages the work queue can take now, without any of them having to wait in it.
//!
//! A message that waits there could push another out at a length limit, or expire.

use std::ops::ControlFlow::{self, Break, Continue};
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::model::Counts;

/// The most that are sent between two looks at the work queue.
pub(crate) const BATCH: usize = 64;
/// Behind a backlog that never clears, one is run for this many deliveries, so that retries do end.
const DELIVERIES_PER_RUN: usize = 16;
/// A copy that is still in the work queue by now has found every consumer full.
const STRANDED: Duration = Duration::from_millis(20);
/// A copy that hasn't been delivered to us by now has gone to another consumer, or has expired.
const TRANSIT: Duration = Duration::from_millis(250);
/// Another process is taken to need at most this many times as long to send a copy as we did.
const SLOWER: u32 = 3;
/// How long we send only what we have room for, after a copy that didn't fit.
const CAUTION: Duration = Duration::from_secs(30);
/// The same where no other consumer can have taken it, so that the queue must have dropped it.
const LONG_CAUTION: Duration = Duration::from_secs(24 * 3600);
/// If nobody has taken from the aside queue for this long, nobody else is likely to.
const UNATTENDED: Duration = Duration::from_secs(30);

/// The deliveries that the user's loop has given us.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LoopLoad {
    /// All of them so far. It wraps.
    pub(crate) arrived: usize,
    /// Those of them that a move put in the work queue.
    pub(crate) copies: u64,
    pub(crate) unsettled: usize,
    /// The loop's prefetch is at least this.
    pub(crate) most_unsettled: usize,
}

impl LoopLoad {
    /// As if nothing had been settled since `earlier`: the broker may not have read those acks yet.
    pub(crate) fn without_acks_since(self, earlier: Self) -> Self {
        let unsettled = earlier.unsettled + self.arrived.wrapping_sub(earlier.arrived);
        Self { unsettled, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Wait,
    /// Move this many to the work queue.
    Send(usize),
    /// Move one more than is known to fit, which is the only way to learn of more room.
    Try,
    /// Move one, though we may be standing by for a single active consumer that has no room.
    Nudge,
    /// Run one where it is, since it would have to wait behind a backlog.
    Run,
    /// Take our copies out of the work queue again. They are among its first messages, if there at all.
    TakeBack {
        copies: usize,
        among: usize,
    },
}

#[derive(Debug, Default)]
pub(crate) struct Room {
    /// As they were at the last send or run, or when nothing last waited.
    before: LoopLoad,
    last_send: Option<Sent>,
    caution: Option<Caution>,
    /// The aside queue's depth at the last look, and since when it hasn't fallen.
    aside: Option<(u32, Instant)>,
}

#[derive(Debug)]
struct Sent {
    at: Instant,
    /// Another process that counted on its own room just then has sent its copy by now.
    others_done: Instant,
    count: usize,
    was_a_try: bool,
    /// The shortest that the work queue has been since.
    shortest: usize,
}

#[derive(Debug)]
struct Caution {
    until: Instant,
    /// The `LoopLoad::copies` which would show that the copy was only late.
    all_copies: Option<u64>,
}

impl Room {
    /// Whether the work queue must be looked at even if nothing more is to be sent.
    pub(crate) fn copies_may_wait(&self) -> bool {
        (self.last_send.as_ref()).is_some_and(|sent| sent.shortest > 0)
    }

    pub(crate) fn note_aside_queue(&mut self, ready: u32, now: Instant) {
        let not_fallen = self.aside.filter(|(last, _)| (1..=ready).contains(last));
        self.aside = Some((ready, not_fallen.map_or(now, |(_, since)| since)));
    }

    /// Whether a `Try` or a `Nudge` may go, though its copy could be left waiting in the work queue.
    pub(crate) fn may_risk(&self, step: Next, can_take_back: bool, now: Instant) -> bool {
        // The active consumer may not know that it is, until it is delivered something.
        can_take_back || (step == Next::Nudge && self.aside_queue_is_unattended(now))
    }

    fn aside_queue_is_unattended(&self, now: Instant) -> bool {
        (self.aside).is_some_and(|(_, since)| now >= since + UNATTENDED)
    }

    pub(crate) fn next(&mut self, work: Counts, deliveries: LoopLoad, now: Instant) -> Next {
        let in_transit = match self.follow_last_send(work, deliveries, now) {
            Continue(in_transit) => in_transit,
            Break(step) => return step,
        };
        let arrived = deliveries.arrived.wrapping_sub(self.before.arrived);
        if work.ready > 0 {
            return match arrived >= DELIVERIES_PER_RUN {
                true => Next::Run,
                false => Next::Wait,
            };
        }
        self.caution.take_if(|caution| {
            now >= caution.until || (caution.all_copies).is_some_and(|all| deliveries.copies >= all)
        });
        let may_try = in_transit == 0 && self.caution.is_none();
        let shared = work.consumers > 1;
        let others_done = (self.last_send.as_ref()).is_none_or(|sent| now >= sent.others_done);
        let (unsettled, most) = (deliveries.unsettled, deliveries.most_unsettled);
        match most.saturating_sub(unsettled + in_transit) {
            // Deliveries can fill the prefetch unseen, while the loop waits for the service to be
            // ready. Only those that we have seen since are sure to have made room.
            free @ 1.. => Next::Send(free.min(arrived + 1).min(BATCH)),
            // If our copy took another process's room, a copy from there needs ours. After that,
            // an idle loop needn't wait any longer for one that went elsewhere.
            0 if unsettled == 0 && most > 0 && shared && others_done => Next::Send(1),
            0 if !may_try => Next::Wait,
            // A quorum queue's count of consumers can leave out those that stand by.
            0 if unsettled == 0 => Next::Nudge,
            0 => Next::Try,
        }
    }

    /// Gives how many of its copies may still be on their way to us, or what to do about them.
    fn follow_last_send(
        &mut self,
        work: Counts,
        deliveries: LoopLoad,
        now: Instant,
    ) -> ControlFlow<Next, usize> {
        let Some(sent) = &mut self.last_send else {
            return Continue(0);
        };
        let (before, shared) = (self.before, work.consumers > 1);
        let seen = match sent.was_a_try && shared {
            // Other processes' copies arrive here too, so only more room shows that it did.
            true => (deliveries.most_unsettled).saturating_sub(before.most_unsettled),
            false => (deliveries.copies - before.copies) as usize,
        };
        let copies = sent.count.saturating_sub(seen);
        sent.shortest = sent.shortest.min(work.ready as usize);
        let outcome = if copies == 0 {
            Continue(0)
        } else if sent.shortest > 0 {
            if now < sent.at + STRANDED {
                return Break(Next::Wait);
            }
            self.caution = Some(Caution {
                until: now + CAUTION,
                all_copies: None,
            });
            let among = sent.shortest.min(2 * BATCH);
            Break(Next::TakeBack { copies, among })
        } else if now < sent.others_done.max(sent.at + TRANSIT) {
            // A further copy could be mistaken for the one that we tried.
            return match sent.was_a_try {
                true => Break(Next::Wait),
                false => Continue(copies),
            };
        } else {
            if sent.was_a_try {
                self.caution = Some(Caution {
                    until: now + if shared { CAUTION } else { LONG_CAUTION },
                    all_copies: (!shared).then(|| deliveries.copies + copies as u64),
                });
            }
            Continue(0)
        };
        self.last_send = None;
        outcome
    }

    /// `before` is what `next` was given. `took` runs from the first look at the loop's room to the
    /// confirm of the last copy.
    pub(crate) fn sent(
        &mut self,
        step: Next,
        count: usize,
        before: LoopLoad,
        took: Range<Instant>,
    ) {
        if let Some(all) = (self.caution.as_mut()).and_then(|it| it.all_copies.as_mut()) {
            *all += count as u64;
        }
        self.before = before;
        self.last_send = Some(Sent {
            at: took.end,
            others_done: took.end + (took.end - took.start) * SLOWER,
            count,
            was_a_try: step == Next::Try,
            shortest: usize::MAX,
        });
    }

    /// Makes the deliveries so far earn nothing for later.
    pub(crate) fn start_over(&mut self, deliveries: LoopLoad) {
        (self.before, self.last_send) = (deliveries, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// All of them are copies.
    fn deliveries(arrived: usize, unsettled: usize, most_unsettled: usize) -> LoopLoad {
        LoopLoad {
            arrived,
            copies: arrived as u64,
            unsettled,
            most_unsettled,
        }
    }

    fn shared(ready: u32) -> Counts {
        let consumers = 2;
        Counts { ready, consumers }
    }

    const OURS_ALONE: Counts = Counts {
        ready: 0,
        consumers: 1,
    };

    fn after(step: Next, count: usize, before: LoopLoad) -> (Room, Instant) {
        let (mut room, now) = (Room::default(), Instant::now());
        room.sent(step, count, before, now..now);
        (room, now)
    }

    #[test]
    fn an_empty_queue_takes_what_the_loop_has_room_for() {
        let next = |given| Room::default().next(shared(0), given, Instant::now());
        assert_eq!(next(deliveries(0, 0, 0)), Next::Nudge);
        assert_eq!(next(deliveries(99, 6, 16)), Next::Send(10));
        assert_eq!(next(deliveries(99, 16, 16)), Next::Try);
        assert_eq!(next(deliveries(99, 0, 1000)), Next::Send(BATCH));
    }

    #[test]
    fn room_is_kept_for_a_copy_that_another_process_may_be_sending() {
        for took in [TRANSIT / 10, TRANSIT] {
            let (mut room, began) = (Room::default(), Instant::now());
            let idle = deliveries(1, 0, 1);
            room.sent(Next::Send(1), 1, idle, began..began + took);
            assert_eq!(
                room.next(shared(0), idle, began + took * SLOWER),
                Next::Wait
            );
            let later = began + took * (SLOWER + 1);
            assert_eq!(room.next(shared(0), idle, later), Next::Send(1));
        }
    }

    #[test]
    fn at_most_one_more_is_sent_than_has_arrived_since() {
        let (mut room, now) = (Room::default(), Instant::now());
        room.start_over(deliveries(100, 0, 16));
        assert_eq!(
            room.next(shared(0), deliveries(100, 0, 16), now),
            Next::Send(1)
        );
        assert_eq!(
            room.next(shared(0), deliveries(103, 0, 16), now),
            Next::Send(4)
        );
    }

    #[test]
    fn a_late_ack_makes_no_room_yet() {
        let counted = deliveries(12, 1, 16).without_acks_since(deliveries(10, 8, 16));
        assert_eq!(counted, deliveries(12, 10, 16));
    }

    #[test]
    fn copies_on_their_way_take_up_room_until_they_must_have_gone_elsewhere() {
        let (mut room, now) = after(Next::Send(16), 16, deliveries(100, 0, 16));
        let half = deliveries(108, 8, 16);
        assert_eq!(room.next(shared(0), half, now), Next::Wait);
        assert_eq!(room.next(shared(0), half, now + TRANSIT), Next::Send(8));
    }

    #[test]
    fn an_idle_loop_goes_on_at_once_if_it_is_one_of_several_that_are_delivered_to() {
        for (work, most, at_once, later) in [
            (shared(0), 1, Next::Send(1), Next::Send(1)),
            (shared(0), 0, Next::Wait, Next::Nudge),
            (OURS_ALONE, 1, Next::Wait, Next::Send(1)),
            (OURS_ALONE, 0, Next::Wait, Next::Nudge),
        ] {
            let idle = deliveries(most, 0, most);
            let (mut room, now) = after(Next::Send(1), 1, idle);
            assert_eq!(room.next(work, idle, now), at_once);
            assert_eq!(room.next(work, idle, now + TRANSIT), later);
        }
    }

    #[test]
    fn behind_a_backlog_one_is_run_for_every_sixteen_deliveries() {
        let (mut room, now) = (Room::default(), Instant::now());
        room.start_over(deliveries(1000, 16, 16));
        assert_eq!(
            room.next(shared(1), deliveries(1015, 0, 16), now),
            Next::Wait
        );
        assert_eq!(
            room.next(shared(1), deliveries(1016, 16, 16), now),
            Next::Run
        );
    }

    #[test]
    fn copies_that_stay_in_the_queue_are_taken_back_though_other_messages_arrive() {
        let (mut room, now) = after(Next::Send(2), 2, deliveries(16, 14, 16));
        let others = LoopLoad {
            arrived: 18,
            ..deliveries(16, 16, 16)
        };
        assert_eq!(room.next(shared(3), others, now), Next::Wait);
        assert!(room.copies_may_wait());
        let (copies, among) = (2, 3);
        let stranded = room.next(shared(50), others, now + STRANDED);
        assert_eq!(stranded, Next::TakeBack { copies, among });
        assert_eq!(room.next(shared(0), others, now + TRANSIT), Next::Wait);
    }

    #[test]
    fn nothing_is_taken_back_once_the_queue_has_been_empty() {
        let before = deliveries(16, 15, 16);
        let (mut room, now) = after(Next::Send(1), 1, before);
        assert_eq!(room.next(shared(0), before, now), Next::Wait);
        assert!(!room.copies_may_wait());
        assert_eq!(room.next(shared(5), before, now + STRANDED), Next::Wait);
    }

    #[test]
    fn after_a_try_has_gone_unseen_only_known_room_is_used_for_a_while() {
        for (arrived, next) in [(16, Next::Wait), (17, Next::Try)] {
            let (mut room, now) = after(Next::Try, 1, deliveries(16, 16, 16));
            let (full, later) = (deliveries(arrived, arrived, arrived), now + TRANSIT);
            assert_eq!(room.next(shared(0), full, later), next);
            let one_free = deliveries(arrived, arrived - 1, arrived);
            assert_eq!(room.next(shared(0), one_free, later), Next::Send(1));
            assert_eq!(room.next(shared(0), full, later + CAUTION), Next::Try);
        }
    }

    #[test]
    fn nothing_is_sent_while_a_try_is_on_its_way() {
        let (mut room, now) = after(Next::Try, 1, deliveries(16, 16, 16));
        assert_eq!(room.next(shared(0), deliveries(16, 0, 16), now), Next::Wait);
    }

    #[test]
    fn a_copy_from_another_process_is_not_taken_for_the_one_that_was_tried() {
        let (mut room, now) = after(Next::Try, 1, deliveries(4, 4, 4));
        let full = deliveries(9, 4, 4);
        assert_eq!(room.next(shared(0), full, now + TRANSIT), Next::Wait);
    }

    #[test]
    fn the_only_consumer_tries_again_only_once_every_copy_has_arrived() {
        let (mut room, now) = after(Next::Try, 1, deliveries(4, 4, 4));
        let (soon, later) = (now + TRANSIT, now + CAUTION * 10);
        assert_eq!(
            room.next(OURS_ALONE, deliveries(4, 3, 4), soon),
            Next::Send(1)
        );
        room.sent(Next::Send(1), 1, deliveries(4, 3, 4), soon..soon);
        assert_eq!(
            room.next(OURS_ALONE, deliveries(5, 4, 4), later),
            Next::Wait
        );
        assert_eq!(room.next(OURS_ALONE, deliveries(6, 4, 4), later), Next::Try);
    }

    #[test]
    fn a_copy_that_cannot_be_taken_back_is_risked_only_to_nudge_for_an_unattended_queue() {
        let (mut room, now) = (Room::default(), Instant::now());
        room.note_aside_queue(1, now);
        let risked = |can_take_back, now| {
            [Next::Try, Next::Nudge].map(|step| room.may_risk(step, can_take_back, now))
        };
        assert_eq!(risked(true, now), [true, true]);
        assert_eq!(risked(false, now), [false, false]);
        assert_eq!(risked(false, now + UNATTENDED), [false, true]);
    }

    #[test]
    fn the_aside_queue_is_unattended_once_it_has_held_messages_for_long_without_falling() {
        for (depths, unattended) in [([3, 3, 5], true), ([3, 2, 5], false), ([0, 0, 5], false)] {
            let (mut room, start) = (Room::default(), Instant::now());
            for (depth, look) in depths.into_iter().zip(0..) {
                room.note_aside_queue(depth, start + UNATTENDED / 2 * look);
            }
            assert_eq!(
                room.aside_queue_is_unattended(start + UNATTENDED),
                unattended
            );
        }
    }
}
