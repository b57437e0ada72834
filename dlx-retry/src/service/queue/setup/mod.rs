//! Brings the broker into line with a topology, at start-up and on every repair.

mod claim;
mod exchanges;
mod pointer;
mod rejected;
mod verify;

use std::collections::{BTreeMap, BTreeSet};

use super::declarer::Declarer;
use super::ownership::Sign;
use crate::engine::QueueCapabilities;
use crate::format::topology::{ExchangePart, Parts, QueuePart, SideQueue, Topology};
use crate::model::{Error, ErrorKind, Refusal};

/// What the work queue turned out to be.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Findings {
    pub(super) capabilities: QueueCapabilities,
    /// Why retries are moves, if they are.
    pub(super) obstacle: Option<String>,
    /// Whether the queue exists with other arguments than the user's.
    pub(super) differs: bool,
    /// Whether our arguments have the queue dead-letter to an exchange that is someone else's.
    pub(super) foreign_exchange: bool,
}

pub(super) struct Setup<'a> {
    pub(super) declarer: Declarer<'a>,
    pub(super) topology: &'a Topology,
    /// A start puts its schedule in force. A repair leaves the one that is.
    pub(super) starting: bool,
    /// A periodic repair takes on trust what the last connection checked.
    pub(super) periodic: bool,
    /// The queues and exchanges that a repair found missing.
    pub(super) repaired: Vec<String>,
    pub(super) memory: Memory,
    /// Set if `Q.forward` looks like someone else's.
    pub(super) sign_on_forward: Option<Sign>,
}

/// What one run leaves for the next. Each refusal is an error in the broker's log and in lapin's,
/// so a periodic repair doesn't ask again.
#[derive(Clone, Default)]
pub(super) struct Memory {
    /// What the broker has refused to declare, for as long as the piece is still there.
    refusals: BTreeMap<Piece, Error>,
    /// What the account may not look at.
    hidden: BTreeSet<Piece>,
    /// The queue for dead letters, when the route for rejected messages was last decided.
    rejected_settled_for: Option<String>,
}

impl Memory {
    /// A new connection may have other permissions, or lead to a broker that has changed.
    pub(super) fn forget_refusals(&mut self) {
        self.refusals.clear();
        self.hidden.clear();
    }

    /// A piece that was made again has lost its bindings.
    pub(super) fn forget_bindings(&mut self) {
        self.rejected_settled_for = None;
    }

    pub(super) fn hidden_names(&self) -> Vec<&str> {
        let names = self.hidden.iter();
        names.map(|piece| piece.name()).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Piece {
    Queue(String),
    Exchange(String),
}

impl Piece {
    fn name(&self) -> &str {
        let (Self::Queue(name) | Self::Exchange(name)) = self;
        name
    }
}

impl<'a> Setup<'a> {
    /// For a start, with nothing remembered.
    pub(super) fn new(declarer: Declarer<'a>, topology: &'a Topology) -> Self {
        Self {
            declarer,
            topology,
            starting: true,
            periodic: false,
            repaired: Vec::new(),
            memory: Memory::default(),
            sign_on_forward: None,
        }
    }

    pub(super) async fn declare(&mut self) -> Result<Findings, Error> {
        let work_queue = self.topology.work_queue();
        if work_queue.is_none() {
            self.declarer.find_queue(&self.topology.names.work).await?;
        }
        let clashes = self.claim_names().await?;
        self.sign_on_forward = clashes.forward;
        let topology = &match clashes.forward {
            Some(_) => self.topology.clone().without(SideQueue::Forward),
            None => self.topology.clone(),
        };
        let foreign_exchange = clashes.dead_letters.is_some();

        // Before the work queue, which may dead-letter from its first moment.
        let [_, outdated] = topology.ways_for_suspects();
        self.declarer.unbind(&outdated).await?;
        self.bind(&topology.base()).await?;
        if !foreign_exchange {
            self.bind(&topology.dead_letters()).await?;
            for binding in topology.outdated_bindings() {
                self.declarer.unbind(&binding).await?;
            }
            // Again, since a worker with other settings may just have unbound ours.
            self.bind(&topology.dead_letters()).await?;
        }
        let difference = match &work_queue {
            Some(queue) => self.work_queue(queue).await?,
            None => None,
        };
        if !self.starting {
            // This late, so that one that we may not make again doesn't hold up the other repairs.
            self.declare_users_exchanges().await?;
        }
        self.bind(&topology.inlets()).await?;

        let differs = difference.is_some();
        let as_declared = work_queue.is_some() && !differs;
        let untested = self.declarer.connection.peer().server.untested().is_some();
        let mut obstacle = difference
            .map(|difference| format!("the queue exists with other arguments ({difference})"))
            .or(untested.then(|| "the server isn't RabbitMQ".into()))
            .or(topology.obstacle_to_nack().map(String::from))
            .or(clashes.dead_letters);
        if obstacle.is_none() {
            self.parts(&topology.ladder()).await?;
            obstacle = conflict(self.pointer().await)?;
        }
        if obstacle.is_none() {
            self.leave_rejected_to_the_ladder().await?;
        } else if topology.routes_by_reason() && !foreign_exchange {
            // No worker nacks on a queue that is known to be classic or drop-head.
            let ladder_possible = !as_declared || topology.obstacle_to_nack().is_none();
            self.park_rejected(topology, ladder_possible).await?;
        }
        let capabilities = QueueCapabilities {
            ladder: obstacle.is_none(),
            counts_deliveries: as_declared && !topology.queue.classic && !untested,
        };
        Ok(Findings {
            capabilities,
            obstacle,
            differs,
            foreign_exchange: foreign_exchange && as_declared,
        })
    }

    pub(super) async fn parts(&mut self, parts: &Parts) -> Result<(), Error> {
        for exchange in &parts.exchanges {
            self.exchange(exchange).await?;
        }
        for queue in &parts.queues {
            self.queue(queue).await?;
        }
        self.bind(parts).await
    }

    async fn bind(&mut self, parts: &Parts) -> Result<(), Error> {
        for binding in &parts.bindings {
            self.declarer.bind(binding).await?;
        }
        Ok(())
    }

    async fn exchange(&mut self, exchange: &ExchangePart) -> Result<(), Error> {
        let piece = Piece::Exchange(exchange.name.clone());
        // The pointer's argument says which schedule is in force.
        if self.look_for(&piece).await? && exchange.name != self.topology.names.pointer {
            return Ok(());
        }
        let declared = self.declarer.exchange(exchange).await;
        self.note_refusal(piece, declared)
    }

    async fn queue(&mut self, queue: &QueuePart) -> Result<(), Error> {
        let piece = Piece::Queue(queue.name.clone());
        // The work queue's arguments decide whether a nack is safe.
        if self.look_for(&piece).await? && queue.name != self.topology.names.work {
            return Ok(());
        }
        let declared = self.declarer.queue(queue, true).await;
        self.note_refusal(piece, declared)
    }

    /// In a repair: notes the piece if it is missing, and otherwise repeats an earlier refusal.
    /// Gives `true` if it can be taken as it stands.
    async fn look_for(&mut self, piece: &Piece) -> Result<bool, Error> {
        if self.starting {
            return Ok(false);
        }
        match self.look(piece).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.repaired.push(piece.name().into());
                self.memory.refusals.remove(piece);
                self.memory.forget_bindings();
                Ok(false)
            }
            Err(error) => Err(error),
            Ok(seen) => match self.memory.refusals.get(piece) {
                Some(refusal) => Err(refusal.clone()),
                None => Ok(self.periodic && seen),
            },
        }
    }

    /// Fails if the piece is missing. Gives `false` if the account may not look: RabbitMQ 4.2.6 and
    /// 4.3.0 want configure permission on the name, and later versions want any permission on it.
    async fn look(&mut self, piece: &Piece) -> Result<bool, Error> {
        let found = match piece {
            _ if self.memory.hidden.contains(piece) => return Ok(false),
            Piece::Exchange(name) => self.declarer.find_exchange(name).await,
            Piece::Queue(name) => self.declarer.find_queue(name).await.map(drop),
        };
        match found {
            Err(error) if error.kind() == ErrorKind::Permission => {
                self.memory.hidden.insert(piece.clone());
                Ok(false)
            }
            found => found.map(|()| true),
        }
    }

    async fn is_missing(&mut self, piece: &Piece) -> Result<bool, Error> {
        match self.look(piece).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(true),
            found => found.map(|_| false),
        }
    }

    fn note_refusal(&mut self, piece: Piece, declared: Result<(), Error>) -> Result<(), Error> {
        declared.inspect_err(|error| {
            if matches!(error.kind(), ErrorKind::Conflict | ErrorKind::Permission) {
                self.memory.refusals.insert(piece, error.clone());
            }
        })
    }

    /// Gives the broker's account of the difference, if the queue exists with other arguments.
    async fn work_queue(&mut self, queue: &QueuePart) -> Result<Option<String>, Error> {
        let refusal = match self.queue(queue).await {
            Err(error) if error.kind() == ErrorKind::Conflict => error,
            declared => return declared.map(|()| None),
        };
        // The broker names only the first difference, and durability comes before auto-delete.
        let next = if self.starting && differs_in(&refusal, "durable") {
            self.declarer.queue(queue, false).await.err()
        } else {
            None
        };
        let vanishes =
            |error: &Error| error.is(Refusal::Locked) || differs_in(error, "auto_delete");
        if vanishes(&refusal) || next.as_ref().is_some_and(vanishes) {
            return Err(Error::new(
                ErrorKind::Conflict,
                "the queue is exclusive or auto-delete, so it would vanish while retries wait for it",
            ));
        }
        Ok(Some(refusal.message().into()))
    }
}

/// Turns "it exists, and is something else" into its text.
fn conflict(declared: Result<(), Error>) -> Result<Option<String>, Error> {
    match declared {
        Err(error) if error.kind() == ErrorKind::Conflict => Ok(Some(error.message().into())),
        other => other.map(|()| None),
    }
}

fn differs_in(error: &Error, argument: &str) -> bool {
    error.refusal().is_some_and(|why| why.differs_in(argument))
}
