//! A plain lapin client, which shares no code with the library under test.

use std::time::Duration;

use anyhow::Result;
use lapin::options::{BasicPublishOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Confirmation, Connection, ConnectionProperties};
use tokio::time::timeout;

const DEADLINE: Duration = Duration::from_secs(10);
const PERSISTENT: u8 = 2;

/// One connection to one node.
pub struct Client {
    /// In confirm mode.
    pub channel: Channel,
    _connection: Connection,
}

impl Client {
    /// Connects to the node on this loopback port.
    pub async fn connect(port: u16) -> Result<Self> {
        let url = format!("amqp://guest:guest@127.0.0.1:{port}/%2f");
        let open = async {
            let _connection = Connection::connect(&url, ConnectionProperties::default()).await?;
            let channel = _connection.create_channel().await?;
            channel.confirm_select(Default::default()).await?;
            Ok(Self {
                channel,
                _connection,
            })
        };
        timeout(DEADLINE, open).await?
    }

    /// Declares a quorum queue with no other argument. Its leader is this client's node.
    pub async fn declare_plain_quorum(&self, queue: &str) -> Result<()> {
        let mut arguments = FieldTable::default();
        arguments.insert(
            "x-queue-type".into(),
            AMQPValue::LongString("quorum".into()),
        );
        self.channel
            .queue_declare(queue.into(), QueueDeclareOptions::durable(), arguments)
            .await?;
        Ok(())
    }

    /// How many consumers the queue has.
    pub async fn consumers(&self, queue: &str) -> Result<u32> {
        Ok(self.find(queue).await?.consumer_count())
    }

    /// How many of its messages nobody holds.
    pub async fn ready(&self, queue: &str) -> Result<u32> {
        Ok(self.find(queue).await?.message_count())
    }

    async fn find(&self, queue: &str) -> Result<lapin::Queue> {
        let options = QueueDeclareOptions::default().passive();
        let found = self
            .channel
            .queue_declare(queue.into(), options, FieldTable::default());
        Ok(timeout(DEADLINE, found).await??)
    }

    /// Publishes persistent messages. `Ok` means that the queue has them all; after an error it
    /// may have any of them.
    pub async fn publish(&self, queue: &str, bodies: &[Vec<u8>]) -> Result<()> {
        let options = BasicPublishOptions {
            mandatory: true,
            ..Default::default()
        };
        let properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
        let send = async {
            let mut confirms = Vec::new();
            for body in bodies {
                let sent = self.channel.basic_publish(
                    "".into(),
                    queue.into(),
                    options,
                    body,
                    properties.clone(),
                );
                confirms.push(sent.await?);
            }
            for confirm in confirms {
                // lapin may pin a return on the wrong publish, so one return fails them all.
                let taken = matches!(confirm.await?, Confirmation::Ack(None));
                anyhow::ensure!(taken, "the broker refused or returned a message");
            }
            Ok(())
        };
        timeout(DEADLINE, send).await?
    }
}
