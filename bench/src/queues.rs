//! Fills, counts and deletes queues.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use lapin::options::QueueDeclareOptions;
use lapin::{BasicProperties, Channel, Connection, Queue};
use tokio::time::{interval, sleep};

use crate::contenders::QUEUE;

const POLL: Duration = Duration::from_millis(5);
const PERSISTENT: u8 = 2;

pub struct Queues {
    _connection: Connection,
    channel: Channel,
}

impl Queues {
    pub async fn connect(url: &str) -> Result<Self> {
        let connection = Connection::connect(url, Default::default()).await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        Ok(Self {
            _connection: connection,
            channel,
        })
    }

    /// Publishes to the work queue as fast as the broker confirms.
    pub async fn fill(&self, bodies: impl Iterator<Item = Vec<u8>>) -> Result<()> {
        let published = stream::iter(bodies).map(|body| self.publish(body));
        published.buffer_unordered(1024).try_collect().await
    }

    pub async fn feed(&self, bodies: impl Iterator<Item = Vec<u8>>, per_second: u32) -> Result<()> {
        let period = Duration::from_secs(1) / per_second;
        let ticks = stream::unfold(interval(period), async |mut ticks| {
            Some((ticks.tick().await, ticks))
        });
        let published = ticks
            .zip(stream::iter(bodies))
            .map(|(_, body)| self.publish(body));
        published.buffer_unordered(1024).try_collect().await
    }

    async fn publish(&self, body: Vec<u8>) -> Result<()> {
        let properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
        let options = Default::default();
        let confirm = self
            .channel
            .basic_publish("".into(), QUEUE.into(), options, &body, properties)
            .await?;
        ensure!(confirm.await?.is_ack(), "the broker refused a message");
        Ok(())
    }

    pub async fn wait_until(&self, queue: &str, done: impl Fn(&Queue) -> bool) -> Result<Queue> {
        let passive = QueueDeclareOptions {
            passive: true,
            ..Default::default()
        };
        loop {
            let found = self
                .channel
                .queue_declare(queue.into(), passive, Default::default())
                .await?;
            if done(&found) {
                return Ok(found);
            }
            sleep(POLL).await;
        }
    }

    pub async fn delete(&self, queue: &str) -> Result<()> {
        let options = Default::default();
        self.channel.queue_delete(queue.into(), options).await?;
        Ok(())
    }
}
