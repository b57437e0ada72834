//! shove, with its pass-through codec. Its queues are classic.

use std::future::pending;
use std::time::Duration;

use anyhow::{Context, Result};
use shove::rabbitmq::{RabbitMqConfig, RabbitMqConsumerGroupConfig};
use shove::{
    BatchConsumerOptions, BatchMessageHandler, Broker, ConsumerGroupConfig, ConsumerOptions,
    MessageHandler, MessageMetadata, Outcome, QueueTopology, RabbitMq, RawBytesCodec, Topic,
    TopologyBuilder, define_topic,
};

use super::{PREFETCH, QUEUE, SideQueues};
use crate::handler::{Handler, Verdict, Work};

// A topic's delays are part of its type.
define_topic!(Slow, Vec<u8>, topology(Work::Fail), codec = RawBytesCodec);
define_topic!(
    Quick,
    Vec<u8>,
    topology(Work::FailOnce),
    codec = RawBytesCodec
);

fn topology(work: Work) -> QueueTopology {
    let builder = TopologyBuilder::new(QUEUE).hold_queue(work.delay());
    builder.dlq().build()
}

struct Adapter(&'static Handler);

impl<T: Topic<Message = Vec<u8>>> MessageHandler<T> for Adapter {
    type Context = ();

    async fn handle(&self, body: Vec<u8>, _: MessageMetadata, (): &()) -> Outcome {
        match self.0.handle(&body) {
            Verdict::Done => Outcome::Ack,
            Verdict::Retry => Outcome::Retry,
            Verdict::Park => Outcome::Reject,
        }
    }
}

impl BatchMessageHandler<Slow> for Adapter {
    type Context = ();

    async fn handle_batch(&self, batch: Vec<(Vec<u8>, MessageMetadata)>, (): &()) -> Outcome {
        for (body, _) in batch {
            self.0.handle(&body);
        }
        Outcome::Ack
    }
}

async fn connect(url: &str) -> Result<Broker<RabbitMq>> {
    Ok(Broker::new(RabbitMqConfig::new(url)).await?)
}

pub async fn declare(url: &str, work: Work) -> Result<SideQueues> {
    let broker = connect(url).await?;
    match work {
        Work::FailOnce => broker.topology().declare::<Quick>().await?,
        _ => broker.topology().declare::<Slow>().await?,
    }
    let topology = topology(work);
    Ok(SideQueues {
        holding: topology.hold_queues()[0].name().into(),
        parked: topology.dlq().context("no dead-letter queue")?.into(),
    })
}

pub async fn consume(url: &str, consumers: Option<u16>, handler: &'static Handler) -> Result<()> {
    let broker = connect(url).await?;
    match handler.work {
        Work::FailOnce => consume_topic::<Quick>(broker, consumers, handler).await,
        _ => consume_topic::<Slow>(broker, consumers, handler).await,
    }
}

async fn consume_topic<T: Topic<Message = Vec<u8>>>(
    broker: Broker<RabbitMq>,
    consumers: Option<u16>,
    handler: &'static Handler,
) -> Result<()> {
    let Some(consumers) = consumers else {
        // A supervisor's defaults are faster than a group's, which take one message at a time.
        let mut supervisor = broker.consumer_supervisor();
        supervisor.register::<T, _>(Adapter(handler), ConsumerOptions::new())?;
        let _ = supervisor
            .run_until_timeout(pending(), Duration::ZERO)
            .await;
        return Ok(());
    };
    let config = RabbitMqConsumerGroupConfig::new(consumers..=consumers)
        .with_prefetch_count(PREFETCH / consumers)
        .with_concurrent_processing(true);
    let mut group = broker.consumer_group();
    group
        .register::<T, _>(ConsumerGroupConfig::new(config), move || Adapter(handler))
        .await?;
    let _ = group.run_until_timeout(pending(), Duration::ZERO).await;
    Ok(())
}

/// Only for successes. A batch's size is also its prefetch.
pub async fn consume_batches(url: &str, handler: &'static Handler) -> Result<()> {
    let options = BatchConsumerOptions::new().with_max_batch_size(PREFETCH.into());
    let broker = connect(url).await?;
    let consumer = broker.batch_consumer();
    Ok(consumer
        .run::<Slow, _>(Adapter(handler), (), options)
        .await?)
}
