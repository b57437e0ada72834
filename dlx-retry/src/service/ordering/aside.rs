//! During a turn, consumes the aside queue, where delayed messages fall due if the work queue
//! might drop them. Each joins its key's line from there, behind what the work queue had by then.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::engine::{Job, Source};
use crate::model::{Error, ErrorKind};
use crate::service::driver::Driver;
use crate::service::side_queues::Polling;
use crate::service::task::Task;
use crate::service::{AckSink, Acker};
use crate::support::now;
use crate::transport::{Channel, Connection, Consume, true_counts};

/// Between looks at a backlog, and ample for a delivery that is on its way to arrive.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
const COUNT_TRIES: u32 = 5;

/// It has a channel of its own, so that trouble with this queue doesn't end the turn.
/// Dropping it gives back all that it holds.
pub(super) struct AsideReader<'a> {
    driver: &'a Arc<Driver>,
    connection: &'a Arc<Connection>,
    subscribed: Option<(AckSink, Channel)>,
}

impl<'a> AsideReader<'a> {
    pub(super) fn new(driver: &'a Arc<Driver>, connection: &'a Arc<Connection>) -> Self {
        Self {
            driver,
            connection,
            subscribed: None,
        }
    }

    pub(super) async fn read(&mut self) -> Infallible {
        let driver = self.driver;
        driver.queue.aside_queue_found().await;
        let mut polling = Polling::new(&driver.queue, "the aside queue can be read again");
        loop {
            // Those come first, since a crash could make the work queue delete them.
            driver.await_moves_of_redeliveries().await;
            let ended = self.dispatch_all(&mut polling).await;
            self.subscribed = None;
            polling.note(&ended);
            polling.after(Duration::ZERO).await;
        }
    }

    /// For a shutdown, once every delivery has ended.
    pub(super) async fn close(&mut self) {
        if let Some((sink, channel)) = &mut self.subscribed {
            self.driver.close_once_written(sink, channel).await;
        }
    }

    async fn dispatch_all(&mut self, polling: &mut Polling<'_>) -> Result<Infallible, Error> {
        let (driver, channel) = (self.driver, self.connection.channel().await?);
        let queue = &driver.queue.topology.names.aside;
        let consume = Consume {
            queue,
            prefetch: driver.settings.prefetch() as u16,
            ..Consume::default()
        };
        let mut deliveries = channel.consume(consume).await?;
        polling.note(&Ok(()));
        let (sink, scope) = AckSink::new(channel.clone(), driver.stop.child_token());
        sink.release();
        self.subscribed = Some((sink, channel));
        // How many of the next deliveries have no earlier message left in the work queue.
        let (mut cleared, mut arrived) = (0, VecDeque::new());
        loop {
            let cancelled = || Error::new(ErrorKind::Refused, "the broker cancelled the consumer");
            let delivery = match arrived.pop_front() {
                Some(delivery) => delivery,
                None => deliveries.next().await.ok_or_else(cancelled)??,
            };
            if cleared == 0 {
                arrived.extend(std::iter::from_fn(|| deliveries.try_next()??.ok()));
                cleared = 1 + arrived.len() + ready_in(driver, queue).await?;
                await_backlog(driver).await?;
            }
            cleared -= 1;
            let (acker, job) = (
                Acker::Batched(scope.clone()),
                Job::new(Source::AsideQueue, now()),
            );
            driver.spawn(Task::new(driver, delivery, acker, job).start(None));
        }
    }
}

/// Waits until the messages that are in the work queue now have joined their lines.
async fn await_backlog(driver: &Driver) -> Result<(), Error> {
    let ordering = driver.ordering.as_ref().expect("the consumer is ordered");
    // While all handlers are busy, a user's loop keeps its deliveries back.
    let is_busy = || driver.engine.read(|it| it.scheduler.waiting() > 0);
    let backlog = ready_in(driver, driver.queue.name()).await?;
    let all_taken = ordering.taken() + (backlog + driver.settings.prefetch()) as u64;
    let mut is_clear = backlog == 0 && !is_busy();
    while !is_clear && ordering.taken() < all_taken {
        is_clear = ready_in(driver, driver.queue.name()).await? == 0 && !is_busy();
        sleep(LOOK_INTERVAL).await;
    }
    Ok(())
}

async fn ready_in(driver: &Driver, queue: &str) -> Result<usize, Error> {
    let counts = true_counts(COUNT_TRIES, || driver.queue.counts(queue)).await?;
    Ok(counts.ready as usize)
}
