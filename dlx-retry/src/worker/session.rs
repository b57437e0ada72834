//! One subscription to the work queue, from `basic.consume` until it is lost or drained.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use lapin::Channel;
use lapin::message::Delivery;
use lapin::types::FieldTable;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::DropGuard;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tracing::Instrument;

use super::settler::settle_all;
use super::supervisor::Supervisor;
use crate::amqp::{Connection, short};
use crate::managed::Declarer;
use crate::pipeline::{Batch, Line, Pass, Source};
use crate::scheduling::step_aside;
use crate::{Error, ErrorKind, Status};

/// How often the broker is asked whether it still knows of any consumer.
const WATCHDOG: Duration = Duration::from_secs(4);
/// A quorum queue also says "none" when it takes over 250 ms to answer.
const MISSES: u32 = 4;
/// How long a shutdown waits for each of the broker's replies.
const GOODBYE: Duration = Duration::from_secs(1);
/// Past this many acks in flight to a quorum queue, the broker's channel keeps the rest to send
/// later, and drops them if it is closed first.
const BROKERS_ACK_WINDOW: u16 = 32;
/// How many deliveries are dispatched before other tasks get a turn.
const BURST: usize = 256;

/// Dropping it tells its jobs that the channel is lost, and closes that.
pub(super) struct Session<'a> {
    supervisor: &'a Supervisor,
    connection: Arc<Connection>,
    channel: Channel,
    deliveries: lapin::Consumer,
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
        let connection = queue.ensure().await?;
        // Such a queue may delete a message at its delivery limit, so a redelivery must be movable
        // at once: on a flapping link, there may never be time to connect first.
        if !queue.abilities().counts_deliveries {
            queue.moves.prepare(&queue.topology.names.moves).await;
        }
        let channel = connection.channel().await?;
        let subscribed = connection.request(async {
            channel
                .basic_qos(supervisor.prefetch, Default::default())
                .await?;
            channel
                .basic_consume(
                    short(queue.name()),
                    short(""),
                    Default::default(),
                    FieldTable::default(),
                )
                .await
        });
        let deliveries = subscribed
            .await
            .map_err(|error| error.context("cannot consume"))?;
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
            settler: AbortOnDropHandle::new(tokio::spawn(settle_all(channel.clone(), to_settle))),
            jobs: TaskTracker::new(),
            delivered: Arc::default(),
            supervisor,
            connection,
            channel,
            deliveries,
        })
    }

    /// `Ok` once it has drained, for a shutdown or a pause.
    pub(super) async fn run(mut self) -> Result<(), Error> {
        let result = self.consume_and_drain().await;
        // Handlers that outlive their channel are still waited for at shutdown.
        self.jobs.close();
        let jobs = self.jobs.clone();
        self.supervisor.jobs.spawn(async move { jobs.wait().await });
        result?;

        // The settler ends once it has written what the last job sent.
        let Self {
            supervisor,
            connection,
            line,
            settler,
            channel,
            ..
        } = self;
        drop(line);
        let _ = timeout(GOODBYE, settler).await;
        if supervisor.prefetch >= BROKERS_ACK_WINDOW {
            let _ = timeout(
                GOODBYE,
                acks_applied(connection, supervisor.pipeline.queue.name()),
            )
            .await;
        }
        let _ = timeout(GOODBYE, channel.close(200, short("done"))).await;
        Ok(())
    }

    async fn consume_and_drain(&mut self) -> Result<(), Error> {
        let supervisor = self.supervisor;
        let (connection, delivered) = (self.connection.clone(), self.delivered.clone());
        let paused = async {
            match &supervisor.pipeline.outage {
                Some(outage) => outage.paused().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            () = supervisor.line.shutdown.cancelled() => {}
            () = paused => {}
            ended = self.dispatch_all() => return Err(ended),
            error = connection.lost() => return Err(error),
            Err(error) = watchdog(&connection, supervisor.pipeline.queue.name(), &delivered) => return Err(error),
        }
        let shutting_down = supervisor.line.shutdown.is_cancelled();
        supervisor.set(if shutting_down {
            Status::Draining
        } else {
            Status::Paused
        });

        // Cancel first, or what we hand back would be delivered to us again.
        let _ = timeout(
            GOODBYE,
            self.channel
                .basic_cancel(self.deliveries.tag(), Default::default()),
        )
        .await;
        self.line.stop.cancel();
        let _ = timeout(GOODBYE, self.dispatch_all()).await;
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
            () = self.jobs.wait() => Ok(()),
        }
    }

    /// Runs until the subscription ends, and says why it did.
    async fn dispatch_all(&mut self) -> Error {
        loop {
            for _ in 0..BURST {
                match self.deliveries.next().await {
                    Some(Ok(delivery)) => self.dispatch(delivery),
                    Some(Err(error)) => return Error::amqp(&error),
                    None => {
                        return Error::new(
                            ErrorKind::NotFound,
                            "the broker cancelled the consumer; the queue may have been deleted",
                        );
                    }
                }
            }
            // lapin's stream never yields by itself while it has deliveries.
            step_aside().await;
        }
    }

    fn dispatch(&self, delivery: Delivery) {
        self.delivered.store(true, Ordering::Relaxed);
        let pipeline = self.supervisor.pipeline.clone();
        let job = pipeline.admit(delivery, Source::WorkQueue, &self.line);
        let pass = Some(Pass::for_slot(&self.supervisor.slots, &job));
        // A broken service reaches the supervisor through `Pipeline::broken`.
        self.jobs
            .spawn(async move { drop(pipeline.process(job, pass).await) }.in_current_span());
    }
}

/// A quorum queue counts a cancelled consumer until its last ack is applied. AMQP gives no other
/// sign, so while other workers consume, this lasts until the caller's deadline.
async fn acks_applied(connection: Arc<Connection>, queue: &str) {
    let mut declarer = Declarer::new(connection);
    while !declarer
        .find_queue(queue)
        .await
        .is_ok_and(|found| found.consumer_count() == 0)
    {
        sleep(Duration::from_millis(20)).await;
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
