use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use lapin::BasicProperties;
use tokio::time::sleep;

use crate::amqp::{Publish, Sender, pause_after};
use crate::failure::Wish;
use crate::progress::{PATIENCE, Progress, unconfirmed};
use crate::telemetry::propagate;
use crate::{Error, ErrorKind, Failure, FromMessage, Message, lock};

/// Publishes from a handler. Each call returns once the broker has confirmed the message, so that
/// is before the incoming one is acked.
///
/// While the broker is unreachable or has an alarm, a call waits. If the attempt then fails, its
/// retry publishes again, so whoever receives must tolerate duplicates.
///
/// ```
/// use dlx_retry::{Json, Outgoing, Publisher, dead_letter};
///
/// #[dead_letter]
/// async fn double(Json(number): Json<i32>, publisher: Publisher) -> anyhow::Result<()> {
///     publisher.send("events", "number.doubled", Outgoing::json(&number)?).await?;
///     publisher.reply((i64::from(number) * 2).to_string()).await?;
///     Ok(())
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Publisher(Message);

impl Publisher {
    /// Publishes a message. It is an error if that reaches no queue.
    pub async fn send(
        &self,
        exchange: &str,
        routing_key: &str,
        message: impl Into<Outgoing>,
    ) -> Result<(), Failure> {
        self.publish(exchange, routing_key, message.into(), true)
            .await
    }

    /// Publishes to the incoming message's `reply_to`, with its `correlation_id`.
    ///
    /// It is no error if the caller has gone, and a permanent one if there is no `reply_to`.
    pub async fn reply(&self, message: impl Into<Outgoing>) -> Result<(), Failure> {
        let request = self.0.properties();
        let Some(reply_to) = request
            .reply_to()
            .as_ref()
            .filter(|queue| !queue.is_empty())
        else {
            return Err(
                Failure::permanent("cannot reply, because the message has no reply_to")
                    .kind("publish"),
            );
        };
        let mut reply: Outgoing = message.into();
        if let Some(id) = request.correlation_id() {
            reply.properties = reply.properties.with_correlation_id(id.clone());
        }
        self.publish("", reply_to.as_str(), reply, false).await
    }

    async fn publish(
        &self,
        exchange: &str,
        routing_key: &str,
        mut message: Outgoing,
        mandatory: bool,
    ) -> Result<(), Failure> {
        if message.properties.delivery_mode().is_none() {
            message.properties = message.properties.with_delivery_mode(2);
        }
        message.properties = propagate(message.properties);
        let (sender, progress) = match &self.0.context().outbox {
            Outbox::Broker(sender, progress) => (sender, progress),
            Outbox::Recorded(sent) => {
                lock(sent).push((exchange.into(), routing_key.into(), message));
                return Ok(());
            }
        };
        let publish = Publish {
            exchange,
            routing_key,
            body: &message.body,
            properties: &message.properties,
            mandatory,
        };
        let cause = Mutex::new(None);
        let sent = async {
            let mut failures = 0;
            loop {
                match sender.send(publish).await {
                    Err(error) if error.is_transient() => *lock(&cause) = Some(error),
                    sent => return sent.map_err(failure),
                }
                sleep(pause_after(failures)).await;
                failures += 1;
            }
        };
        // Handlers that all wait here stall their consumer, which its health must show.
        let count_as_stuck = async {
            sleep(PATIENCE).await;
            let cause = lock(&cause).take().unwrap_or_else(unconfirmed);
            let cause = cause.context("a handler's publish is waiting");
            let _stuck = progress.stuck(self.0.delivery_id(), &cause);
            std::future::pending().await
        };
        tokio::select! {
            biased;
            sent = sent => sent,
            never = count_as_stuck => never,
        }
    }
}

fn failure(error: Error) -> Failure {
    let wish = if error.kind() == ErrorKind::Invalid {
        Wish::Permanent
    } else {
        Wish::Retry
    };
    Failure::new(wish, error).kind("publish")
}

impl FromMessage for Publisher {
    type Rejection = Infallible;

    fn from_message(message: &Message) -> Result<Self, Infallible> {
        Ok(Self(message.clone()))
    }
}

/// A message to publish. Text and bytes convert into one. It is persistent unless it says otherwise.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outgoing {
    /// The body.
    pub body: Bytes,
    /// The properties and headers.
    pub properties: BasicProperties,
}

impl Outgoing {
    /// The value as JSON, with that content type.
    pub fn json(value: &impl serde::Serialize) -> serde_json::Result<Self> {
        let properties = BasicProperties::default().with_content_type("application/json".into());
        Ok(Self {
            body: serde_json::to_vec(value)?.into(),
            properties,
        })
    }
}

impl<Body: Into<Bytes>> From<Body> for Outgoing {
    fn from(body: Body) -> Self {
        Self {
            body: body.into(),
            ..Self::default()
        }
    }
}

/// Where a [`Publisher`]'s messages go.
pub(crate) enum Outbox {
    Broker(Box<Sender>, Arc<Progress>),
    /// For a message that a test built: the exchange, routing key and message of each.
    Recorded(Mutex<Vec<(String, String, Outgoing)>>),
}

impl Default for Outbox {
    fn default() -> Self {
        Self::Recorded(Mutex::default())
    }
}
