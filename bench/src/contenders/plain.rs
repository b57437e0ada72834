//! The fastest loops that we could write on lapin alone. They run the handler inline, and have no
//! timeouts, counts or error records, so they show what the broker and lapin allow.

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt};
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicNackOptions, BasicPublishOptions};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{Channel, Connection, Consumer};

use super::{Kind, PREFETCH, QUEUE, ours};
use crate::handler::{Handler, Verdict, Work};

const ACK_ALL: BasicAckOptions = BasicAckOptions { multiple: true };
const NACK_ALL: BasicNackOptions = BasicNackOptions {
    multiple: true,
    requeue: false,
};

pub async fn consume(
    url: &str,
    kind: Kind,
    headers: Option<FieldTable>,
    handler: &Handler,
) -> Result<()> {
    let connection = Connection::connect(url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    channel.basic_qos(PREFETCH, Default::default()).await?;
    let (options, arguments) = Default::default();
    let deliveries = channel
        .basic_consume(QUEUE.into(), "".into(), options, arguments)
        .await?;
    let side = ours::side_queues(handler.work);
    let destination = match (handler.work, kind) {
        (Work::Park, _) => side.parked,
        (Work::Fail, Kind::Classic) => side.holding,
        _ => return settle_all(&channel, deliveries, handler).await,
    };
    move_all(url, &channel, deliveries, handler, &destination, headers).await
}

/// As many, and about as long, as those on a copy that dlx-retry parks.
pub fn parking_headers() -> FieldTable {
    let time = "2026-01-01T00:00:00.000Z";
    let mut headers = FieldTable::default();
    for (name, value) in [
        ("attempts", "1"),
        ("error", "failed"),
        ("first-failure", time),
        ("handler", "dlx_retry_bench::contenders::ours::handle"),
        ("host", "localhost"),
        ("id", "0123456789abcdef"),
        ("last-failure", time),
        ("original-exchange", ""),
        ("original-routing-key", QUEUE),
        ("queue", QUEUE),
        ("reason", "permanent"),
    ] {
        headers.insert(
            format!("dlx-retry-{name}").into(),
            AMQPValue::LongString(value.into()),
        );
    }
    headers
}

/// One frame settles each run of like verdicts, among all the deliveries that have arrived.
async fn settle_all(channel: &Channel, deliveries: Consumer, handler: &Handler) -> Result<()> {
    let mut batches = deliveries.try_ready_chunks(PREFETCH.into());
    while let Some(batch) = batches.try_next().await? {
        let verdicts: Vec<_> = batch
            .into_iter()
            .map(|delivery| (delivery.delivery_tag, handler.handle(&delivery.data)))
            .collect();
        for run in verdicts.chunk_by(|a, b| a.1 == b.1) {
            match run[run.len() - 1] {
                (tag, Verdict::Done) => channel.basic_ack(tag, ACK_ALL).await?,
                (tag, _) => channel.basic_nack(tag, NACK_ALL).await?,
            }
        }
    }
    Ok(())
}

/// Keeps the whole prefetch window in flight, and acks all that is confirmed with one frame.
async fn move_all(
    url: &str,
    channel: &Channel,
    deliveries: Consumer,
    handler: &Handler,
    destination: &str,
    headers: Option<FieldTable>,
) -> Result<()> {
    let connection = Connection::connect(url, Default::default()).await?;
    let copies = connection.create_channel().await?;
    copies.confirm_select(Default::default()).await?;
    let route = [format!("{QUEUE}.move").into(), destination.into()];
    let mut confirmed = deliveries
        .map(|delivery| copy(delivery, &copies, route.clone(), headers.clone(), handler))
        .buffered(PREFETCH.into())
        .try_ready_chunks(PREFETCH.into());
    while let Some(tags) = confirmed.try_next().await.map_err(|error| error.1)? {
        channel.basic_ack(tags[tags.len() - 1], ACK_ALL).await?;
    }
    Ok(())
}

/// Gives the delivery's tag once its copy is confirmed.
async fn copy(
    delivery: lapin::Result<Delivery>,
    copies: &Channel,
    [exchange, key]: [ShortString; 2],
    headers: Option<FieldTable>,
    handler: &Handler,
) -> Result<u64> {
    let delivery = delivery?;
    handler.handle(&delivery.data);
    let properties = match headers {
        Some(headers) => delivery.properties.with_headers(headers),
        None => delivery.properties,
    };
    let mandatory = BasicPublishOptions {
        mandatory: true,
        ..Default::default()
    };
    let confirm = copies.basic_publish(exchange, key, mandatory, &delivery.data, properties);
    ensure!(confirm.await?.await?.is_ack(), "the broker refused a copy");
    Ok(delivery.delivery_tag)
}
