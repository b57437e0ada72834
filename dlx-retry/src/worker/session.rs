//! One subscription to a queue, from `basic.consume` until it is lost or drained.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use lapin::message::Delivery;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::DropGuard;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tracing::Instrument;

use super::settler::settle_all;
use super::subscription::{Subscription, timed_out};
use super::supervisor::Supervisor;
use crate::amqp::{Connection, short};
use crate::managed::Declarer;
use crate::pipeline::{Batch, Line, Source};
use crate::scheduling::step_aside;
use crate::{Error, ErrorKind, Status};

/// How often the broker is asked whether it still knows of any consumer.
const WATCHDOG: Duration = Duration::from_secs(4);
/// The broker reports no consumers for a quorum queue that takes longer than this to answer.
const BROKERS_PATIENCE: Duration = Duration::from_millis(250);
/// So one such report proves nothing.
const MISSES: u32 = 4;
/// Redeliveries come first, and with none by now the queue has none.
const FIRST_DELIVERIES: Duration = Duration::from_millis(250);
/// How long a shutdown waits for a quorum queue to apply the last acks.
const ACKS_PATIENCE: Duration = Duration::from_secs(10);
/// Past this many acks in flight to a quorum queue, the broker's channel keeps the rest to send
/// later, and drops them if it is closed first.
const BROKERS_ACK_WINDOW: u16 = 32;
/// How many deliveries are dispatched before other tasks get a turn.
const BURST: usize = 256;

/// Dropping it tells its jobs that the channel is lost, and closes that.
pub(super) struct Session<'a> {
    supervisor: &'a Supervisor,
    subscription: Subscription,
    began: Instant,
    /// False if the queue is known to have been empty just before.
    had_messages: bool,
    line: Arc<Line>,
    jobs: TaskTracker,
    /// Set by each delivery, and cleared by the watchdog.
    delivered: Arc<AtomicBool>,
    settler: AbortOnDropHandle<lapin::Result<()>>,
    _lost: DropGuard,
}

impl<'a> Session<'a> {
    pub(super) async fn open(supervisor: &'a Supervisor) -> Result<Self, Error> {
        let queue = &supervisor.pipeline.queue;
        let connection = supervisor.prepare().await?;
        // Handlers wait for the aside queue's redeliveries, so it is worth asking if there are any.
        let had_messages = supervisor.source == Source::WorkQueue || {
            let mut declarer = Declarer::new(connection.clone());
            let found = declarer.find_queue(supervisor.queue_name()).await?;
            found.message_count() > 0
        };
        let began = Instant::now();
        let subscription =
            Subscription::open(connection, supervisor.queue_name(), supervisor.prefetch).await?;
        // From here on, deleting the queue cancels us. Before, it could have been swapped unseen.
        if queue.abilities().ladder && !queue.unchanged_since(Instant::now()).await {
            return Err(Error::new(
                ErrorKind::Unreachable,
                "the queue could not be checked after subscribing",
            ));
        }

        let (settlements, to_settle) = mpsc::unbounded_channel();
        let batch = Batch {
            settlements,
            lost: Default::default(),
        };
        Ok(Self {
            _lost: batch.lost.clone().drop_guard(),
            line: Arc::new(Line {
                give_up: supervisor.line.give_up.clone(),
                batch: Some(batch),
                ..Line::default()
            }),
            settler: AbortOnDropHandle::new(tokio::spawn(settle_all(
                subscription.channel.clone(),
                to_settle,
            ))),
            jobs: TaskTracker::new(),
            delivered: Arc::default(),
            supervisor,
            subscription,
            began,
            had_messages,
        })
    }

    /// `Ok` once it has drained, for a shutdown, a pause or to stand by. For a pause, it first fills `narrow`.
    pub(super) async fn run(mut self, narrow: &mut Option<Subscription>) -> Result<(), Error> {
        let result = self.consume_and_drain(narrow).await;
        // Handlers that outlive their channel are still waited for at shutdown.
        self.jobs.close();
        let jobs = self.jobs.clone();
        self.supervisor.jobs.spawn(async move { jobs.wait().await });
        let consumers_before = result?;

        // The settler ends once it has written what the last job sent.
        let Self {
            supervisor,
            subscription,
            line,
            settler,
            ..
        } = self;
        drop(line);
        let give_up = &supervisor.line.give_up;
        subscription.within_grace(give_up, settler).await;
        if let Some(before) = consumers_before {
            let queue = supervisor.queue_name();
            let applied = acks_applied(&subscription.connection, queue, before);
            let applied = timeout(ACKS_PATIENCE, applied);
            subscription.within_grace(give_up, applied).await;
        }
        let closed = subscription.channel.close(200, short("done"));
        subscription.within_grace(give_up, closed).await;
        Ok(())
    }

    /// Gives the queue's count of consumers before the cancel, if the acks need waiting for.
    async fn consume_and_drain(
        &mut self,
        narrow: &mut Option<Subscription>,
    ) -> Result<Option<u32>, Error> {
        let supervisor = self.supervisor;
        let (connection, delivered) =
            (self.subscription.connection.clone(), self.delivered.clone());
        let reads_aside_queue = supervisor.source == Source::AsideQueue;
        let had_messages = self.had_messages;
        let started = async {
            let may_delete = !supervisor.pipeline.queue.abilities().counts_deliveries;
            if (may_delete || reads_aside_queue) && had_messages {
                sleep(FIRST_DELIVERIES).await;
            }
            supervisor.has_started();
            std::future::pending().await
        };
        let pausing = tokio::select! {
            biased;
            () = supervisor.line.shutdown.cancelled() => false,
            () = supervisor.paused() => true,
            () = supervisor.activity.until_active(false), if reads_aside_queue => false,
            never = started => never,
            ended = self.dispatch_all() => return Err(ended),
            error = connection.lost() => return Err(error),
            Err(error) = watchdog(&connection, supervisor.queue_name(), &delivered) => return Err(error),
        };
        supervisor.has_started();
        if supervisor.line.shutdown.is_cancelled() {
            supervisor.set(Status::Draining);
        } else if pausing {
            supervisor.set(Status::Paused);
            *narrow = Some(supervisor.subscribe_narrowly().await?);
        }

        let mut consumers_before = None;
        if supervisor.prefetch >= BROKERS_ACK_WINDOW {
            let counted = count_consumers(&connection, supervisor.queue_name());
            // With no answer in time, wait until the queue has no consumer at all.
            consumers_before = timeout(BROKERS_PATIENCE, counted).await.unwrap_or(Some(1));
        }

        // Cancel first, or what we hand back would be delivered to us again.
        let give_up = &supervisor.line.give_up;
        let unread = self.subscription.cancel(give_up).await;
        self.line.stop.cancel();
        unread
            .into_iter()
            .for_each(|delivery| self.dispatch(delivery));
        self.jobs.close();
        let pass_on_shutdown = async {
            supervisor.line.shutdown.cancelled().await;
            self.line.shutdown.cancel();
            connection.lost().await
        };
        tokio::select! {
            biased;
            error = pass_on_shutdown => Err(error),
            error = connection.lost() => Err(error),
            () = self.jobs.wait() => Ok(consumers_before),
        }
    }

    /// Runs until the subscription ends, and says why it did.
    async fn dispatch_all(&mut self) -> Error {
        loop {
            for _ in 0..BURST {
                let next = self.subscription.deliveries.next().await;
                let cancelled_at = next.is_none().then(Instant::now);
                match self.subscription.delivered(next).await {
                    Ok(delivery) => self.dispatch(delivery),
                    Err(error) => {
                        if let Some(now) = cancelled_at.filter(|_| error == timed_out()) {
                            let timeout = &self.supervisor.pipeline.timeout;
                            timeout.note_cancel(self.began, now);
                        }
                        return error;
                    }
                }
            }
            // lapin's stream never yields by itself while it has deliveries.
            step_aside().await;
        }
    }

    fn dispatch(&self, delivery: Delivery) {
        let supervisor = self.supervisor;
        if !self.delivered.swap(true, Ordering::Relaxed) {
            if supervisor.source == Source::WorkQueue {
                supervisor
                    .activity
                    .work_queue_delivered(&supervisor.pipeline);
            }
            if !delivery.redelivered {
                supervisor.has_started();
            }
        }
        let pipeline = supervisor.pipeline.clone();
        let (job, pass) = supervisor.admit(delivery, &self.line);
        // A broken service reaches the supervisor through `Pipeline::broken`.
        self.jobs
            .spawn(async move { drop(pipeline.process(&job, pass).await) }.in_current_span());
    }
}

/// A quorum queue counts a cancelled consumer until its last ack is applied. AMQP gives no other
/// sign, so if another worker subscribes meanwhile, this lasts until the caller's deadline.
async fn acks_applied(connection: &Arc<Connection>, queue: &str, consumers_before: u32) {
    while count_consumers(connection, queue)
        .await
        .is_some_and(|now| now >= consumers_before)
    {
        sleep(Duration::from_millis(20)).await;
    }
}

/// Gives `None` if we may not look.
async fn count_consumers(connection: &Arc<Connection>, queue: &str) -> Option<u32> {
    let mut declarer = Declarer::new(connection.clone());
    loop {
        let asked = Instant::now();
        let consumers = declarer.find_queue(queue).await.ok()?.consumer_count();
        if consumers > 0 || asked.elapsed() < BROKERS_PATIENCE {
            return Some(consumers);
        }
    }
}

/// A node that is cut off from its cluster keeps our connection alive and delivers nothing.
async fn watchdog(
    connection: &Arc<Connection>,
    queue: &str,
    delivered: &AtomicBool,
) -> Result<Infallible, Error> {
    let mut declarer = Declarer::new(connection.clone());
    let mut misses = 0;
    while misses < MISSES {
        sleep(WATCHDOG).await;
        if delivered.swap(false, Ordering::Relaxed) {
            misses = 0;
            continue;
        }
        misses = match declarer.find_queue(queue).await {
            Ok(found) if found.consumer_count() > 0 => 0,
            // RabbitMQ 4.2.6 and 4.3.0 want configure permission even to look.
            Err(error) if error.kind() == ErrorKind::Permission => {
                return std::future::pending().await;
            }
            _ => misses + 1,
        };
    }
    connection.cut();
    Err(Error::new(
        ErrorKind::Unreachable,
        format!("{} no longer knows of our consumer", connection.node),
    ))
}
