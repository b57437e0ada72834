//! What a handler is given.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use bytes::Bytes;
use lapin::BasicProperties;
use tokio_util::sync::CancellationToken;

use super::context::Context;
use super::failure::boxed;
use crate::format::record::{Death, Received};
use crate::handler::{Failure, FromMessage, Items};
use crate::support::lock;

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
    route_number: usize,
    /// Set if it stands for a batch.
    items: Option<Arc<Items>>,
    /// For an item of a batch: the message of the call that it is in.
    batch_call: Mutex<Weak<Inner>>,
    start: Mutex<Start>,
}

/// When the timeout of its attempt begins to run.
#[derive(Clone, Copy)]
pub(crate) enum Start {
    WithTheCall,
    /// It waits for a layer of its route to be ready.
    NotYet,
    At(Instant),
}

impl Message {
    pub(crate) fn new(
        received: Received,
        route_number: usize,
        retries: u32,
        context: Arc<Context>,
    ) -> Self {
        let attempt = Attempt {
            number: received.history.failures.saturating_add(1),
            last: received.history.failures >= retries,
        };
        Self::of(received, route_number, attempt, context, None)
    }

    /// The message for a call with the batch that this is the first of. It is empty, so that no
    /// layer can take what it learns of the call for what became of one item.
    pub(crate) fn standing_for(&self, items: Arc<Items>) -> Self {
        let inner = &*self.0;
        let empty = Received::new(inner.received.id, Default::default(), Default::default());
        let (context, batch) = (inner.context.clone(), Some(items.clone()));
        let call = Self::of(empty, inner.route_number, inner.attempt, context, batch);
        for item in items.messages() {
            *lock(&item.0.batch_call) = Arc::downgrade(&call.0);
        }
        call
    }

    fn of(
        received: Received,
        route_number: usize,
        attempt: Attempt,
        context: Arc<Context>,
        items: Option<Arc<Items>>,
    ) -> Self {
        Self(Arc::new(Inner {
            received,
            attempt,
            context,
            cancellation: OnceLock::new(),
            cancellation_taken: AtomicBool::new(false),
            route_number,
            items,
            batch_call: Mutex::default(),
            start: Mutex::new(Start::WithTheCall),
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
    ///
    /// ```
    /// use dlx_retry::{Json, Message, dead_letter};
    ///
    /// #[dead_letter]
    /// async fn count(message: Message) -> anyhow::Result<()> {
    ///     if message.routing_key() == "count" {
    ///         let Json(number): Json<u64> = message.extract()?;
    ///         println!("{number}");
    ///     }
    ///     Ok(())
    /// }
    /// ```
    pub fn extract<T: FromMessage>(&self) -> Result<T, Failure> {
        T::from_message(self).map_err(|rejection| Failure::from_rejection(boxed(rejection)))
    }

    pub(crate) fn route_number(&self) -> usize {
        self.0.route_number
    }

    pub(super) fn items(&self) -> Option<&Arc<Items>> {
        self.0.items.as_ref()
    }

    pub(crate) fn start(&self) -> Start {
        *lock(&self.0.start)
    }

    pub(super) fn set_start(&self, start: Start) {
        *lock(&self.0.start) = start;
    }

    pub(crate) fn received(&self) -> &Received {
        &self.0.received
    }

    pub(crate) fn context(&self) -> &Context {
        &self.0.context
    }

    pub(crate) fn take_cancellation(&self) -> CancellationToken {
        if let Some(call) = lock(&self.0.batch_call).upgrade() {
            return Self(call).take_cancellation();
        }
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
