//! Runs one handler in a `Worker` or in a lapin loop around the layer, for tests that hold for both.

use dlx_retry::{DeadLetter, DeadLetterLayer, Health, Message, Policy, Queue, Worker};
use futures_util::StreamExt;
use lapin::Connection;
use tokio::task::JoinHandle;
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::calls::Calls;
use crate::scene::Running;

/// What feeds the handler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    /// A `Worker`.
    Worker,
    /// `DeadLetterLayer` in [`feed`].
    Layer,
}

/// A handler that is being fed.
pub struct Driven {
    /// Its health handle.
    pub health: Health,
    worker: Option<Running>,
    own_loop: Option<JoinHandle<anyhow::Result<()>>>,
}

impl Driver {
    /// Each of them.
    pub const BOTH: [Self; 2] = [Self::Worker, Self::Layer];

    /// Declares the queue, and records each call of `handler` in `calls`.
    pub async fn start<F>(
        self,
        url: &str,
        queue: Queue,
        policy: Policy,
        prefetch: u16,
        calls: &Calls,
        handler: impl Fn(Message) -> F + Send + Sync + 'static,
    ) -> Driven
    where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        if self == Self::Worker {
            let consumer = calls.consumer(queue, policy, handler);
            let worker = Worker::new(url).consume(consumer.concurrency(prefetch.into()));
            let worker = Running::ready(worker).await;
            return Driven {
                health: worker.health.clone(),
                worker: Some(worker),
                own_loop: None,
            };
        }
        let (name, calls) = (queue.name().to_owned(), calls.clone());
        let layer = DeadLetterLayer::declare(url, queue, policy).await.unwrap();
        let service = layer.layer(service_fn(move |message| {
            calls.note(&message);
            handler(message)
        }));
        let connection = Connection::connect(url, Default::default()).await.unwrap();
        Driven {
            health: layer.health(),
            worker: None,
            own_loop: Some(tokio::spawn(feed(connection, name, prefetch, service))),
        }
    }
}

impl Driven {
    /// Shuts a worker down, or drops the loop, which must still be running.
    pub async fn stop(mut self) {
        if let Some(worker) = self.worker.take() {
            worker.stop().await;
        }
        if let Some(own_loop) = self.own_loop.take() {
            own_loop.abort();
            let ended = own_loop.await;
            assert!(
                ended.as_ref().is_err_and(|error| error.is_cancelled()),
                "{ended:?}"
            );
        }
    }
}

/// The loop from the layer's documentation, which subscribes again if the broker cancels it.
pub async fn feed(
    connection: Connection,
    queue: String,
    prefetch: u16,
    mut service: DeadLetter,
) -> anyhow::Result<()> {
    let channel = connection.create_channel().await?;
    channel.basic_qos(prefetch, Default::default()).await?;
    loop {
        let (options, arguments) = Default::default();
        let mut deliveries = channel
            .basic_consume(queue.as_str().into(), "".into(), options, arguments)
            .await?;
        while let Some(delivery) = deliveries.next().await {
            tokio::spawn(service.ready().await?.call(delivery?));
        }
    }
}
