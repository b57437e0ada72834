//! A handler, its queue and its settings.

use std::error::Error as StdError;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use lapin::types::AMQPValue;
use tokio::runtime::Handle;
use tower::{BoxError, Layer, Service};

use super::dead_letter::{DeadLetter, Feeder};
use super::group::{ConnectOptions, Group};
use super::health::HealthSender;
use super::layer::DeadLetterLayer;
use super::ordering::hashing;
use super::queue::KeptQueue;
use super::settings::{Settings, parked_hook};
use crate::engine::OutageSettings;
use crate::format::topology::Topology;
use crate::handler::{
    Failure, FromMessage, Handler, HandlerResult, HandlerService, Inner, Message, Route, Router,
    erase,
};
use crate::model::{Cause, Error, Outcome, Policy, Queue, sendable};
use crate::transport::rabbit::{Address, Rabbit};

/// A handler on a queue, for a [`Worker`](crate::Worker) to run, or to turn
/// [into a service](Self::into_service).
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
#[must_use = "a consumer does nothing until it is passed to `Worker::consume`, or made a service"]
pub struct Consumer<S = HandlerService> {
    service: S,
    pub(crate) queue: Queue,
    pub(crate) settings: Settings,
}

impl Consumer {
    /// Runs `handler` on each message of `queue`.
    pub fn new<Arguments, H: Handler<Arguments>>(
        queue: impl Into<Queue>,
        policy: Policy,
        handler: H,
    ) -> Self {
        Route::new(policy, handler).on(queue)
    }
}

impl<S> Route<S> {
    /// A consumer that runs only this route, on each message of `queue`.
    pub fn on(self, queue: impl Into<Queue>) -> Consumer<S> {
        Consumer {
            service: self.service,
            queue: queue.into(),
            settings: Settings::new(vec![self.settings]),
        }
    }
}

impl Router {
    /// A consumer that routes each message of `queue`. Its states, classifiers, hooks, layers and
    /// concurrency are shared by all the routes.
    ///
    /// A queue has one ladder, which takes the first route's delays, so put the route that fails
    /// most first. Retries with other delays are moves.
    pub fn on(self, queue: impl Into<Queue>) -> Consumer {
        let (selector, routes, service) = self.into_parts();
        Consumer {
            service,
            queue: queue.into(),
            settings: Settings {
                selector: Some(Arc::new(selector)),
                ..Settings::new(routes)
            },
        }
    }
}

impl<S> Consumer<S> {
    /// Wraps the handler, and the layers added so far, in a tower layer.
    ///
    /// Layers sit inside the dead-letter layer, so their errors are failed attempts.
    pub fn layer<L: Layer<S>>(self, layer: L) -> Consumer<L::Service> {
        self.map_service(|service| layer.layer(service))
    }

    /// Gives handlers a value to take as [`State`](crate::State). There is one for each type.
    pub fn state(mut self, state: impl Clone + Send + Sync + 'static) -> Self {
        self.settings.context.states.push(Arc::new(state));
        self
    }

    /// How many handlers run at once, from 1 to 65,535. The default is 16.
    pub fn concurrency(mut self, handlers: usize) -> Self {
        self.settings.concurrency = Some(handlers);
        self
    }

    /// How many unsettled deliveries the broker sends, from 1 to 65,535. The default is the
    /// concurrency, which it also limits. More makes quick handlers faster, but keeps messages
    /// from other workers.
    ///
    /// With a [`Batch`](crate::Batch) the default is two batches, or one for each handler if you
    /// have set the concurrency.
    pub fn prefetch(mut self, deliveries: usize) -> Self {
        self.settings.prefetch = Some(deliveries);
        self
    }

    /// Runs the messages that have the same key one at a time, in the queue's order, through
    /// retries, deploys and crashes. A retry holds back only its own key, and once a message is
    /// parked or discarded its key goes on.
    ///
    /// ```
    /// use dlx_retry::{Json, Message, dead_letter};
    ///
    /// #[derive(serde::Deserialize)]
    /// struct Event { order: u64 }
    ///
    /// #[dead_letter]
    /// async fn apply(Json(event): Json<Event>) -> anyhow::Result<()> { Ok(()) }
    ///
    /// let order_of = |message: &Message| message.extract::<Json<Event>>().ok().map(|it| it.order);
    /// let consumer = apply::on("orders").ordered_by(order_of);
    /// ```
    ///
    /// `key` must be quick, and give the same key for a message every time. If it panics, the
    /// message is parked.
    ///
    /// One worker is active, and any others [stand by](crate::Status::Standby) until the queue has
    /// no consumer. Messages that wait for a retry, or behind one, are moved to `QUEUE.wait.ordered`,
    /// and the active worker holds them in memory too. With 10,000 of them, or 256 MiB, it starts
    /// no new message until some have ended. The default prefetch is 64.
    /// It cannot be combined with [`pause_on_outage`](Self::pause_on_outage).
    ///
    /// A repeat after a fault may come after later messages of its key, so handlers must still be
    /// idempotent.
    pub fn ordered_by<K: Hash + Eq>(
        mut self,
        key: impl Fn(&Message) -> K + Send + Sync + 'static,
    ) -> Self {
        self.settings.key_of = Some(hashing(key));
        self
    }

    /// The consumer tag, which the management UI shows. By default the broker makes one up.
    pub fn tag(mut self, tag: impl Into<String>) -> Self {
        self.settings.tag = Some(tag.into());
        self
    }

    /// An argument of the subscription, such as its priority among the queue's consumers.
    ///
    /// ```
    /// # #[dlx_retry::dead_letter] async fn charge() -> anyhow::Result<()> { Ok(()) }
    /// let consumer = charge::on("orders").tag("billing-eu").argument("x-priority", 10);
    /// ```
    pub fn argument(mut self, name: impl Into<String>, value: impl Into<AMQPValue>) -> Self {
        (self.settings.arguments).push((name.into(), sendable(value.into())));
        self
    }

    /// Replaces the policy, and in a [`Router`] that of every route.
    pub fn policy(mut self, policy: Policy) -> Self {
        for route in &mut self.settings.routes {
            route.policy = policy.clone();
        }
        self
    }

    /// Decides on errors of type `E`, anywhere in the chain, that carry no [`Failure`].
    ///
    /// The `Failure` gives the decision and the kind. The error that is recorded stays the original.
    ///
    /// The chain is the error and each `source()`. A variant marked `#[error(transparent)]` leaves
    /// the error that it wraps out of that chain, so classify your own error type and match on
    /// the variant. An error that was turned into text cannot be seen either.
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
        self.settings
            .context
            .classifiers
            .push(Arc::new(move |error| classify(error.downcast_ref()?)));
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
        self.settings.on_parked = Some(parked_hook(hook));
        self
    }

    /// Calls `hook` each time that a delivery has been settled, with the error text if its attempt
    /// failed. That text may quote the body. The hook must not block, and there can be several.
    ///
    /// ```
    /// # #[dlx_retry::dead_letter] async fn charge() -> anyhow::Result<()> { Ok(()) }
    /// let consumer = charge::on("orders").on_outcome(|message, outcome, _error| {
    ///     println!("{:?}: {outcome:?}", message.properties().message_id());
    /// });
    /// ```
    pub fn on_outcome(
        mut self,
        hook: impl Fn(&Message, Outcome, Option<&str>) + Send + Sync + 'static,
    ) -> Self {
        self.settings.on_outcome.push(Arc::new(hook));
        self
    }

    /// Stops running messages once this many different messages, at least 2, have failed in a row.
    ///
    /// While paused it tries a few messages, spread over the backlog, after 1 s and at doubling
    /// intervals up to 30 s, and resumes when one succeeds. Those tries cost no retries. The
    /// failures before the pause do, so give the policy at least one retry. Messages that go on
    /// failing while others succeed spend their retries as usual.
    ///
    /// Messages wait in the work queue if we declared it, since that parks whatever it
    /// expires. Someone else's might drop them, so they are moved, unrun, to `Q.wait.aside`.
    pub fn pause_on_outage(mut self, failures: usize) -> Self {
        self.settings.outage = Some(OutageSettings::new(failures));
        self
    }

    /// The handler's name on parked copies. The default is the function's path.
    pub fn named(mut self, handler: &'static str) -> Self {
        for route in &mut self.settings.routes {
            route.handler = handler;
        }
        self
    }

    /// Checks at start-up for the states that `T` reads, for a handler that gets it with
    /// [`Message::extract`] and not as an argument.
    pub fn requires<T: FromMessage>(mut self) -> Self {
        for route in &mut self.settings.routes {
            route.needs.add::<T>();
        }
        self
    }

    /// All that it needs on the broker, with the holding queues of every route, or what is wrong
    /// with its settings.
    pub fn topology(&self) -> Result<Topology, Error> {
        self.settings.topology(&self.queue)
    }

    fn map_service<T>(self, change: impl FnOnce(S) -> T) -> Consumer<T> {
        Consumer {
            service: change(self.service),
            queue: self.queue,
            settings: self.settings,
        }
    }
}

impl<S> Consumer<S>
where
    S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
{
    /// Declares the queue, and gives the service that a [`Worker`](crate::Worker) would run, for a
    /// lapin loop of your own. Every setting holds, but the subscription is yours: give it
    /// the [`prefetch`](DeadLetter::prefetch), and any tag and arguments.
    ///
    /// It has connections of its own, to declare and publish. It fails for bad settings, and if
    /// the broker cannot be reached or refuses the queue.
    ///
    /// With [`ordered_by`](Self::ordered_by) it returns only once the queue has no other consumer,
    /// so a standby waits here. Subscribe at once, and only once: if your channel is lost, drain the
    /// service and make another. With a [`Batch`](crate::Batch), don't await each call before the
    /// next, or every batch has one item.
    ///
    /// ```no_run
    /// use std::time::Duration;
    /// use dlx_retry::{dead_letter, lapin};
    /// use futures_util::StreamExt;
    /// use tower::{Service, ServiceExt};
    /// # #[dead_letter] async fn charge() -> anyhow::Result<()> { Ok(()) }
    ///
    /// async fn run(url: &str, channel: lapin::Channel, shutdown: impl Future) -> anyhow::Result<()> {
    ///     let mut service = charge::on("orders").into_service(url).await?;
    ///     channel.basic_qos(service.prefetch(), Default::default()).await?;
    ///     let mut deliveries = channel
    ///         .basic_consume("orders".into(), "charge".into(), Default::default(), Default::default())
    ///         .await?;
    ///
    ///     let draining = service.clone();
    ///     let stop = async {
    ///         shutdown.await;
    ///         // A broker that is in an alarm, or frozen, never answers.
    ///         let cancel = channel.basic_cancel("charge".into(), Default::default());
    ///         let cancelled = tokio::time::timeout(Duration::from_secs(2), cancel).await;
    ///         // From here on, the service hands back whatever the loop still has.
    ///         draining.drain().await;
    ///         anyhow::Ok(cancelled??)
    ///     };
    ///     let feed = async {
    ///         while let Some(delivery) = deliveries.next().await {
    ///             tokio::spawn(service.ready().await?.call(delivery?));
    ///         }
    ///         anyhow::Ok(())
    ///     };
    ///     let ended = tokio::try_join!(stop, feed);
    ///     // Waits for the last of those, before the channel closes.
    ///     service.drain().await;
    ///     ended.map(drop)
    /// }
    /// ```
    pub async fn into_service(self, address: impl Into<Address>) -> Result<DeadLetter, Error> {
        let options = ConnectOptions::new(Rabbit::at(address.into()));
        self.erased().into_service_with(options).await
    }

    pub(crate) fn erased(self) -> Consumer<Inner> {
        self.map_service(erase)
    }
}

impl Consumer<Inner> {
    pub(crate) async fn into_service_with(
        self,
        options: ConnectOptions,
    ) -> Result<DeadLetter, Error> {
        self.check()?;
        if self.settings.tag.is_some() || !self.settings.arguments.is_empty() {
            let text = "`tag` and `argument` are for a `Worker`; in a loop of your own, pass them \
                        to `basic_consume`";
            return Err(Error::invalid(text).on_queue(self.queue.name()));
        }
        let layer = DeadLetterLayer::open(options, &self.queue, self.settings.clone()).await?;
        let service = layer.serve(self.service, self.settings);
        if let Some(ordering) = &service.driver().ordering {
            let turn = ordering.our_turn(|_| ()).await;
            turn.map_err(|error| error.on_queue(self.queue.name()))?;
        }
        Ok(service)
    }

    /// The same for a worker, which waits for the broker and so declares later.
    pub(crate) fn into_service_in(
        self,
        group: &Arc<Group>,
        health: HealthSender,
    ) -> Result<DeadLetter, Error> {
        self.check()?;
        let kept = KeptQueue::new(group.clone(), &self.queue, &self.settings)?;
        let (feeder, runtime) = (Feeder::Worker, Handle::current());
        Ok(DeadLetter::start(
            kept,
            self.service,
            self.settings,
            feeder,
            health,
            runtime,
        ))
    }

    fn check(&self) -> Result<(), Error> {
        (self.settings.check()).map_err(|error| error.on_queue(self.queue.name()))
    }
}

impl<S> fmt::Debug for Consumer<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer")
            .field("queue", &self.queue)
            .field("routes", &self.settings.routes)
            .finish_non_exhaustive()
    }
}
