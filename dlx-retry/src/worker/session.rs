//! One subscription to a queue, from `basic.consume` until it is lost or cancelled.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use lapin::message::Delivery;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::DropGuard;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::drain::{BROKERS_PATIENCE, Drain, counts};
use super::settler::Settler;
use super::subscription::{Subscription, timed_out};
use super::supervisor::Supervisor;
use crate::amqp::Connection;
use crate::managed::Declarer;
use crate::pipeline::{Batch, Line, Source};
use crate::scheduling::step_aside;
use crate::{Error, ErrorKind, Status};

/// How often the broker is asked whether it still knows of any consumer.
const WATCHDOG: Duration = Duration::from_secs(4);
/// A quorum queue that is slow to answer is reported to have none, so one such report proves nothing.
const MISSES: u32 = 4;
/// Redeliveries come first, and with none by now the queue has none.
const FIRST_DELIVERIES: Duration = Duration::from_millis(250);
/// With no delivery for this long, one is unlikely to cross a cancel.
const QUIET: Duration = Duration::from_millis(50);
/// How long a cancel waits for that. A standby's queue is never empty, nor its prefetch full.
const QUIET_PATIENCE: Duration = Duration::from_secs(2);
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
    /// The broker numbers a channel's deliveries from one.
    last_tag: u64,
    settler: Settler,
    lost: DropGuard,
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
            lost: batch.lost.clone().drop_guard(),
            line: Arc::new(Line {
                give_up: supervisor.line.give_up.clone(),
                batch: Some(batch),
                ..Line::default()
            }),
            settler: Settler::spawn(subscription.channel.clone(), to_settle),
            last_tag: 0,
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
        let supervisor = self.supervisor;
        let consumed = self.consume(narrow).await;
        let consumers_before = match consumed {
            Ok(()) => self.cancel().await,
            Err(_) => None,
        };
        // Handlers that outlive their channel are still waited for at shutdown.
        self.jobs.close();
        let jobs = self.jobs.clone();
        supervisor.jobs.spawn(async move { jobs.wait().await });
        consumed?;

        let drain = Drain {
            subscription: self.subscription,
            settler: self.settler,
            jobs: self.jobs,
            line: self.line,
            worker_line: supervisor.line.clone(),
            consumers_before,
            lost: self.lost,
        };
        tokio::select! {
            drained = supervisor.jobs.spawn(drain.run().in_current_span()) => drained.unwrap_or(Ok(())),
            // A move can wait for as long as an alarm lasts, and the pause must be able to end before that.
            () = supervisor.pipeline.move_waits.notified(), if narrow.is_some() => Ok(()),
        }
    }

    /// `Ok` once it is time to stop.
    async fn consume(&mut self, narrow: &mut Option<Subscription>) -> Result<(), Error> {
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
        Ok(())
    }

    /// Stops deliveries, and hands back those that haven't started. Gives the queue's count of
    /// consumers before the cancel, if the acks need waiting for.
    async fn cancel(&mut self) -> Option<u32> {
        let supervisor = self.supervisor;
        let (mut unread, mut acks_held) = (Vec::new(), None);
        // A quorum queue takes back a delivery that crosses the cancel, and counts that against
        // its delivery limit. Each ack brings another delivery, so acks wait until after the cancel.
        if supervisor.pipeline.queue.has_aside_queue() {
            let quiet = async {
                let settled = **acks_held.insert(self.settler.hold().await);
                self.line.stop.cancel();
                if supervisor.line.shutdown.is_cancelled() {
                    self.line.shutdown.cancel();
                }
                self.take_all_that_come(settled, &mut unread).await;
            };
            let _ = timeout(QUIET_PATIENCE, quiet).await;
        }

        let mut consumers_before = None;
        if supervisor.prefetch >= BROKERS_ACK_WINDOW {
            let counted = counts(&self.subscription.connection, supervisor.queue_name());
            consumers_before = match timeout(BROKERS_PATIENCE, counted).await {
                Ok(found) => found.map(|found| found.consumer_count()),
                // With no answer in time, wait until the queue has no consumer at all.
                Err(_) => Some(1),
            };
        }

        // Cancel first, or what we requeue would be delivered to us again.
        unread.extend(self.subscription.cancel(&supervisor.line.give_up).await);
        drop(acks_held);
        self.line.stop.cancel();
        for delivery in unread {
            self.dispatch(delivery);
        }
        consumers_before
    }

    /// Returns once the prefetch is full, or the queue is empty and has been silent for a moment.
    async fn take_all_that_come(&mut self, settled: u64, unread: &mut Vec<Delivery>) {
        let (supervisor, subscription) = (self.supervisor, &mut self.subscription);
        while self.last_tag < settled + u64::from(supervisor.prefetch) {
            match timeout(QUIET, subscription.deliveries.next()).await {
                Ok(Some(Ok(delivery))) => {
                    self.last_tag = delivery.delivery_tag;
                    unread.push(delivery);
                }
                Ok(_) => return,
                Err(_) => {
                    let found = counts(&subscription.connection, supervisor.queue_name()).await;
                    if found.is_none_or(|found| found.message_count() == 0) {
                        return;
                    }
                }
            }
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

    fn dispatch(&mut self, delivery: Delivery) {
        self.last_tag = delivery.delivery_tag;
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
