//! Brings the broker into line with a topology, at start-up and on every repair.

use std::collections::HashMap;

use super::declarer::{Declarer, UNWORDED};
use crate::topology::{ExchangePart, Parts, QueuePart, Topology};
use crate::verdict::Abilities;
use crate::{Error, ErrorKind};

/// Workers that start together can each replace the pointer under another.
const SWAP_TRIES: usize = 10;

/// What the work queue turned out to be.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Findings {
    pub(super) abilities: Abilities,
    /// Why retries are moves, if they are.
    pub(super) obstacle: Option<String>,
    /// Whether the queue exists with other arguments than the user's.
    pub(super) differs: bool,
}

pub(super) struct Setup<'a> {
    pub(super) declarer: Declarer,
    pub(super) topology: &'a Topology,
    /// A start puts its schedule in force. A repair leaves the one that is.
    pub(super) starting: bool,
    /// A periodic repair takes on trust what the last connection checked.
    pub(super) periodic: bool,
    /// The queues and exchanges that a repair found missing.
    pub(super) repaired: Vec<String>,
    pub(super) refusals: Refusals,
}

/// What the broker has refused to declare. Each refusal is an error in its log and in lapin's, so
/// a periodic repair doesn't ask again while the piece is still there.
pub(super) type Refusals = HashMap<Piece, Error>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Piece {
    Queue(String),
    Exchange(String),
}

impl Setup<'_> {
    /// Declares nothing, and names the first piece that is missing.
    pub(super) async fn verify(&mut self) -> Result<Findings, Error> {
        let mut needed = self.topology.base();
        needed.add(self.topology.inlets());
        // RabbitMQ 4.2.6 and 4.3.0 want configure permission even to look.
        let seen = |found: Result<(), Error>| match found {
            Err(error) if error.kind() == ErrorKind::Permission => Ok(()),
            other => other,
        };
        let verified = async {
            seen(
                self.declarer
                    .find_queue(&self.topology.names.work)
                    .await
                    .map(drop),
            )?;
            for queue in &needed.queues {
                seen(self.declarer.find_queue(&queue.name).await.map(drop))?;
            }
            for exchange in &needed.exchanges {
                seen(self.declarer.find_exchange(&exchange.name).await)?;
            }
            Ok(())
        };
        verified.await.map_err(|error: Error| match error.kind() {
            ErrorKind::NotFound => {
                error.advise("import `Topology::definitions` for this queue and policy")
            }
            _ => error,
        })?;
        let obstacle =
            Some("this worker declares nothing, so it cannot see the queue's arguments".into());
        Ok(Findings {
            obstacle,
            ..Findings::default()
        })
    }

    pub(super) async fn declare(&mut self) -> Result<Findings, Error> {
        let topology = self.topology;
        let work_queue = topology.work_queue();
        if work_queue.is_none() {
            self.declarer.find_queue(&topology.names.work).await?;
        }
        // Before the work queue, which may dead-letter from its first moment.
        self.parts(&topology.base()).await?;
        let foreign_exchange = conflict(self.parts(&topology.dead_letters()).await)?;
        if foreign_exchange.is_none() {
            for binding in topology.outdated_bindings() {
                self.declarer.unbind(&binding).await?;
            }
            // Again, since a worker with other settings may just have unbound ours.
            for binding in topology.dead_letters().bindings {
                self.declarer.bind(&binding).await?;
            }
        }
        let difference = match &work_queue {
            Some(queue) => self.work_queue(queue).await?,
            None => None,
        };
        self.inlets().await?;

        let differs = difference.is_some();
        let mut obstacle = difference
            .map(|difference| format!("the queue exists with other arguments ({difference})"))
            .or(topology.obstacle_to_nack().map(String::from))
            .or(foreign_exchange);
        if obstacle.is_none() {
            self.parts(&topology.ladder()).await?;
            obstacle = conflict(self.pointer().await)?;
        }
        let counts_deliveries = work_queue.is_some() && !differs && !topology.queue.classic;
        let abilities = Abilities {
            ladder: obstacle.is_none(),
            counts_deliveries,
        };
        Ok(Findings {
            abilities,
            obstacle,
            differs,
        })
    }

    pub(super) async fn parts(&mut self, parts: &Parts) -> Result<(), Error> {
        for exchange in &parts.exchanges {
            self.exchange(exchange).await?;
        }
        for queue in &parts.queues {
            self.queue(queue).await?;
        }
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
        let (name, found) = match piece {
            _ if self.starting => return Ok(false),
            Piece::Exchange(name) => (name, self.declarer.find_exchange(name).await),
            Piece::Queue(name) => (name, self.declarer.find_queue(name).await.map(drop)),
        };
        match &found {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.repaired.push(name.clone());
                self.refusals.remove(piece);
                Ok(false)
            }
            Err(error) if error.kind() != ErrorKind::Permission => Err(error.clone()),
            _ => self
                .refusals
                .get(piece)
                .cloned()
                .map_or(Ok(self.periodic && found.is_ok()), Err),
        }
    }

    fn note_refusal(&mut self, piece: Piece, declared: Result<(), Error>) -> Result<(), Error> {
        declared.inspect_err(|error| {
            if matches!(error.kind(), ErrorKind::Conflict | ErrorKind::Permission) {
                self.refusals.insert(piece, error.clone());
            }
        })
    }

    /// Gives the broker's account of the difference, if the queue exists with other arguments.
    async fn work_queue(&mut self, queue: &QueuePart) -> Result<Option<String>, Error> {
        let difference = conflict(self.queue(queue).await)?;
        // The broker names only the first difference, and durability comes before auto-delete.
        let next = match &difference {
            Some(text) if self.starting && text.contains("arg 'durable'") => {
                self.declarer.queue(queue, false).await.err()
            }
            _ => None,
        };
        for text in difference
            .as_deref()
            .into_iter()
            .chain(next.as_ref().map(Error::message))
        {
            if text.contains("arg 'auto_delete'") || text.contains("RESOURCE_LOCKED") {
                return Err(Error::new(
                    ErrorKind::Conflict,
                    "the queue is exclusive or auto-delete, so it would vanish while retries wait for it",
                ));
            }
        }
        Ok(difference)
    }

    async fn inlets(&mut self) -> Result<(), Error> {
        let inlets = self.topology.inlets();
        for exchange in &inlets.exchanges {
            match self.exchange(exchange).await {
                // It is the user's, and serves as it is.
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                Err(error) if error.kind() == ErrorKind::Permission => {
                    if self
                        .declarer
                        .find_exchange(&exchange.name)
                        .await
                        .is_err_and(|error| error.kind() == ErrorKind::NotFound)
                    {
                        return Err(error);
                    }
                }
                other => other?,
            }
        }
        self.parts(&Parts {
            bindings: inlets.bindings,
            ..Parts::default()
        })
        .await
    }

    async fn pointer(&mut self) -> Result<(), Error> {
        let parts = self.topology.pointer();
        let (pointer, binding) = (&parts.exchanges[0], &parts.bindings[0]);
        let piece = Piece::Exchange(pointer.name.clone());
        for _ in 0..SWAP_TRIES {
            let remembered = self.refusals.contains_key(&piece);
            let Err(error) = self.parts(&parts).await else {
                return Ok(());
            };
            if error.kind() == ErrorKind::NotFound {
                continue;
            }
            let other_schedule = ["inequivalent arg 'alternate-exchange'", UNWORDED];
            if !other_schedule
                .iter()
                .any(|text| error.message().contains(text))
            {
                return Err(error);
            }
            if !self.starting && self.leads_somewhere(&error).await? {
                match self.declarer.bind(binding).await {
                    Err(error) if error.kind() == ErrorKind::NotFound => continue,
                    bound => return bound,
                }
            }
            self.refusals.remove(&piece);
            if remembered {
                // A third schedule may have come since.
                continue;
            }
            // Unbound first, so that nacks in the gap come straight back and don't go unrouted.
            self.declarer.unbind(binding).await?;
            self.declarer.delete_exchange(&pointer.name).await?;
        }
        Err(Error::new(
            ErrorKind::Unreachable,
            "other workers keep replacing the schedule",
        ))
    }

    /// Whether the other schedule, which the broker's refusal names, still has its exchanges.
    async fn leads_somewhere(&mut self, refusal: &Error) -> Result<bool, Error> {
        let current = refusal
            .message()
            .rsplit_once("current is")
            .and_then(|(_, name)| name.rsplit_once(".steps."));
        let Some(fingerprint) = current
            .and_then(|(_, rest)| rest.get(..8))
            .filter(|text| !text.contains('.'))
        else {
            // The broker cuts its text at 255 bytes.
            return Ok(true);
        };
        let names = &self.topology.names;
        for exchange in [names.steps(fingerprint), names.first(fingerprint)] {
            self.look_for(&Piece::Exchange(exchange.clone())).await?;
            if self.repaired.contains(&exchange) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Turns "it exists, and is something else" into its text.
fn conflict(declared: Result<(), Error>) -> Result<Option<String>, Error> {
    match declared {
        Err(error) if error.kind() == ErrorKind::Conflict => Ok(Some(error.message().into())),
        other => other.map(|()| None),
    }
}
