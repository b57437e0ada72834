//! The tower layer, for a lapin loop of your own.

use std::fmt;
use std::sync::Arc;

use tokio::runtime::Handle;
use tower::{BoxError, Layer, Service};

use super::dead_letter::{DeadLetter, Feeder};
use super::group::{ConnectOptions, Group};
use super::health::{Health, HealthSender, Status};
use super::queue::KeptQueue;
use super::settings::{Settings, UNKNOWN_CONCURRENCY, parked_hook};
use crate::handler::{HandlerResult, Inner, Message, RouteSettings, erase};
use crate::model::{Cause, Error, Policy, Queue};
use crate::transport::rabbit::{Address, Rabbit};

/// Turns a `Service<Message>` into a `Service<Delivery>` that acks, retries and parks.
///
/// Build the service once and keep it, since it also runs the messages that are suspected of
/// crashing the process, and brings an existing queue's retries back. Give it only deliveries from
/// the queue that it declared, with acks on. Layers inside it act on each attempt, so a timeout
/// there is a failed attempt.
///
/// For a handler with the attribute, [`Consumer::into_service`](crate::Consumer::into_service) is
/// shorter, and has every setting.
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
    kept: Arc<KeptQueue>,
    settings: Settings,
    health: HealthSender,
    runtime: Handle,
}

impl DeadLetterLayer {
    /// Declares the queue and its ladder, and keeps them in repair for as long as the layer or one
    /// of its services lives. It has connections of its own, which it reopens as needed.
    pub async fn declare(
        address: impl Into<Address>,
        queue: impl Into<Queue>,
        policy: Policy,
    ) -> Result<Self, Error> {
        let options = ConnectOptions::new(Rabbit::at(address.into()));
        Self::open_for(options, queue.into(), policy).await
    }

    /// As [`declare`](Self::declare), for an account that may not: see
    /// [`Worker::without_declaring`](crate::Worker::without_declaring).
    pub async fn without_declaring(
        address: impl Into<Address>,
        queue: impl Into<Queue>,
        policy: Policy,
    ) -> Result<Self, Error> {
        let options = ConnectOptions {
            declares: false,
            ..ConnectOptions::new(Rabbit::at(address.into()))
        };
        Self::open_for(options, queue.into(), policy).await
    }

    /// Gives a [`HandlerService`](crate::HandlerService) inside it a value to take as
    /// [`State`](crate::State). There is one for each type.
    #[must_use]
    pub fn state(mut self, state: impl Clone + Send + Sync + 'static) -> Self {
        self.settings.context.states.push(Arc::new(state));
        self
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
        self.settings.on_parked = Some(parked_hook(hook));
        self
    }

    /// See [`DeadLetter::health`]. It is live until the layer and its services are dropped.
    pub fn health(&self) -> Health {
        self.health.health()
    }

    async fn open_for(
        options: ConnectOptions,
        queue: Queue,
        policy: Policy,
    ) -> Result<Self, Error> {
        let settings = Settings {
            concurrency: Some(UNKNOWN_CONCURRENCY),
            // A guess, which is lowered if fewer stuck deliveries turn out to stall the loop.
            prefetch: Some(16),
            ..Settings::new(vec![RouteSettings::new("", policy)])
        };
        (settings.check_routes()).map_err(|error| error.on_queue(queue.name()))?;
        Self::open(options, &queue, settings).await
    }

    pub(super) async fn open(
        options: ConnectOptions,
        queue: &Queue,
        settings: Settings,
    ) -> Result<Self, Error> {
        let kept = KeptQueue::new(Group::new(options, 1), queue, &settings)?;
        let queue = &kept.queue;
        let declared = Box::pin(queue.ensure()).await;
        declared.map_err(|error| error.on_queue(queue.name()))?;
        let health = HealthSender::default();
        health.set(queue.name(), Status::Consuming);
        Ok(Self {
            kept,
            settings,
            health,
            runtime: Handle::current(),
        })
    }

    pub(super) fn serve(&self, inner: Inner, settings: Settings) -> DeadLetter {
        let Self {
            kept,
            health,
            runtime,
            ..
        } = self.clone();
        DeadLetter::start(kept, inner, settings, Feeder::UsersLoop, health, runtime)
    }
}

impl<S> Layer<S> for DeadLetterLayer
where
    S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
{
    type Service = DeadLetter;

    fn layer(&self, inner: S) -> DeadLetter {
        let mut settings = self.settings.clone();
        settings.routes[0].handler = std::any::type_name::<S>();
        self.serve(erase(inner), settings)
    }
}

impl fmt::Debug for DeadLetterLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeadLetterLayer")
            .field(&self.kept.queue.name())
            .finish()
    }
}
