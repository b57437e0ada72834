//! Brings back what waits in the ordered queue once `ordered_by` has been taken off a consumer.

use std::sync::Arc;

use crate::engine::Source;
use crate::model::{Error, ErrorKind};
use crate::service::driver::Driver;
use crate::service::fetcher::{Fetcher, run_all};
use crate::service::side_queues::Polling;

/// How many are moved together.
const AT_ONCE: usize = 64;

/// Runs until the service stops, or that queue is deleted.
pub(in crate::service) async fn empty_earlier_ordered_queue(driver: Arc<Driver>) {
    let found = driver.queue.earlier_ordered_queue_found();
    driver.stop.run_until_cancelled(found).await;
    let mut polling = Polling::new(&driver.queue, "the ordered queue can be read again");
    let mut fetcher = Fetcher::new(&driver, &driver.queue.topology.names.ordered);
    while (driver.stop.run_until_cancelled(polling.next()).await).is_some() {
        match Box::pin(bring_back(&driver, &mut fetcher)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return,
            looked => polling.note(&looked),
        }
    }
}

async fn bring_back(driver: &Driver, fetcher: &mut Fetcher<'_>) -> Result<(), Error> {
    let found = fetcher.counts().await?;
    // A worker that still has the turn is its consumer.
    let mut has_more = found.consumers == 0 && found.ready > 0;
    while has_more {
        let source = match driver.queue.has_aside_queue() {
            true => Source::TakenBack,
            false => Source::Returning,
        };
        let mut moves = Vec::new();
        while moves.len() < AT_ONCE
            && let Some(got) = fetcher.get().await?
        {
            moves.push(got.into_task(source));
        }
        has_more = moves.len() == AT_ONCE;
        run_all(moves).await;
    }
    Ok(())
}
