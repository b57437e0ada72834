//! Passes what the broker dead-lettered on to the user's `park_to` exchange, with its original key.

use std::sync::Arc;

use super::driver::Driver;
use super::fetcher::{Fetcher, run_all};
use super::queue::{ManagedQueue, Sign};
use super::side_queues::{Polling, take_own};
use crate::engine::Source;
use crate::format::topology::SideQueue::Forward;
use crate::model::{Counts, Error, ErrorKind};

const BATCH: usize = 64;

/// Runs until the service stops.
pub(super) async fn forward_dead_letters(driver: Arc<Driver>) {
    let queue = &driver.queue;
    let mut polling = Polling::new(queue, "the forward queue can be read again");
    let mut fetcher = Fetcher::new(&driver, &queue.topology.names.forward);
    // RabbitMQ 4.2.6 and 4.3.0 want configure permission to count, and reading works without it.
    let mut may_count = true;
    while !queue.has_given_up(Forward)
        && (driver.stop.run_until_cancelled(polling.next()).await).is_some()
    {
        let forwarded = async {
            match if may_count {
                count(&driver).await
            } else {
                Ok(None)
            } {
                Ok(Some(Counts { ready: 0, .. })) => return Ok(()),
                Err(error) if error.kind() == ErrorKind::Permission => may_count = false,
                counted => drop(counted?),
            }
            while forward_batch(queue, &mut fetcher).await? == BATCH {}
            Ok(())
        };
        polling.note(&forwarded.await);
    }
    fetcher.close().await;
}

/// Also notes its consumers: someone else's that keeps the queue empty shows in no other way.
async fn count(driver: &Driver) -> Result<Option<Counts>, Error> {
    let queue = &driver.queue;
    let counted = queue.counts(&queue.topology.names.forward);
    let counted = driver.stop.run_until_cancelled(counted).await.transpose();
    let Counts { ready, consumers } = match &counted {
        Ok(Some(counts)) => *counts,
        Err(error) if error.kind() == ErrorKind::NotFound => Counts::default(),
        _ => return counted,
    };
    queue.note_sign(Forward, Sign::Counts { ready, consumers });
    counted
}

async fn forward_batch(queue: &ManagedQueue, fetcher: &mut Fetcher<'_>) -> Result<usize, Error> {
    let mut tasks = Vec::new();
    while tasks.len() < BATCH
        && let Some(got) = take_own(queue, fetcher, Forward).await?
    {
        tasks.push(got.into_task(Source::Forward));
    }
    let count = tasks.len();
    run_all(tasks).await;
    Ok(count)
}
