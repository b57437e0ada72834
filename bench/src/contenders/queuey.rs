//! queuey. Its queues are classic, and every job travels in a JSON envelope.

use anyhow::Result;
use queuey::prelude::*;
use queuey::{Envelope, RabbitMqOptions};

use super::{QUEUE, SideQueues};
use crate::handler::{Handler, Verdict, Work};

/// Priorities slow a classic queue down.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Queues)]
pub enum Tuned {
    #[queue(name = "bench", prefetch = 256, max_priority = 0)]
    Work,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Queues)]
pub enum Stock {
    #[queue(name = "bench")]
    Work,
}

#[derive(Serialize, Deserialize, Job)]
#[job(queue = Tuned::Work, name = "job")]
struct TunedJob(String);

#[derive(Serialize, Deserialize, Job)]
#[job(queue = Stock::Work, name = "job")]
struct StockJob(String);

pub fn envelope(payload: String) -> Vec<u8> {
    let envelope = Envelope::raw(TunedJob::NAME, QUEUE, payload.into());
    serde_json::to_vec(&envelope).expect("an envelope is JSON")
}

pub async fn declare<Q: QueueSet>(url: &str, work: Work) -> Result<SideQueues> {
    let backend = Arc::new(RabbitMqBackend::connect(url).await?);
    Producer::<Q, _>::new(backend.clone()).await?;
    Ok(SideQueues {
        holding: backend.deferred_queue_name(QUEUE, work.delay().as_millis().try_into()?),
        parked: backend.dead_queue_name(QUEUE),
    })
}

pub async fn consume_tuned(url: &str, channels: u16, handler: &'static Handler) -> Result<()> {
    // Each channel has one publish in flight.
    let options = RabbitMqOptions::default().publish_concurrency(channels.into());
    consume(url, options, handler, |job: TunedJob| job.0).await
}

pub async fn consume_stock(url: &str, handler: &'static Handler) -> Result<()> {
    let options = RabbitMqOptions::default();
    consume(url, options, handler, |job: StockJob| job.0).await
}

async fn consume<J: Job>(
    url: &str,
    options: RabbitMqOptions,
    handler: &'static Handler,
    payload: fn(J) -> String,
) -> Result<()> {
    let handle = move |job: J, _: JobContext| async move {
        match handler.handle(payload(job).as_bytes()) {
            Verdict::Done => Ok(()),
            Verdict::Retry => Err(JobError::retryable_msg("failed")),
            Verdict::Park => Err(JobError::fatal_msg("failed")),
        }
    };
    let backend = Arc::new(RabbitMqBackend::with_options(url, options).await?);
    let worker = Worker::<J::Queue, _>::builder(backend)
        .handler(FnHandler::<J, _>::new(handle))
        .retry_override(J::QUEUE, RetryPolicy::fixed(4, handler.work.delay()))
        .build()
        .await?;
    Ok(worker.run().await?)
}
