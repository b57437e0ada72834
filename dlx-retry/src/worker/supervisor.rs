//! Keeps one consumer consuming, whatever happens to its connection or queue.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;

use super::session::Session;
use super::subscription::Subscription;
use crate::amqp::pause_after;
use crate::health::HealthSender;
use crate::managed::{Access, ManagedQueue, Trouble};
use crate::pipeline::{Gate, Hold, Inner, Line, Pipeline};
use crate::{Consumer, Error, Status, lock};

/// A session that ends sooner than this doesn't reset the pause between tries.
const STEADY: Duration = Duration::from_secs(2);
/// The longest that one consumer's start holds up the others' handlers.
const START_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Supervisor {
    pub(super) pipeline: Arc<Pipeline>,
    /// The worker's signals. It serves the deliveries that are fetched one by one.
    pub(super) line: Arc<Line>,
    pub(super) slots: Arc<Semaphore>,
    pub(super) prefetch: u16,
    pub(super) jobs: TaskTracker,
    pub(super) trouble: Trouble,
    /// Keeps the worker's other consumers from crashing before this one has seen its redeliveries.
    starting: Mutex<Option<Hold>>,
    health: HealthSender,
}

impl Supervisor {
    pub(super) fn new(
        consumer: Consumer<Inner>,
        access: Access,
        gate: Gate,
        line: Arc<Line>,
        health: HealthSender,
    ) -> Result<Self, Error> {
        let (service, mut plan) = consumer.into_parts();
        let prefetch = plan
            .check()
            .map_err(|error| error.on_queue(plan.queue.name()))?;
        plan.settings.stuck_limit = usize::from(prefetch / 2);
        let queue = ManagedQueue::new(access, plan.queue, plan.policy)?;
        Ok(Self {
            trouble: Trouble::new(queue.name(), "the broker answers again"),
            starting: Some(gate.barrier.hold()).into(),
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
            health,
        })
    }

    pub(super) fn set(&self, status: Status) {
        self.health.set(self.pipeline.queue.name(), status);
    }

    /// Any redeliveries that were waiting at the start have now been admitted.
    pub(super) fn has_started(&self) {
        lock(&self.starting).take();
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
            let mut narrow = None;
            let result = self.keep_consuming(&mut narrow).await;
            line.shutdown.cancel();
            self.set(Status::Draining);
            if let Some(narrow) = narrow {
                self.end(narrow).await;
            }
            jobs.close();
            jobs.wait().await;
            result
        };
        let beside = async {
            let broken = async {
                pipeline.broken.wait().await;
                line.shutdown.cancel();
            };
            let slow_start = async {
                sleep(START_PATIENCE).await;
                self.has_started();
            };
            let stalls = pipeline.watch_for_stalls(line, Some(self.prefetch.into()), &self.health);
            tokio::join!(pipeline.queue.keep_in_repair(), broken, slow_start, stalls)
        };
        let result = tokio::select! {
            (result, ()) = async { tokio::join!(consuming, pipeline.drain_side_queues(line)) } => result,
            _ = beside => Ok(()),
        };
        pipeline.queue.close().await;
        result.map_err(|error| error.on_queue(pipeline.queue.name()))?;
        pipeline.broken.get().cloned().map_or(Ok(()), Err)
    }

    /// `narrow` is the subscription that lasts through a pause.
    async fn keep_consuming(&self, narrow: &mut Option<Subscription>) -> Result<(), Error> {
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
                self.wait_out(outage, narrow).await;
            }
            let error = match shutdown
                .run_until_cancelled(Box::pin(Session::open(self)))
                .await
            {
                None => return Ok(()),
                Some(Err(error)) if !has_consumed && !error.is_transient() => return Err(error),
                Some(Err(error)) => {
                    self.has_started();
                    self.pipeline.queue.control.renew_after(&error).await;
                    error
                }
                Some(Ok(session)) => {
                    has_consumed = true;
                    self.trouble.over();
                    self.set(Status::Consuming);
                    if let Some(narrow) = narrow.take() {
                        self.end(narrow).await;
                    }
                    let began = Instant::now();
                    let Err(error) = session.run(narrow).await else {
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

    /// Before 4.3, the broker names its timeout when it closes the channel.
    fn learn_consumer_timeout(&self, error: &Error) {
        let millis = error
            .message()
            .split_once("Timeout value used: ")
            .and_then(|(_, rest)| rest.split_once(" ms")?.0.parse().ok());
        if let Some(millis) = millis {
            self.pipeline
                .timeout
                .fit_within(Duration::from_millis(millis));
        }
    }
}
