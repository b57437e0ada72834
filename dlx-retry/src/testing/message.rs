//! Messages for unit tests, with no broker.

use std::sync::Arc;

use crate::context::Context;
use crate::extract::Outbox;
use crate::message::Delivered;
use crate::record::History;
use crate::{Message, Outgoing, lock};

/// Builds a [`Message`], from which a test can [`extract`](Message::extract) any argument.
///
/// ```
/// use dlx_retry::testing::{MessageBuilder, published};
/// use dlx_retry::{Attempt, Publisher, dead_letter};
///
/// #[dead_letter]
/// async fn escalate(attempt: Attempt, publisher: Publisher) -> anyhow::Result<()> {
///     if attempt.is_last() {
///         publisher.send("alerts", "last-try", "help").await?;
///     }
///     Ok(())
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), tower::BoxError> {
/// let message = MessageBuilder::new("{}").attempt(4, 3).build();
/// escalate(message.attempt(), message.extract()?).await?;
/// assert_eq!(published(&message)[0].routing_key, "last-try");
/// # Ok(()) }
/// ```
#[must_use]
pub struct MessageBuilder {
    delivered: Delivered,
    history: History,
    retries: u32,
    context: Context,
    cancelled: bool,
}

impl MessageBuilder {
    /// A first attempt at this body, or at an [`Outgoing`] with properties.
    pub fn new(message: impl Into<Outgoing>) -> Self {
        let Outgoing { body, properties } = message.into();
        Self {
            delivered: Delivered {
                body,
                properties,
                ..Delivered::default()
            },
            history: History::default(),
            retries: 3,
            context: Context::default(),
            cancelled: false,
        }
    }

    /// The exchange and routing key. By default both are empty.
    pub fn route(mut self, exchange: impl Into<String>, routing_key: impl Into<String>) -> Self {
        self.history.route = Some((exchange.into(), routing_key.into()));
        self
    }

    /// Attempt `number`, from 1, under a policy with this many retries.
    pub fn attempt(mut self, number: u32, retries: u32) -> Self {
        self.history.failures = number.saturating_sub(1);
        self.retries = retries;
        self
    }

    /// A value for [`State`](crate::State).
    pub fn state(mut self, state: impl Clone + Send + Sync + 'static) -> Self {
        self.context.states.push(Box::new(state));
        self
    }

    /// Its [`Cancellation`](crate::Cancellation) has already fired.
    pub fn cancelled(mut self) -> Self {
        self.cancelled = true;
        self
    }

    /// The message.
    pub fn build(self) -> Message {
        let message = Message::new(
            self.delivered,
            self.history,
            self.retries,
            Arc::new(self.context),
        );
        if self.cancelled {
            message.cancel();
        }
        message
    }
}

impl std::fmt::Debug for MessageBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MessageBuilder").finish_non_exhaustive()
    }
}

/// One call of a built message's [`Publisher`](crate::Publisher).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Published {
    /// Empty for a reply.
    pub exchange: String,
    /// The `reply_to`, for a reply.
    pub routing_key: String,
    /// What was sent.
    pub message: Outgoing,
}

/// What a handler has published while handling a message from [`MessageBuilder`].
pub fn published(message: &Message) -> Vec<Published> {
    let Outbox::Recorded(sent) = &message.context().outbox else {
        return Vec::new();
    };
    let sent = lock(sent).clone().into_iter();
    sent.map(|(exchange, routing_key, message)| Published {
        exchange,
        routing_key,
        message,
    })
    .collect()
}
