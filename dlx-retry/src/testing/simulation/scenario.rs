//! What one seed sets up: a broker, a queue, some processes, and messages that each follow a script.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use lapin::BasicProperties;
use lapin::types::FieldTable;
use tokio::time::{sleep, timeout};

use super::hosts::Host;
use super::network::{Life, Network};
use super::script::{Batching, Player, Script, number_of};
use super::story::{Entry, Story};
use crate::format::headers::from_text;
use crate::format::topology::{Binding, ExchangePart, QueuePart};
use crate::handler::{Inner, Router};
use crate::model::{Backoff, Exchange, Policy, Queue};
use crate::service::Consumer;
use crate::transport::memory::MemoryBroker;
use crate::transport::{Lifetime, Link, Publish, Request, Sender, Version};

pub(super) const WORK: &str = "q";
pub(super) const PARKED: &str = "q.parked";
/// Someone else's queue, which is bound like ours.
pub(super) const NEIGHBOUR: &str = "neighbour";
pub(super) const ROUTE: (&str, &str) = ("events", "order.paid");
/// With a router, the messages with odd numbers have the second.
const DELAYS: [[Duration; 2]; 2] = [[ms(200), ms(600)], [ms(350), ms(600)]];
/// Far more than any run needs, so one that reaches it would never end.
const DEADLINE: Duration = Duration::from_secs(600);

pub(super) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Quorum,
    Classic,
    /// With a delivery limit and no dead-letter exchange, so that it deletes.
    AdoptedQuorum,
    AdoptedClassic,
}

#[derive(Debug)]
pub(super) struct Scenario {
    version: Version,
    kind: Kind,
    pub(super) hosts: Vec<Host>,
    concurrency: usize,
    prefetch: usize,
    pub(super) retries: u32,
    jitter: bool,
    pub(super) scripts: Vec<Script>,
    faults: u32,
    has_router: bool,
    /// A message's key is its number modulo this.
    pub(super) keys: Option<usize>,
    pub(super) batch: Option<Batching>,
}

impl Scenario {
    pub(super) fn from_seed(seed: u64) -> Self {
        use Script::*;
        let rng = &mut fastrand::Rng::with_seed(seed);
        let usual = [
            Fail(0),
            Fail(0),
            Fail(1),
            Fail(2),
            Fail(9),
            FailWithChosenDelay(1),
        ];
        let all = [&usual[..], &[Panic, Hang, Permanent, Discard]].concat();
        let mut scripts = Vec::from_iter((0..rng.usize(2..=5)).map(|_| *rng.choice(&all).unwrap()));
        match rng.u8(..10) {
            0 => scripts.insert(rng.usize(..scripts.len()), Abort),
            1 => scripts = vec![FailInTheOutage; scripts.len() + 1],
            _ => {}
        }
        let versions = [[3, 10, 8], [3, 13, 7], [4, 2, 5], [4, 2, 5], [4, 3, 5]];
        let kinds = [
            Kind::Quorum,
            Kind::Quorum,
            Kind::Classic,
            Kind::AdoptedQuorum,
            Kind::AdoptedClassic,
        ];
        let hosts = [
            Host::OneWorker,
            Host::OneWorker,
            Host::LoopEach,
            Host::AwaitingLoopEach,
        ];
        let concurrency = rng.usize(1..=4);
        let may_keep_order = !scripts.contains(&FailInTheOutage);
        Self {
            version: Version(rng.choice(versions).unwrap()),
            kind: rng.choice(kinds).unwrap(),
            hosts: (0..=rng.u8(..4) / 3)
                .map(|_| rng.choice(hosts).unwrap())
                .collect(),
            concurrency,
            prefetch: concurrency + rng.usize(..3),
            retries: rng.u32(..=3),
            jitter: rng.u8(..10) == 0,
            scripts,
            faults: rng.u32(..=3),
            has_router: rng.u8(..5) == 0,
            keys: (may_keep_order && rng.u8(..3) == 0).then(|| rng.usize(1..=2)),
            batch: (rng.u8(..4) == 0).then(|| Batching {
                size: rng.usize(1..=concurrency),
                names_failures: rng.bool(),
            }),
        }
    }

    pub(super) fn delays(&self, number: usize) -> [Duration; 2] {
        DELAYS[number % 2 * usize::from(self.has_router)]
    }

    pub(super) fn has_outage(&self) -> bool {
        self.scripts.contains(&Script::FailInTheOutage)
    }

    pub(super) async fn run(&self, seed: u64) -> Story {
        let broker = MemoryBroker::new(self.version);
        let network = Network::new(broker.clone(), seed, self.faults);
        let (link, running) = (
            Link::new(Arc::new(broker.clone()), "".into()),
            Arc::default(),
        );
        self.declare_what_was_there_first(&link).await;
        let consumers = |life: &_| vec![self.consumer(life, &running)];
        let processes = self
            .hosts
            .iter()
            .map(|host| host.keep_running(&network, consumers));
        let until_all_have_ended = async {
            network.has_consumer.cancelled().await;
            self.publish(&network, Sender::new(link)).await;
            until_nothing_is_left(&network, &running).await;
        };
        tokio::select! {
            biased;
            never = broker.expire_on_time() => never,
            _ = join_all(processes) => unreachable!("they are started again for ever"),
            _ = timeout(DEADLINE, until_all_have_ended) => Story {
                entries: network.journal.entries(),
                queues: broker.contents(),
            },
        }
    }

    async fn declare_what_was_there_first(&self, link: &Link) {
        let connection = link.connection().await.unwrap();
        let queue = |name, kind| someone_elses_queue(name, kind, 5);
        let adopted = match self.kind {
            Kind::AdoptedQuorum => Some(queue(WORK, "quorum")),
            Kind::AdoptedClassic => Some(queue(WORK, "classic")),
            Kind::Quorum | Kind::Classic => None,
        };
        let ask = async |request: Request<'_>| connection.ask(request).await.unwrap();
        for queue in adopted.into_iter().chain([queue(NEIGHBOUR, "classic")]) {
            ask(Request::DeclareQueue(&queue, Lifetime::default())).await;
        }
        ask(Request::DeclareExchange(&ExchangePart::new(
            ROUTE.0, "direct", None,
        )))
        .await;
        ask(Request::Bind(&Binding::new(ROUTE.0, NEIGHBOUR, ROUTE.1))).await;
    }

    async fn publish(&self, network: &Network, sender: Sender) {
        for number in 0..self.scripts.len() {
            let body = number.to_string();
            let publish = Publish {
                exchange: ROUTE.0,
                routing_key: ROUTE.1,
                body: body.as_bytes(),
                properties: &properties(number),
                mandatory: true,
            };
            sender.send(publish).await.unwrap();
            sleep(network.up_to(10)).await;
        }
    }

    fn consumer(&self, life: &Arc<Life>, running: &Arc<AtomicUsize>) -> Consumer<Inner> {
        let queue = match self.kind {
            Kind::Quorum => Queue::new(WORK),
            Kind::Classic => Queue::new(WORK).classic(),
            Kind::AdoptedQuorum | Kind::AdoptedClassic => Queue::existing(WORK),
        };
        let queue = queue.bind(Exchange::direct(ROUTE.0), ROUTE.1);
        let route = |number| {
            let policy = Policy::default()
                .backoff(Backoff::new(self.delays(number)))
                .retries(self.retries)
                .timeout(ms(300))
                .jitter(if self.jitter { 0.1 } else { 0.0 });
            let player = Player {
                life: life.clone(),
                scripts: self.scripts.clone(),
                running: running.clone(),
            };
            // So that a router has one route of each kind.
            player.into_route(policy, self.batch.filter(|_| number == 0))
        };
        let mut consumer = match self.has_router {
            true => (Router::by_type().route("0", route(0)))
                .fallback(route(1))
                .on(queue),
            false => route(0).on(queue),
        };
        if let Some(keys) = self.keys {
            consumer = consumer.ordered_by(move |message| number_of(message) % keys);
        }
        let consumer = consumer
            .concurrency(self.concurrency)
            .prefetch(self.prefetch);
        match self.has_outage() {
            true => consumer.pause_on_outage(2).erased(),
            false => consumer.erased(),
        }
    }
}

/// It has no dead-letter exchange, so a quorum queue deletes a message at the limit.
pub(super) fn someone_elses_queue(name: &str, kind: &str, delivery_limit: i32) -> QueuePart {
    let (name, mut arguments) = (name.into(), FieldTable::default());
    arguments.insert("x-queue-type".into(), from_text(kind));
    if kind == "quorum" {
        arguments.insert("x-delivery-limit".into(), delivery_limit.into());
    }
    QueuePart { name, arguments }
}

pub(super) fn properties(number: usize) -> BasicProperties {
    let mut headers = FieldTable::default();
    headers.insert("tenant".into(), from_text("a"));
    let properties = BasicProperties::default().with_headers(headers);
    let properties = properties.with_type((number % 2).to_string().into());
    properties.with_message_id(format!("id {number}").into())
}

async fn until_nothing_is_left(network: &Network, running: &AtomicUsize) {
    let mut held_for = 0;
    loop {
        sleep(ms(70)).await;
        let (ready, unacked) = network.broker.totals(&[PARKED, NEIGHBOUR]);
        if ready + unacked == 0 {
            return;
        }
        held_for = if unacked > 0 && running.load(SeqCst) == 0 {
            held_for + 1
        } else {
            0
        };
        // That is longer than the longest delay but one.
        if held_for == 6 {
            network.journal.note(Entry::HeldWhileWaiting);
        }
    }
}
