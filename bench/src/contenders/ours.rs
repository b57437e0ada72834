//! dlx-retry, through its attribute and its worker.

use anyhow::Result;
use dlx_retry::{DeadLetterLayer, Failure, Message, Policy, Queue, State, Worker, dead_letter};

use super::{Kind, QUEUE, SideQueues};
use crate::handler::{Handler, Verdict, Work};

#[dead_letter(retries = 3, backoff = "1h")]
async fn handle(message: Message, State(handler): State<&'static Handler>) -> Result<(), Failure> {
    match handler.handle(message.body()) {
        Verdict::Done => Ok(()),
        Verdict::Retry => Err(Failure::retry("failed")),
        Verdict::Park => Err(Failure::permanent("failed")),
    }
}

fn queue(kind: Kind) -> Queue {
    match kind {
        Kind::Quorum => Queue::new(QUEUE),
        Kind::Classic => Queue::new(QUEUE).classic(),
    }
}

fn delay(work: Work) -> &'static str {
    if work == Work::FailOnce { "1s" } else { "1h" }
}

fn policy(work: Work) -> Result<Policy> {
    Ok(handle::policy().backoff(delay(work).parse()?))
}

pub fn side_queues(work: Work) -> SideQueues {
    SideQueues {
        holding: format!("{QUEUE}.retry.1.{}", delay(work)),
        parked: format!("{QUEUE}.parked"),
    }
}

pub async fn declare(url: &str, kind: Kind, work: Work) -> Result<SideQueues> {
    drop(DeadLetterLayer::declare(url, queue(kind), policy(work)?).await?);
    Ok(side_queues(work))
}

pub async fn consume(
    url: &str,
    kind: Kind,
    prefetch: Option<u16>,
    handler: &'static Handler,
) -> Result<()> {
    let mut consumer = handle::on(queue(kind))
        .policy(policy(handler.work)?)
        .state(handler);
    if let Some(prefetch) = prefetch {
        consumer = consumer.concurrency(prefetch.into());
    }
    Ok(Worker::new(url).consume(consumer).run().await?)
}
