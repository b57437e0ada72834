//! Connections and channels to the broker in memory. Every call is answered at once.

use std::future::ready;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::poll_fn;
use tokio::sync::mpsc::unbounded_channel;
use tokio_util::sync::CancellationToken;

use super::MemoryBroker;
use super::queues::{Broker, closed};
use crate::engine::Settlement;
use crate::format::record::Delivery;
use crate::model::{Counts, Error};
use crate::transport::api::{
    Consume, Deliveries, Peer, Publish, RawChannel, RawConnection, Reply, Request, Transport,
    Visitor,
};
use crate::transport::server::Server;

struct MemoryConnection {
    broker: MemoryBroker,
    id: u64,
    peer: Peer,
    closed: CancellationToken,
}

struct MemoryChannel {
    broker: MemoryBroker,
    id: u64,
}

/// No queue here expires, so a visit has nothing to renew.
struct IdleVisitor;

impl Transport for MemoryBroker {
    fn connect<'a>(&'a self, _: &'a str, _: &'a mut usize) -> Reply<'a, Box<dyn RawConnection>> {
        let (id, version) = self.change(|broker| (broker.new_id(), broker.version));
        let connection = MemoryConnection {
            broker: self.clone(),
            id,
            // RabbitMQ's defaults.
            peer: Peer {
                server: Server::RabbitMq(version),
                node: "the broker in memory".into(),
                frame_max: 128 << 10,
                channel_max: 2047,
            },
            closed: CancellationToken::new(),
        };
        Box::pin(ready(Ok(Box::new(connection) as _)))
    }

    fn visitor<'a>(&'a self, _: &'a str, _: &'a Peer) -> Reply<'a, Box<dyn Visitor>> {
        Box::pin(ready(Ok(Box::new(IdleVisitor) as _)))
    }

    fn now(&self) -> SystemTime {
        self.change(|broker| broker.now)
    }

    fn sleep(&self, length: Duration) -> BoxFuture<'_, ()> {
        let left = self.change(|broker| {
            let skipped = length * u32::from(broker.skips_waits);
            broker.skipped += skipped;
            length - skipped
        });
        Box::pin(tokio::time::sleep(left))
    }
}

impl RawConnection for MemoryConnection {
    fn peer(&self) -> &Peer {
        &self.peer
    }

    fn closed(&self) -> &CancellationToken {
        &self.closed
    }

    fn is_open(&self) -> bool {
        !self.closed.is_cancelled()
    }

    fn is_blocked(&self) -> bool {
        false
    }

    fn channel(&self) -> Reply<'_, Arc<dyn RawChannel>> {
        Box::pin(async {
            self.is_open().then_some(()).ok_or_else(closed)?;
            let id = self.broker.change(|broker| broker.open_channel(self.id));
            let broker = self.broker.clone();
            Ok(Arc::new(MemoryChannel { broker, id }) as _)
        })
    }

    fn cut(&self) {
        self.closed.cancel();
        (self.broker).change(|broker| broker.close_connection(self.id));
    }

    fn close(&self) -> Reply<'_, ()> {
        self.cut();
        Box::pin(ready(Ok(())))
    }
}

impl Drop for MemoryConnection {
    fn drop(&mut self) {
        self.cut();
    }
}

impl MemoryChannel {
    fn call<'a, T: Send + 'a>(
        &'a self,
        call: impl FnOnce(&mut Broker) -> Result<T, Error> + Send + 'a,
    ) -> Reply<'a, T> {
        let answer = move |broker: &mut Broker| {
            broker.is_open(self.id).then_some(()).ok_or_else(closed)?;
            call(broker).inspect_err(|error| {
                if error.closed_the_channel() {
                    broker.close_channels(&[self.id], Some(error));
                }
            })
        };
        Box::pin(async { self.broker.change(answer) })
    }
}

impl RawChannel for MemoryChannel {
    fn is_open(&self) -> bool {
        self.broker.change(|broker| broker.is_open(self.id))
    }

    fn request<'a>(&'a self, request: Request<'a>) -> Reply<'a, Counts> {
        self.call(move |broker| broker.request(self.id, request))
    }

    fn get<'a>(&'a self, queue: &'a str) -> Reply<'a, Option<Delivery>> {
        self.call(|broker| broker.get(self.id, queue))
    }

    fn consume<'a>(&'a self, consume: Consume<'a>) -> Reply<'a, Deliveries> {
        self.call(move |broker| {
            let (sender, mut receiver) = unbounded_channel();
            Ok(Deliveries {
                tag: broker.consume(self.id, consume.queue, consume.prefetch, sender)?,
                stream: Box::pin(poll_fn(move |cx| receiver.poll_recv(cx))),
            })
        })
    }

    fn publish<'a>(&'a self, publish: Publish<'a>) -> Reply<'a, ()> {
        let message = Delivery {
            exchange: publish.exchange.into(),
            routing_key: publish.routing_key.into(),
            properties: publish.properties.clone(),
            body: Bytes::copy_from_slice(publish.body),
            ..Delivery::default()
        };
        self.call(move |broker| broker.publish(message, publish.mandatory))
    }

    fn settle(&self, tag: u64, settlement: Settlement, multiple: bool) -> Reply<'_, ()> {
        self.call(move |broker| broker.settle(self.id, tag, settlement, multiple))
    }
}

impl Drop for MemoryChannel {
    fn drop(&mut self) {
        (self.broker).change(|broker| broker.close_channels(&[self.id], None));
    }
}

impl Visitor for IdleVisitor {
    fn visit<'a>(&'a mut self, _: &'a str) -> Reply<'a, ()> {
        Box::pin(ready(Ok(())))
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(ready(()))
    }
}
