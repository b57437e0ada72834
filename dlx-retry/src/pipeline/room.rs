//! How many waiting messages the work queue can take now, without any of them having to wait in it.
//!
//! A message that waits there could push another out at a length limit, or expire. Nothing here
//! does I/O or reads the clock.

use std::time::Duration;

use tokio::time::Instant;

/// The most that are sent between two looks at the work queue.
const BATCH: usize = 64;
/// Behind a backlog that never clears, one is run for this many deliveries, so that retries do end.
const DELIVERIES_PER_RUN: usize = 16;
/// A copy that is still in the work queue by now has found every consumer full.
const STRANDED: Duration = Duration::from_millis(20);
/// A copy that hasn't been delivered to us by now has gone to another consumer, or has expired.
const TRANSIT: Duration = Duration::from_millis(250);
/// How long we send only what we have room for, after a copy that didn't fit.
const CAUTION: Duration = Duration::from_secs(30);

/// The deliveries that the user's loop has given us.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Deliveries {
    /// All of them so far. It wraps.
    pub(super) arrived: usize,
    /// Those of them that a move put in the work queue. It wraps.
    pub(super) copies: usize,
    pub(super) unsettled: usize,
    /// The loop's prefetch is at least this.
    pub(super) most_unsettled: usize,
}

impl Deliveries {
    /// As if nothing had been settled since `earlier`: the broker may not have read those acks yet.
    pub(super) fn without_acks_since(self, earlier: Self) -> Self {
        let unsettled = earlier.unsettled + self.arrived.wrapping_sub(earlier.arrived);
        Self { unsettled, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Wait,
    /// Move this many to the work queue.
    Send(usize),
    /// Move one more than is known to fit, which is the only way to learn of more room.
    Try,
    /// Run one where it is, since it would have to wait behind a backlog.
    Run,
    /// Take our copies out of the work queue again. They are among its first messages, if there at all.
    TakeBack {
        copies: usize,
        among: usize,
    },
}

#[derive(Debug, Default)]
pub(super) struct Room {
    /// As they were at the last send or run, or when nothing last waited.
    before: Deliveries,
    last_send: Option<Sent>,
    cautious_until: Option<Instant>,
}

#[derive(Debug)]
struct Sent {
    at: Instant,
    count: usize,
    was_a_try: bool,
    /// The shortest that the work queue has been since.
    shortest: usize,
}

impl Room {
    /// Whether the work queue must be looked at even if nothing more is to be sent.
    pub(super) fn copies_may_wait(&self) -> bool {
        (self.last_send.as_ref()).is_some_and(|sent| sent.shortest > 0)
    }

    /// For a work queue with `ready` messages in it.
    pub(super) fn next(&mut self, ready: usize, deliveries: Deliveries, now: Instant) -> Step {
        let arrived = deliveries.arrived.wrapping_sub(self.before.arrived);
        let mut in_transit = 0;
        if let Some(sent) = &mut self.last_send {
            let copies = deliveries.copies.wrapping_sub(self.before.copies);
            in_transit = sent.count.saturating_sub(copies);
            sent.shortest = sent.shortest.min(ready);
            if in_transit == 0 {
                self.last_send = None;
            } else if sent.shortest > 0 {
                if now < sent.at + STRANDED {
                    return Step::Wait;
                }
                let (copies, among) = (in_transit, sent.shortest.min(2 * BATCH));
                (self.last_send, self.cautious_until) = (None, Some(now + CAUTION));
                return Step::TakeBack { copies, among };
            } else if now >= sent.at + TRANSIT {
                if sent.was_a_try {
                    self.cautious_until = Some(now + CAUTION);
                }
                (self.last_send, in_transit) = (None, 0);
            }
        }
        if ready > 0 {
            return match arrived >= DELIVERIES_PER_RUN {
                true => Step::Run,
                false => Step::Wait,
            };
        }
        let Deliveries {
            unsettled,
            most_unsettled,
            ..
        } = deliveries;
        let may_try = in_transit == 0 && self.cautious_until.is_none_or(|until| now >= until);
        match most_unsettled.saturating_sub(unsettled + in_transit) {
            // Deliveries can fill the prefetch unseen, while the loop waits for the service to be
            // ready. Only those that we have seen since are sure to have made room.
            free @ 1.. => Step::Send(free.min(arrived + 1).min(BATCH)),
            // An idle loop needn't wait for copies that other consumers have taken.
            0 if unsettled == 0 && (most_unsettled > 0 || may_try) => Step::Send(1),
            0 if may_try => Step::Try,
            0 => Step::Wait,
        }
    }

    /// `before` is what `next` was given, and `now` is when the last copy was confirmed.
    pub(super) fn sent(&mut self, step: Step, count: usize, before: Deliveries, now: Instant) {
        self.before = before;
        self.last_send = Some(Sent {
            at: now,
            count,
            was_a_try: step == Step::Try,
            shortest: usize::MAX,
        });
    }

    /// Makes the deliveries so far earn nothing for later.
    pub(super) fn start_over(&mut self, deliveries: Deliveries) {
        (self.before, self.last_send) = (deliveries, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// All of them are copies.
    fn deliveries(arrived: usize, unsettled: usize, most_unsettled: usize) -> Deliveries {
        Deliveries {
            arrived,
            copies: arrived,
            unsettled,
            most_unsettled,
        }
    }

    fn after(step: Step, count: usize, before: Deliveries) -> (Room, Instant) {
        let (mut room, now) = (Room::default(), Instant::now());
        room.sent(step, count, before, now);
        (room, now)
    }

    #[test]
    fn an_empty_queue_takes_what_the_loop_has_room_for() {
        let next = |given| Room::default().next(0, given, Instant::now());
        assert_eq!(next(deliveries(0, 0, 0)), Step::Send(1));
        assert_eq!(next(deliveries(99, 6, 16)), Step::Send(10));
        assert_eq!(next(deliveries(99, 16, 16)), Step::Try);
        assert_eq!(next(deliveries(99, 0, 1000)), Step::Send(BATCH));
    }

    #[test]
    fn at_most_one_more_is_sent_than_has_arrived_since() {
        let (mut room, now) = (Room::default(), Instant::now());
        room.start_over(deliveries(100, 0, 16));
        assert_eq!(room.next(0, deliveries(100, 0, 16), now), Step::Send(1));
        assert_eq!(room.next(0, deliveries(103, 0, 16), now), Step::Send(4));
    }

    #[test]
    fn a_late_ack_makes_no_room_yet() {
        let counted = deliveries(12, 1, 16).without_acks_since(deliveries(10, 8, 16));
        assert_eq!(counted, deliveries(12, 10, 16));
    }

    #[test]
    fn copies_on_their_way_take_up_room_until_they_must_have_gone_elsewhere() {
        let (mut room, now) = after(Step::Send(16), 16, deliveries(100, 0, 16));
        let half = deliveries(108, 8, 16);
        assert_eq!(room.next(0, half, now), Step::Wait);
        assert_eq!(room.next(0, half, now + TRANSIT), Step::Send(8));
    }

    #[test]
    fn an_idle_loop_goes_on_at_once_unless_it_may_be_standing_by() {
        for (most, at_once) in [(1, Step::Send(1)), (0, Step::Wait)] {
            let idle = deliveries(most, 0, most);
            let (mut room, now) = after(Step::Send(1), 1, idle);
            assert_eq!(room.next(0, idle, now), at_once);
            assert_eq!(room.next(0, idle, now + TRANSIT), Step::Send(1));
        }
    }

    #[test]
    fn behind_a_backlog_one_is_run_for_every_sixteen_deliveries() {
        let (mut room, now) = (Room::default(), Instant::now());
        room.start_over(deliveries(1000, 16, 16));
        assert_eq!(room.next(1, deliveries(1015, 0, 16), now), Step::Wait);
        assert_eq!(room.next(1, deliveries(1016, 16, 16), now), Step::Run);
    }

    #[test]
    fn copies_that_stay_in_the_queue_are_taken_back_though_other_messages_arrive() {
        let (mut room, now) = after(Step::Send(2), 2, deliveries(16, 14, 16));
        let others = Deliveries {
            arrived: 18,
            ..deliveries(16, 16, 16)
        };
        assert_eq!(room.next(3, others, now), Step::Wait);
        assert!(room.copies_may_wait());
        let (copies, among) = (2, 3);
        let stranded = room.next(50, others, now + STRANDED);
        assert_eq!(stranded, Step::TakeBack { copies, among });
        assert_eq!(room.next(0, others, now + TRANSIT), Step::Wait);
    }

    #[test]
    fn nothing_is_taken_back_once_the_queue_has_been_empty() {
        let before = deliveries(16, 15, 16);
        let (mut room, now) = after(Step::Send(1), 1, before);
        assert_eq!(room.next(0, before, now), Step::Wait);
        assert!(!room.copies_may_wait());
        assert_eq!(room.next(5, before, now + STRANDED), Step::Wait);
    }

    #[test]
    fn after_a_try_has_gone_unseen_only_known_room_is_used_for_a_while() {
        for (arrived, next) in [(16, Step::Wait), (17, Step::Try)] {
            let (mut room, now) = after(Step::Try, 1, deliveries(16, 16, 16));
            let (full, later) = (deliveries(arrived, arrived, arrived), now + TRANSIT);
            assert_eq!(room.next(0, full, later), next);
            let one_free = deliveries(arrived, arrived - 1, arrived);
            assert_eq!(room.next(0, one_free, later), Step::Send(1));
            assert_eq!(room.next(0, full, later + CAUTION), Step::Try);
        }
    }
}
