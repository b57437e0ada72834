use std::convert::Infallible;

use crate::handler::outbox::{Outgoing, Sending};
use crate::handler::span::propagate;
use crate::handler::{Failure, FromMessage, Message, ProgramFault};
use crate::model::{Disposition, Error, ErrorKind};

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
        if self.0.items().is_some() {
            return Err(Failure::retry(ProgramFault(Error::invalid(
                "a batch has no one caller to reply to; take `Batch<Message>`, and reply with \
                 the `Publisher` that each message's `extract` gives",
            ))));
        }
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
        let sending = Sending {
            delivery: self.0.received().id,
            exchange,
            routing_key,
            message,
            mandatory,
        };
        let outbox = self.0.context().outbox.as_ref();
        let outbox = outbox.expect("a service or a builder gives every message an outbox");
        outbox.send(sending).await.map_err(failure)
    }
}

fn failure(error: Error) -> Failure {
    let disposition = if error.kind() == ErrorKind::Invalid {
        Disposition::Permanent
    } else {
        Disposition::Retry
    };
    Failure::new(disposition, error).kind("publish")
}

impl FromMessage for Publisher {
    type Rejection = Infallible;

    const IS_SHARED: bool = true;

    fn from_message(message: &Message) -> Result<Self, Infallible> {
        Ok(Self(message.clone()))
    }
}
