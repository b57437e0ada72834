//! Runs the same test on a `Worker` and on the layer.

use std::pin::pin;
use std::time::Duration;

use dlx_retry::{DeadLetter, DeadLetterLayer, Error, Health, Message, Policy, Queue, Worker};
use futures_util::{FutureExt, StreamExt};
use lapin::Connection;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::calls::{Calls, fail_unless_good};
use crate::wait::within;

/// How long a loop that is stopped waits for its calls. One whose move is stuck never ends.
const GRACE: Duration = Duration::from_secs(3);

/// What runs a handler.
#[derive(Clone, Copy, Debug)]
pub enum Host {
    /// A [`Worker`].
    Worker,
    /// A [`DeadLetter`] service in a lapin loop.
    Layer,
}

/// Dropping it begins a shutdown.
#[derive(Debug)]
pub struct Hosted {
    /// Its health handle.
    pub health: Health,
    stop: oneshot::Sender<()>,
    run: JoinHandle<Result<(), Error>>,
}

impl Host {
    /// Each of them.
    pub const BOTH: [Self; 2] = [Self::Worker, Self::Layer];

    /// Runs `test` for both at once.
    pub async fn each(test: impl AsyncFn(Self)) {
        tokio::join!(test(Self::Worker), test(Self::Layer));
    }

    /// Starts [`Calls::failing`], and waits until it consumes or gives up.
    pub async fn start(
        self,
        url: &str,
        queue: impl Into<Queue>,
        policy: Policy,
        calls: &Calls,
    ) -> Result<Hosted, Error> {
        self.try_run(url, queue.into(), policy, 16, calls, fail_unless_good)
            .await
    }

    /// Starts `handler`, records each of its calls, and waits until it consumes.
    pub async fn run<F>(
        self,
        url: &str,
        queue: Queue,
        policy: Policy,
        prefetch: u16,
        calls: &Calls,
        handler: impl Fn(Message) -> F + Send + Sync + 'static,
    ) -> Hosted
    where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let started = self.try_run(url, queue, policy, prefetch, calls, handler);
        started.await.unwrap()
    }

    async fn try_run<F>(
        self,
        url: &str,
        queue: Queue,
        policy: Policy,
        prefetch: u16,
        calls: &Calls,
        handler: impl Fn(Message) -> F + Send + Sync + 'static,
    ) -> Result<Hosted, Error>
    where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let (stop, stopped) = oneshot::channel();
        let (health, run) = match self {
            Self::Worker => {
                let consumer = calls.consumer(queue, policy, handler);
                let worker = Worker::new(url).consume(consumer.concurrency(prefetch.into()));
                let health = worker.health();
                let run = tokio::spawn(worker.run_until(stopped));
                if !within("the worker to start", health.ready()).await {
                    return Err(run.await.unwrap().unwrap_err());
                }
                (health, run)
            }
            Self::Layer => {
                let (name, calls) = (queue.name().to_owned(), calls.clone());
                let layer = DeadLetterLayer::declare(url, queue, policy).await?;
                let service = layer.layer(service_fn(move |message| {
                    calls.note(&message);
                    handler(message)
                }));
                let run = start_loop(url, name, prefetch, service, stopped).await;
                (layer.health(), run)
            }
        };
        Ok(Hosted { health, stop, run })
    }
}

impl Hosted {
    /// Shuts it down, and checks that it returns `Ok`.
    pub async fn stop(self) {
        drop(self.stop);
        within("a shutdown", self.run).await.unwrap().unwrap();
    }
}

/// The loop from the layer's documentation, which subscribes again if the broker cancels it.
pub async fn start_loop(
    url: &str,
    queue: String,
    prefetch: u16,
    mut service: DeadLetter,
    stop: impl Future<Output: Send> + Send + 'static,
) -> JoinHandle<Result<(), Error>> {
    let connection = Connection::connect(url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel
        .basic_qos(prefetch, Default::default())
        .await
        .unwrap();
    let subscribe = move || {
        let (channel, queue) = (channel.clone(), queue.as_str().into());
        async move {
            let (options, arguments) = Default::default();
            let subscribed = channel.basic_consume(queue, "".into(), options, arguments);
            subscribed.await.unwrap()
        }
    };
    let mut deliveries = subscribe().await;
    tokio::spawn(async move {
        let (mut stop, mut calls) = (pin!(stop.map(drop)), JoinSet::new());
        loop {
            match tokio::select! { () = &mut stop => break, next = deliveries.next() => next } {
                Some(delivery) => drop(calls.spawn(service.ready().await?.call(delivery.unwrap()))),
                None => deliveries = subscribe().await,
            }
        }
        let _ = tokio::time::timeout(GRACE, calls.join_all()).await;
        connection.close(200, "done".into()).await.unwrap();
        Ok(())
    })
}

/// The loop from the documentation of `into_service`. It cancels its consumer, and then drains.
pub async fn start_draining_loop(
    url: &str,
    mut service: DeadLetter,
    stop: impl Future<Output: Send> + Send + 'static,
) -> JoinHandle<Result<(), Error>> {
    let connection = Connection::connect(url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    let qos = channel.basic_qos(service.prefetch(), Default::default());
    qos.await.unwrap();
    let (queue, (options, arguments)) =
        (service.health().consumers().remove(0).0, Default::default());
    let subscribed = channel.basic_consume(queue.into(), "loop".into(), options, arguments);
    let mut deliveries = subscribed.await.unwrap();
    tokio::spawn(async move {
        let draining = service.clone();
        let feed = async {
            while let Some(delivery) = deliveries.next().await {
                drop(service.ready().await?.call(delivery.unwrap()));
            }
            Ok(())
        };
        let shut_down = async {
            stop.await;
            let cancelled = channel.basic_cancel("loop".into(), Default::default());
            cancelled.await.unwrap();
            draining.drain().await;
        };
        let (fed, ()) = tokio::join!(feed, shut_down);
        // Once more, for what the loop handed over after the first had ended.
        service.drain().await;
        connection.close(200, "done".into()).await.unwrap();
        fed
    })
}
