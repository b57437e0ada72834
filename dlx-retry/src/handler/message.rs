//! What a handler is given.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use lapin::BasicProperties;
use tokio_util::sync::CancellationToken;
use tower::BoxError;

use super::context::Context;
use super::failure::{boxed, decision_in};
use crate::format::record::{Death, Received};
use crate::handler::{Failure, FromMessage};
use crate::model::Disposition;

/// A message as its publisher sent it, on every attempt. It is cheap to clone.
///
/// It has no acker: the handler's result settles it. Its `Debug` leaves out the body.
#[derive(Clone)]
pub struct Message(Arc<Inner>);

struct Inner {
    received: Received,
    attempt: Attempt,
    context: Arc<Context>,
    cancellation: OnceLock<CancellationToken>,
    cancellation_taken: AtomicBool,
}

impl Message {
    pub(crate) fn new(received: Received, retries: u32, context: Arc<Context>) -> Self {
        let attempt = Attempt {
            number: received.history.failures.saturating_add(1),
            last: received.history.failures >= retries,
        };
        Self(Arc::new(Inner {
            received,
            attempt,
            context,
            cancellation: OnceLock::new(),
            cancellation_taken: AtomicBool::new(false),
        }))
    }

    /// The body.
    pub fn body(&self) -> &Bytes {
        &self.0.received.delivery.body
    }

    /// The publisher's properties and headers, without those that retrying has added.
    pub fn properties(&self) -> &BasicProperties {
        self.0.received.properties()
    }

    /// The exchange that it was published to.
    pub fn exchange(&self) -> &str {
        self.0.received.route().0
    }

    /// The routing key that it was published with.
    pub fn routing_key(&self) -> &str {
        self.0.received.route().1
    }

    /// Which attempt this is.
    pub fn attempt(&self) -> Attempt {
        self.0.attempt
    }

    /// Its `x-death` entries, the latest first: those from its retries here since the last move,
    /// and then those that it arrived with.
    pub fn deaths(&self) -> Vec<Death> {
        let Received {
            history, delivery, ..
        } = &self.0.received;
        let here = history.died_here.then_some(&delivery.properties);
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
            error => Failure::new(Disposition::Undecodable, error).into(),
        })
    }

    pub(crate) fn received(&self) -> &Received {
        &self.0.received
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
