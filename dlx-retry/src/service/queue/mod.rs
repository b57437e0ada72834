//! A work queue on a live broker: its connections, and keeping its topology in repair.

mod aside_queue;
mod chosen;
mod declarer;
mod lease;
mod ordered_queue;
mod ownership;
mod setup;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lapin::BasicProperties;
use tokio::sync::{Notify, SetOnce};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, info, warn};

use self::aside_queue::AsideState;
use self::chosen::ChosenState;
use self::declarer::Declarer;
use self::ordered_queue::OrderedState;
use self::ownership::Ownership;
pub(crate) use self::ownership::Sign;
use self::setup::{Findings, Memory, Setup};
use super::activity::Activity;
use super::group::Group;
use super::log_once::LogOnce;
use super::metrics::Metrics;
use super::settings::Settings;
use crate::engine::{Destination, QueueCapabilities};
use crate::format::topology::{Parts, SideQueue, Topology};
use crate::model::{Counts, Error, ErrorKind, Policy, Queue};
use crate::support::lock;
use crate::transport::{Connection, Link, Publish, Sender, Server, Version, pause_after_refusals};

const FIRST_WITH_LADDER: Version = Version([3, 13, 3]);
const FIRST_WITH_QUEUE_TIMEOUT: Version = Version([3, 12, 0]);

/// A queue that is kept in repair for as long as this lives.
pub(super) struct KeptQueue {
    pub(super) queue: Arc<ManagedQueue>,
    repair: AbortOnDropHandle<()>,
}

pub(crate) struct ManagedQueue {
    pub(crate) topology: Topology,
    longest_timeout: Duration,
    pub(crate) metrics: Metrics,
    /// Consumes and declares. It publishes only at the broker's connection limit, so that an alarm
    /// doesn't block it.
    pub(crate) control: Link,
    pub(crate) publishing: Link,
    pub(crate) moves: Sender,
    pub(crate) group: Arc<Group>,
    pub(crate) activity: Activity,
    declared: SetOnce<()>,
    state: Mutex<State>,
    /// One declaration at a time. It holds the time at which the last check of the work queue began.
    declaring: tokio::sync::Mutex<Option<Instant>>,
    /// The time at which the last round trip for `acks_read` began.
    round_trip: tokio::sync::Mutex<Option<Instant>>,
    repair_wanted: Notify,
    seen_old_broker: AtomicBool,
    aside: AsideState,
    chosen: ChosenState,
    ordered: OrderedState,
}

#[derive(Default)]
struct State {
    /// `None` until the first declaration.
    findings: Option<Findings>,
    frame_max: usize,
    memory: Memory,
    /// Whether the log has named the pieces that the account may not look at.
    hidden_reported: bool,
    ownership: BTreeMap<SideQueue, Ownership>,
}

impl KeptQueue {
    pub(super) fn new(
        group: Arc<Group>,
        queue: &Queue,
        settings: &Settings,
    ) -> Result<Arc<Self>, Error> {
        let queue = ManagedQueue::new(group, settings.topology(queue)?, settings.longest_timeout());
        let kept = queue.clone();
        let repair = async move {
            kept.declared().await;
            tokio::join!(kept.keep_declared(), lease::keep(&kept));
        };
        let repair = AbortOnDropHandle::new(tokio::spawn(repair.in_current_span()));
        Ok(Arc::new(Self { queue, repair }))
    }

    pub(super) fn stop_repairing(&self) {
        self.repair.abort();
    }
}

impl ManagedQueue {
    fn new(group: Arc<Group>, topology: Topology, longest_timeout: Duration) -> Arc<Self> {
        let name = &topology.names.work;
        let (control, publishing) = group.links(name);
        Arc::new(Self {
            metrics: Metrics::new(name, None),
            control,
            moves: Sender::new(publishing.clone()),
            publishing,
            topology,
            longest_timeout,
            activity: Activity::new(group.consumers),
            declared: SetOnce::new(),
            group,
            state: Mutex::default(),
            declaring: tokio::sync::Mutex::default(),
            round_trip: tokio::sync::Mutex::default(),
            repair_wanted: Notify::new(),
            seen_old_broker: AtomicBool::new(false),
            aside: AsideState::default(),
            chosen: ChosenState::default(),
            ordered: OrderedState::default(),
        })
    }

    pub(crate) fn name(&self) -> &str {
        &self.topology.names.work
    }

    pub(crate) fn capabilities(&self) -> QueueCapabilities {
        lock(&self.state)
            .findings
            .as_ref()
            .map(|findings| findings.capabilities)
            .unwrap_or_default()
    }

    /// False if the work queue is known to deliver to all its consumers.
    pub(super) fn may_have_single_active_consumer(&self) -> bool {
        let (queue, state) = (&self.topology.queue, lock(&self.state));
        let differs = state.findings.as_ref().is_none_or(|it| it.differs);
        let asks_for_one =
            (queue.arguments.iter()).any(|(name, _)| name == "x-single-active-consumer");
        asks_for_one || differs || queue.existing || !self.group.options.declares
    }

    pub(crate) fn is_declared(&self) -> bool {
        self.declared.initialized()
    }

    /// Waits until it has been declared for the first time.
    pub(super) async fn declared(&self) {
        self.declared.wait().await;
    }

    /// The counts of the work queue or one beside it.
    pub(crate) async fn counts(&self, name: &str) -> Result<Counts, Error> {
        self.declarer().await?.find_queue(name).await
    }

    pub(super) fn name_of(&self, destination: Destination) -> String {
        let names = &self.topology.names;
        match destination {
            Destination::Holding(holding) => names.holding(holding, self.returns_to()),
            Destination::Ordered { .. } => names.ordered.clone(),
            Destination::WorkQueue | Destination::ActiveWorker => names.work.clone(),
            Destination::AsideQueue => names.aside.clone(),
            Destination::Suspects => names.suspects.clone(),
            Destination::ParkingLot(_) => names.parked.clone(),
        }
    }

    pub(crate) fn frame_max(&self) -> usize {
        lock(&self.state).frame_max
    }

    /// Declares or repairs everything, and gives the connection on which it did.
    pub(crate) async fn ensure(&self) -> Result<Arc<Connection>, Error> {
        self.declare_all(false).await
    }

    async fn declare_all(&self, periodic: bool) -> Result<Arc<Connection>, Error> {
        let connection = self.control.connection().await?;
        let declared = self.declare_on(&connection, periodic);
        self.group.in_declaring_turn(declared).await?;
        let _ = self.declared.set(());
        Ok(connection)
    }

    async fn declare_on(&self, connection: &Connection, periodic: bool) -> Result<(), Error> {
        let _one_at_a_time = self.declaring.lock().await;
        let server = &connection.peer().server;
        let topology = self.topology_on(connection);
        let starting = !self.is_declared();
        let mut memory = lock(&self.state).memory.clone();
        if !periodic {
            memory.forget_refusals();
        }
        let mut setup = Setup {
            starting,
            periodic,
            memory,
            ..Setup::new(self.declarer().await?, &topology)
        };
        let findings = self.set_up(&mut setup).await;
        if !setup.repaired.is_empty() {
            // In case this run failed before it could bind them.
            lock(&self.state).memory.forget_bindings();
            self.activity.stay_busy();
            self.metrics.repaired(setup.repaired.len());
            warn!(queue = self.name(), missing = ?setup.repaired, "repaired the topology; a deleted queue took its messages with it");
        }
        let findings = findings.map_err(|error| match server.untested() {
            Some(name) if starting => error.advise(&format!("the server, {name}, is untested")),
            _ => error,
        })?;
        if let Some(sign) = setup.sign_on_forward {
            self.note_sign(SideQueue::Forward, sign);
        }

        let mut state = lock(&self.state);
        state.frame_max = connection.peer().frame_max;
        let hidden = setup.memory.hidden_names();
        if !hidden.is_empty() && !std::mem::replace(&mut state.hidden_reported, true) {
            warn!(
                queue = self.name(),
                ?hidden,
                "the account may not look at these, so it cannot tell if one is missing; grant read permission on them"
            );
        }
        state.memory = setup.memory;
        if let Some(server) = server.untested().filter(|_| starting) {
            warn!(
                queue = self.name(),
                server, "the server isn't RabbitMQ, and is untested; the guarantees may not hold"
            );
        }
        if state.findings.as_ref() != Some(&findings) {
            self.announce(&findings, server);
            state.findings = Some(findings);
        }
        Ok(())
    }

    /// The topology for this broker, without the queues that are someone else's.
    fn topology_on(&self, connection: &Connection) -> Topology {
        let mut topology = self.topology.clone();
        // A broker that was old still counts as old after an upgrade: its feature flags, which we
        // cannot see, are still off.
        let old = connection.version() < FIRST_WITH_LADDER;
        if self.seen_old_broker.fetch_or(old, Ordering::Relaxed) || old {
            topology = topology.before_3_13_3();
        }
        [SideQueue::Forward, SideQueue::Suspects]
            .into_iter()
            .filter(|side| !self.owns(*side))
            .fold(topology, Topology::without)
    }

    async fn declarer(&self) -> Result<Declarer<'_>, Error> {
        let connection = self.control.connection().await?;
        let queue = &self.topology.queue;
        let bound = queue.bindings.iter().map(|inlet| &inlet.exchange);
        let exchanges = bound.chain(queue.park_to.iter().map(|(exchange, _)| exchange));
        let names = exchanges.map(|exchange| &exchange.name);
        let ascii =
            (names.chain([&queue.name, &connection.peer().node])).all(|name| name.is_ascii());
        Ok(Declarer {
            connection,
            expendable: (!ascii).then_some(&self.group),
        })
    }

    async fn set_up(&self, setup: &mut Setup<'_>) -> Result<Findings, Error> {
        if !self.group.options.declares {
            let findings = setup.verify().await?;
            if setup.starting {
                self.check_write_permission().await?;
            }
            self.set_up_aside_queue(setup, &findings).await?;
            return Ok(findings);
        }
        let findings = setup.declare().await.map_err(|error| match error.kind() {
            ErrorKind::Permission => {
                error.advise("grant the permission, or see `Worker::without_declaring`")
            }
            _ => error,
        })?;
        setup.parts(&self.added_parts()).await?;
        self.set_up_aside_queue(setup, &findings).await?;
        self.mind_ordered_queue(setup).await?;
        Ok(findings)
    }

    /// What has been declared on demand, beyond the topology's base.
    fn added_parts(&self) -> Parts {
        let mut parts = self.aside_parts();
        parts.add(self.chosen_parts());
        parts
    }

    /// Only a publish shows that we may publish. This one has a key that reaches no queue.
    async fn check_write_permission(&self) -> Result<(), Error> {
        let properties = BasicProperties::default();
        let exchange = &self.topology.names.moves;
        let probe = Publish {
            exchange,
            routing_key: "",
            body: &[],
            properties: &properties,
            mandatory: false,
        };
        match timeout(Duration::from_secs(2), self.moves.send(probe)).await {
            Ok(Err(error)) if error.kind() == ErrorKind::Permission => Err(error),
            // An alarm must not keep a worker from starting.
            _ => Ok(()),
        }
    }

    fn announce(&self, findings: &Findings, broker: &Server) {
        let queue = self.name();
        match &findings.obstacle {
            None => info!(queue, %broker, "retries go by nack"),
            Some(reason) => info!(queue, %broker, reason, "retries go by move"),
        }
        if findings.foreign_exchange {
            warn!(
                queue,
                exchange = self.topology.names.dead_letters,
                "the queue dead-letters to someone else's exchange, so what expires or overflows is not parked; move to a queue of another name"
            );
        }
        let declared = &self.topology.queue;
        let mut settings: Vec<_> = declared
            .arguments
            .iter()
            .map(|(name, _)| name.as_str())
            .collect();
        settings.extend(declared.overflow.map(|_| "x-overflow"));
        if findings.differs && !settings.is_empty() {
            warn!(
                queue,
                ?settings,
                "the queue exists with other arguments, so these settings may not be in force"
            );
        }
        let long_attempts =
            findings.capabilities.counts_deliveries && broker.version() >= FIRST_WITH_QUEUE_TIMEOUT;
        if self.longest_timeout > Policy::DEFAULT_TIMEOUT && !long_attempts {
            warn!(
                queue,
                timeout = ?self.longest_timeout,
                "the timeout needs a longer consumer timeout than the broker's default of 30 minutes, which cannot be \
                 raised from here for this queue; set a `consumer-timeout` policy, or `consumer_timeout` in rabbitmq.conf"
            );
        }
    }

    /// Whether the work queue has been seen with our arguments since `moment`.
    ///
    /// A queue that was deleted and made again by someone else may have no dead-letter exchange.
    /// Callers that wait together share one check.
    pub(crate) async fn unchanged_since(&self, moment: Instant) -> bool {
        let mut checked = self.declaring.lock().await;
        if checked.is_some_and(|began| began > moment) {
            return true;
        }
        let began = Instant::now();
        let Some(queue) = self.topology.work_queue() else {
            return false;
        };
        let Ok(declarer) = self.declarer().await else {
            return false;
        };
        let unchanged = declarer.queue(&queue, true).await.is_ok();
        if unchanged {
            *checked = Some(began);
        } else {
            self.request_repair();
        }
        unchanged
    }

    /// Waits until the broker has read the acks that were given before the call. AMQP doesn't confirm
    /// an ack, so this leaves time for them to be written, and then makes a round trip behind them.
    /// Callers that wait together share one.
    pub(crate) async fn acks_read(&self) {
        sleep(Duration::from_millis(50)).await;
        let written = Instant::now();
        let mut last = self.round_trip.lock().await;
        if last.is_none_or(|began| began < written) {
            *last = Some(Instant::now());
            let _ = timeout(Duration::from_secs(5), self.counts(self.name())).await;
        }
    }

    pub(crate) fn request_repair(&self) {
        self.repair_wanted.notify_one();
    }

    /// Repairs periodically and on request. A deleted exchange gives no other sign.
    async fn keep_declared(&self) {
        let log = LogOnce::new(self.name(), "the topology is whole again");
        let (interval, mut rounds) = (self.group.options.repair_interval, self.activity.rounds());
        let mut failures = 0;
        loop {
            tokio::select! {
                biased;
                () = self.repair_wanted.notified() => {}
                () = rounds.after(interval) => {}
            }
            match Box::pin(self.declare_all(true)).await {
                Ok(_) => {
                    failures = 0;
                    log.over();
                }
                // Whoever consumes reports an unreachable broker.
                Err(error) if error.is_transient() => {}
                Err(error) => {
                    failures += 1;
                    log.report("cannot repair the topology", &error);
                    self.activity.note();
                    self.control.renew_after(&error).await;
                    if error.kind() == ErrorKind::Permission {
                        // They may have been refusals of an expired token.
                        lock(&self.state).memory.forget_refusals();
                    }
                }
            }
            sleep(pause_after_refusals(failures).min(interval)).await;
        }
    }
}
