//! Watches the calls that the user's loop makes, which shows how much room that loop has.

use std::sync::Mutex;

use lapin::Acker;
use lapin::message::Delivery;
use tokio::sync::oneshot;

use super::room::Deliveries;
use crate::lock;
use crate::topology::Names;

#[derive(Default)]
pub(crate) struct Calls {
    seen: Mutex<Seen>,
    kept_open: Mutex<Option<oneshot::Receiver<()>>>,
}

#[derive(Default)]
struct Seen {
    deliveries: Deliveries,
    /// A call takes up prefetch only while its acker is usable: it can outlive its ack or its channel.
    ackers: Vec<Acker>,
}

impl Seen {
    fn update(&mut self) -> &mut Deliveries {
        self.ackers.retain(Acker::usable);
        let deliveries = &mut self.deliveries;
        deliveries.unsettled = self.ackers.len();
        deliveries.most_unsettled = deliveries.most_unsettled.max(deliveries.unsettled);
        deliveries
    }
}

impl Calls {
    pub(crate) fn begin(&self, delivery: &Delivery, names: &Names) {
        let mut seen = lock(&self.seen);
        seen.ackers.push(delivery.acker.clone());
        let is_a_copy = delivery.exchange.as_str() == names.moves;
        let deliveries = &mut seen.deliveries;
        deliveries.arrived = deliveries.arrived.wrapping_add(1);
        deliveries.copies += u64::from(is_a_copy);
        if delivery.delivery_tag == 1 {
            // A new channel may have a smaller prefetch.
            deliveries.most_unsettled = 0;
        }
        // Only now and then, so that a call costs the same at any prefetch.
        if 2 * deliveries.most_unsettled < seen.ackers.len() {
            seen.update();
        }
    }

    pub(crate) async fn end(&self) {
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

    pub(super) fn deliveries(&self) -> Deliveries {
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
