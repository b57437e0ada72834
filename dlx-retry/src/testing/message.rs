//! Messages for unit tests, with no broker.

use std::any::Any;
use std::sync::Arc;

use lapin::types::ShortString;

use super::published::Recorder;
use crate::format::record::copy::{Purpose, Stamp, copy};
use crate::format::record::{Delivery, History, Received};
use crate::format::topology::Names;
use crate::handler::{Context, Message, Outgoing};
use crate::model::Error;

/// Builds a [`Message`], from which a test can [`extract`](Message::extract) any argument.
///
/// [`simulate`](super::simulate()) takes one too. There the consumer's policy says how many retries
/// there are, and [`cancelled`](Self::cancelled) is refused.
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
    delivered: Delivery,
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
            delivered: Delivery {
                body,
                properties,
                ..Delivery::default()
            },
            history: History::default(),
            retries: 3,
            context: Context {
                outbox: Some(Arc::new(Recorder::default())),
                ..Context::default()
            },
            cancelled: false,
        }
    }

    /// The exchange and routing key. By default both are empty, but a simulation's key is its queue.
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
        self.context.states.push(Arc::new(state));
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
            Received::new(0, self.delivered, self.history),
            0,
            self.retries,
            Arc::new(self.context),
        );
        if self.cancelled {
            message.cancel();
        }
        message
    }

    /// The delivery that a worker on this queue would read as the message, and the states for it.
    pub(super) fn into_delivery(
        self,
        names: &Names,
    ) -> Result<(Delivery, Vec<Arc<dyn Any + Send + Sync>>), Error> {
        if self.cancelled {
            return Err(Error::invalid(
                "a message that is `cancelled` cannot be simulated; call the handler with it",
            ));
        }
        let mut delivery = self.delivered;
        let (exchange, routing_key) = self
            .history
            .route
            .unwrap_or(("".into(), names.work.clone()));
        let short = |name: &str| ShortString::try_new(name).map_err(Error::invalid);
        (delivery.exchange, delivery.routing_key) = (short(&exchange)?, short(&routing_key)?);
        if self.history.failures > 0 {
            let stamp = Stamp {
                queue: &names.work,
                exchange: &exchange,
                routing_key: &routing_key,
                failures: self.history.failures,
                interruptions: 0,
                first_failure: None,
                purpose: Purpose::Plain,
            };
            delivery.properties = copy(&delivery.properties, stamp, usize::MAX).properties;
            delivery.exchange = short(&names.moves)?;
        }
        Ok((delivery, self.context.states))
    }
}

impl<M: Into<Outgoing>> From<M> for MessageBuilder {
    fn from(message: M) -> Self {
        Self::new(message)
    }
}

impl std::fmt::Debug for MessageBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MessageBuilder").finish_non_exhaustive()
    }
}
