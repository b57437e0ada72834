//! A lapin loop, on a queue that is already there, adopts the layer and keeps everything else.

use dlx_retry::{DeadLetterLayer, Message, Outcome, Policy, Queue};
use dlx_retry_examples::Stage;
use futures_util::StreamExt;
use lapin::options::QueueDeclareOptions;
use lapin::types::FieldTable;
use tower::{Service, ServiceBuilder, ServiceExt};

const QUEUE: &str = "dlx-lapin-loop";

/// It used to take a `Delivery` and ack it. Now its result settles the message.
async fn index(message: Message) -> anyhow::Result<()> {
    let block: u64 = str::from_utf8(message.body())?.parse()?;
    println!("indexed block {block}");
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let stage = Stage::set().await?;
    let channel = &stage.channel;
    let durable = QueueDeclareOptions {
        durable: true,
        ..Default::default()
    };
    channel
        .queue_declare(QUEUE.into(), durable, FieldTable::default())
        .await?;
    stage.publish(QUEUE, "41").await?;
    stage.publish(QUEUE, "forty-two").await?;

    // These two statements are the adoption.
    let policy = Policy::default().backoff("200ms, 1s".parse()?);
    let mut service = ServiceBuilder::new()
        .layer(DeadLetterLayer::declare(&stage.url, Queue::existing(QUEUE), policy).await?)
        .service_fn(index);

    channel.basic_qos(16, Default::default()).await?;
    let mut deliveries = channel
        .basic_consume(
            QUEUE.into(),
            "".into(),
            Default::default(),
            FieldTable::default(),
        )
        .await?;
    while let Some(delivery) = deliveries.next().await {
        let outcome = service.ready().await?.call(delivery?).await?;
        println!("{outcome:?}");
        if matches!(outcome, Outcome::Parked(_)) {
            break;
        }
    }
    anyhow::ensure!(stage.show_parked(QUEUE).await?.data == b"forty-two");
    Ok(())
}
