//! How many waiting messages the work queue can take now, without any of them having to wait in it.
//!
//! A message that waits there could push another out at a length limit, or expire. Nothing here
//! does I/O or reads the clock.

use std::time::Duration;

use tokio::time::Instant;

/// The most that are sent between two looks at the work queue.
const BATCH: usize = 64;
/// Behind a backlog that never clears, one is sent for this many deliveries, so that retries do end.
const DELIVERIES_PER_RETURN: usize = 16;
/// A copy that hasn't been delivered to us by now has gone to another consumer.
const TRANSIT: Duration = Duration::from_millis(250);
/// How long we send only what we have room for, once a copy may have expired.
const CAUTION: Duration = Duration::from_secs(30);

/// The deliveries that the user's loop has given us.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Deliveries {
    /// All of them so far. It wraps.
    pub(crate) arrived: usize,
    pub(crate) unsettled: usize,
    /// The loop's prefetch is at least this.
    pub(crate) most_unsettled: usize,
}

#[derive(Debug, Default)]
pub(super) struct Room {
    /// `Deliveries::arrived` at the last send, or when nothing last waited.
    arrived_before: usize,
    last_send: Option<(Instant, usize)>,
    /// `Deliveries::arrived` when the work queue was first seen not to be empty after a send.
    waiting_since: Option<usize>,
    cautious_until: Option<Instant>,
}

impl Room {
    /// For a work queue that has a consumer, and `ready` messages in it.
    pub(super) fn allowance(&mut self, ready: u32, deliveries: Deliveries, now: Instant) -> usize {
        let arrived = deliveries.arrived.wrapping_sub(self.arrived_before);
        if ready > 0 {
            if self.last_send.is_some() {
                self.waiting_since.get_or_insert(deliveries.arrived);
            }
            return (arrived / DELIVERIES_PER_RETURN).min(BATCH);
        }
        if self.waiting_since.take() == Some(deliveries.arrived) {
            // What waited has gone, and not to us. Another consumer has it, or a TTL took it.
            self.cautious_until = Some(now + CAUTION);
        }
        let in_transit = match self.last_send {
            Some((at, count)) if now < at + TRANSIT => count.saturating_sub(arrived),
            _ => 0,
        };
        let free = (deliveries.most_unsettled).saturating_sub(deliveries.unsettled + in_transit);
        // Only by sending one more than is known to fit do we learn that there is more room.
        let may_try = self.cautious_until.is_none_or(|until| now >= until);
        free.max(usize::from(may_try)).min(BATCH)
    }

    /// `before` is what `allowance` was given, and `now` is when the last copy was confirmed.
    pub(super) fn sent(&mut self, count: usize, before: Deliveries, now: Instant) {
        self.arrived_before = before.arrived;
        self.last_send = Some((now, count));
    }

    /// Deliveries that arrive while nothing waits earn no allowance for later.
    pub(super) fn nothing_waits(&mut self, deliveries: Deliveries) {
        *self = Self {
            arrived_before: deliveries.arrived,
            cautious_until: self.cautious_until,
            ..Self::default()
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn deliveries(arrived: usize, unsettled: usize, most_unsettled: usize) -> Deliveries {
        Deliveries {
            arrived,
            unsettled,
            most_unsettled,
        }
    }

    #[test]
    fn an_empty_queue_takes_what_the_loop_has_room_for_and_at_least_one() {
        let allowance = |given| Room::default().allowance(0, given, Instant::now());
        assert_eq!(allowance(deliveries(0, 0, 0)), 1);
        assert_eq!(allowance(deliveries(99, 6, 16)), 10);
        assert_eq!(allowance(deliveries(99, 16, 16)), 1);
        assert_eq!(allowance(deliveries(99, 0, 1000)), BATCH);
    }

    #[test]
    fn copies_on_their_way_take_up_room_until_they_must_have_gone_elsewhere() {
        let (mut room, now) = (Room::default(), Instant::now());
        room.sent(10, deliveries(100, 0, 16), now);
        assert_eq!(room.allowance(0, deliveries(104, 4, 16), now), 6);
        assert_eq!(room.allowance(0, deliveries(104, 4, 16), now + TRANSIT), 12);
    }

    #[test]
    fn a_backlog_takes_one_for_every_sixteen_deliveries_since_messages_began_to_wait() {
        let (mut room, now) = (Room::default(), Instant::now());
        room.nothing_waits(deliveries(1000, 16, 16));
        assert_eq!(room.allowance(1, deliveries(1015, 0, 16), now), 0);
        assert_eq!(room.allowance(1, deliveries(1032, 16, 16), now), 2);
    }

    #[test]
    fn after_a_copy_has_gone_unseen_only_known_room_is_used_for_a_while() {
        for (arrived, tries) in [(16, 0), (17, 1)] {
            let (mut room, now) = (Room::default(), Instant::now());
            room.sent(1, deliveries(16, 16, 16), now);
            assert_eq!(room.allowance(1, deliveries(16, 16, 16), now), 0);
            let (full, later) = (deliveries(arrived, 16, 16), now + TRANSIT);
            assert_eq!(room.allowance(0, full, later), tries);
            assert_eq!(room.allowance(0, deliveries(arrived, 13, 16), later), 3);
            assert_eq!(room.allowance(0, full, later + CAUTION), 1);
        }
    }
}
