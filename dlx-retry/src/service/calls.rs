//! Watches the calls that the user's loop makes, which shows how much room that loop has.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::oneshot;

use super::acker::Acker;
use crate::engine::room::LoopLoad;
use crate::format::record::{Delivery, History};
use crate::format::topology::Names;
use crate::support::lock;

#[derive(Default)]
pub(super) struct Calls {
    seen: Mutex<Seen>,
    kept_open: Mutex<Option<oneshot::Receiver<()>>>,
    last_tag: AtomicU64,
}

#[derive(Default)]
struct Seen {
    deliveries: LoopLoad,
    /// A call takes up prefetch only while its acker is usable: it can outlive its ack or its channel.
    ackers: Vec<Acker>,
    /// Whether two calls have been unsettled at once. Unlike the loop's room, this isn't forgotten.
    has_run_several: bool,
}

impl Seen {
    fn update(&mut self) -> &mut LoopLoad {
        self.ackers.retain(Acker::is_unsettled);
        self.has_run_several |= self.ackers.len() > 1;
        let deliveries = &mut self.deliveries;
        deliveries.unsettled = self.ackers.len();
        deliveries.most_unsettled = deliveries.most_unsettled.max(deliveries.unsettled);
        deliveries
    }
}

impl Calls {
    pub(super) fn note_tag(&self, tag: u64) {
        self.last_tag.store(tag, Relaxed);
    }

    /// How many deliveries the loop's channel has had, or 0 if none has come since this was last asked.
    pub(super) fn take_last_tag(&self) -> u64 {
        self.last_tag.swap(0, Relaxed)
    }

    pub(super) fn begin(&self, delivery: &Delivery, acker: &Acker, names: &Names) {
        let mut seen = lock(&self.seen);
        if may_follow_a_timeout(delivery, names) {
            // The loop has subscribed again on the same channel. Its earlier calls may still run,
            // but take up none of the new prefetch. If they do, we only see less room than there is.
            seen.ackers.clear();
            seen.deliveries.most_unsettled = 0;
        }
        seen.ackers.push(acker.clone());
        let is_a_copy = delivery.exchange.as_str() == names.moves;
        let deliveries = &mut seen.deliveries;
        deliveries.arrived = deliveries.arrived.wrapping_add(1);
        deliveries.copies += u64::from(is_a_copy);
        if delivery.tag == 1 {
            // A new channel may have a smaller prefetch.
            deliveries.most_unsettled = 0;
            seen.has_run_several = false;
        }
        // Only now and then, so that a call costs the same at any prefetch.
        if !seen.has_run_several || 2 * seen.deliveries.most_unsettled < seen.ackers.len() {
            seen.update();
        }
    }

    /// Whether the loop may be counting on only one handler running at a time.
    pub(super) fn run_one_at_a_time(&self) -> bool {
        !lock(&self.seen).has_run_several
    }

    pub(super) async fn end(&self) {
        let kept_open = lock(&self.kept_open).take();
        if let Some(until_dropped) = kept_open {
            let _ = until_dropped.await;
        }
    }

    /// The next call to end does so only once this is dropped. A loop that waits for its calls
    /// before it shuts down then also waits for what we run beside it.
    pub(super) fn keep_one_open(&self) -> oneshot::Sender<()> {
        let (guard, until_dropped) = oneshot::channel();
        *lock(&self.kept_open) = Some(until_dropped);
        guard
    }

    pub(super) fn deliveries(&self) -> LoopLoad {
        *lock(&self.seen).update()
    }

    /// Forgets that the loop ever had more room than `most`, or than it uses now.
    pub(super) fn forget_room_above(&self, most: usize) {
        let mut seen = lock(&self.seen);
        let known = &mut seen.deliveries.most_unsettled;
        *known = most.min(*known);
        seen.update();
    }
}

fn may_follow_a_timeout(delivery: &Delivery, names: &Names) -> bool {
    delivery.redelivered && History::read(names, delivery.envelope()).may_have_timed_out()
}

#[cfg(test)]
mod tests {
    use lapin::types::{AMQPValue, FieldTable};

    use super::*;
    use crate::engine::Settlement;
    use crate::format::headers::ACQUIRED_COUNT;
    use crate::transport::rabbit::split_delivery;

    fn begin_with(calls: &Calls, delivery: lapin::message::Delivery) -> Acker {
        let (delivery, acker) = split_delivery(delivery);
        let acker = Acker::Lapin(acker);
        calls.begin(&delivery, &acker, &Names::new("q").unwrap());
        acker
    }

    fn mock(tag: u64, redelivered: bool) -> lapin::message::Delivery {
        lapin::message::Delivery::mock(tag, "".into(), "q".into(), redelivered, Vec::new())
    }

    fn begin(calls: &Calls, tag: u64) -> Acker {
        begin_with(calls, mock(tag, false))
    }

    async fn ack(acker: Acker) {
        assert!(acker.settle(0, Settlement::Ack, &Default::default()).await);
    }

    #[tokio::test]
    async fn calls_that_the_broker_took_back_neither_take_up_room_nor_add_to_it() {
        let calls = Calls::default();
        let _taken_back = [1, 2, 3, 4].map(|tag| begin(&calls, tag));
        let mut headers = FieldTable::default();
        headers.insert(ACQUIRED_COUNT.into(), AMQPValue::LongLongInt(1));
        let mut again = mock(5, true);
        again.properties = again.properties.with_headers(headers);
        ack(begin_with(&calls, again)).await;
        let deliveries = calls.deliveries();
        assert_eq!((deliveries.unsettled, deliveries.most_unsettled), (0, 1));
        assert!(!calls.run_one_at_a_time());
    }

    #[tokio::test]
    async fn a_loop_runs_one_at_a_time_until_two_calls_overlap_on_its_channel() {
        let calls = Calls::default();
        for tag in 1..=3 {
            ack(begin(&calls, tag)).await;
        }
        assert!(calls.run_one_at_a_time());
        for overlapping in [4, 5].map(|tag| begin(&calls, tag)) {
            ack(overlapping).await;
        }
        calls.forget_room_above(0);
        assert!(!calls.run_one_at_a_time());
        begin(&calls, 1);
        assert!(calls.run_one_at_a_time());
    }
}
