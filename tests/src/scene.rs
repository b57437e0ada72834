//! One test's work queue on a real broker, seen through a plain AMQP client.

use std::time::Duration;

use dlx_retry::testing::{Broker, unique_name};
use dlx_retry::{Consumer, Error, Health, Message, Policy, Queue, Worker};
use futures_util::future::join_all;
use lapin::message::Delivery;
use lapin::options::{BasicGetOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, ExchangeKind};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tower::{BoxError, Service};

use crate::hosts::{Host, start_draining_loop};
use crate::logs;
use crate::wait::{until, until_true, within};

/// A work queue with a name of its own.
pub struct Scene {
    /// The broker that it is on.
    pub broker: Broker,
    /// The work queue's name.
    pub queue: String,
    /// For declaring, getting and deleting.
    pub channel: Channel,
    connection: Connection,
    /// On a connection of its own, which an alarm may block.
    publisher: Channel,
}

impl Scene {
    /// On the shared broker.
    pub async fn new() -> Self {
        Self::on(Broker::shared().await.unwrap()).await
    }

    /// On this broker.
    pub async fn on(broker: Broker) -> Self {
        logs::install();
        let connect = || Connection::connect(broker.url(), Default::default());
        let connection = connect().await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        let publisher = connect().await.unwrap().create_channel().await.unwrap();
        publisher.confirm_select(Default::default()).await.unwrap();
        Self {
            broker,
            queue: unique_name("q"),
            channel,
            connection,
            publisher,
        }
    }

    /// The work queue's name, a dot and `suffix`.
    pub fn name(&self, suffix: &str) -> String {
        format!("{}.{suffix}", self.queue)
    }

    /// Whether retries can go by nack on this broker.
    pub fn has_ladder(&self) -> bool {
        self.broker_is_at_least([3, 13, 3])
    }

    /// Compares the broker's version.
    pub fn broker_is_at_least(&self, version: [u32; 3]) -> bool {
        self.broker
            .version()
            .split('.')
            .map(|number| number.parse().unwrap_or(0))
            .ge(version)
    }

    /// Runs a consumer, and waits until it consumes.
    pub async fn start<S>(&self, consumer: Consumer<S>) -> Running
    where
        S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
    {
        Running::ready(self.worker().consume(consumer)).await
    }

    /// As [`start`](Self::start), in a worker or as a service in a lapin loop.
    pub async fn start_in<S>(&self, host: Host, consumer: Consumer<S>) -> Running
    where
        S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
    {
        match host {
            Host::Worker => self.start(consumer).await,
            Host::Layer => Running::service(self.broker.url(), consumer).await,
        }
    }

    /// A worker for this broker.
    pub fn worker(&self) -> Worker {
        Worker::new(self.broker.url())
    }

    /// Publishes to the work queue, with no properties.
    pub async fn publish(&self, body: &str) {
        self.publish_with(body, BasicProperties::default()).await;
    }

    /// Publishes to the work queue.
    pub async fn publish_with(&self, body: &str, properties: BasicProperties) {
        self.publish_to("", &self.queue, body.as_bytes(), properties)
            .await;
    }

    /// Publishes `PREFIX 0`, `PREFIX 1` and so on, and gives those bodies.
    pub async fn publish_many(&self, prefix: &str, count: usize) -> Vec<String> {
        let bodies: Vec<_> = (0..count)
            .map(|number| format!("{prefix} {number}"))
            .collect();
        let mut confirms = Vec::new();
        for body in &bodies {
            confirms.push(
                self.send("", &self.queue, body.as_bytes(), BasicProperties::default())
                    .await,
            );
        }
        assert!(
            join_all(confirms)
                .await
                .into_iter()
                .all(|confirm| confirm.unwrap().is_ack())
        );
        bodies
    }

    /// Publishes, and waits for the confirm.
    pub async fn publish_to(
        &self,
        exchange: &str,
        key: &str,
        body: &[u8],
        properties: BasicProperties,
    ) {
        assert!(self.try_publish_to(exchange, key, body, properties).await);
    }

    /// Gives whether the broker took it.
    pub async fn try_publish_to(
        &self,
        exchange: &str,
        key: &str,
        body: &[u8],
        properties: BasicProperties,
    ) -> bool {
        within(
            "a confirm",
            self.send(exchange, key, body, properties).await,
        )
        .await
        .unwrap()
        .is_ack()
    }

    async fn send(
        &self,
        exchange: &str,
        key: &str,
        body: &[u8],
        properties: BasicProperties,
    ) -> lapin::PublisherConfirm {
        self.publisher
            .basic_publish(
                exchange.into(),
                key.into(),
                Default::default(),
                body,
                properties,
            )
            .await
            .unwrap()
    }

    /// Declares a durable queue.
    pub async fn declare(&self, queue: &str, arguments: FieldTable) {
        let options = QueueDeclareOptions {
            durable: true,
            ..Default::default()
        };
        self.channel
            .queue_declare(queue.into(), options, arguments)
            .await
            .unwrap();
    }

    /// Declares the work queue as someone else would, with this type and these arguments.
    pub async fn adopted<'a>(
        &self,
        kind: &str,
        arguments: impl IntoIterator<Item = (&'a str, AMQPValue)>,
    ) -> Queue {
        let arguments = arguments.into_iter().chain([("x-queue-type", text(kind))]);
        self.declare(&self.queue, table(arguments)).await;
        Queue::existing(&self.queue)
    }

    /// Declares a durable exchange.
    pub async fn declare_exchange(&self, exchange: &str, kind: ExchangeKind) {
        let options = ExchangeDeclareOptions {
            durable: true,
            ..Default::default()
        };
        self.channel
            .exchange_declare(exchange.into(), kind, options, FieldTable::default())
            .await
            .unwrap();
    }

    /// Declares the queue `name(suffix)`, binds it, and gives its name.
    pub async fn listener(&self, suffix: &str, exchange: &str, key: &str) -> String {
        let queue = self.name(suffix);
        self.declare(&queue, FieldTable::default()).await;
        if !exchange.is_empty() {
            let bound = self.channel.queue_bind(
                queue.as_str().into(),
                exchange.into(),
                key.into(),
                Default::default(),
                FieldTable::default(),
            );
            bound.await.unwrap();
        }
        queue
    }

    /// Deletes a queue and its messages.
    pub async fn delete_queue(&self, queue: &str) {
        self.channel
            .queue_delete(queue.into(), Default::default())
            .await
            .unwrap();
    }

    /// The queue's counts, or `None` if it doesn't exist.
    pub async fn inspect(&self, queue: &str) -> Option<lapin::Queue> {
        let channel = self.connection.create_channel().await.unwrap();
        let options = QueueDeclareOptions {
            passive: true,
            ..Default::default()
        };
        channel
            .queue_declare(queue.into(), options, FieldTable::default())
            .await
            .ok()
    }

    /// How many messages are ready in the queue.
    pub async fn depth(&self, queue: &str) -> u32 {
        self.inspect(queue)
            .await
            .unwrap_or_else(|| panic!("no queue {queue}"))
            .message_count()
    }

    /// Waits until exactly this many are.
    pub async fn reach_depth(&self, queue: &str, depth: u32) {
        let reached = || async {
            self.inspect(queue)
                .await
                .filter(|found| found.message_count() == depth)
        };
        until(&format!("{depth} messages in {queue}"), reached).await;
    }

    /// Waits for a message, and removes it.
    pub async fn take(&self, queue: &str) -> Delivery {
        let get = || async {
            self.channel
                .basic_get(queue.into(), BasicGetOptions { no_ack: true })
                .await
                .unwrap()
        };
        until(&format!("a message in {queue}"), get).await.delivery
    }

    /// Takes the first messages of a queue and closes the channel, as a worker that is killed does.
    pub async fn interrupt(&self, queue: &str, count: usize) {
        let channel = self.connection.create_channel().await.unwrap();
        for _ in 0..count {
            let get = || async {
                let got = channel.basic_get(queue.into(), Default::default());
                got.await.unwrap()
            };
            until(&format!("a message in {queue}"), get).await;
        }
        channel.close(200, "done".into()).await.unwrap();
    }

    /// Waits for a parked message, and removes it.
    pub async fn parked(&self) -> Delivery {
        self.take(&self.name("parked")).await
    }

    /// Stops the worker, and checks that it left nothing in the work queue or the parking lot.
    pub async fn finish(&self, worker: Running) {
        worker.stop().await;
        for queue in [
            self.queue.clone(),
            self.name("parked"),
            self.name("suspects"),
        ] {
            assert_eq!(self.depth(&queue).await, 0, "messages left in {queue}");
        }
    }

    /// This queue's log lines that contain `words`.
    pub fn logs(&self, words: &str) -> Vec<String> {
        logs::containing(&[&self.queue, words])
    }

    /// Waits for such a line.
    pub async fn logged(&self, words: &str) {
        until_true(&format!("a log line with {words:?}"), || {
            !self.logs(words).is_empty()
        })
        .await;
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let lines = self.logs("");
            eprint!("{}", lines[lines.len().saturating_sub(40)..].concat());
        }
    }
}

/// A worker or a service in this process. Dropping it begins a shutdown.
pub struct Running {
    /// Its health handle.
    pub health: Health,
    stop: oneshot::Sender<()>,
    run: JoinHandle<Result<(), Error>>,
}

impl Running {
    /// Starts it, without waiting.
    pub fn spawn(worker: Worker) -> Self {
        let (stop, stopped) = oneshot::channel();
        Self {
            health: worker.health(),
            stop,
            run: tokio::spawn(worker.run_until(stopped)),
        }
    }

    /// Starts it, and waits until it consumes.
    pub async fn ready(worker: Worker) -> Self {
        let running = Self::spawn(worker);
        if !within("the worker to start", running.health.ready()).await {
            panic!("the worker stopped: {:?}", running.run.await);
        }
        running
    }

    /// Makes the consumer a service, and feeds it from a lapin loop.
    pub async fn service<S>(url: &str, consumer: Consumer<S>) -> Self
    where
        S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
    {
        let (stop, stopped) = oneshot::channel();
        let service = consumer.into_service(url).await.unwrap();
        Self {
            health: service.health(),
            stop,
            run: start_draining_loop(url, service, stopped).await,
        }
    }

    /// Shuts it down, and checks that it returns `Ok`.
    pub async fn stop(self) {
        assert!(
            self.stop.send(()).is_ok(),
            "the worker had stopped: {:?}",
            self.run.await
        );
        within("the worker to stop", self.run)
            .await
            .unwrap()
            .unwrap();
    }
}

/// The error with which a worker gives up.
pub async fn refusal(worker: Worker) -> Error {
    within(
        "the worker to fail",
        worker.run_until(std::future::pending::<()>()),
    )
    .await
    .unwrap_err()
}

/// A policy with these delays, and one retry for each.
pub fn policy(backoff: &str) -> Policy {
    Policy::default().backoff(backoff.parse().unwrap())
}

/// Three retries, after 20 ms each.
pub fn quick() -> Policy {
    policy("20ms").retries(3)
}

/// Milliseconds.
pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A table.
pub fn table<'a>(entries: impl IntoIterator<Item = (&'a str, AMQPValue)>) -> FieldTable {
    let entries = entries
        .into_iter()
        .map(|(name, value)| (name.into(), value));
    entries.collect::<std::collections::BTreeMap<_, _>>().into()
}

/// Properties with only these headers.
pub fn with_headers<'a>(
    entries: impl IntoIterator<Item = (&'a str, AMQPValue)>,
) -> BasicProperties {
    BasicProperties::default().with_headers(table(entries))
}

/// A text value.
pub fn text(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

/// An array.
pub fn array(items: impl IntoIterator<Item = AMQPValue>) -> AMQPValue {
    AMQPValue::FieldArray(Vec::from_iter(items).into())
}

/// A header's value.
pub fn raw_header<'a>(delivery: &'a Delivery, name: &str) -> Option<&'a AMQPValue> {
    delivery.properties.headers().as_ref()?.inner().get(name)
}

/// The header `dlx-retry-NAME`, which must be there, as text.
pub fn note(delivery: &Delivery, name: &str) -> String {
    match raw_header(delivery, &format!("dlx-retry-{name}")) {
        Some(AMQPValue::LongString(text)) => String::from_utf8(text.as_bytes().into()).unwrap(),
        Some(AMQPValue::LongLongInt(number)) => number.to_string(),
        other => panic!("dlx-retry-{name} is {other:?} in {:?}", delivery.properties),
    }
}
