//! What is declared on the broker, as a value.

mod aside;
mod check;
mod definitions;
mod names;
mod ordered;
mod parts;
mod role;
mod routing;
#[cfg(test)]
mod tests;
mod view;

use std::collections::BTreeSet;
use std::time::Duration;

use dlx_retry_syntax::limits::MAX_TIMEOUT;
use lapin::types::AMQPValue;

pub(crate) use self::aside::ReturnsTo;
pub(crate) use self::names::{Names, SideQueue, check_key, check_name};
pub(crate) use self::parts::{Binding, ExchangePart, Parts, QueuePart};
use self::parts::{table, text};
pub use self::role::Role;
pub(crate) use self::routing::EXCHANGE_TYPES;
use crate::format::schedule::{Holding, Schedule, chosen_grid, step_key};
use crate::model::{Error, Exchange, Overflow, Policy, Queue, Reason};

/// The work queue's delivery limit. It is constant, so that no setting changes its arguments.
pub(crate) const DELIVERY_LIMIT: u32 = 50;

/// The queues, exchanges and bindings that a consumer needs.
///
/// A worker declares them itself. Where it may not, an administrator imports the
/// [`definitions`](Self::definitions).
///
/// ```
/// use dlx_retry::{Policy, Topology};
///
/// let json = Topology::new("orders", &Policy::default())?.definitions("/");
/// assert!(json.contains("orders.retry.2.30s"));
/// # Ok::<(), dlx_retry::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Topology {
    pub(crate) queue: Queue,
    pub(crate) names: Names,
    pub(crate) schedule: Schedule,
    holdings: BTreeSet<Holding>,
    pub(crate) is_ordered: bool,
    old_broker: bool,
    /// The side queues that are someone else's. The parking lot takes their place.
    foreign: BTreeSet<SideQueue>,
}

impl Topology {
    /// The topology for this work queue and policy, or what is wrong with them.
    pub fn new(queue: impl Into<Queue>, policy: &Policy) -> Result<Self, Error> {
        let queue = queue.into();
        let names = policy
            .check()
            .and_then(|()| check::check(&queue))
            .and_then(|()| Names::new(&queue.name))
            .map_err(|error| error.on_queue(&queue.name))?;
        let schedule = Schedule::new(policy);
        let holdings = schedule.holdings().collect();
        Ok(Self {
            queue,
            names,
            schedule,
            holdings,
            is_ordered: false,
            old_broker: false,
            foreign: BTreeSet::new(),
        })
    }

    /// Adds the holding queues for every delay up to `longest` that a handler can choose with
    /// [`retry_after`](crate::Failure::retry_after) or [`postpone`](crate::Failure::postpone), or a
    /// publisher with [`send_after`](crate::Publisher::send_after). Whoever may declare adds each on
    /// first use.
    #[must_use]
    pub fn chosen_delays(mut self, longest: Duration) -> Self {
        let last = chosen_grid()
            .position(|delay| delay >= longest)
            .unwrap_or(usize::MAX - 1);
        let holdings = chosen_grid()
            .take(last + 1)
            .map(|delay| Holding { step: None, delay });
        self.holdings.extend(holdings);
        self
    }

    /// The topology for RabbitMQ before 3.13.3, which has no ladder. A worker that may declare
    /// sees the broker's version for itself.
    #[must_use]
    pub fn before_3_13_3(mut self) -> Self {
        self.old_broker = true;
        self
    }

    /// Adds the holding queues for a route with this policy.
    pub(crate) fn add_route(&mut self, policy: &Policy) {
        (self.holdings).extend(self.schedule.of_route(policy).holdings());
    }

    pub(crate) fn without(mut self, side: SideQueue) -> Self {
        self.foreign.insert(side);
        self
    }

    /// Whether `Q.dlx` tells one reason from another. If not, it parks whatever it gets.
    pub(crate) fn routes_by_reason(&self) -> bool {
        !self.old_broker
    }

    pub(crate) fn has_holding(&self, holding: Holding) -> bool {
        self.holdings.contains(&holding)
    }

    /// Why a nack could lose a message even on the queue as we declare it, if it could.
    pub(crate) fn obstacle_to_nack(&self) -> Option<&'static str> {
        if self.queue.existing {
            Some("someone else declares the queue")
        } else if self.queue.classic {
            Some("a classic queue can lose what it dead-letters")
        } else if self.queue.overflow == Some(Overflow::DropHead) {
            Some("a drop-head queue can lose what it dead-letters")
        } else if self.old_broker {
            Some("brokers before 3.13.3 can drop messages that loop")
        } else {
            None
        }
    }

    /// Everything, in one list.
    pub(crate) fn all(&self) -> Parts {
        let mut all = Parts {
            queues: self.work_queue().into_iter().collect(),
            ..Parts::default()
        };
        all.add(self.base());
        all.add(self.dead_letters());
        all.add(self.inlets());
        if self.is_ordered {
            all.add(self.sign_of_ordered_queue());
        }
        if self.queue.existing {
            all.add(self.aside_queue());
            all.add(self.aside_exchange());
            all.add(self.holdings(ReturnsTo::AsideQueue));
        }
        if self.obstacle_to_nack().is_none() {
            all.add(self.ladder());
            all.add(self.pointer());
        } else if self.routes_by_reason() {
            let [wanted, _] = self.ways_to_park_rejected();
            all.bindings.push(wanted);
        }
        all
    }

    /// `None` if someone else declares it.
    pub(crate) fn work_queue(&self) -> Option<QueuePart> {
        let queue = &self.queue;
        let overflow = queue.overflow.unwrap_or(Overflow::RejectPublish);
        let mut arguments = vec![
            (
                "x-queue-type",
                text(if queue.classic { "classic" } else { "quorum" }),
            ),
            ("x-dead-letter-exchange", text(&self.names.dead_letters)),
            (
                "x-overflow",
                text(match overflow {
                    Overflow::RejectPublish => "reject-publish",
                    Overflow::DropHead => "drop-head",
                    Overflow::RejectPublishDlx => "reject-publish-dlx",
                }),
            ),
        ];
        // RabbitMQ 4.3 refuses a consumer timeout on a classic queue.
        if !queue.classic {
            arguments.push(("x-delivery-limit", i64::from(DELIVERY_LIMIT).into()));
            arguments.push(consumer_timeout());
            if overflow == Overflow::RejectPublish {
                arguments.push(at_least_once());
            }
        }
        arguments.extend(
            queue
                .arguments
                .iter()
                .map(|(name, value)| (name.as_str(), value.clone())),
        );
        (!queue.existing).then(|| QueuePart {
            name: queue.name.clone(),
            arguments: table(arguments),
        })
    }

    /// What moves need: every queue beside the work queue, and the way into each.
    pub(crate) fn base(&self) -> Parts {
        let names = &self.names;
        let mut base = Parts {
            exchanges: vec![
                self.move_exchange(),
                ExchangePart::new(&names.returns, "fanout", None).internal(),
            ],
            ..Parts::default()
        };
        base.add(self.holdings(ReturnsTo::WorkQueue));
        base.add(self.reached_by_move(keeping(&names.parked, None)));
        if !self.foreign.contains(&SideQueue::Suspects) {
            base.queues
                .push(keeping(&names.suspects, Some(consumer_timeout())));
        }
        let [wanted, _] = self.ways_for_suspects();
        base.bindings.push(wanted);
        if self.is_ordered {
            base.add(self.ordered_queues());
        }
        if self.forwards() {
            base.queues.push(keeping(&names.forward, None));
        }
        base
    }

    pub(crate) fn move_exchange(&self) -> ExchangePart {
        ExchangePart::new(&self.names.moves, "direct", None)
    }

    /// The binding that a suspect is to take, and the one that it must not.
    pub(crate) fn ways_for_suspects(&self) -> [Binding; 2] {
        let names = &self.names;
        let mut queues = [&names.suspects, &names.parked];
        if self.foreign.contains(&SideQueue::Suspects) {
            queues.reverse();
        }
        queues.map(|queue| Binding::new(&names.moves, queue, &names.suspects))
    }

    pub(crate) fn holdings(&self, to: ReturnsTo) -> Parts {
        let mut parts = Parts::default();
        for holding in &self.holdings {
            parts.add(self.holding(*holding, to));
        }
        parts
    }

    pub(crate) fn holding(&self, holding: Holding, to: ReturnsTo) -> Parts {
        let key = holding
            .step
            .map_or("dlx-retry.wait".into(), |step| step_key(step + 1));
        self.reached_by_move(QueuePart {
            name: self.names.holding(holding, to),
            arguments: table([
                ("x-queue-type", text("quorum")),
                ("x-message-ttl", (holding.delay.as_millis() as i64).into()),
                ("x-dead-letter-exchange", text(self.names.returns_to(to))),
                ("x-dead-letter-routing-key", text(&key)),
                ("x-overflow", text("reject-publish")),
                ("x-delivery-limit", NO_DELIVERY_LIMIT.into()),
                at_least_once(),
            ]),
        })
    }

    /// An exchange that routes nothing. AMQP cannot list queues, so it tells `dlx status` that it is
    /// worth looking for each holding queue that a chosen delay can have.
    pub(crate) fn sign_of_chosen_delays(&self) -> Parts {
        Parts {
            exchanges: vec![ExchangePart::new(&self.names.chosen_sign, "fanout", None).internal()],
            ..Parts::default()
        }
    }

    /// The exchange that sorts what the broker dead-letters.
    pub(crate) fn dead_letters(&self) -> Parts {
        let names = &self.names;
        let [target, _] = self.dead_letter_targets();
        Parts {
            exchanges: vec![ExchangePart::new(
                &names.dead_letters,
                "headers",
                Some(&names.returns),
            )],
            queues: Vec::new(),
            bindings: self.dead_letter_bindings(target, self.old_broker),
        }
    }

    /// The bindings that another broker version or another `park_to` may have left.
    pub(crate) fn outdated_bindings(&self) -> Vec<Binding> {
        let current = self.dead_letters().bindings;
        let mut outdated: Vec<_> = (self.dead_letter_targets().into_iter())
            .flat_map(|target| [false, true].map(|old| self.dead_letter_bindings(target, old)))
            .flatten()
            .filter(|binding| !current.contains(binding))
            .collect();
        if !self.routes_by_reason() {
            outdated.extend(self.ways_to_park_rejected());
        }
        outdated
    }

    /// For a queue with no ladder: the binding that parks what another consumer rejects, and the
    /// one that another `park_to` may have left.
    pub(crate) fn ways_to_park_rejected(&self) -> [Binding; 2] {
        self.dead_letter_targets()
            .map(|target| self.by_reason(Reason::Rejected, target))
    }

    /// The ways into the work queue, and the user's exchanges.
    pub(crate) fn inlets(&self) -> Parts {
        let names = &self.names;
        let mut inlets = Parts::default();
        inlets
            .bindings
            .push(Binding::new(&names.returns, &names.work, ""));
        inlets
            .bindings
            .push(Binding::new(&names.moves, &names.work, &names.work));
        for inlet in &self.queue.bindings {
            let arguments = inlet.arguments.iter();
            inlets.bindings.push(Binding {
                arguments: table(arguments.map(|(name, value)| (name.as_str(), value.clone()))),
                ..Binding::new(&inlet.exchange.name, &names.work, &inlet.key)
            });
        }
        let bound = self.queue.bindings.iter().map(|inlet| &inlet.exchange);
        for Exchange { name, kind } in
            bound.chain(self.queue.park_to.iter().map(|(exchange, _)| exchange))
        {
            let known =
                name.starts_with("amq.") || inlets.exchanges.iter().any(|part| part.name == *name);
            if let (Some(kind), false) = (kind, known) {
                inlets.exchanges.push(ExchangePart::new(name, kind, None));
            }
        }
        inlets
    }

    /// The exchanges that lead a nacked message to its step.
    pub(crate) fn ladder(&self) -> Parts {
        let fingerprint = self.schedule.fingerprint();
        let (steps, first) = (
            self.names.steps(&fingerprint),
            self.names.first(&fingerprint),
        );
        let mut bindings = Vec::new();
        for (holding, step) in self.schedule.steps().zip(1..) {
            let queue = self.names.holding(holding, ReturnsTo::WorkQueue);
            bindings.push(Binding::new(&steps, &queue, &step_key(step)));
            if step == 1 {
                bindings.push(Binding::new(&first, &queue, ""));
            }
            if step == self.schedule.steps().len() {
                bindings.push(Binding::new(&steps, &queue, &step_key(step + 1)));
            }
        }
        let exchanges = vec![
            ExchangePart::new(&first, "fanout", Some(&self.names.returns)),
            ExchangePart::new(&steps, "direct", Some(&first)),
        ];
        Parts {
            exchanges,
            queues: Vec::new(),
            bindings,
        }
    }

    /// The one exchange that says which schedule is in force, and the way to it.
    pub(crate) fn pointer(&self) -> Parts {
        let binding = Binding {
            to_exchange: true,
            ..self.by_reason(Reason::Rejected, &self.names.pointer)
        };
        Parts {
            exchanges: vec![self.pointer_exchange()],
            queues: Vec::new(),
            bindings: vec![binding],
        }
    }

    pub(crate) fn pointer_exchange(&self) -> ExchangePart {
        let steps = self.names.steps(&self.schedule.fingerprint());
        ExchangePart::new(&self.names.pointer, "fanout", Some(&steps)).internal()
    }

    fn forwards(&self) -> bool {
        self.queue.park_to.is_some() && !self.foreign.contains(&SideQueue::Forward)
    }

    /// The queue that takes the broker's dead letters, and then the one that doesn't.
    fn dead_letter_targets(&self) -> [&str; 2] {
        let Names {
            forward, parked, ..
        } = &self.names;
        if self.forwards() {
            [forward, parked]
        } else {
            [parked, forward]
        }
    }

    fn reached_by_move(&self, queue: QueuePart) -> Parts {
        let binding = Binding::new(&self.names.moves, &queue.name, &queue.name);
        Parts {
            exchanges: Vec::new(),
            queues: vec![queue],
            bindings: vec![binding],
        }
    }

    fn dead_letter_bindings(&self, target: &str, old_broker: bool) -> Vec<Binding> {
        if old_broker {
            let arguments = table([("x-match", text("all"))]);
            return vec![Binding {
                arguments,
                ..Binding::new(&self.names.dead_letters, target, "")
            }];
        }
        [Reason::Expired, Reason::MaxLength, Reason::DeliveryLimit]
            .map(|reason| self.by_reason(reason, target))
            .into()
    }

    fn by_reason(&self, reason: Reason, target: &str) -> Binding {
        let arguments = table([
            ("x-match", text("all-with-x")),
            ("x-last-death-reason", text(reason.as_str())),
        ]);
        Binding {
            arguments,
            ..Binding::new(&self.names.dead_letters, target, "")
        }
    }
}

/// Looking at a message counts as a delivery. `-1` means no limit on 4.x, but a limit of none on 3.x.
const NO_DELIVERY_LIMIT: i64 = i32::MAX as i64;

/// A queue that never drops a message.
fn keeping(name: &str, extra: impl IntoIterator<Item = (&'static str, AMQPValue)>) -> QueuePart {
    let arguments = [
        ("x-queue-type", text("quorum")),
        ("x-overflow", text("reject-publish")),
        ("x-delivery-limit", NO_DELIVERY_LIMIT.into()),
    ];
    QueuePart {
        name: name.into(),
        arguments: table(arguments.into_iter().chain(extra)),
    }
}

fn at_least_once() -> (&'static str, AMQPValue) {
    ("x-dead-letter-strategy", text("at-least-once"))
}

/// An hour above the longest `timeout`, so that ours always fires first.
fn consumer_timeout() -> (&'static str, AMQPValue) {
    (
        "x-consumer-timeout",
        (MAX_TIMEOUT.as_millis() as i64 + 3_600_000).into(),
    )
}
