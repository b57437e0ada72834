//! What a broker has to provide. The calls have no deadlines, and give refusals already typed.

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream, StreamExt};
use lapin::BasicProperties;
use lapin::types::FieldTable;
use tokio_util::sync::CancellationToken;

use super::server::Server;
use crate::engine::Settlement;
use crate::format::record::Delivery;
use crate::format::topology::{Binding, ExchangePart, QueuePart};
use crate::model::{Counts, Error};

pub(crate) type Reply<'a, T> = BoxFuture<'a, Result<T, Error>>;

pub(crate) trait Transport: Send + Sync {
    /// Tries each node at most once, beginning with `next_node`, which it advances.
    fn connect<'a>(
        &'a self,
        name: &'a str,
        next_node: &'a mut usize,
    ) -> Reply<'a, Box<dyn RawConnection>>;

    /// Connects a visitor, if possible to the same node as `beside`.
    fn visitor<'a>(&'a self, name: &'a str, beside: &'a Peer) -> Reply<'a, Box<dyn Visitor>>;

    /// The time of day, as it is written into headers.
    fn now(&self) -> SystemTime;

    /// Waits until that time is this much later.
    fn sleep(&self, length: Duration) -> BoxFuture<'_, ()> {
        Box::pin(tokio::time::sleep(length))
    }
}

/// What was learnt while connecting.
#[derive(Clone, Debug)]
pub(crate) struct Peer {
    pub(crate) server: Server,
    /// The URL without its password.
    pub(crate) node: String,
    pub(crate) frame_max: usize,
    pub(crate) channel_max: usize,
}

/// Dropping it cuts it.
pub(crate) trait RawConnection: Send + Sync {
    fn peer(&self) -> &Peer;
    /// Fires once the connection is gone.
    fn closed(&self) -> &CancellationToken;
    fn is_open(&self) -> bool;
    /// Whether a memory or disk alarm keeps the broker from reading it.
    fn is_blocked(&self) -> bool;
    fn channel(&self) -> Reply<'_, Arc<dyn RawChannel>>;
    /// Ends it at once, whatever it is waiting for.
    fn cut(&self);
    fn close(&self) -> Reply<'_, ()>;
}

/// Most refusals close it, and so does dropping it. The broker then takes back what is unsettled.
pub(crate) trait RawChannel: Send + Sync {
    fn is_open(&self) -> bool;
    /// The counts mean something only for a queue that was found or declared.
    fn request<'a>(&'a self, request: Request<'a>) -> Reply<'a, Counts>;
    fn get<'a>(&'a self, queue: &'a str) -> Reply<'a, Option<Delivery>>;
    fn consume<'a>(&'a self, consume: Consume<'a>) -> Reply<'a, Deliveries>;
    /// Resolves with the confirm, which [`Request::UseConfirms`] must have turned on. Publishes
    /// reach the broker in the order in which they are first polled, even if they are then dropped.
    fn publish<'a>(&'a self, publish: Publish<'a>) -> Reply<'a, ()>;
    /// Resolves once it is written: the broker gives no answer. With `multiple` it covers every
    /// unsettled tag up to this one, or all of them if that is 0.
    fn settle(&self, tag: u64, settlement: Settlement, multiple: bool) -> Reply<'_, ()>;
}

/// Becomes a queue's consumer for a moment without being sent a message, which counts as using it.
pub(crate) trait Visitor: Send {
    fn visit<'a>(&'a mut self, queue: &'a str) -> Reply<'a, ()>;
    fn close(self: Box<Self>) -> BoxFuture<'static, ()>;
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Request<'a> {
    FindQueue(&'a str),
    FindExchange(&'a str),
    DeclareQueue(&'a QueuePart, Lifetime),
    DeclareExchange(&'a ExchangePart),
    DeleteQueue(&'a str),
    DeleteExchange {
        name: &'a str,
        if_unused: bool,
    },
    Bind(&'a Binding),
    Unbind(&'a Binding),
    UseConfirms,
    /// Ends the consumer with this tag. Its stream ends after what had been delivered.
    Cancel(&'a str),
    Close,
}

/// How long a queue lasts. By default, until it is deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Lifetime {
    pub(crate) transient: bool,
    pub(crate) auto_delete: bool,
    pub(crate) exclusive: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Consume<'a> {
    pub(crate) queue: &'a str,
    pub(crate) prefetch: u16,
    /// If it is empty, the broker chooses one.
    pub(crate) tag: &'a str,
    pub(crate) arguments: FieldTable,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Publish<'a> {
    pub(crate) exchange: &'a str,
    pub(crate) routing_key: &'a str,
    pub(crate) body: &'a [u8],
    pub(crate) properties: &'a BasicProperties,
    /// Whether it is an error if the message reaches no queue.
    pub(crate) mandatory: bool,
}

/// What one consumer is sent. It ends when either side cancels the consumer, which dropping
/// it doesn't do.
pub(crate) struct Deliveries {
    pub(crate) tag: String,
    pub(super) stream: Pin<Box<dyn Stream<Item = Result<Delivery, Error>> + Send + Sync>>,
}

impl Deliveries {
    pub(crate) async fn next(&mut self) -> Option<Result<Delivery, Error>> {
        self.stream.next().await
    }

    /// What `next` would give, unless it would have to wait.
    pub(crate) fn try_next(&mut self) -> Option<Option<Result<Delivery, Error>>> {
        // Unconstrained, or tokio could report as pending a delivery that has arrived.
        tokio::task::unconstrained(self.stream.next()).now_or_never()
    }
}
