//! A handler, its queue and its settings.

use std::error::Error as StdError;
use std::fmt;

use tower::{BoxError, Layer, Service};

use crate::context::Context;
use crate::pipeline::{Inner, Settings, erase, parked_hook};
use crate::{
    Cause, Error, Failure, FromMessage, Handler, HandlerResult, HandlerService, Message, Policy,
    Queue, StateType,
};

/// A handler on a queue, for a [`Worker`](crate::Worker) to run.
///
/// `#[dead_letter]` makes one with `handler::on(queue)`. This does the same without the macro:
///
/// ```
/// use dlx_retry::{Consumer, Policy, State};
///
/// async fn greet(name: String, State(greeting): State<&'static str>) -> anyhow::Result<()> {
///     println!("{greeting}, {name}");
///     Ok(())
/// }
///
/// let policy = Policy::default().backoff("1s, 10s".parse()?);
/// let consumer = Consumer::new("names", policy, greet).state("hello").concurrency(4);
/// # Ok::<(), dlx_retry::Error>(())
/// ```
#[must_use = "a consumer does nothing until it is passed to `Worker::consume`"]
pub struct Consumer<S = HandlerService> {
    service: S,
    pub(crate) plan: Plan,
}

/// All of a consumer but its service.
pub(crate) struct Plan {
    pub(crate) queue: Queue,
    pub(crate) policy: Policy,
    pub(crate) settings: Settings,
    pub(super) context: Context,
    pub(super) concurrency: usize,
    prefetch: Option<usize>,
    states: Vec<StateType>,
}

impl Consumer {
    /// Runs `handler` on each message of `queue`.
    pub fn new<Arguments, H: Handler<Arguments>>(
        queue: impl Into<Queue>,
        policy: Policy,
        handler: H,
    ) -> Self {
        let plan = Plan {
            queue: queue.into(),
            policy,
            settings: Settings::new(std::any::type_name::<H>()),
            context: Context::default(),
            concurrency: 16,
            prefetch: None,
            states: H::states(),
        };
        Self {
            service: HandlerService::new(handler),
            plan,
        }
    }
}

impl<S> Consumer<S> {
    /// Wraps the handler, and the layers added so far, in a tower layer.
    ///
    /// Layers sit inside the dead-letter layer, so their errors are failed attempts.
    pub fn layer<L: Layer<S>>(self, layer: L) -> Consumer<L::Service> {
        Consumer {
            service: layer.layer(self.service),
            plan: self.plan,
        }
    }

    /// Gives handlers a value to take as [`State`](crate::State). There is one for each type.
    pub fn state(mut self, state: impl Clone + Send + Sync + 'static) -> Self {
        self.plan.context.states.push(Box::new(state));
        self
    }

    /// How many handlers run at once, from 1 to 65,535. The default is 16.
    pub fn concurrency(mut self, handlers: usize) -> Self {
        self.plan.concurrency = handlers;
        self
    }

    /// How many unsettled deliveries the broker sends, from 1 to 65,535. The default is the
    /// concurrency, which it also limits. More makes quick handlers faster, but keeps messages
    /// from other workers.
    pub fn prefetch(mut self, deliveries: usize) -> Self {
        self.plan.prefetch = Some(deliveries);
        self
    }

    /// Replaces the policy.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.plan.policy = policy;
        self
    }

    /// Decides on errors of type `E`, anywhere in the chain, that carry no [`Failure`].
    ///
    /// The `Failure` gives the decision and the kind. The error that is recorded stays the original.
    ///
    /// ```
    /// use std::io;
    /// use dlx_retry::{Failure, dead_letter};
    /// # #[dead_letter] async fn import() -> anyhow::Result<()> { Ok(()) }
    ///
    /// let consumer = import::on("files").classify(|error: &io::Error| match error.kind() {
    ///     io::ErrorKind::NotFound => Some(Failure::permanent("no such file").kind("file")),
    ///     _ => None,
    /// });
    /// ```
    pub fn classify<E: StdError + 'static>(
        mut self,
        classify: impl Fn(&E) -> Option<Failure> + Send + Sync + 'static,
    ) -> Self {
        self.plan
            .context
            .classifiers
            .push(Box::new(move |error| classify(error.downcast_ref()?)));
        self
    }

    /// Calls `hook` after this worker has parked a message, for any reason. That is before the ack,
    /// so it happens at least once, unless a shutdown's grace runs out first.
    ///
    /// If it fails, panics or takes over 30 seconds, that is logged and the message stays parked.
    /// It doesn't see what the broker parks by itself, unless the queue has a
    /// [`park_to`](Queue::park_to).
    ///
    /// ```
    /// # #[dlx_retry::dead_letter] async fn charge() -> anyhow::Result<()> { Ok(()) }
    /// let consumer = charge::on("orders").on_parked(|message, cause| async move {
    ///     eprintln!("{:?} was parked: {cause}", message.properties().message_id());
    ///     anyhow::Ok(())
    /// });
    /// ```
    pub fn on_parked<F>(
        mut self,
        hook: impl Fn(Message, Cause) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output: HandlerResult> + Send + 'static,
    {
        self.plan.settings.on_parked = Some(parked_hook(hook));
        self
    }

    /// Stops consuming once this many different messages, at least 2, have failed in a row.
    ///
    /// While paused it tries a few messages after 1 s, and at doubling intervals up to 30 s, and
    /// resumes when one succeeds. Those tries cost no retries. The failures before the pause do, so
    /// give the policy at least one retry.
    ///
    /// Messages wait in the work queue if this worker declared it, since that parks whatever it
    /// expires. Someone else's might drop them, so the worker moves them, unrun, to `Q.wait.aside`.
    pub fn pause_on_outage(mut self, failures: usize) -> Self {
        self.plan.settings.outage_threshold = Some(failures);
        self
    }

    /// The handler's name on parked copies. The default is the function's path.
    pub fn named(mut self, handler: &'static str) -> Self {
        self.plan.settings.handler = handler;
        self
    }

    /// Checks at start-up for the states that `T` reads, for a handler that gets it with
    /// [`Message::extract`] and not as an argument.
    pub fn requires<T: FromMessage>(mut self) -> Self {
        self.plan.states.extend(T::states());
        self
    }

    pub(super) fn erased(self) -> Consumer<Inner>
    where
        S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
    {
        Consumer {
            service: erase(self.service),
            plan: self.plan,
        }
    }

    pub(super) fn into_parts(self) -> (S, Plan) {
        (self.service, self.plan)
    }
}

impl Plan {
    /// Checks what `Topology` doesn't, and gives the prefetch.
    pub(super) fn check(&self) -> Result<u16, Error> {
        let in_range = |name, count: usize| {
            let count = u16::try_from(count).ok().filter(|count| *count > 0);
            count.ok_or_else(|| Error::invalid(format!("`{name}` is from 1 to 65535")))
        };
        in_range("concurrency", self.concurrency)?;
        if self
            .settings
            .outage_threshold
            .is_some_and(|failures| !(2..=10_000).contains(&failures))
        {
            return Err(Error::invalid(
                "`pause_on_outage` is from 2 to 10000, since one failure is no outage",
            ));
        }
        self.states
            .iter()
            .try_for_each(|state| state.check(&self.context))?;
        in_range("prefetch", self.prefetch.unwrap_or(self.concurrency))
    }
}

impl<S> fmt::Debug for Consumer<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer")
            .field("handler", &self.plan.settings.handler)
            .field("queue", &self.plan.queue)
            .field("policy", &self.plan.policy)
            .finish_non_exhaustive()
    }
}
