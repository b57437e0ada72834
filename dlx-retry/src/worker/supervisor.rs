//! Keeps one consumer consuming, whatever happens to its connection or queue.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use lapin::message::Delivery;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;

use super::aside::Activity;
use super::session::Session;
use super::subscription::Subscription;
use crate::amqp::{Connection, pause_after};
use crate::health::HealthSender;
use crate::managed::{Access, ManagedQueue, Trouble};
use crate::pipeline::{Gate, Hold, Inner, Job, Line, Outage, Pass, Pipeline, Source};
use crate::{Consumer, Error, ErrorKind, Status, lock};

/// A session that ends sooner than this doesn't reset the pause between tries.
const STEADY: Duration = Duration::from_secs(2);
/// The longest that one consumer's start holds up the others' handlers.
pub(super) const START_PATIENCE: Duration = Duration::from_secs(5);

/// A consumer with an aside queue has two, which share its handlers. The one on the work queue then
/// never pauses, and sets aside what arrives during an outage. The other pauses and probes.
pub(super) struct Supervisor {
    /// `WorkQueue` or `AsideQueue`.
    pub(super) source: Source,
    pub(super) pipeline: Arc<Pipeline>,
    /// The worker's signals. It serves the deliveries that are fetched one by one.
    pub(super) line: Arc<Line>,
    slots: Arc<Semaphore>,
    /// See `Pass::for_spare_slot`.
    door: Arc<tokio::sync::Mutex<()>>,
    pub(super) prefetch: u16,
    pub(super) jobs: TaskTracker,
    pub(super) trouble: Trouble,
    /// Keeps the worker's other consumers from crashing before this one has seen its redeliveries.
    starting: Mutex<Option<Hold>>,
    pub(super) activity: Arc<Activity>,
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
            door: Arc::default(),
            source: Source::WorkQueue,
            jobs: TaskTracker::new(),
            activity: Arc::default(),
            line,
            prefetch,
            health,
        })
    }

    pub(super) fn set(&self, status: Status) {
        let queue = self.pipeline.queue.name();
        match self.source {
            Source::WorkQueue => self.health.set(queue, status),
            _ => self.health.set_paused(queue, status == Status::Paused),
        }
    }

    /// The queue that it consumes.
    pub(super) fn queue_name(&self) -> &str {
        let names = &self.pipeline.queue.topology.names;
        match self.source {
            Source::WorkQueue => &names.work,
            _ => &names.aside,
        }
    }

    /// The outage that it pauses for, if it is the one to.
    pub(super) fn outage(&self) -> Option<&Outage> {
        let pauses = self.source == Source::AsideQueue || !self.pipeline.queue.has_aside_queue();
        self.pipeline.outage.as_ref().filter(|_| pauses)
    }

    /// Waits until there is such an outage.
    pub(super) async fn paused(&self) {
        match self.outage() {
            Some(outage) => outage.paused().await,
            None => std::future::pending().await,
        }
    }

    pub(super) fn admit(&self, delivery: Delivery, line: &Arc<Line>) -> (Job, Option<Pass>) {
        let job = self.pipeline.admit(delivery, self.source, line);
        let pass = match self.source {
            Source::WorkQueue => Pass::for_slot(&self.slots, &job),
            // The work queue comes first, since it may drop what has to wait.
            _ => Pass::for_spare_slot(&self.slots, &self.door),
        };
        (job, Some(pass))
    }

    /// Declares or repairs what it needs, and gives the connection to consume on.
    pub(super) async fn prepare(&self) -> Result<Arc<Connection>, Error> {
        let queue = &self.pipeline.queue;
        if self.source == Source::AsideQueue {
            return queue.control.connection().await;
        }
        let connection = queue.ensure().await?;
        if queue.abilities().counts_deliveries {
            return Ok(connection);
        }
        // Such a queue may delete a message at its delivery limit, so a redelivery must be movable
        // at once: on a flapping link, there may never be time to connect first.
        queue.moves.prepare(&queue.topology.names.moves).await;
        Ok(connection)
    }

    /// Any redeliveries that were waiting at the start have now been admitted.
    pub(super) fn has_started(&self) {
        match self.source {
            Source::WorkQueue => drop(lock(&self.starting).take()),
            _ => self.activity.aside_queue_started(),
        }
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
            let (result, ()) = tokio::join!(self.consume(), self.consume_aside_queue());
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

    pub(super) async fn consume(&self) -> Result<(), Error> {
        let mut narrow = None;
        let result = self.keep_consuming(&mut narrow).await;
        self.line.shutdown.cancel();
        self.set(Status::Draining);
        if let Some(narrow) = narrow {
            self.end(narrow).await;
        }
        result
    }

    pub(super) fn for_aside_queue(&self) -> Self {
        Self {
            source: Source::AsideQueue,
            pipeline: self.pipeline.clone(),
            line: self.line.clone(),
            slots: self.slots.clone(),
            door: Arc::default(),
            prefetch: self.prefetch,
            jobs: self.jobs.clone(),
            trouble: Trouble::new(self.queue_name(), "the aside queue can be read again"),
            starting: Mutex::default(),
            activity: self.activity.clone(),
            health: self.health.clone(),
        }
    }

    /// `narrow` is the subscription that lasts through a pause.
    async fn keep_consuming(&self, narrow: &mut Option<Subscription>) -> Result<(), Error> {
        let shutdown = &self.line.shutdown;
        let mut has_consumed = self.source == Source::AsideQueue;
        let mut failures = 0;
        loop {
            if let Some(outage) = self.outage().filter(|outage| outage.is_paused()) {
                self.wait_out(outage, narrow).await;
            }
            if self.source == Source::AsideQueue {
                tokio::select! {
                    biased;
                    () = shutdown.cancelled() => return Ok(()),
                    () = self.activity.until_active(true) => {}
                    () = self.paused() => continue,
                }
            }
            let error = match shutdown
                .run_until_cancelled(Box::pin(Session::open(self)))
                .await
            {
                None => return Ok(()),
                Some(Err(error)) if !has_consumed && !error.is_transient() => return Err(error),
                Some(Err(error)) => {
                    self.has_started();
                    if self.source == Source::AsideQueue && error.kind() == ErrorKind::NotFound {
                        self.pipeline.queue.request_repair();
                    }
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
                    if self.source == Source::WorkQueue {
                        self.activity.work_queue_lost();
                    }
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
