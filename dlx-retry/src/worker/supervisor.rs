//! Keeps one consumer consuming, whatever happens to its connection or queue.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;
use tracing::warn;

use super::health::Board;
use super::session::Session;
use crate::amqp::pause_after;
use crate::managed::{Access, ManagedQueue, Trouble};
use crate::pipeline::{Gate, Inner, Line, Pipeline};
use crate::{Consumer, Error, Status};

/// A session that ends sooner than this doesn't reset the pause between tries.
const STEADY: Duration = Duration::from_secs(2);

pub(super) struct Supervisor {
    pub(super) pipeline: Arc<Pipeline>,
    /// The worker's signals. It serves the deliveries that are fetched one by one.
    pub(super) line: Arc<Line>,
    pub(super) slots: Arc<Semaphore>,
    pub(super) prefetch: u16,
    pub(super) jobs: TaskTracker,
    pub(super) trouble: Trouble,
    board: Board,
}

impl Supervisor {
    pub(super) fn new(
        consumer: Consumer<Inner>,
        access: Access,
        gate: Gate,
        line: Arc<Line>,
        board: Board,
    ) -> Result<Self, Error> {
        let (service, mut plan) = consumer.into_parts();
        let prefetch = plan
            .check()
            .map_err(|error| error.on_queue(plan.queue.name()))?;
        plan.settings.stuck_limit = usize::from(prefetch / 2);
        let queue = ManagedQueue::new(access, plan.queue, plan.policy)?;
        Ok(Self {
            trouble: Trouble::new(queue.name(), "the broker answers again"),
            pipeline: Arc::new(Pipeline::new(
                queue,
                service,
                plan.context,
                plan.settings,
                gate,
            )),
            slots: Arc::new(Semaphore::new(plan.concurrency)),
            jobs: TaskTracker::new(),
            line,
            prefetch,
            board,
        })
    }

    pub(super) fn set(&self, status: Status) {
        self.board.set(self.pipeline.queue.name(), status);
    }

    /// Runs until the worker shuts down. A fault that waiting cannot mend shuts it down.
    pub(super) async fn run(self) -> Result<(), Error> {
        let Self {
            pipeline,
            line,
            jobs,
            ..
        } = &self;
        let consuming = async {
            let result = self.keep_consuming().await;
            line.shutdown.cancel();
            self.set(Status::Draining);
            jobs.close();
            jobs.wait().await;
            result
        };
        let beside = async {
            let broken = async {
                pipeline.broken.wait().await;
                line.shutdown.cancel();
            };
            tokio::join!(pipeline.queue.keep_in_repair(), broken)
        };
        let result = tokio::select! {
            (result, ()) = async { tokio::join!(consuming, pipeline.drain_side_queues(line)) } => result,
            _ = beside => Ok(()),
        };
        pipeline.queue.close().await;
        result.map_err(|error| error.on_queue(pipeline.queue.name()))?;
        pipeline.broken.get().cloned().map_or(Ok(()), Err)
    }

    async fn keep_consuming(&self) -> Result<(), Error> {
        let shutdown = &self.line.shutdown;
        let mut has_consumed = false;
        let mut failures = 0;
        loop {
            if let Some(outage) = self
                .pipeline
                .outage
                .as_ref()
                .filter(|outage| outage.is_paused())
            {
                self.wait_out(outage).await;
            }
            let error = match shutdown
                .run_until_cancelled(Box::pin(Session::open(self)))
                .await
            {
                None => return Ok(()),
                Some(Err(error)) if !has_consumed && !error.is_transient() => return Err(error),
                Some(Err(error)) => error,
                Some(Ok(session)) => {
                    has_consumed = true;
                    self.trouble.over();
                    self.set(Status::Consuming);
                    let began = Instant::now();
                    let Err(error) = session.run().await else {
                        continue;
                    };
                    // The broker was there a moment ago, so even a flapping link waits under a second.
                    failures = if began.elapsed() > STEADY {
                        0
                    } else {
                        failures.min(3)
                    };
                    self.pipeline.queue.metrics.interrupted();
                    self.set(Status::Reconnecting);
                    self.learn_consumer_timeout(&error);
                    error
                }
            };
            self.trouble
                .report("not consuming, and will keep trying", &error);
            shutdown
                .run_until_cancelled(sleep(pause_after(failures)))
                .await;
            failures += 1;
        }
    }

    /// Only our own timeout counts as a failed attempt, so it has to fire before the broker's.
    fn learn_consumer_timeout(&self, error: &Error) {
        let millis = error
            .message()
            .split_once("Timeout value used: ")
            .and_then(|(_, rest)| rest.split_once(" ms"));
        let Some(brokers) = millis
            .and_then(|(millis, _)| millis.parse().ok())
            .map(Duration::from_millis)
        else {
            return;
        };
        let timeout = brokers / 5 * 4;
        if self.pipeline.limit_timeout(timeout) {
            let queue = self.pipeline.queue.name();
            warn!(queue, ?timeout, consumer_timeout = ?brokers, "lowered the timeout to fit the broker's consumer timeout");
        }
    }
}
