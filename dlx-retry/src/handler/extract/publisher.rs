use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use dlx_retry_syntax::limits::MAX_DELAY;
use lapin::types::is_sendable_short_string;

use crate::handler::outbox::{Addressee, Outbox, Outgoing, Sending};
use crate::handler::span::propagate;
use crate::handler::{Failure, FromMessage, Message, ProgramFault};
use crate::model::{Disposition, Error, ErrorKind};

/// Outside a handler. In one, the attempt's timeout is the limit.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// Publishes messages, from a handler or from anywhere else. It is cheap to clone.
///
/// Each call returns once the broker has confirmed the message, and calls that are made together
/// are confirmed together. While the broker is unreachable or has an alarm, a call waits, and tries
/// every node. A message whose confirm was lost is sent again, so whoever receives must tolerate
/// duplicates.
///
/// A handler takes one as an argument. What it sends is confirmed before its own message is acked.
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
///
/// Other code gets one from [`connect`](Self::connect) or [`Worker::publisher`](crate::Worker::publisher).
///
/// ```no_run
/// use std::time::Duration;
/// use dlx_retry::Publisher;
///
/// # async fn run() -> anyhow::Result<()> {
/// let publisher = Publisher::connect("amqp://localhost").await?;
/// publisher.send_after(Duration::from_secs(600), "reminders", "order.remind", "order 7").await?;
///
/// match publisher.timeout(Duration::from_secs(2)).send("events", "order.paid", "order 7").await {
///     Ok(()) => println!("it is in a queue"),
///     Err(failure) if failure.may_have_arrived() => println!("sending it again may double it"),
///     Err(failure) if failure.is_no_route() => println!("no queue is bound for it"),
///     Err(failure) => println!("it was not sent: {failure}"),
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Publisher {
    outbox: Arc<dyn Outbox>,
    /// The message whose handler has it.
    incoming: Option<Message>,
    timeout: Option<Duration>,
}

impl Publisher {
    /// Publishes a message. It is an error if that reaches no queue: see [`Failure::is_no_route`].
    pub async fn send(
        &self,
        exchange: &str,
        routing_key: &str,
        message: impl Into<Outgoing>,
    ) -> Result<(), Failure> {
        let (name, mandatory) = (exchange, true);
        let to = Addressee::Exchange { name, mandatory };
        self.hand_over(to, routing_key, message.into()).await
    }

    /// As [`send`](Self::send), for an event that nobody has to listen to. The exchange must exist.
    pub async fn publish(
        &self,
        exchange: &str,
        routing_key: &str,
        message: impl Into<Outgoing>,
    ) -> Result<(), Failure> {
        let (name, mandatory) = (exchange, false);
        let to = Addressee::Exchange { name, mandatory };
        self.hand_over(to, routing_key, message.into()).await
    }

    /// Sends a message to the work queue `queue`, whose handler gets it after `delay`, as a first
    /// attempt with this routing key. It returns once the broker has stored it.
    ///
    /// The message is never early, and late by at most a second or 1%, whichever is more, if a
    /// worker is free to take it meanwhile. A worker must have declared the queue, and the delay is
    /// at most 30 days.
    pub async fn send_after(
        &self,
        delay: Duration,
        queue: &str,
        routing_key: &str,
        message: impl Into<Outgoing>,
    ) -> Result<(), Failure> {
        let mistake = match () {
            () if delay > MAX_DELAY => "a delay is at most 30 days",
            () if !is_sendable_short_string(routing_key) => {
                "a routing key is at most 255 bytes, with no NUL"
            }
            () => {
                let to = Addressee::Later { queue, delay };
                return self.hand_over(to, routing_key, message.into()).await;
            }
        };
        Err(failure(Error::invalid(mistake)))
    }

    /// Publishes to the incoming message's `reply_to`, with its `correlation_id`. That is the name of
    /// a queue, or else `exchange/key`.
    ///
    /// If the caller has gone, that is logged and counted, and is no error. It is a permanent one
    /// if there is no `reply_to`, or no incoming message.
    pub async fn reply(&self, message: impl Into<Outgoing>) -> Result<(), Failure> {
        let cannot =
            |why| Failure::permanent(format!("cannot reply, because {why}")).kind("publish");
        let incoming =
            (self.incoming.as_ref()).ok_or_else(|| cannot("this is not a handler's publisher"))?;
        if incoming.items().is_some() {
            return Err(Failure::retry(ProgramFault(Error::invalid(
                "a batch has no one caller to reply to; take `Batch<Message>`, and reply with \
                 the `Publisher` that each message's `extract` gives",
            ))));
        }
        let request = incoming.properties();
        let reply_to = request.reply_to().as_ref().filter(|name| !name.is_empty());
        let reply_to = reply_to.ok_or_else(|| cannot("the message has no reply_to"))?;
        let mut reply: Outgoing = message.into();
        if let Some(id) = request.correlation_id() {
            reply.properties = reply.properties.with_correlation_id(id.clone());
        }
        (self.hand_over(Addressee::Caller, reply_to.as_str(), reply)).await
    }

    /// A clone whose calls each give up after this long. [`Failure::may_have_arrived`] then says
    /// whether the message can have got through.
    ///
    /// The default is 30 seconds, and in a handler none but the attempt's own. With a timeout, a
    /// call also fails at once if the broker is away and 4,096 messages or 64 MiB wait for it.
    #[must_use]
    pub fn timeout(&self, timeout: Duration) -> Self {
        Self {
            timeout: Some(timeout),
            ..self.clone()
        }
    }

    pub(crate) fn outside_a_handler(outbox: Arc<dyn Outbox>) -> Self {
        Self {
            outbox,
            incoming: None,
            timeout: Some(DEFAULT_TIMEOUT),
        }
    }

    async fn hand_over(
        &self,
        to: Addressee<'_>,
        routing_key: &str,
        mut message: Outgoing,
    ) -> Result<(), Failure> {
        if message.properties.delivery_mode().is_none() {
            message.properties = message.properties.with_delivery_mode(2);
        }
        message.properties = propagate(message.properties);
        let sending = Sending {
            delivery: self.incoming.as_ref().map_or(0, |it| it.received().id),
            to,
            routing_key,
            message,
            timeout: self.timeout,
        };
        self.outbox.send(sending).await.map_err(failure)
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
        let outbox = message.context().outbox.clone();
        Ok(Self {
            outbox: outbox.expect("a service or a builder gives every message an outbox"),
            incoming: Some(message.clone()),
            timeout: None,
        })
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher")
            .field("incoming", &self.incoming)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}
