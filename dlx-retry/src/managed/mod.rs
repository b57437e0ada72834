//! A work queue on a live broker: its connections, and keeping its topology in repair.

mod declarer;
mod setup;
mod trouble;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lapin::BasicProperties;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

pub(crate) use self::declarer::Declarer;
use self::setup::{Findings, Refusals, Setup};
pub(crate) use self::trouble::Trouble;
use crate::amqp::{AddressSource, Connection, Link, Publish, Sender, Version};
use crate::schedule::Holding;
use crate::telemetry::Metrics;
use crate::topology::{Parts, Topology};
use crate::verdict::Abilities;
use crate::{Error, ErrorKind, Policy, Queue, lock};

const FIRST_WITH_LADDER: Version = Version([3, 13, 3]);
const FIRST_WITH_QUEUE_TIMEOUT: Version = Version([3, 12, 0]);

/// How a worker treats the broker.
#[derive(Clone)]
pub(crate) struct Access {
    pub(crate) source: AddressSource,
    pub(crate) client_name: String,
    pub(crate) declares: bool,
    pub(crate) repair_interval: Duration,
}

impl Access {
    pub(crate) fn new(source: AddressSource) -> Self {
        let program = std::env::current_exe().ok();
        let program = program
            .as_ref()
            .and_then(|path| path.file_stem())
            .unwrap_or_default();
        Self {
            source,
            client_name: format!("{}@{}", program.display(), crate::host()),
            declares: true,
            repair_interval: Duration::from_secs(30),
        }
    }
}

pub(crate) struct ManagedQueue {
    pub(crate) topology: Topology,
    pub(crate) policy: Policy,
    pub(crate) metrics: Metrics,
    /// Consumes and declares. It never publishes, so an alarm never blocks it.
    pub(crate) control: Link,
    pub(crate) publishing: Arc<Link>,
    pub(crate) moves: Sender,
    /// Opened only for names that aren't ASCII. See `Declarer::expendable`.
    spare: Arc<Link>,
    access: Access,
    state: Mutex<State>,
    /// One declaration at a time. It holds the time at which the last check of the work queue began.
    declaring: tokio::sync::Mutex<Option<Instant>>,
    repair_wanted: Notify,
    seen_old_broker: AtomicBool,
}

#[derive(Default)]
struct State {
    /// `None` until the first declaration.
    findings: Option<Findings>,
    frame_max: usize,
    refusals: Refusals,
    /// The holding queues that were added for handlers' chosen delays.
    chosen: BTreeSet<Holding>,
}

impl ManagedQueue {
    pub(crate) fn new(access: Access, queue: Queue, policy: Policy) -> Result<Arc<Self>, Error> {
        let topology = Topology::new(queue, &policy)?;
        let name = &topology.names.work;
        let link = |job| {
            Link::new(
                access.source.clone(),
                format!("{} {name} ({job})", access.client_name),
            )
        };
        let publishing = Arc::new(link("publish"));
        Ok(Arc::new(Self {
            metrics: Metrics::new(name),
            control: link("consume"),
            spare: Arc::new(link("declare")),
            moves: Sender::new(publishing.clone()),
            publishing,
            topology,
            policy,
            access,
            state: Mutex::default(),
            declaring: tokio::sync::Mutex::default(),
            repair_wanted: Notify::new(),
            seen_old_broker: AtomicBool::new(false),
        }))
    }

    pub(crate) fn name(&self) -> &str {
        &self.topology.names.work
    }

    pub(crate) fn abilities(&self) -> Abilities {
        lock(&self.state)
            .findings
            .as_ref()
            .map(|findings| findings.abilities)
            .unwrap_or_default()
    }

    pub(crate) fn is_declared(&self) -> bool {
        lock(&self.state).findings.is_some()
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
        let _one_at_a_time = self.declaring.lock().await;
        // It stays old for life: after an upgrade, the feature flags that we cannot see are still off.
        let old = connection.version() < FIRST_WITH_LADDER;
        let old_broker = self.seen_old_broker.fetch_or(old, Ordering::Relaxed) || old;
        let topology = if old_broker {
            self.topology.clone().before_3_13_3()
        } else {
            self.topology.clone()
        };
        let starting = !self.is_declared();
        let mut setup = Setup {
            declarer: self.declarer().await?,
            topology: &topology,
            starting,
            repaired: Vec::new(),
            periodic,
            refusals: if periodic {
                lock(&self.state).refusals.clone()
            } else {
                Refusals::new()
            },
        };
        let findings = self.set_up(&mut setup).await;
        if !setup.repaired.is_empty() {
            self.metrics.repaired(setup.repaired.len());
            warn!(queue = self.name(), missing = ?setup.repaired, "repaired the topology; a deleted queue took its messages with it");
        }
        let findings = findings?;

        let mut state = lock(&self.state);
        state.frame_max = connection.frame_max();
        state.refusals = setup.refusals;
        if state.findings.as_ref() != Some(&findings) {
            self.announce(&findings, connection.version());
            state.findings = Some(findings);
        }
        drop(state);
        Ok(connection)
    }

    async fn declarer(&self) -> Result<Declarer, Error> {
        let connection = self.control.connection().await?;
        let exchanges = self.topology.inlets().exchanges;
        let ascii = exchanges
            .iter()
            .map(|exchange| exchange.name.as_str())
            .chain([self.name(), &connection.node])
            .all(str::is_ascii);
        if ascii {
            Ok(Declarer::new(connection))
        } else {
            Declarer::expendable(&self.spare).await
        }
    }

    async fn set_up(&self, setup: &mut Setup<'_>) -> Result<Findings, Error> {
        if !self.access.declares {
            let findings = setup.verify().await?;
            if setup.starting {
                self.check_write_permission().await?;
            }
            return Ok(findings);
        }
        let findings = setup.declare().await.map_err(|error| match error.kind() {
            ErrorKind::Permission => {
                error.advise("grant the permission, or see `Worker::without_declaring`")
            }
            _ => error,
        })?;
        let mut chosen = Parts::default();
        lock(&self.state)
            .chosen
            .iter()
            .for_each(|holding| chosen.add(self.topology.holding(*holding)));
        setup.parts(&chosen).await?;
        Ok(findings)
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

    fn announce(&self, findings: &Findings, broker: Version) {
        let queue = self.name();
        match &findings.obstacle {
            None => info!(queue, %broker, "retries go by nack"),
            Some(reason) => info!(queue, %broker, reason, "retries go by move"),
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
            findings.abilities.counts_deliveries && broker >= FIRST_WITH_QUEUE_TIMEOUT;
        if self.policy.timeout > Policy::DEFAULT_TIMEOUT && !long_attempts {
            warn!(
                queue,
                timeout = ?self.policy.timeout,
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
        let Ok(mut declarer) = self.declarer().await else {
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

    /// Declares a holding queue for a chosen delay, the first time that it is needed.
    pub(crate) async fn provide(&self, holding: Holding) -> Result<(), Error> {
        let provided =
            || self.topology.has_holding(holding) || lock(&self.state).chosen.contains(&holding);
        if !self.access.declares || provided() {
            return Ok(());
        }
        let _one_at_a_time = self.declaring.lock().await;
        if !provided() {
            let declarer = self.declarer().await?;
            let mut setup = Setup {
                declarer,
                topology: &self.topology,
                starting: true,
                periodic: false,
                repaired: Vec::new(),
                refusals: Refusals::new(),
            };
            Box::pin(setup.parts(&self.topology.holding(holding))).await?;
            lock(&self.state).chosen.insert(holding);
        }
        Ok(())
    }

    pub(crate) fn request_repair(&self) {
        self.repair_wanted.notify_one();
    }

    /// Repairs periodically and on request, for ever. A deleted exchange gives no other sign.
    pub(crate) async fn keep_in_repair(&self) {
        let trouble = Trouble::new(self.name(), "the topology is whole again");
        loop {
            let _ = timeout(self.access.repair_interval, self.repair_wanted.notified()).await;
            if !self.is_declared() {
                continue;
            }
            match Box::pin(self.declare_all(true)).await {
                Ok(_) => trouble.over(),
                // Whoever consumes reports an unreachable broker.
                Err(error) if error.is_transient() => {}
                Err(error) => trouble.report("cannot repair the topology", &error),
            }
            sleep(self.access.repair_interval.min(Duration::from_secs(1))).await;
        }
    }

    pub(crate) async fn close(&self) {
        tokio::join!(
            self.control.close(),
            self.publishing.close(),
            self.spare.close()
        );
    }
}
