//! What a handler is given.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use lapin::BasicProperties;
use lapin::types::ShortString;
use tokio_util::sync::CancellationToken;
use tower::BoxError;

use crate::context::Context;
use crate::failure::{Wish, boxed, decision_in};
use crate::record::{Death, History, original_properties};
use crate::{Failure, FromMessage};

/// A message as its publisher sent it, on every attempt. It is cheap to clone.
///
/// It has no acker: the handler's result settles it. Its `Debug` leaves out the body.
#[derive(Clone)]
pub struct Message(Arc<Inner>);

struct Inner {
    delivered: Delivered,
    history: History,
    attempt: Attempt,
    context: Arc<Context>,
    /// Worked out on first use. `None` if they are the delivery's.
    original: OnceLock<Option<Box<BasicProperties>>>,
    cancellation: OnceLock<CancellationToken>,
    cancellation_taken: AtomicBool,
}

/// A delivery as the broker sent it.
#[derive(Debug, Default)]
pub(crate) struct Delivered {
    pub(crate) exchange: ShortString,
    pub(crate) routing_key: ShortString,
    pub(crate) properties: BasicProperties,
    pub(crate) body: Bytes,
}

impl Message {
    pub(crate) fn new(
        delivered: Delivered,
        history: History,
        retries: u32,
        context: Arc<Context>,
    ) -> Self {
        let attempt = Attempt {
            number: history.failures.saturating_add(1),
            last: history.failures >= retries,
        };
        Self(Arc::new(Inner {
            delivered,
            history,
            attempt,
            context,
            original: OnceLock::new(),
            cancellation: OnceLock::new(),
            cancellation_taken: AtomicBool::new(false),
        }))
    }

    /// The body.
    pub fn body(&self) -> &Bytes {
        &self.0.delivered.body
    }

    /// The publisher's properties and headers, without those that retrying has added.
    pub fn properties(&self) -> &BasicProperties {
        let Inner {
            delivered,
            history,
            original,
            ..
        } = &*self.0;
        let original = original
            .get_or_init(|| original_properties(history, &delivered.properties).map(Box::new));
        original.as_deref().unwrap_or(&delivered.properties)
    }

    /// The exchange that it was published to.
    pub fn exchange(&self) -> &str {
        self.0
            .history
            .route
            .as_ref()
            .map_or(self.0.delivered.exchange.as_str(), |route| &route.0)
    }

    /// The routing key that it was published with.
    pub fn routing_key(&self) -> &str {
        self.0
            .history
            .route
            .as_ref()
            .map_or(self.0.delivered.routing_key.as_str(), |route| &route.1)
    }

    /// Which attempt this is.
    pub fn attempt(&self) -> Attempt {
        self.0.attempt
    }

    /// Its `x-death` entries, the latest first: those from its retries here since the last move,
    /// and then those that it arrived with.
    pub fn deaths(&self) -> Vec<Death> {
        let here = self
            .0
            .history
            .died_here
            .then_some(&self.0.delivered.properties);
        here.into_iter()
            .chain([self.properties()])
            .flat_map(Death::all)
            .collect()
    }

    /// Runs an extractor, as if it were an argument of the handler. Returning its error parks the
    /// message as undecodable.
    pub fn extract<T: FromMessage>(&self) -> Result<T, BoxError> {
        T::from_message(self).map_err(|rejection| match boxed(rejection) {
            error if decision_in(&error).is_some() => error,
            error => Failure::new(Wish::Undecodable, error).into(),
        })
    }

    pub(crate) fn delivered(&self) -> &Delivered {
        &self.0.delivered
    }

    pub(crate) fn history(&self) -> &History {
        &self.0.history
    }

    pub(crate) fn context(&self) -> &Context {
        &self.0.context
    }

    pub(crate) fn take_cancellation(&self) -> CancellationToken {
        self.0.cancellation_taken.store(true, Ordering::Relaxed);
        self.0
            .cancellation
            .get_or_init(CancellationToken::new)
            .clone()
    }

    pub(crate) fn cancel(&self) {
        self.0
            .cancellation
            .get_or_init(CancellationToken::new)
            .cancel();
    }

    /// Whether the handler would notice [`cancel`](Self::cancel).
    pub(crate) fn is_cancellable(&self) -> bool {
        self.0.cancellation_taken.load(Ordering::Relaxed)
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.0
            .cancellation
            .get()
            .is_some_and(CancellationToken::is_cancelled)
    }

    /// Tells this delivery from every other that is in memory. Clones share it.
    pub(crate) fn delivery_id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// The same for each delivery of one message, and for messages that a handler cannot tell apart.
    pub(crate) fn fingerprint(&self) -> u64 {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        let properties = &self.0.delivered.properties;
        let identity = (
            self.body(),
            self.routing_key(),
            properties.message_id(),
            properties.correlation_id(),
        );
        BuildHasherDefault::<DefaultHasher>::default().hash_one(identity)
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("exchange", &self.exchange())
            .field("routing_key", &self.routing_key())
            .field("message_id", self.properties().message_id())
            .field("bytes", &self.body().len())
            .field("attempt", &self.0.attempt.number)
            .finish_non_exhaustive()
    }
}

/// Which attempt this is, across workers and restarts. It is an extractor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt {
    number: u32,
    last: bool,
}

impl Attempt {
    /// From 1. An attempt that is interrupted or postponed runs again under the same number.
    pub fn number(self) -> u32 {
        self.number
    }

    /// Whether a failure now parks the message.
    pub fn is_last(self) -> bool {
        self.last
    }
}
