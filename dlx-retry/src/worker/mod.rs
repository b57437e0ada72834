//! [`Worker`]: subscribes, reconnects and listens for signals. It feeds the service, as a user's
//! own loop would.

mod feed;
mod signals;
mod standby;
mod subscription;

use std::collections::HashSet;
use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tower::{BoxError, Service};
use tracing::info;

use self::feed::Feed;
use self::signals::Signals;
use self::standby::Standby;
use crate::engine::Source;
use crate::handler::{Inner, Message, Publisher, boxed, describe};
use crate::model::{Error, ErrorKind};
use crate::service::{
    ConnectOptions, Consumer, DeadLetter, GRACE, Group, Health, HealthSender, Returner, Status,
    joined,
};
use crate::transport::rabbit::{Address, Rabbit};

/// Runs consumers until it is told to stop, and reconnects by itself.
///
/// Its consumers share three connections, and three more for publishing. One whose queue is in
/// trouble doesn't interrupt the others.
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
    options: ConnectOptions,
    consumers: Vec<Consumer<Inner>>,
    grace: Duration,
    health: HealthSender,
}

impl Worker {
    /// A worker for the broker at this URL, or for the nodes of a cluster. See [`Address`].
    pub fn new(address: impl Into<Address>) -> Self {
        Self::with_options(ConnectOptions::new(Rabbit::at(address.into())))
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
        let failed = |error: E| {
            let error = boxed(error);
            let text = format!("`connect_with` failed: {}", describe(&error));
            Error::new(ErrorKind::Credentials, text).with_source(error)
        };
        let rabbit = Rabbit::asking(move || {
            let address = address();
            Box::pin(async move { address.await.map(Into::into).map_err(failed) })
        });
        Self::with_options(ConnectOptions::new(rabbit))
    }

    pub(crate) fn with_options(options: ConnectOptions) -> Self {
        Self {
            options,
            consumers: Vec::new(),
            grace: GRACE,
            health: HealthSender::default(),
        }
    }

    /// Adds a consumer. Each needs a queue of its own.
    pub fn consume<S>(mut self, consumer: Consumer<S>) -> Self
    where
        S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
    {
        self.health.set(consumer.queue.name(), Status::Starting);
        self.consumers.push(consumer.erased());
        self
    }

    /// The name of its connections in the management UI. The default is `program@host`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.options.client_name = name.into();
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
    /// In a worker with more than four consumers, those that are idle wait longer.
    pub fn repair_interval(mut self, interval: Duration) -> Self {
        self.options.repair_interval = interval.max(Duration::from_millis(100));
        self
    }

    /// Declares nothing, for an account with no configure permission. An administrator imports
    /// [`Topology::definitions`](crate::Topology::definitions) instead. Retries are then moves.
    pub fn without_declaring(mut self) -> Self {
        self.options.declares = false;
        self
    }

    /// A handle for liveness and readiness checks.
    pub fn health(&self) -> Health {
        self.health.health()
    }

    /// A publisher for the same broker, for use outside the handlers. It takes the worker's address
    /// and settings as they are now.
    ///
    /// It connects when it is first used, and goes on working after the worker has stopped. While the
    /// worker has yet to start, a call waits for an exchange or a route that is still missing.
    pub fn publisher(&self) -> Publisher {
        Publisher::beside(self.health(), &self.options)
    }

    /// Runs until SIGINT or SIGTERM, and then drains. A second signal cuts the grace short.
    ///
    /// An unreachable broker is waited for, at start-up too. It returns an error for bad settings;
    /// for wrong credentials, vhost, certificate or permissions, or a missing queue, at start-up;
    /// and if a layer fails in `poll_ready`.
    pub async fn run(self) -> Result<(), Error> {
        let listen = || {
            Signals::listen().map_err(|error| {
                Error::from_source(ErrorKind::Invalid, error).context("cannot listen for signals")
            })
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
        self.check()?;
        let group = Group::new(self.options, self.consumers.len());
        let into_service = |it: Consumer<Inner>| it.into_service_in(&group, self.health.clone());
        let services = self.consumers.into_iter().map(into_service);
        let services = services.collect::<Result<Vec<_>, _>>()?;
        // If this future is dropped, the handlers' tasks must not run on.
        let tokens = services.iter().map(DeadLetter::driver);
        let tokens = tokens.flat_map(|driver| [&driver.draining, &driver.give_up]);
        let _dropped = Vec::from_iter(tokens.map(|token| token.clone().drop_guard()));

        // One consumer that cannot go on ends them all.
        let one_ended = CancellationToken::new();
        let feeds = Vec::from_iter(services.iter().map(|service| {
            let feed = feed(service.clone(), self.health.clone());
            let ended = one_ended.clone().drop_guard();
            (service.driver())
                .spawn(feed.inspect(|_| drop(ended)))
                .map(joined)
        }));
        // Polled from the start, so that it sees the first signal too.
        let mut hurry = pin!(hurry.fuse());
        let grace = tokio::select! {
            biased;
            () = &mut hurry => Duration::ZERO,
            () = stop.map(drop) => self.grace,
            () = one_ended.cancelled() => self.grace,
        };

        info!("shutting down");
        let grace_is_over = CancellationToken::new();
        let drain = |service| DeadLetter::drain_until(service, grace_is_over.cancelled());
        let mut drained = pin!(join_all(services.iter().map(drain)));
        tokio::select! {
            biased;
            _ = &mut drained => {}
            _ = timeout(grace, hurry) => {
                grace_is_over.cancel();
                drained.await;
            }
        }
        group.close().await;
        join_all(feeds)
            .await
            .into_iter()
            .collect::<Result<(), _>>()?;
        let broken = services.iter().find_map(|it| it.driver().broken.get());
        broken.cloned().map_or(Ok(()), Err)
    }

    fn check(&self) -> Result<(), Error> {
        if self.consumers.is_empty() {
            let text = "the worker has no consumer; add one with `.consume()`";
            return Err(Error::invalid(text));
        }
        let mut seen = HashSet::new();
        let mut queues = self.consumers.iter().map(|consumer| consumer.queue.name());
        match queues.find(|queue| !seen.insert(*queue)) {
            Some(queue) => Err(Error::invalid(
                "two consumers would each get a share of its messages; use one, and raise its concurrency",
            )
            .on_queue(queue)),
            None => Ok(()),
        }
    }
}

/// Feeds the service from its work queue, and from its aside queue if it has one, until it stops.
fn feed(service: DeadLetter, health: HealthSender) -> impl Future<Output = Result<(), Error>> {
    // At once, so that no other consumer's handler starts before this one has had its chance.
    let standby = Arc::new(Standby::new(service.driver()));
    async move {
        let driver = service.driver();
        let [work, aside] = [Source::WorkQueue, Source::AsideQueue].map(|source| Feed {
            service: service.clone(),
            source,
            standby: standby.clone(),
            health: health.clone(),
        });
        let return_while_inactive = async {
            let mut returner = Returner::new(driver);
            let inactive = || driver.stop.run_until_cancelled(standby.until_active(false));
            while inactive().await.is_some() {
                Box::pin(returner.round()).await;
            }
            Box::pin(returner.close()).await;
        };
        let from_aside_queue = async {
            let found = driver.queue.aside_queue_found();
            // With `ordered_by`, the service reads it, while it has the turn.
            if driver.ordering.is_none() && driver.stop.run_until_cancelled(found).await.is_some() {
                let _ = tokio::join!(aside.run(), return_while_inactive);
            }
        };
        let from_work_queue = work.run().inspect(|_| driver.stop.cancel());
        tokio::join!(from_work_queue, from_aside_queue).0
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("consumers", &self.consumers)
            .finish_non_exhaustive()
    }
}
