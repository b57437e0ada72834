//! Processes that run consumers, and are started again whenever they end.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{try_join, try_join_all};
use tokio::time::sleep;
use tower::ServiceExt;

use super::network::{Faulty, Life, Network};
use crate::engine::Source;
use crate::handler::Inner;
use crate::model::{Error, ErrorKind};
use crate::service::{Acker, ConnectOptions, Consumer};
use crate::transport::{Consume, Link, Request};
use crate::worker::Worker;

const RESTART: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Host {
    OneWorker,
    WorkerEach,
    /// Each consumer is a service in a loop of the user's own.
    LoopEach,
    /// The same with loops that await each call, and so keep their other deliveries out of sight.
    AwaitingLoopEach,
}

impl Host {
    pub(super) async fn keep_running(
        self,
        network: &Arc<Network>,
        consumers: impl Fn(&Arc<Life>) -> Vec<Consumer<Inner>>,
    ) -> ! {
        loop {
            let life = network.start_process();
            let ran = self.run(&life, consumers(&life));
            if let Some(Err(error)) = life.killed.run_until_cancelled(ran).await {
                // A loop that has lost its turn is told to start again.
                let is_expected = error.is_transient() || error.kind() == ErrorKind::Conflict;
                assert!(is_expected, "the process gave up: {error}");
            }
            sleep(RESTART).await;
        }
    }

    async fn run(self, life: &Arc<Life>, consumers: Vec<Consumer<Inner>>) -> Result<(), Error> {
        let options = ConnectOptions {
            transport: Arc::new(Faulty(life.clone())),
            client_name: "simulation".into(),
            declares: true,
            repair_interval: Duration::from_secs(30),
            process: Arc::default(),
        };
        let worker = |consumers: Vec<_>| {
            let worker = Worker::with_options(options.clone());
            let worker = consumers.into_iter().fold(worker, Worker::consume);
            worker.run_until(life.told_to_stop.cancelled())
        };
        let each = consumers.into_iter();
        match self {
            Self::OneWorker => worker(each.collect()).await,
            Self::WorkerEach => try_join_all(each.map(|it| worker(vec![it])))
                .await
                .map(drop),
            Self::LoopEach | Self::AwaitingLoopEach => {
                let awaits = self == Self::AwaitingLoopEach;
                let loops =
                    each.map(|consumer| users_loop(consumer, options.clone(), life, awaits));
                try_join_all(loops).await.map(drop)
            }
        }
    }
}

/// The loop from the documentation, which also subscribes again when it has to.
async fn users_loop(
    consumer: Consumer<Inner>,
    options: ConnectOptions,
    life: &Life,
    awaits_each_call: bool,
) -> Result<(), Error> {
    let (queue, prefetch) = (
        consumer.queue.name().to_owned(),
        consumer.settings.prefetch() as u16,
    );
    let link = Link::new(options.transport.clone(), String::new());
    // A standby waits here.
    let made = life
        .told_to_stop
        .run_until_cancelled(consumer.into_service_with(options));
    let Some(mut service) = made.await.transpose()? else {
        return Ok(());
    };
    let subscribes_once = service.driver().ordering.is_some();
    // A process that is killed takes its tasks with it.
    let tokens = [&service.driver().draining, &service.driver().give_up];
    let _killed = tokens.map(|token| token.clone().drop_guard());
    let (stop, draining) = (&life.told_to_stop, service.clone());
    loop {
        let consumed = async {
            let channel = link.connection().await?.channel().await?;
            let consume = Consume {
                queue: &queue,
                prefetch,
                ..Consume::default()
            };
            let mut deliveries = channel.consume(consume).await?;
            let tag = deliveries.tag.clone();
            let shut_down = async {
                stop.cancelled().await;
                let cancelled = channel.request(Request::Cancel(&tag)).await;
                draining.drain().await;
                cancelled
            };
            let feed = async {
                while let Some(delivery) = deliveries.next().await {
                    let (service, acker) = (service.ready().await?, Acker::single(channel.clone()));
                    let call = service.submit(delivery?, acker, Source::WorkQueue);
                    if awaits_each_call {
                        call.await.unwrap()?;
                    }
                }
                Ok(())
            };
            try_join(shut_down, feed).await?;
            service.drain().await;
            Ok::<(), Error>(())
        };
        match consumed.await {
            Err(error) if error.is_transient() && !stop.is_cancelled() && !subscribes_once => {
                sleep(RESTART).await
            }
            ended => return ended,
        }
    }
}
