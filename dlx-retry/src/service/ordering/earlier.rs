//! Brings back what waits in the ordered queue once `ordered_by` has been taken off a consumer.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::marker::is_marker;
use crate::engine::{Job, Settlement, Source};
use crate::model::{Error, ErrorKind};
use crate::service::acker::Acker;
use crate::service::driver::Driver;
use crate::service::fetcher::run_all;
use crate::service::side_queues::Polling;
use crate::service::task::Task;
use crate::support::now;
use crate::transport::Consume;

/// How many are moved together.
const AT_ONCE: u16 = 64;
/// With no delivery for this long, the queue is taken for empty until the next look.
const QUIET: Duration = Duration::from_millis(250);

/// Runs until the service stops, or that queue is deleted.
pub(in crate::service) async fn empty_earlier_ordered_queue(driver: Arc<Driver>) {
    let found = driver.queue.earlier_ordered_queue_found();
    driver.stop.run_until_cancelled(found).await;
    let mut polling = Polling::new(&driver.queue, "the ordered queue can be read again");
    while (driver.stop.run_until_cancelled(polling.next()).await).is_some() {
        match Box::pin(bring_back(&driver)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return,
            looked => polling.note(&looked),
        }
    }
}

/// A queue with a single active consumer can only be consumed, and not fetched from.
async fn bring_back(driver: &Arc<Driver>) -> Result<(), Error> {
    let queue = &driver.queue.topology.names.ordered;
    let subscribed = async {
        let found = driver.queue.counts(queue).await?;
        // A worker that still has the turn is its consumer.
        if found.consumers > 0 || found.ready == 0 {
            return Ok(None);
        }
        let channel = driver.queue.control.connection().await?.channel().await?;
        let consume = Consume {
            queue,
            prefetch: AT_ONCE,
            ..Consume::default()
        };
        Ok::<_, Error>(Some((channel.consume(consume).await?, channel)))
    };
    let subscribed = driver.stop.run_until_cancelled(subscribed).await;
    let Some((mut deliveries, channel)) = subscribed.transpose()?.flatten() else {
        return Ok(());
    };
    let source = match driver.queue.has_aside_queue() {
        true => Source::TakenBack,
        false => Source::Returning,
    };
    while !driver.stop.is_cancelled()
        && let Ok(Some(first)) = timeout(QUIET, deliveries.next()).await
    {
        let arrived = std::iter::from_fn(|| deliveries.try_next()??.ok());
        let mut moves = Vec::new();
        for delivery in Vec::from_iter([first?].into_iter().chain(arrived)) {
            if is_marker(&delivery) {
                channel.settle(delivery.tag, Settlement::Ack, false).await?;
                continue;
            }
            let acker = Acker::single(channel.clone());
            moves.push(Task::new(driver, delivery, acker, Job::new(source, now())));
        }
        run_all(moves).await;
    }
    driver.close_after_acks(&channel, queue).await;
    Ok(())
}
