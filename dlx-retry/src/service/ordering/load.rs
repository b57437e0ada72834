//! Finds out when all of the ordered queue has arrived, and the work queue can be taken.
//!
//! The queue's count would say, but a queue that is slow to answer is reported as empty. So the
//! worker publishes an empty marker there. Once that is delivered, so is everything before it.
//! Later markers show that the worker still has the turn.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};
use tokio::time::{sleep, timeout};

use super::take::Vacancy;
use crate::engine::Order;
use crate::format::headers;
use crate::format::record::Delivery;
use crate::model::{Error, ErrorKind};
use crate::service::driver::Driver;
use crate::support::random_id;
use crate::transport::{Publish, pause_after, true_counts};

/// For the marker to be confirmed, and again for the backlog to come.
const PATIENCE: Duration = Duration::from_secs(30);
/// With the patience, it is well under the minute that a standby waits when a node is down.
const CHECK_INTERVAL: Duration = Duration::from_secs(15);
const MOMENT: Duration = Duration::from_millis(10);
/// Many, since a wrong answer here would put a second consumer on the work queue.
const COUNT_TRIES: u32 = 20;

pub(super) struct Load {
    marker: AMQPValue,
    marker_came: AtomicBool,
    deliveries: AtomicU32,
}

/// A marker is only to be acked. It may be an earlier worker's.
pub(super) fn is_marker(delivery: &Delivery) -> bool {
    headers::get(&delivery.properties, headers::MARKER).is_some()
}

impl Load {
    pub(super) fn new() -> Self {
        Self {
            marker: random_id().cast_signed().into(),
            marker_came: AtomicBool::new(false),
            deliveries: AtomicU32::new(0),
        }
    }

    pub(super) fn note(&self, delivery: &Delivery) {
        self.deliveries.fetch_add(1, SeqCst);
        if headers::get(&delivery.properties, headers::MARKER) == Some(&self.marker) {
            self.marker_came.store(true, SeqCst);
        }
    }

    /// The ordered queue's deliveries must be dispatched meanwhile.
    pub(super) async fn complete(&self, driver: &Driver, vacancy: Vacancy) -> Result<(), Error> {
        let failed = |text| Error::new(ErrorKind::Unreachable, text);
        let sent = timeout(PATIENCE, self.send_marker(driver)).await;
        let has_marker = sent.map_err(|_| failed("the ordered queue confirms nothing"))??;
        let arrived = until(|| match has_marker {
            true => self.marker_came.load(SeqCst),
            false => self.deliveries.load(SeqCst) >= vacancy.backlog,
        });
        (timeout(PATIENCE, arrived).await).map_err(|_| failed("part of the backlog never came"))?;
        // The work queue may delete its redeliveries at the next interruption, so we don't take
        // them while their moves would have to wait behind these.
        until(|| !(driver.engine).read(|it| it.order.iter().any(Order::is_recounting))).await;

        let work = true_counts(COUNT_TRIES, || driver.queue.counts(driver.queue.name())).await?;
        match work.consumers > vacancy.work_consumers {
            true => Err(failed("the work queue has another consumer after all")),
            false => Ok(()),
        }
    }

    /// Resolves if a marker no longer comes back. A node that is cut off from its cluster keeps our
    /// connection open, and once it is back it would deliver to us beside the next worker.
    pub(super) async fn cut_off(&self, driver: &Driver) -> Error {
        loop {
            sleep(CHECK_INTERVAL).await;
            self.marker_came.store(false, SeqCst);
            let came_back = async {
                if self.send_marker(driver).await.unwrap_or(false) {
                    until(|| self.marker_came.load(SeqCst)).await;
                }
            };
            if timeout(PATIENCE, came_back).await.is_err() {
                let text = "the ordered queue no longer answers, so another worker may take over";
                return Error::new(ErrorKind::Unreachable, text);
            }
        }
    }

    /// Gives `false` if the broker takes no message just now. Only consuming may end an alarm, so
    /// the count has to do then.
    async fn send_marker(&self, driver: &Driver) -> Result<bool, Error> {
        let (queue, mut table) = (&driver.queue, FieldTable::default());
        table.insert(headers::MARKER.into(), self.marker.clone());
        let properties = BasicProperties::default().with_headers(table);
        let publish = Publish {
            exchange: &queue.topology.names.moves,
            routing_key: &queue.topology.names.ordered,
            body: &[],
            properties: &properties,
            mandatory: true,
        };
        // Giving the turn up would add to the broker's count of deliveries for the whole queue.
        let sent = async {
            let mut failures = 0;
            loop {
                match queue.moves.send(publish).await {
                    Err(error) if error.is_transient() && error.kind() != ErrorKind::Blocked => {}
                    sent => return sent,
                }
                sleep(pause_after(failures)).await;
                failures += 1;
            }
        };
        tokio::select! {
            biased;
            sent = sent => match sent {
                Err(error) if matches!(error.kind(), ErrorKind::Blocked | ErrorKind::Refused) => Ok(false),
                sent => sent.map(|()| true),
            },
            () = until(|| queue.publishing.is_blocked()) => Ok(false),
        }
    }
}

pub(super) async fn until(holds: impl Fn() -> bool) {
    while !holds() {
        sleep(MOMENT).await;
    }
}
