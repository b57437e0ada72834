//! Runs the same test on a `Worker` and on the layer.

use dlx_retry::{DeadLetterLayer, Error, Message, Policy, Queue, Worker};
use futures_util::StreamExt;
use lapin::Connection;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::calls::Calls;
use crate::scene::table;
use crate::wait::within;

/// What runs a handler.
#[derive(Clone, Copy, Debug)]
pub enum Host {
    /// A [`Worker`].
    Worker,
    /// A [`DeadLetterLayer`] in a lapin loop.
    Layer,
}

/// Dropping it begins a shutdown.
#[derive(Debug)]
pub struct Hosted {
    stop: oneshot::Sender<()>,
    run: JoinHandle<Result<(), Error>>,
}

impl Host {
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
        let (stop, stopped) = oneshot::channel();
        let run = match self {
            Self::Worker => {
                let worker = Worker::new(url).consume(calls.failing(queue, policy));
                let health = worker.health();
                let run = tokio::spawn(worker.run_until(stopped));
                if !within("the worker to start", health.ready()).await {
                    return Err(run.await.unwrap().unwrap_err());
                }
                run
            }
            Self::Layer => start_loop(url, queue.into(), policy, calls.clone(), stopped).await?,
        };
        Ok(Hosted { stop, run })
    }
}

impl Hosted {
    /// Shuts it down, and checks that it returns `Ok`.
    pub async fn stop(self) {
        drop(self.stop);
        within("a shutdown", self.run).await.unwrap().unwrap();
    }
}

async fn start_loop(
    url: &str,
    queue: Queue,
    policy: Policy,
    calls: Calls,
    stopped: oneshot::Receiver<()>,
) -> Result<JoinHandle<Result<(), Error>>, Error> {
    let name = queue.name().into();
    let layer = DeadLetterLayer::declare(url, queue, policy).await?;
    let mut service = layer.layer(service_fn(move |message: Message| {
        calls.note(&message);
        async move {
            anyhow::ensure!(message.body().starts_with(b"good"), "declined");
            Ok(())
        }
    }));
    let connection = Connection::connect(url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    let deliveries = channel.basic_consume(name, "".into(), Default::default(), table([]));
    let mut deliveries = deliveries.await.unwrap().take_until(stopped);
    Ok(tokio::spawn(async move {
        while let Some(delivery) = deliveries.next().await {
            service.ready().await?.call(delivery.unwrap()).await?;
        }
        connection.close(200, "done".into()).await.unwrap();
        Ok(())
    }))
}
