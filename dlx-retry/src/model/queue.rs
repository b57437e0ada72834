//! The work queue, as the user describes it.

use std::time::Duration;

use lapin::types::AMQPValue;

/// A work queue: by default a durable quorum queue that dead-letters at least once.
///
/// A name alone converts into one. If the queue exists with other arguments it is used as it is,
/// and the log names the settings that may not be in force. A queue is never changed or deleted.
///
/// ```
/// use std::time::Duration;
/// use dlx_retry::{Exchange, Queue};
///
/// let queue = Queue::new("orders")
///     .bind(Exchange::topic("events"), "order.*")
///     .ttl(Duration::from_secs(3600));
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Queue {
    pub(crate) name: String,
    pub(crate) existing: bool,
    pub(crate) classic: bool,
    pub(crate) overflow: Option<Overflow>,
    pub(crate) arguments: Vec<(String, AMQPValue)>,
    pub(crate) bindings: Vec<Inlet>,
    pub(crate) park_to: Option<(Exchange, Option<String>)>,
}

/// One of the user's bindings.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Inlet {
    pub(crate) exchange: Exchange,
    pub(crate) key: String,
    pub(crate) arguments: Vec<(String, AMQPValue)>,
}

/// What the broker says of a queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    /// The messages that nobody holds.
    pub(crate) ready: u32,
    pub(crate) consumers: u32,
}

/// What a full queue does with one more message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Overflow {
    /// Refuses it, which a publisher sees only if it uses confirms. This is the default.
    RejectPublish,
    /// Takes it, and pushes the oldest message out into the parking lot. The broker does that at
    /// most once, so a broker crash can lose that message. Retries on such a queue are moves.
    DropHead,
    /// Refuses it, and parks it. Classic queues only.
    RejectPublishDlx,
}

impl Queue {
    /// A queue that is declared at start-up. The name is at most 220 bytes, to leave room for the
    /// names that are made from it.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            existing: false,
            classic: false,
            overflow: None,
            arguments: Vec::new(),
            bindings: Vec::new(),
            park_to: None,
        }
    }

    /// A queue that someone else declares. It is never changed: the holding queues and the parking
    /// lot are added beside it, and so is a queue in which retries wait until there is room to run them.
    pub fn existing(name: impl Into<String>) -> Self {
        Self {
            existing: true,
            ..Self::new(name)
        }
    }

    /// Binds the queue to an exchange, which is declared if it is missing.
    ///
    /// If it exists with a type on which the binding cannot mean what it says, such as a pattern on
    /// a direct exchange, that is an error at start-up. Only an account with configure permission
    /// on the exchange can learn its type, apart from the broker's own `amq.` exchanges.
    pub fn bind(self, exchange: Exchange, routing_key: impl Into<String>) -> Self {
        self.bind_with(exchange, routing_key, Vec::<(String, AMQPValue)>::new())
    }

    /// As [`bind`](Self::bind), with arguments, by which a headers exchange routes.
    ///
    /// ```
    /// use dlx_retry::{Exchange, Queue, lapin::types::LongString};
    ///
    /// let wanted = [("x-match", "all"), ("format", "pdf"), ("region", "eu")];
    /// let wanted = wanted.map(|(name, value)| (name, LongString::from(value)));
    /// let queue = Queue::new("reports").bind_with(Exchange::headers("documents"), "", wanted);
    /// ```
    pub fn bind_with(
        mut self,
        exchange: Exchange,
        routing_key: impl Into<String>,
        arguments: impl IntoIterator<Item = (impl Into<String>, impl Into<AMQPValue>)>,
    ) -> Self {
        let arguments = arguments
            .into_iter()
            .map(|(name, value)| (name.into(), sendable(value.into())));
        self.bindings.push(Inlet {
            exchange,
            key: routing_key.into(),
            arguments: arguments.collect(),
        });
        self
    }

    /// Parks a message that has waited this long in the work queue, counted anew on each retry.
    pub fn ttl(self, ttl: Duration) -> Self {
        self.number("x-message-ttl", ttl.as_nanos().div_ceil(1_000_000))
    }

    /// The most messages that may wait. See [`Overflow`] for what happens to the next.
    ///
    /// A retry that returns to a full queue is kept by the broker, and offered again three to six
    /// minutes after each refusal: late, but not lost.
    pub fn max_length(self, messages: u64) -> Self {
        self.number("x-max-length", messages.into())
    }

    /// As [`max_length`](Self::max_length), in bytes of body. From RabbitMQ 4.3, a quorum queue
    /// counts the properties and headers too.
    pub fn max_length_bytes(self, bytes: u64) -> Self {
        self.number("x-max-length-bytes", bytes.into())
    }

    /// What the queue does when it is full.
    pub fn overflow(mut self, overflow: Overflow) -> Self {
        self.overflow = Some(overflow);
        self
    }

    /// Makes it a classic queue. Its own dead-lettering can lose messages, so retries are moves.
    pub fn classic(mut self) -> Self {
        self.classic = true;
        self
    }

    /// A further argument, such as `x-single-active-consumer`. Those that this library sets
    /// itself, and `x-expires`, are refused at start-up.
    pub fn argument(mut self, name: impl Into<String>, value: impl Into<AMQPValue>) -> Self {
        self.arguments.push((name.into(), sendable(value.into())));
        self
    }

    /// Sends parked messages to this exchange, with their original routing key, instead of the
    /// queue's own parking lot. That still takes any message that the exchange doesn't route.
    ///
    /// What the broker dead-letters by itself waits in `QUEUE.forward` for a worker to pass it on.
    /// If that queue is someone else's, those messages go to the parking lot, and the log says so.
    pub fn park_to(mut self, exchange: Exchange) -> Self {
        self.park_to = Some((exchange, None));
        self
    }

    /// As [`park_to`](Self::park_to), with this routing key instead of the original.
    pub fn park_to_key(mut self, exchange: Exchange, routing_key: impl Into<String>) -> Self {
        self.park_to = Some((exchange, Some(routing_key.into())));
        self
    }

    /// The queue's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    fn number(self, name: &str, value: u128) -> Self {
        self.argument(name, i64::try_from(value).unwrap_or(i64::MAX))
    }
}

/// RabbitMQ's tables have no short strings, and writing one fails the connection.
pub(crate) fn sendable(value: AMQPValue) -> AMQPValue {
    match value {
        AMQPValue::ShortString(text) => AMQPValue::LongString(text.as_str().into()),
        other => other,
    }
}

impl<Name: Into<String>> From<Name> for Queue {
    fn from(name: Name) -> Self {
        Self::new(name)
    }
}

/// A durable exchange. One that exists already is used as it is, if the [bindings](Queue::bind)
/// suit its type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exchange {
    pub(crate) name: String,
    /// `None` if it is never declared.
    pub(crate) kind: Option<&'static str>,
}

impl Exchange {
    /// Routes by exact key.
    pub fn direct(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            kind: Some("direct"),
        }
    }

    /// Routes by pattern, such as `order.*`.
    pub fn topic(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            kind: Some("topic"),
        }
    }

    /// Routes to every bound queue.
    pub fn fanout(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            kind: Some("fanout"),
        }
    }

    /// Routes by the headers that [`Queue::bind_with`] names, and ignores keys.
    pub fn headers(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            kind: Some("headers"),
        }
    }

    /// An exchange of any type that someone else declares.
    pub fn existing(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            kind: None,
        }
    }
}
