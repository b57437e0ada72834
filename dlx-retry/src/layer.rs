//! The tower layer, for a lapin loop of your own.

use std::fmt;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use lapin::message::Delivery;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinError;
use tokio::time::Instant;
use tokio_util::sync::DropGuard;
use tokio_util::task::AbortOnDropHandle;
use tower::{BoxError, Layer, Service};
use tracing::Instrument;

use crate::amqp::AddressSource;
use crate::context::Context;
use crate::health::{Health, HealthSender, Status};
use crate::managed::{Access, ManagedQueue};
use crate::pipeline::{
    Calls, Gate, Line, ParkedHook, Pass, Pipeline, Returner, Settings, Source, erase, parked_hook,
};
use crate::{Address, Cause, Error, ErrorKind, HandlerResult, Message, Outcome, Policy, Queue};

/// Turns a `Service<Message>` into a `Service<Delivery>` that acks, retries and parks.
///
/// Build the service once and keep it, since it also runs the messages that are suspected of
/// crashing the process, and brings an existing queue's retries back. Give it only deliveries from the queue that it declared, with acks on.
/// Layers inside it act on each attempt, so a timeout there is a failed attempt.
///
/// ```no_run
/// use std::time::Duration;
/// use dlx_retry::{DeadLetterLayer, Message, Policy, lapin};
/// use futures_util::StreamExt;
/// use tower::{BoxError, Service, ServiceBuilder, ServiceExt};
///
/// async fn handle(message: Message) -> Result<(), BoxError> {
///     println!("{}", message.routing_key());
///     Ok(())
/// }
///
/// async fn run(url: &str, channel: lapin::Channel) -> Result<(), BoxError> {
///     let dead_letter = DeadLetterLayer::declare(url, "orders", Policy::default()).await?;
///     let mut service = ServiceBuilder::new()
///         .layer(dead_letter)
///         .concurrency_limit(8)
///         .timeout(Duration::from_secs(10))
///         .service_fn(handle);
///
///     channel.basic_qos(8, Default::default()).await?;
///     let mut deliveries = channel
///         .basic_consume("orders".into(), "".into(), Default::default(), Default::default())
///         .await?;
///     while let Some(delivery) = deliveries.next().await {
///         tokio::spawn(service.ready().await?.call(delivery?));
///     }
///     Ok(())
/// }
/// ```
#[derive(Clone)]
pub struct DeadLetterLayer {
    queue: Arc<ManagedQueue>,
    on_parked: Option<ParkedHook>,
    gate: Gate,
    health: HealthSender,
    runtime: Handle,
    _repair: Arc<AbortOnDropHandle<()>>,
}

impl DeadLetterLayer {
    /// Declares the queue and its ladder, and keeps them in repair for as long as the layer or one
    /// of its services lives. It has connections of its own, which it reopens as needed.
    pub async fn declare(
        address: impl Into<Address>,
        queue: impl Into<Queue>,
        policy: Policy,
    ) -> Result<Self, Error> {
        Self::open(
            Access::new(AddressSource::fixed(address.into())),
            queue.into(),
            policy,
        )
        .await
    }

    /// As [`declare`](Self::declare), for an account that may not: see
    /// [`Worker::without_declaring`](crate::Worker::without_declaring).
    pub async fn without_declaring(
        address: impl Into<Address>,
        queue: impl Into<Queue>,
        policy: Policy,
    ) -> Result<Self, Error> {
        let access = Access {
            declares: false,
            ..Access::new(AddressSource::fixed(address.into()))
        };
        Self::open(access, queue.into(), policy).await
    }

    /// See [`Consumer::on_parked`](crate::Consumer::on_parked).
    #[must_use]
    pub fn on_parked<F>(
        mut self,
        hook: impl Fn(Message, Cause) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output: HandlerResult> + Send + 'static,
    {
        self.on_parked = Some(parked_hook(hook));
        self
    }

    /// A handle for readiness checks. Its status is [`Status::Consuming`] or [`Status::Stalled`],
    /// since the subscription is yours to watch, and it is live until the layer and its services are
    /// dropped.
    pub fn health(&self) -> Health {
        self.health.health()
    }

    async fn open(access: Access, queue: Queue, policy: Policy) -> Result<Self, Error> {
        let queue = ManagedQueue::new(access, queue, policy)?;
        Box::pin(queue.ensure())
            .await
            .map_err(|error| error.on_queue(queue.name()))?;
        let kept = queue.clone();
        let repair = tokio::spawn(async move { kept.keep_in_repair().await }.in_current_span());
        let _repair = Arc::new(AbortOnDropHandle::new(repair));
        let health = HealthSender::default();
        health.set(queue.name(), Status::Consuming);
        Ok(Self {
            queue,
            health,
            on_parked: None,
            gate: Gate::default(),
            runtime: Handle::current(),
            _repair,
        })
    }
}

impl<S> Layer<S> for DeadLetterLayer
where
    S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
{
    type Service = DeadLetter;

    fn layer(&self, inner: S) -> DeadLetter {
        let settings = Settings {
            on_parked: self.on_parked.clone(),
            ..Settings::new(std::any::type_name::<S>())
        };
        let pipeline = Arc::new(Pipeline::new(
            self.queue.clone(),
            erase(inner),
            Context::default(),
            settings,
            self.gate.clone(),
        ));
        let line = Arc::new(Line::default());
        let calls = Arc::new(Calls::default());
        let beside = {
            let (pipeline, line, health) = (pipeline.clone(), line.clone(), self.health.clone());
            let calls = calls.clone();
            async move {
                let stalls = pipeline.watch_for_stalls(&line, None, &health);
                let returns = return_from_aside_queue(&pipeline, &line, &calls);
                tokio::join!(pipeline.drain_side_queues(&line), stalls, returns);
            }
        };
        self.runtime.spawn(beside.in_current_span());
        let _stop = line.stop.clone().drop_guard();
        DeadLetter::new(Arc::new(Shared {
            pipeline,
            line,
            calls,
            layer: self.clone(),
            _stop,
        }))
    }
}

/// Runs until the line stops.
async fn return_from_aside_queue(pipeline: &Arc<Pipeline>, line: &Arc<Line>, calls: &Calls) {
    let mut returner = Returner::new(pipeline, line, calls);
    let found = pipeline.queue.aside_queue_found();
    line.stop.run_until_cancelled(found).await;
    while !line.stop.is_cancelled() {
        Box::pin(returner.round()).await;
    }
    returner.finish().await;
}

/// The service that [`DeadLetterLayer`] makes. Its clones share the inner service.
///
/// It is ready when the inner service is. A call runs as a task, so the delivery is settled even
/// if the response is dropped. An error means that the inner service failed in `poll_ready`.
pub struct DeadLetter {
    shared: Arc<Shared>,
    /// One ticket, so that we aren't ready again until the last delivery has reached the service.
    tickets: Arc<Semaphore>,
    readying: Option<BoxFuture<'static, Result<Option<OwnedSemaphorePermit>, Error>>>,
    ticket: Option<OwnedSemaphorePermit>,
}

struct Shared {
    pipeline: Arc<Pipeline>,
    line: Arc<Line>,
    calls: Arc<Calls>,
    layer: DeadLetterLayer,
    _stop: DropGuard,
}

impl DeadLetter {
    fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            tickets: Arc::new(Semaphore::new(1)),
            readying: None,
            ticket: None,
        }
    }

    fn get_ready(&self) -> BoxFuture<'static, Result<Option<OwnedSemaphorePermit>, Error>> {
        let (pipeline, tickets) = (self.shared.pipeline.clone(), self.tickets.clone());
        let mut readying = Box::pin(async move {
            let began = Instant::now();
            let ticket = tickets.acquire_owned().await.ok();
            let ready = pipeline.ready().await;
            pipeline.timeout.note_unready(began.elapsed());
            ready.map(|()| ticket)
        });
        match readying.as_mut().now_or_never() {
            Some(ready) => std::future::ready(ready).boxed(),
            // It may hold the service's lock, so it must finish even if our caller stops polling.
            None => AbortOnDropHandle::new(self.shared.layer.runtime.spawn(readying))
                .map(joined)
                .boxed(),
        }
    }
}

impl Service<Delivery> for DeadLetter {
    type Response = Outcome;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Outcome, Error>>;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        if self.ticket.is_none() {
            let readying = self.readying.take().unwrap_or_else(|| self.get_ready());
            let ready = ready!(self.readying.insert(readying).poll_unpin(cx));
            self.readying = None;
            self.ticket = ready?;
        }
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, delivery: Delivery) -> Self::Future {
        let shared = self.shared.clone();
        let queue = &shared.pipeline.queue;
        let is_watched = queue.has_aside_queue();
        if is_watched {
            shared.calls.begin(&delivery, &queue.topology.names);
        }
        let job = shared
            .pipeline
            .admit(delivery, Source::WorkQueue, &shared.line);
        let pass = self.ticket.take().map(Pass::Ticket);
        let processed = async move {
            let outcome = shared.pipeline.process(&job, pass).await;
            if is_watched {
                shared.calls.end().await;
            }
            outcome
        };
        self.shared
            .layer
            .runtime
            .spawn(processed.in_current_span())
            .map(joined)
            .boxed()
    }
}

fn joined<T>(result: Result<Result<T, Error>, JoinError>) -> Result<T, Error> {
    result.unwrap_or_else(|error| Err(Error::new(ErrorKind::Service, error)))
}

impl Clone for DeadLetter {
    fn clone(&self) -> Self {
        Self::new(self.shared.clone())
    }
}

impl fmt::Debug for DeadLetter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeadLetter")
            .field(&self.shared.layer.queue.name())
            .finish()
    }
}

impl fmt::Debug for DeadLetterLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeadLetterLayer")
            .field(&self.queue.name())
            .finish()
    }
}
