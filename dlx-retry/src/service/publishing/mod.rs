//! Sends what a [`Publisher`] is given, from a handler or from anywhere else.

mod courier;
mod delayed;
mod in_flight;
mod in_handler;
mod leases;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;

use self::courier::{Courier, Tries};
pub(super) use self::delayed::HoldingQueues;
pub(super) use self::in_handler::HandlerOutbox;
use super::group::ConnectOptions;
use super::health::Health;
use crate::handler::{Outbox, Publisher, Sending};
use crate::model::Error;
use crate::transport::Link;
use crate::transport::rabbit::{Address, Rabbit};

/// For a publisher that has connections of its own.
struct OwnOutbox {
    courier: Arc<Courier>,
    link: Link,
    holding_queues: Arc<HoldingQueues>,
}

impl Publisher {
    /// Connects to the broker at this URL, or to the first node of a cluster that answers.
    ///
    /// It fails if none does, or for wrong credentials. Later it reconnects by itself. For a publisher
    /// that connects only when it is first used, see [`Worker::publisher`](crate::Worker::publisher).
    pub async fn connect(address: impl Into<Address>) -> Result<Self, Error> {
        let outbox = OwnOutbox::new(&ConnectOptions::new(Rabbit::at(address.into())), None);
        outbox.link.connection().await?;
        Ok(Self::outside_a_handler(Arc::new(outbox)))
    }

    /// `worker` is the one whose exchanges and queues it may have to wait for.
    pub(crate) fn beside(worker: Health, options: &ConnectOptions) -> Self {
        Self::outside_a_handler(Arc::new(OwnOutbox::new(options, Some(worker))))
    }
}

impl OwnOutbox {
    fn new(options: &ConnectOptions, worker: Option<Health>) -> Self {
        let name = format!("{} (publisher)", options.client_name);
        let link = Link::new(options.transport.clone(), name);
        let holding_queues = HoldingQueues::new(options, link.clone());
        Self {
            courier: Courier::new(link.clone(), holding_queues.clone(), worker),
            link,
            holding_queues,
        }
    }
}

impl Outbox for OwnOutbox {
    fn send<'a>(&'a self, sending: Sending<'a>) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move { self.courier.send(&sending, &Tries::default()).await })
    }
}

/// The broker logs a connection that is only dropped as lost.
impl Drop for OwnOutbox {
    fn drop(&mut self) {
        let (link, holding_queues) = (self.link.clone(), self.holding_queues.clone());
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(async move { tokio::join!(link.close(), holding_queues.close()) });
        }
    }
}
