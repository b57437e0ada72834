//! Declares every name beside the work queue before anything is bound, and takes them back if one
//! turns out to be someone else's.
//!
//! Looking first would be simpler, but each look at a free name is an error in the broker's log
//! and in lapin's. So the order tells what is safe to take back: first the pieces whose arguments
//! only we use, then the user's exchanges, and last `Q.move`. While there is no `Q.move`, no worker
//! has finished starting, and nothing has been sent to our queues.

use super::{Piece, Setup, conflict};
use crate::format::topology::ExchangePart;
use crate::model::{Error, ErrorKind};
use crate::service::queue::ownership::Sign;

/// The names that are someone else's, and that we can do without.
#[derive(Default)]
pub(super) struct Clashes {
    /// The broker's account of the exchange that has the name `Q.dlx`.
    pub(super) dead_letters: Option<String>,
    pub(super) forward: Option<Sign>,
}

impl Setup<'_> {
    pub(super) async fn claim_names(&mut self) -> Result<Clashes, Error> {
        let topology = self.topology;
        if self.starting {
            self.check_existing_exchanges().await?;
        }
        let moves = topology.move_exchange();
        let mut declared = Vec::new();
        let (error, moves_is_foreign) = match self.claim_all_but_moves(&mut declared).await {
            Err(error) => (error, false),
            Ok(clashes) => match self.exchange(&moves).await {
                Ok(()) => return Ok(clashes),
                Err(error) => (name_is_taken(error), true),
            },
        };
        if self.starting && error.kind() == ErrorKind::Conflict && !declared.is_empty() {
            let unused = moves_is_foreign || self.is_missing(&Piece::Exchange(moves.name)).await?;
            if unused {
                // The clash is the error to report, whatever becomes of this.
                let _ = self.take_back(&declared).await;
            }
        }
        Err(error)
    }

    async fn claim_all_but_moves(&mut self, declared: &mut Vec<Piece>) -> Result<Clashes, Error> {
        let topology = self.topology;
        let mut clashes = Clashes::default();
        for exchange in topology.dead_letters().exchanges {
            clashes.dead_letters = self.claim_dead_letters(&exchange).await?;
            if clashes.dead_letters.is_none() {
                declared.push(Piece::Exchange(exchange.name));
            }
        }
        let base = topology.base();
        for exchange in base.exchanges {
            if exchange.name != topology.names.moves {
                self.exchange(&exchange).await.map_err(name_is_taken)?;
                declared.push(Piece::Exchange(exchange.name));
            }
        }
        for queue in base.queues {
            let claimed = self.queue(&queue).await;
            if queue.name == topology.names.forward {
                clashes.forward = self.judge_forward(claimed).await?;
                if clashes.forward.is_some() {
                    continue;
                }
            } else {
                claimed.map_err(name_is_taken)?;
            }
            declared.push(Piece::Queue(queue.name));
        }
        if self.starting {
            self.declare_users_exchanges().await?;
        }
        Ok(clashes)
    }

    async fn claim_dead_letters(
        &mut self,
        exchange: &ExchangePart,
    ) -> Result<Option<String>, Error> {
        let clash = conflict(self.exchange(exchange).await)?;
        let work = Piece::Queue(self.topology.names.work.clone());
        match clash {
            Some(cause) if self.starting && self.is_missing(&work).await? => {
                let message = format!(
                    "a new queue would dead-letter to '{}', which is someone else's exchange, where \
                     messages could be lost; give the queue another name, or declare it yourself \
                     and use `Queue::existing` ({cause})",
                    exchange.name
                );
                Err(Error::new(ErrorKind::Conflict, message))
            }
            clash => Ok(clash),
        }
    }

    async fn judge_forward(&mut self, claimed: Result<(), Error>) -> Result<Option<Sign>, Error> {
        if conflict(claimed)?.is_some() {
            return Ok(Some(Sign::OtherArguments));
        }
        if !self.starting {
            return Ok(None);
        }
        // The last worker may have stopped using it, and a restart must not send dead letters there.
        let found = self
            .declarer
            .find_queue(&self.topology.names.forward)
            .await?;
        Ok((found.consumers > 0).then_some(Sign::ConsumerAtStart))
    }

    /// The exchanges come first. The broker refuses to delete one that has a binding, which ends
    /// this before any queue is touched.
    async fn take_back(&mut self, declared: &[Piece]) -> Result<(), Error> {
        for piece in declared {
            match piece {
                Piece::Exchange(name) => self.declarer.delete_unused_exchange(name).await?,
                Piece::Queue(name) => self.declarer.delete_idle_queue(name).await?,
            }
        }
        Ok(())
    }
}

fn name_is_taken(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Conflict => {
            error.advise("that name is someone else's, so rename it or the work queue")
        }
        _ => error,
    }
}
