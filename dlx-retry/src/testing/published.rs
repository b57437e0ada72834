//! Keeps what a handler publishes, where there is no broker to send it to.

use std::any::Any;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::BoxFuture;

use crate::handler::{Addressee, Message, Outbox, Outgoing, Sending};
use crate::model::Error;
use crate::support::lock;

/// One call of a [`Publisher`](crate::Publisher) that had no broker.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Published {
    /// Empty for a reply or a delayed message.
    pub exchange: String,
    /// The `reply_to`, for a reply.
    pub routing_key: String,
    /// What was sent.
    pub message: Outgoing,
    /// The delay and the work queue, for [`send_after`](crate::Publisher::send_after).
    pub after: Option<(Duration, String)>,
}

#[derive(Default)]
pub(super) struct Recorder(Mutex<Vec<Published>>);

/// What a handler has published while handling a message from
/// [`MessageBuilder`](super::MessageBuilder).
pub fn published(message: &Message) -> Vec<Published> {
    let outbox = message.context().outbox.as_deref();
    let recorder = outbox.and_then(|outbox| (outbox as &dyn Any).downcast_ref::<Recorder>());
    recorder.map(|it| lock(&it.0).clone()).unwrap_or_default()
}

impl Outbox for Recorder {
    fn send<'a>(&'a self, sending: Sending<'a>) -> BoxFuture<'a, Result<(), Error>> {
        let (exchange, after) = match sending.to {
            Addressee::Exchange { name, .. } => (name, None),
            Addressee::Caller => ("", None),
            Addressee::Later { queue, delay } => ("", Some((delay, queue.into()))),
        };
        lock(&self.0).push(Published {
            exchange: exchange.into(),
            after,
            routing_key: sending.routing_key.into(),
            message: sending.message,
        });
        Box::pin(std::future::ready(Ok(())))
    }
}
