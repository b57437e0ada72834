//! Connections, concurrency and shutdown, around the same pipeline as the layer's.

mod aside;
mod batching;
mod consumer;
mod drain;
mod probe;
mod session;
mod settler;
mod signals;
mod subscription;
mod supervisor;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tower::{BoxError, Service};
use tracing::{Instrument, info};

pub(crate) use self::batching::Batching;
pub use self::consumer::Consumer;
use self::signals::Signals;
use self::supervisor::Supervisor;
use crate::amqp::AddressSource;
use crate::health::{Health, HealthSender, Status};
use crate::managed::Access;
use crate::pipeline::{Gate, Inner, Line};
use crate::{Address, Error, ErrorKind, Message};

/// Runs consumers until it is told to stop, and reconnects by itself.
///
/// Each consumer has a connection of its own, and a second for publishing.
///
/// ```no_run
/// use dlx_retry::{Worker, dead_letter};
/// # #[dead_letter] async fn charge() -> anyhow::Result<()> { Ok(()) }
/// # #[dead_letter] async fn refund() -> anyhow::Result<()> { Ok(()) }
/// # async fn run() -> anyhow::Result<()> {
///
/// Worker::new(["amqp://rabbit-1", "amqp://rabbit-2", "amqp://rabbit-3"])
///     .consume(charge::on("orders").concurrency(32))
///     .consume(refund::on("refunds"))
///     .run()
///     .await?;
/// # Ok(()) }
/// ```
#[must_use = "a worker does nothing until it is run"]
pub struct Worker {
    access: Access,
    consumers: Vec<Consumer<Inner>>,
    grace: Duration,
    health: HealthSender,
}

impl Worker {
    /// A worker for the broker at this URL, or for the nodes of a cluster. See [`Address`].
    pub fn new(address: impl Into<Address>) -> Self {
        Self::with_source(AddressSource::fixed(address.into()))
    }

    /// A worker that asks for the address before every new connection, so that certificates and
    /// credentials can rotate.
    ///
    /// An error ends `run` at start-up. Later it is logged, and the function is called again.
    ///
    /// ```no_run
    /// use dlx_retry::{Address, Worker};
    /// use tokio::fs::{read, read_to_string};
    ///
    /// let worker = Worker::connect_with(|| async {
    ///     let address = Address::from(read_to_string("/run/secrets/amqp-url").await?)
    ///         .ca_pem(read_to_string("/run/secrets/ca.pem").await?)
    ///         .identity_pem(read("/run/secrets/tls.crt").await?, read("/run/secrets/tls.key").await?);
    ///     anyhow::Ok(address)
    /// });
    /// ```
    pub fn connect_with<F, A, E>(address: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<A, E>> + Send + 'static,
        A: Into<Address>,
        E: Into<BoxError> + 'static,
    {
        Self::with_source(AddressSource::from_fn(address))
    }

    fn with_source(source: AddressSource) -> Self {
        Self {
            access: Access::new(source),
            consumers: Vec::new(),
            grace: Duration::from_secs(25),
            health: HealthSender::default(),
        }
    }

    /// Adds a consumer. Each needs a queue of its own.
    pub fn consume<S>(mut self, consumer: Consumer<S>) -> Self
    where
        S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
    {
        self.health
            .set(consumer.plan.queue.name(), Status::Starting);
        self.consumers.push(consumer.erased());
        self
    }

    /// The name of its connections in the management UI. The default is `program@host`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.access.client_name = name.into();
        self
    }

    /// How long running handlers may take to finish at shutdown. The default is 25 seconds. What
    /// is unfinished then goes back to its queue, and costs no attempt. If that queue is someone else's,
    /// it waits for the next worker in `Q.wait.aside` instead, clear of any length limit.
    pub fn shutdown_grace(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self
    }

    /// How often the topology is checked and repaired. The default is 30 seconds, and the least 100 ms.
    pub fn repair_interval(mut self, interval: Duration) -> Self {
        self.access.repair_interval = interval.max(Duration::from_millis(100));
        self
    }

    /// Declares nothing, for an account with no configure permission. An administrator imports
    /// [`Topology::definitions`](crate::Topology::definitions) instead. Retries are then moves.
    pub fn without_declaring(mut self) -> Self {
        self.access.declares = false;
        self
    }

    /// A handle for liveness and readiness checks.
    pub fn health(&self) -> Health {
        self.health.health()
    }

    /// Runs until SIGINT or SIGTERM, and then drains. A second signal cuts the grace short.
    ///
    /// An unreachable broker is waited for, at start-up too. It returns an error for bad settings;
    /// for wrong credentials, vhost, certificate or permissions, or a missing queue, at start-up;
    /// and if a layer fails in `poll_ready`.
    pub async fn run(self) -> Result<(), Error> {
        let listen = || {
            Signals::listen()
                .map_err(|error| Error::invalid(error).context("cannot listen for signals"))
        };
        let (mut first, mut second) = (listen()?, listen()?);
        let hurry = async {
            second.next().await;
            second.next().await;
        };
        self.run_between(first.next(), hurry).await
    }

    /// As [`run`](Self::run), but until `stop` resolves, and it leaves signals alone.
    pub async fn run_until(self, stop: impl Future) -> Result<(), Error> {
        self.run_between(stop, std::future::pending()).await
    }

    async fn run_between(
        self,
        stop: impl Future,
        hurry: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let (shutdown, give_up) = (CancellationToken::new(), CancellationToken::new());
        // If this future is dropped, the handlers' tasks must not run on.
        let _dropped = [shutdown.clone().drop_guard(), give_up.clone().drop_guard()];
        let line = Line {
            stop: shutdown.clone(),
            shutdown: shutdown.clone(),
            give_up: give_up.clone(),
            batch: None,
        };
        let grace = self.grace;
        let mut running = JoinSet::new();
        for supervisor in self.supervisors(&Arc::new(line))? {
            running.spawn(supervisor.run().in_current_span());
        }

        let signal = async {
            let mut hurry = std::pin::pin!(hurry);
            tokio::select! {
                () = async { drop(stop.await) } => {}
                () = shutdown.cancelled() => {}
                // Polled from the start, so that it sees the first signal too.
                () = &mut hurry => give_up.cancel(),
            }
            info!("shutting down");
            shutdown.cancel();
            give_up.run_until_cancelled(timeout(grace, hurry)).await;
            give_up.cancel();
            std::future::pending().await
        };
        let finished = async {
            let mut result = Ok(());
            while let Some(ended) = running.join_next().await {
                shutdown.cancel();
                result = result
                    .and(ended.unwrap_or_else(|error| Err(Error::new(ErrorKind::Service, error))));
            }
            result
        };
        tokio::select! {
            result = finished => result,
            never = signal => never,
        }
    }

    fn supervisors(self, line: &Arc<Line>) -> Result<Vec<Supervisor>, Error> {
        if self.consumers.is_empty() {
            return Err(Error::invalid(
                "the worker has no consumer; add one with `.consume()`",
            ));
        }
        let gate = Gate::default();
        let mut supervisors: Vec<Supervisor> = Vec::new();
        for consumer in self.consumers {
            let queue = consumer.plan.queue.name();
            if supervisors
                .iter()
                .any(|other| other.pipeline.queue.name() == queue)
            {
                let error = Error::invalid(
                    "two consumers would each get a share of its messages; use one, and raise its concurrency",
                );
                return Err(error.on_queue(queue));
            }
            supervisors.push(Supervisor::new(
                consumer,
                self.access.clone(),
                gate.clone(),
                line.clone(),
                self.health.clone(),
            )?);
        }
        Ok(supervisors)
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("consumers", &self.consumers)
            .finish_non_exhaustive()
    }
}
