//! What the examples share: a broker, and a plain AMQP client to publish with.

use std::time::Duration;

use anyhow::Context;
use dlx_retry::Worker;
use dlx_retry::testing::Broker;
use lapin::message::Delivery;
use lapin::options::BasicGetOptions;
use lapin::{BasicProperties, Channel, Connection};

/// The broker at `AMQP_ADDR`, or else a throwaway one.
pub struct Stage {
    /// The broker's URL.
    pub url: String,
    /// A channel of a plain lapin client.
    pub channel: Channel,
    _throwaway: Option<Broker>,
}

impl Stage {
    /// Finds or starts the broker.
    pub async fn set() -> anyhow::Result<Self> {
        let (url, throwaway) = match std::env::var("AMQP_ADDR")
            .ok()
            .filter(|url| !url.trim().is_empty())
        {
            Some(url) => (url, None),
            None => {
                println!("AMQP_ADDR is not set, so starting a throwaway RabbitMQ...");
                let broker = Broker::start().await?;
                println!("Started {broker}\n");
                (broker.url().into(), Some(broker))
            }
        };
        let mut uri: lapin::uri::AMQPUri = url
            .parse()
            .map_err(anyhow::Error::msg)
            .context("AMQP_ADDR is not an AMQP URL")?;
        // The library reads `amqp://host/` as the default vhost, and lapin doesn't.
        if uri.vhost.is_empty() {
            uri.vhost = "/".into();
        }
        let connection = Connection::connect_uri(uri, Default::default())
            .await
            .context("cannot connect to the broker")?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        Ok(Self {
            url,
            channel,
            _throwaway: throwaway,
        })
    }

    /// Runs the worker for as long as `script` takes. A real service calls `worker.run()`.
    pub async fn run(
        &self,
        worker: Worker,
        script: impl Future<Output = anyhow::Result<()>>,
    ) -> anyhow::Result<()> {
        let health = worker.health();
        let mut result = Ok(());
        let scripted = async {
            if health.ready().await {
                let in_time = tokio::time::timeout(Duration::from_secs(45), script).await;
                result = in_time.context("the example took too long").flatten();
            }
        };
        worker.run_until(scripted).await?;
        result
    }

    /// Publishes straight to a queue.
    pub async fn publish(&self, queue: &str, body: impl AsRef<[u8]>) -> anyhow::Result<()> {
        self.publish_to("", queue, body).await
    }

    /// Publishes to an exchange.
    pub async fn publish_to(
        &self,
        exchange: &str,
        routing_key: &str,
        body: impl AsRef<[u8]>,
    ) -> anyhow::Result<()> {
        let properties = BasicProperties::default().with_delivery_mode(2);
        let sent = self.channel.basic_publish(
            exchange.into(),
            routing_key.into(),
            Default::default(),
            body.as_ref(),
            properties,
        );
        anyhow::ensure!(
            sent.await?.await?.is_ack(),
            "the broker refused the message"
        );
        Ok(())
    }

    /// Waits for a message in the queue's parking lot, takes it out, and prints it.
    pub async fn show_parked(&self, queue: &str) -> anyhow::Result<Delivery> {
        let parking_lot = format!("{queue}.parked");
        let parked = loop {
            match self
                .channel
                .basic_get(
                    parking_lot.as_str().into(),
                    BasicGetOptions { no_ack: true },
                )
                .await?
            {
                Some(got) => break got.delivery,
                None => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        };
        println!("\nIn {parking_lot}:");
        println!(
            "  {:<20}{}",
            "body",
            parked.data.escape_ascii().to_string().replace("\\\"", "\"")
        );
        let headers = parked.properties.headers().clone().unwrap_or_default();
        for name in [
            "dlx-retry-reason",
            "dlx-retry-kind",
            "dlx-retry-error",
            "dlx-retry-attempts",
        ] {
            let Some(value) = headers.inner().get(name) else {
                continue;
            };
            let text = value.as_long_string().map(ToString::to_string);
            println!(
                "  {name:<20}{}",
                text.or(value.as_long_long_int().map(|number| number.to_string()))
                    .unwrap_or_default()
            );
        }
        Ok(parked)
    }
}
