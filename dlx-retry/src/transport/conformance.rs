//! Runs the same scripts on the broker in memory and on RabbitMQ, and compares all that they show.

use std::sync::Arc;
use std::time::Duration;

use dlx_retry_broker::Broker;
use futures_util::FutureExt;
use futures_util::future::join_all;
use lapin::BasicProperties;
use lapin::types::AMQPValue;
use tokio::task::unconstrained;
use tokio::time::{Instant, sleep, timeout};

use super::memory::MemoryBroker;
use super::rabbit::Rabbit;
use super::{
    Channel, Connection, Consume, Deliveries, Lifetime, Link, Publish, Request, Transport,
};
use crate::engine::Settlement::{self, Ack, Nack, Requeue};
use crate::format::headers::{self, as_count, from_text};
use crate::format::record::{Death, Delivery};
use crate::format::topology::{Binding, ExchangePart, QueuePart, Topology};
use crate::model::{Counts, Policy, Queue};
use crate::support::random_id;

/// Only a broker that differs makes anything wait this long.
const DEADLINE: Duration = Duration::from_secs(60);

/// One script's client. It writes down every answer.
struct Client {
    connection: Arc<Connection>,
    /// Holds the deliveries. Everything else goes on other channels.
    channel: Channel,
    topology: Topology,
    seen: Vec<String>,
}

impl Client {
    fn name(&self, suffix: &str) -> String {
        format!("{}{suffix}", self.topology.names.work)
    }

    async fn ask(&mut self, request: Request<'_>) {
        let answer = self.connection.ask(request).await;
        let answer = answer
            .map(drop)
            .map_err(|it| (it.kind(), it.refusal().cloned()));
        self.seen.push(format!("{request:?}: {answer:?}"));
    }

    async fn declare_topology(&mut self) {
        let parts = self.topology.all();
        for exchange in &parts.exchanges {
            self.ask(Request::DeclareExchange(exchange)).await;
        }
        for queue in &parts.queues {
            self.ask(Request::DeclareQueue(queue, Lifetime::default()))
                .await;
        }
        for binding in &parts.bindings {
            self.ask(Request::Bind(binding)).await;
        }
    }

    async fn declare(&mut self, kind: &str, more: &[(&str, AMQPValue)]) {
        let mut queue = QueuePart {
            name: self.name(""),
            arguments: Default::default(),
        };
        for (name, value) in more
            .iter()
            .cloned()
            .chain([("x-queue-type", from_text(kind))])
        {
            queue.arguments.insert(name.into(), value);
        }
        self.ask(Request::DeclareQueue(&queue, Lifetime::default()))
            .await;
    }

    async fn publish(&mut self, exchange: &str, routing_key: &str, body: &str) {
        let channel = self.connection.channel().await.unwrap();
        channel.request(Request::UseConfirms).await.unwrap();
        let publish = Publish {
            exchange,
            routing_key,
            body: body.as_bytes(),
            properties: &BasicProperties::default(),
            mandatory: true,
        };
        let sent = channel.raw.publish(publish).await;
        let sent = sent.map_err(|error| error.refusal().cloned());
        self.seen.push(format!("publish {body}: {sent:?}"));
    }

    async fn publish_all(&mut self, bodies: &[&str]) {
        for body in bodies {
            self.publish("", &self.name(""), body).await;
        }
    }

    async fn consume(&mut self, suffix: &str, prefetch: u16) -> Deliveries {
        let consume = Consume {
            queue: &self.name(suffix),
            prefetch,
            ..Consume::default()
        };
        self.channel.consume(consume).await.unwrap()
    }

    async fn next(&mut self, deliveries: &mut Deliveries) -> u64 {
        let next = timeout(DEADLINE, deliveries.next())
            .await
            .expect("a delivery");
        self.note(&next.unwrap().unwrap())
    }

    async fn get(&mut self, suffix: &str) -> u64 {
        let deadline = Instant::now() + DEADLINE;
        loop {
            match self.channel.get(&self.name(suffix)).await.unwrap() {
                Some(delivery) => return self.note(&delivery),
                None => assert!(
                    Instant::now() < deadline,
                    "no message after {:#?}",
                    self.seen
                ),
            }
            sleep(Duration::from_millis(10)).await;
        }
    }

    fn note(&mut self, delivery: &Delivery) -> u64 {
        let Delivery {
            tag,
            body,
            exchange,
            routing_key,
            redelivered,
            properties,
        } = delivery;
        let count = |name| {
            headers::get(properties, name)
                .and_then(as_count)
                .unwrap_or(0)
        };
        let counts = [headers::DELIVERY_COUNT, headers::ACQUIRED_COUNT].map(count);
        let reasons =
            ["x-first-death-reason", "x-last-death-reason"].map(|it| headers::text(properties, it));
        let deaths = Death::all(properties).into_iter();
        let deaths = Vec::from_iter(deaths.map(|death| Death {
            time: None,
            ..death
        }));
        let route = (exchange.as_str(), routing_key.as_str());
        self.seen.push(format!(
            "{tag} {body:?} {route:?} {redelivered} {counts:?} {reasons:?} {deaths:?}"
        ));
        *tag
    }

    async fn settle(&self, tag: u64, settlement: Settlement) {
        self.channel.settle(tag, settlement, false).await.unwrap();
    }

    /// As when a worker is killed.
    async fn interrupt(&mut self) {
        self.channel.request(Request::Close).await.unwrap();
        self.channel = self.connection.channel().await.unwrap();
    }

    async fn reach(&self, suffix: &str, ready: u32, consumers: u32) {
        let (deadline, queue) = (Instant::now() + DEADLINE, self.name(suffix));
        loop {
            let counts = self.connection.find_queue(&queue).await.unwrap();
            if counts == (Counts { ready, consumers }) {
                return;
            }
            assert!(
                Instant::now() < deadline,
                "{counts:?} after {:#?}",
                self.seen
            );
            sleep(Duration::from_millis(10)).await;
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Script {
    Refusals,
    /// Nacks, interruptions and requeues of one message, on the queues that a worker declares.
    Ladder,
    DeliveryLimit,
    Prefetch(&'static str),
    SingleActiveConsumer(&'static str),
    Routing,
    DroppedPublishes,
}

async fn play(script: Script, client: &mut Client) {
    let (name, quorum) = (client.name(""), "quorum");
    match script {
        Script::Refusals => {
            client.ask(Request::FindQueue(&name)).await;
            client.ask(Request::FindExchange(&name)).await;
            client.publish(&name, "", "no exchange").await;
            client.publish("", &name, "no queue").await;
            for ttl in [50, 50, 60] {
                client
                    .declare(quorum, &[("x-message-ttl", AMQPValue::LongLongInt(ttl))])
                    .await;
            }
            let binding = Binding::new(&name, &name, "");
            client.ask(Request::Bind(&binding)).await;
            for (kind, alternate) in [("fanout", "a"), ("direct", "a"), ("fanout", "b")] {
                let exchange = ExchangePart::new(&name, kind, Some(alternate));
                client.ask(Request::DeclareExchange(&exchange)).await;
            }
            let delete = Request::DeleteExchange {
                name: &name,
                if_unused: true,
            };
            let (bind, unbind) = (Request::Bind(&binding), Request::Unbind(&binding));
            for request in [bind, delete, unbind, unbind, delete, delete] {
                client.ask(request).await;
            }
        }
        Script::Ladder => {
            client.declare_topology().await;
            client.publish_all(&["order"]).await;
            for step in "NNDDNDNRN".chars() {
                // Without a ladder, a nack parks it.
                let has_ladder = client.topology.obstacle_to_nack().is_none();
                let tag = client.get("").await;
                match step {
                    'N' if has_ladder => client.settle(tag, Nack).await,
                    'D' => client.interrupt().await,
                    _ => client.settle(tag, Requeue).await,
                }
            }
            client.get("").await;
        }
        Script::DeliveryLimit => {
            let limit = ("x-delivery-limit", AMQPValue::LongLongInt(2));
            client.declare(quorum, &[limit]).await;
            client.publish_all(&["deleted"]).await;
            for _ in 0..3 {
                client.get("").await;
                client.interrupt().await;
            }
            client.reach("", 0, 0).await;
        }
        Script::Prefetch(kind) => {
            client.declare(kind, &[]).await;
            client.publish_all(&["a", "b", "c", "d", "e"]).await;
            let mut deliveries = client.consume("", 2).await;
            client.next(&mut deliveries).await;
            let second = client.next(&mut deliveries).await;
            client.reach("", 3, 1).await;
            client.channel.settle(second, Ack, true).await.unwrap();
            client.next(&mut deliveries).await;
            client.next(&mut deliveries).await;
            client
                .channel
                .request(Request::Cancel(&deliveries.tag))
                .await
                .unwrap();
            client.reach("", 1, u32::from(kind == quorum)).await;
            client.interrupt().await;
            client.reach("", 3, 0).await;
            for _ in 0..3 {
                client.get("").await;
            }
            client.reach("", 0, u32::from(kind == quorum) * 3).await;
        }
        Script::SingleActiveConsumer(kind) => {
            let single = [("x-single-active-consumer", true.into())];
            client.declare(kind, &single).await;
            let mut active = client.consume("", 50).await;
            let other = client.connection.channel().await.unwrap();
            let first = std::mem::replace(&mut client.channel, other);
            let mut standby = client.consume("", 50).await;
            // More than 32, past which an Erlang map no longer keeps its keys in order.
            let bodies = Vec::from_iter((0..40).map(|number| number.to_string()));
            for body in &bodies {
                client.publish("", &name, body).await;
                client.next(&mut active).await;
            }
            client
                .reach("", 0, if kind == quorum { 1 } else { 2 })
                .await;
            first.request(Request::Close).await.unwrap();
            for _ in &bodies {
                client.next(&mut standby).await;
            }
        }
        Script::DroppedPublishes => {
            client.declare(quorum, &[]).await;
            let channel = client.connection.channel().await.unwrap();
            channel.request(Request::UseConfirms).await.unwrap();
            for number in 0..10 {
                let publish = Publish {
                    exchange: "",
                    routing_key: &name,
                    body: &[b'0' + number],
                    properties: &BasicProperties::default(),
                    mandatory: true,
                };
                unconstrained(channel.raw.publish(publish)).now_or_never();
            }
            client.reach("", 10, 0).await;
            for _ in 0..10 {
                client.get("").await;
            }
        }
        Script::Routing => {
            client.declare_topology().await;
            let (moves, holding) = (client.name(".move"), client.name(".retry.2.30ms"));
            client.publish(&moves, "nowhere", "returned").await;
            client.publish(&moves, &holding, "moved").await;
            let tag = client.get("").await;
            // With no way to a step, a nack comes straight back or is parked.
            let has_ladder = client.topology.obstacle_to_nack().is_none();
            for binding in client.topology.pointer().bindings {
                client.ask(Request::Unbind(&binding)).await;
            }
            client.settle(tag, Nack).await;
            client.get(if has_ladder { "" } else { ".parked" }).await;
        }
    }
}

async fn answers(transport: Arc<dyn Transport>, script: Script, name: &str) -> Vec<String> {
    let link = Link::new(transport, "conformance".into());
    let connection = link.connection().await.unwrap();
    let policy = Policy::default().backoff("20ms, 30ms".parse().unwrap());
    let mut topology = Topology::new(Queue::new(name), &policy).unwrap();
    if connection.version().0 < [3, 13, 3] {
        topology = topology.before_3_13_3();
    }
    let mut client = Client {
        channel: connection.channel().await.unwrap(),
        seen: Vec::new(),
        connection,
        topology,
    };
    play(script, &mut client).await;
    link.close().await;
    client.seen
}

#[tokio::test]
async fn the_broker_in_memory_answers_as_rabbitmq_does() {
    use Script::*;
    let rabbit = Rabbit::at(Broker::shared().await.unwrap().url().into());
    let asking = Link::new(rabbit.clone(), "conformance".into());
    let memory = MemoryBroker::new(asking.connection().await.unwrap().version());
    let compare = async |script| {
        let name = format!("conformance-{:x}", random_id());
        let real = answers(rabbit.clone(), script, &name).await;
        let modelled = answers(Arc::new(memory.clone()), script, &name).await;
        let pairs = real.iter().zip(&modelled);
        let different = Vec::from_iter(pairs.filter(|(real, modelled)| real != modelled));
        assert!(different.is_empty(), "{script:?}: {different:#?}");
        assert_eq!(real.len(), modelled.len());
    };
    let scripts = [
        Refusals,
        Ladder,
        DeliveryLimit,
        Prefetch("quorum"),
        Prefetch("classic"),
        SingleActiveConsumer("quorum"),
        SingleActiveConsumer("classic"),
        DroppedPublishes,
        Routing,
    ];
    tokio::select! {
        _ = join_all(scripts.map(compare)) => {}
        never = memory.expire_on_time() => never,
    }
}
