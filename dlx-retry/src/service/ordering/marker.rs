//! Markers: messages that the worker publishes to the ordered queue, only to ack them.
//!
//! Once one is delivered, so is everything before it. That shows the end of the queue, which its
//! count cannot, since a queue that is slow to answer is reported as empty.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};
use tokio::time::{sleep, timeout};

use super::until;
use crate::format::headers;
use crate::format::record::Delivery;
use crate::model::{Error, ErrorKind};
use crate::service::driver::Driver;
use crate::support::random_id;
use crate::transport::{Publish, pause_after};

/// For a marker to be confirmed, or to come back.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);
/// With the patience, it is well under the minute that a standby waits when a node is down.
const CHECK_INTERVAL: Duration = Duration::from_secs(15);

/// Those of one turn.
pub(super) struct Markers {
    id: AMQPValue,
    one_came: AtomicBool,
}

pub(super) enum Sent {
    Confirmed,
    /// By an alarm or a length limit, which may last.
    Prevented(Error),
}

/// It may be an earlier worker's.
pub(super) fn is_marker(delivery: &Delivery) -> bool {
    headers::get(&delivery.properties, headers::MARKER).is_some()
}

impl Markers {
    pub(super) fn new() -> Self {
        Self {
            id: random_id().cast_signed().into(),
            one_came: AtomicBool::new(false),
        }
    }

    pub(super) fn note(&self, delivery: &Delivery) {
        if headers::get(&delivery.properties, headers::MARKER) == Some(&self.id) {
            self.one_came.store(true, SeqCst);
        }
    }

    pub(super) fn one_came(&self) -> bool {
        self.one_came.load(SeqCst)
    }

    /// Resolves if a marker no longer comes back. A node that is cut off from its cluster keeps our
    /// connection open, and once it is back it would deliver to us beside the next worker.
    pub(super) async fn cut_off(&self, driver: &Driver) -> Error {
        loop {
            sleep(CHECK_INTERVAL).await;
            self.one_came.store(false, SeqCst);
            let came_back = async {
                if let Ok(Sent::Confirmed) = self.send(driver).await {
                    until(|| self.one_came()).await;
                }
            };
            if timeout(PATIENCE, came_back).await.is_err() {
                let text = "the ordered queue no longer answers, so another worker may take over";
                return Error::new(ErrorKind::Unreachable, text);
            }
        }
    }

    /// Sends an empty one, which an alarm may let through.
    pub(super) async fn send(&self, driver: &Driver) -> Result<Sent, Error> {
        self.send_with(b"", driver).await
    }

    /// Sends one that meets whatever would stop a move.
    pub(super) async fn send_like_a_move(&self, driver: &Driver) -> Result<Sent, Error> {
        self.send_with(b" ", driver).await
    }

    async fn send_with(&self, body: &[u8], driver: &Driver) -> Result<Sent, Error> {
        let (queue, mut table) = (&driver.queue, FieldTable::default());
        table.insert(headers::MARKER.into(), self.id.clone());
        let properties = BasicProperties::default().with_headers(table);
        let publish = Publish {
            exchange: &queue.topology.names.moves,
            routing_key: &queue.topology.names.ordered,
            body,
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
        let sent = tokio::select! {
            biased;
            sent = sent => sent,
            () = until(|| queue.publishing.is_blocked()) => {
                Err(Error::new(ErrorKind::Blocked, "the broker has a memory or disk alarm"))
            }
        };
        match sent {
            Err(error) if matches!(error.kind(), ErrorKind::Blocked | ErrorKind::Refused) => {
                Ok(Sent::Prevented(error))
            }
            sent => sent.map(|()| Sent::Confirmed),
        }
    }
}
