//! What is special about publishing from a handler: replies, and the consumer's health.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::time::sleep;
use tracing::warn;

use super::courier::{Courier, Tries};
use crate::engine::{PATIENCE, unconfirmed};
use crate::handler::{Addressee, Outbox, Sending};
use crate::model::{Error, ErrorKind, Refusal};
use crate::service::queue::ManagedQueue;
use crate::service::shared_engine::SharedEngine;

/// Such a name is no queue, and RabbitMQ reports a reply as unrouted even if it was delivered.
const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";

pub(in crate::service) struct HandlerOutbox {
    courier: Arc<Courier>,
    queue: Arc<ManagedQueue>,
    engine: Arc<SharedEngine>,
}

/// Counts a delivery as stuck until it is dropped.
struct Stuck<'a>(&'a SharedEngine, u64);

impl HandlerOutbox {
    pub(in crate::service) fn new(queue: Arc<ManagedQueue>, engine: Arc<SharedEngine>) -> Self {
        let holding_queues = queue.group.holding_queues.clone();
        Self {
            courier: Courier::new(queue.publishing.clone(), holding_queues, None),
            queue,
            engine,
        }
    }

    /// A caller that has gone is no fault of the message, so running it again would not help.
    async fn reply(&self, reply: Sending<'_>, tries: &Tries) -> Result<(), Error> {
        let send = async |name, routing_key, mandatory| {
            let sending = Sending {
                to: Addressee::Exchange { name, mandatory },
                routing_key,
                ..reply.clone()
            };
            self.courier.send(&sending, tries).await
        };
        let reply_to = reply.routing_key;
        let error = match send("", reply_to, !reply_to.starts_with(DIRECT_REPLY_TO)).await {
            Err(error) if error.is(Refusal::Unroutable) => error,
            sent => return sent,
        };
        // Spring AMQP writes `exchange/key`.
        let error = match reply_to.split_once('/') {
            None => error,
            Some((exchange, key)) => match send(exchange, key, true).await {
                Err(error)
                    if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Permission) =>
                {
                    error
                }
                sent => return sent,
            },
        };
        self.queue.metrics.reply_dropped();
        let (queue, error) = (self.queue.name(), error.message());
        warn!(queue, error, "a reply reached nobody");
        Ok(())
    }

    /// Handlers that all wait for the broker stall their consumer, which its health must show.
    async fn count_as_stuck(&self, delivery: u64, tries: &Tries) -> ! {
        sleep(PATIENCE).await;
        let cause = tries.last_fault().unwrap_or_else(unconfirmed);
        let cause = cause.context("a handler's publish is waiting");
        (self.engine).update(|engine| engine.progress.stuck(delivery, &cause));
        let _stuck = Stuck(&self.engine, delivery);
        std::future::pending().await
    }
}

impl Outbox for HandlerOutbox {
    fn send<'a>(&'a self, sending: Sending<'a>) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let (tries, delivery) = (Tries::default(), sending.delivery);
            let sent = async {
                match sending.to {
                    Addressee::Caller => Box::pin(self.reply(sending, &tries)).await,
                    _ => self.courier.send(&sending, &tries).await,
                }
            };
            tokio::select! {
                biased;
                sent = sent => sent,
                never = self.count_as_stuck(delivery, &tries) => never,
            }
        })
    }
}

impl Drop for Stuck<'_> {
    fn drop(&mut self) {
        self.0.update(|engine| engine.progress.unstuck(self.1));
    }
}
