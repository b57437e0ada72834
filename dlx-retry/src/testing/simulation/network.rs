//! Stands between each process and the broker, and injects faults before or after any call.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, SystemTime};

use futures_util::future::{BoxFuture, OptionFuture};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::story::{Entry, Journal};
use crate::engine::Settlement;
use crate::format::record::Delivery;
use crate::model::{Counts, Error, ErrorKind};
use crate::support::lock;
use crate::transport::api::{Peer, RawChannel, RawConnection, Reply};
use crate::transport::memory::MemoryBroker;
use crate::transport::{Consume, Deliveries, Publish, Request, Transport, Visitor};

/// The chance of a fault on each side of a call. Most calls only declare or count.
const AT_A_REQUEST: f64 = 0.002;
const AT_A_MESSAGE: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Crash,
    /// A message ended the process.
    Abort,
    /// A shutdown in good order, and a new process.
    Deploy,
    /// The call's connection, and so a request, a confirm or an ack, is lost.
    Cut,
    /// The same with no sign: the call never gets its answer.
    Silence,
    Delay,
    Alarm,
}

pub(super) struct Network {
    pub(super) broker: MemoryBroker,
    pub(super) journal: Journal,
    pub(super) has_consumer: CancellationToken,
    chance: Mutex<(fastrand::Rng, u32)>,
    alarm_until: Mutex<Instant>,
    pub(super) calls: AtomicUsize,
    pub(super) connections: AtomicUsize,
    /// When each queue was last kept in use.
    pub(super) visits: Mutex<BTreeMap<String, Instant>>,
}

/// One process, from its start to its end.
pub(super) struct Life {
    pub(super) network: Arc<Network>,
    pub(super) killed: CancellationToken,
    pub(super) told_to_stop: CancellationToken,
    wires: Mutex<Vec<Weak<Wire>>>,
}

struct Wire {
    raw: Box<dyn RawConnection>,
    life: Arc<Life>,
    /// The broker stops reading a connection that publishes during an alarm.
    has_published: AtomicBool,
}

/// The transport of one process.
pub(super) struct Faulty(pub(super) Arc<Life>);
struct FaultyConnection(Arc<Wire>);
/// The lock keeps its publishes in order.
struct FaultyChannel(Arc<dyn RawChannel>, Arc<Wire>, Arc<tokio::sync::Mutex<()>>);

impl Network {
    /// It injects at most this many faults.
    pub(super) fn new(broker: MemoryBroker, seed: u64, faults: u32) -> Arc<Self> {
        Arc::new(Self {
            broker,
            journal: Journal::new(),
            has_consumer: CancellationToken::new(),
            chance: (fastrand::Rng::with_seed(seed), faults).into(),
            alarm_until: Instant::now().into(),
            calls: AtomicUsize::new(0),
            connections: AtomicUsize::new(0),
            visits: Mutex::default(),
        })
    }

    pub(super) fn start_process(self: &Arc<Self>) -> Arc<Life> {
        Arc::new(Life {
            network: self.clone(),
            killed: CancellationToken::new(),
            told_to_stop: CancellationToken::new(),
            wires: Mutex::default(),
        })
    }

    pub(super) fn up_to(&self, millis: u64) -> Duration {
        Duration::from_millis(lock(&self.chance).0.u64(..=millis))
    }

    pub(super) fn raise_alarm(&self, length: Duration) {
        *lock(&self.alarm_until) = Instant::now() + length;
    }

    fn draw(&self, chance: f64) -> Option<Fault> {
        use Fault::*;
        let (rng, left) = &mut *lock(&self.chance);
        (*left > 0 && rng.f64() < chance).then_some(())?;
        *left -= 1;
        rng.choice([
            Crash, Crash, Crash, Cut, Cut, Cut, Alarm, Alarm, Deploy, Delay, Silence,
        ])
    }
}

impl Life {
    pub(super) fn kill(&self, fault: Fault) {
        self.network.journal.note(Entry::Fault(fault));
        self.killed.cancel();
        let wires = lock(&self.wires).clone();
        (wires.iter().filter_map(Weak::upgrade)).for_each(|wire| wire.raw.cut());
    }

    /// A step inside a handler, where a fault may strike any of the process's connections.
    pub(super) async fn step(&self) {
        let wire = lock(&self.wires).iter().find_map(Weak::upgrade);
        if let Some(wire) = wire {
            wire.maybe_fail(AT_A_MESSAGE).await;
        }
    }
}

impl Wire {
    fn alarm_until(&self) -> Option<Instant> {
        Some(*lock(&self.life.network.alarm_until)).filter(|until| *until > Instant::now())
    }

    fn blocked_until(&self) -> Option<Instant> {
        (self.alarm_until()).filter(|_| self.has_published.load(Ordering::Relaxed))
    }

    /// Gives whether the call is never to be answered.
    async fn maybe_fail(&self, chance: f64) -> bool {
        let (life, network) = (&self.life, &self.life.network);
        let Some(fault) = self.raw.is_open().then(|| network.draw(chance)).flatten() else {
            return false;
        };
        if fault != Fault::Crash {
            network.journal.note(Entry::Fault(fault));
        }
        match fault {
            Fault::Crash | Fault::Abort => life.kill(fault),
            Fault::Deploy => life.told_to_stop.cancel(),
            Fault::Cut => self.raw.cut(),
            Fault::Delay => sleep(network.up_to(2000)).await,
            Fault::Alarm => network.raise_alarm(network.up_to(8000)),
            Fault::Silence => return true,
        }
        false
    }

    async fn call<T>(&self, chance: f64, call: Reply<'_, T>) -> Result<T, Error> {
        self.call_in_line(chance, &Default::default(), call).await
    }

    /// The calls of one `line` reach the broker in order, and after a silence none does.
    async fn call_in_line<T>(
        &self,
        chance: f64,
        line: &tokio::sync::Mutex<()>,
        call: Reply<'_, T>,
    ) -> Result<T, Error> {
        self.life.network.calls.fetch_add(1, Ordering::Relaxed);
        let answered = async {
            let arrival = (chance == AT_A_MESSAGE).then(|| sleep(self.life.network.up_to(3)));
            let mut in_line = Some(line.lock().await);
            OptionFuture::from(arrival).await;
            while let Some(until) = self.blocked_until() {
                sleep_until(until).await;
            }
            if !self.maybe_fail(chance).await {
                let answer = call.await;
                in_line.take();
                if !self.maybe_fail(chance).await && self.raw.is_open() {
                    return answer;
                }
            }
            // Heartbeats end a connection that has gone silent, unless a deadline does first.
            sleep(self.life.network.up_to(40_000)).await;
            self.raw.cut();
            Err(lost())
        };
        let answer = self.raw.closed().run_until_cancelled(answered).await;
        answer.unwrap_or_else(|| Err(lost()))
    }
}

fn lost() -> Error {
    Error::new(ErrorKind::Unreachable, "the connection was lost")
}

impl Transport for Faulty {
    fn connect<'a>(
        &'a self,
        name: &'a str,
        node: &'a mut usize,
    ) -> Reply<'a, Box<dyn RawConnection>> {
        Box::pin(async {
            let life = self.0.clone();
            if life.killed.is_cancelled() {
                return Err(lost());
            }
            life.network.connections.fetch_add(1, Ordering::Relaxed);
            let wire = Arc::new(Wire {
                raw: life.network.broker.connect(name, node).await?,
                has_published: AtomicBool::new(false),
                life,
            });
            lock(&self.0.wires).push(Arc::downgrade(&wire));
            Ok(Box::new(FaultyConnection(wire)) as _)
        })
    }

    fn visitor<'a>(&'a self, _: &'a str, _: &'a Peer) -> Reply<'a, Box<dyn Visitor>> {
        Box::pin(async { Ok(Box::new(Faulty(self.0.clone())) as _) })
    }

    fn now(&self) -> SystemTime {
        self.0.network.broker.now()
    }
}

impl Visitor for Faulty {
    fn visit<'a>(&'a mut self, queue: &'a str) -> Reply<'a, ()> {
        self.0.network.calls.fetch_add(1, Ordering::Relaxed);
        lock(&self.0.network.visits).insert(queue.into(), Instant::now());
        Box::pin(async { Ok(()) })
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async {})
    }
}

impl RawConnection for FaultyConnection {
    fn peer(&self) -> &Peer {
        self.0.raw.peer()
    }

    fn closed(&self) -> &CancellationToken {
        self.0.raw.closed()
    }

    fn is_open(&self) -> bool {
        self.0.raw.is_open()
    }

    fn is_blocked(&self) -> bool {
        self.0.blocked_until().is_some()
    }

    fn channel(&self) -> Reply<'_, Arc<dyn RawChannel>> {
        Box::pin(async {
            let raw = self.0.call(AT_A_REQUEST, self.0.raw.channel()).await?;
            Ok(Arc::new(FaultyChannel(raw, self.0.clone(), Default::default())) as _)
        })
    }

    fn cut(&self) {
        self.0.raw.cut();
    }

    fn close(&self) -> Reply<'_, ()> {
        self.0.raw.close()
    }
}

impl Drop for FaultyConnection {
    fn drop(&mut self) {
        self.cut();
    }
}

impl RawChannel for FaultyChannel {
    fn is_open(&self) -> bool {
        self.0.is_open()
    }

    fn request<'a>(&'a self, request: Request<'a>) -> Reply<'a, Counts> {
        Box::pin(self.1.call(AT_A_REQUEST, self.0.request(request)))
    }

    fn get<'a>(&'a self, queue: &'a str) -> Reply<'a, Option<Delivery>> {
        Box::pin(self.1.call(AT_A_MESSAGE, self.0.get(queue)))
    }

    fn consume<'a>(&'a self, consume: Consume<'a>) -> Reply<'a, Deliveries> {
        self.1.life.network.has_consumer.cancel();
        Box::pin(self.1.call(AT_A_MESSAGE, self.0.consume(consume)))
    }

    fn publish<'a>(&'a self, publish: Publish<'a>) -> Reply<'a, ()> {
        self.1.has_published.store(true, Ordering::Relaxed);
        let (raw, wire, line) = (self.0.clone(), self.1.clone(), self.2.clone());
        let (exchange, key) = (publish.exchange.to_owned(), publish.routing_key.to_owned());
        let (body, properties) = (publish.body.to_vec(), publish.properties.clone());
        let mandatory = publish.mandatory;
        let sent = async move {
            let publish = Publish {
                exchange: &exchange,
                routing_key: &key,
                body: &body,
                properties: &properties,
                mandatory,
            };
            (wire.call_in_line(AT_A_MESSAGE, &line, raw.publish(publish))).await
        };
        // A task, since a caller that gives up cannot take back what is in a connection's buffer.
        Box::pin(async { tokio::spawn(sent).await.unwrap() })
    }

    fn settle(&self, tag: u64, settlement: Settlement, multiple: bool) -> Reply<'_, ()> {
        Box::pin(async move {
            let was_open = self.is_open();
            let settled = self.0.settle(tag, settlement, multiple);
            match self.1.call(AT_A_MESSAGE, settled).await {
                Err(error) if error.closed_the_channel() => panic!("a bad settlement: {error}"),
                // The broker doesn't answer these, so one that is lost on its way looks written.
                settled if !was_open => settled,
                _ => Ok(()),
            }
        })
    }
}
