//! One delivery, and the means to settle it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lapin::Acker;
use lapin::options::{BasicAckOptions, BasicNackOptions};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Hold;
use crate::verdict::Move;
use crate::{Message, Outcome};

/// How often an acker is asked whether its channel lives, where nobody tells us.
const LIVENESS_POLL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Settlement {
    Ack,
    /// With requeue=false.
    Nack,
    Requeue,
}

/// Where a delivery came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    WorkQueue,
    AsideQueue,
    /// Taken from the aside queue, to be moved to the work queue.
    Returning,
    /// To be moved to the aside queue, since it would have to wait in the work queue.
    TakenBack,
    Suspects,
    Forward,
}

/// What the deliveries of one channel share.
#[derive(Debug, Default)]
pub(crate) struct Line {
    /// Start nothing more: hand back what waits.
    pub(crate) stop: CancellationToken,
    /// Tell running handlers to finish.
    pub(crate) shutdown: CancellationToken,
    /// Drop running handlers, and hand their messages back.
    pub(crate) give_up: CancellationToken,
    /// A worker's own channel, which it watches and settles in batches.
    pub(crate) batch: Option<Batch>,
}

#[derive(Debug)]
pub(crate) struct Batch {
    pub(crate) settlements: UnboundedSender<(u64, Settlement)>,
    pub(crate) lost: CancellationToken,
}

pub(crate) struct Job {
    pub(crate) message: Message,
    pub(crate) source: Source,
    /// Set if it is run to see whether an outage is over: whether a failure then uses a retry.
    pub(crate) charged_probe: Option<bool>,
    /// The move to make instead of running the handler.
    pub(super) triage: Option<Move>,
    /// Keeps handlers from starting until that move is made.
    pub(super) hold: Mutex<Option<Hold>>,
    /// Whether they must not start even if the move is stuck.
    pub(super) near_limit: bool,
    pub(super) arrived: Instant,
    pub(super) line: Arc<Line>,
    pub(super) acker: Acker,
    pub(super) tag: u64,
    /// Whether the handler has been called.
    pub(super) ran: AtomicBool,
    /// Whether its move is stuck, with nothing to do but wait.
    pub(super) waits: AtomicBool,
    pub(super) pardoned: AtomicBool,
    /// Settling a delivery twice would close its channel.
    pub(super) is_settled: AtomicBool,
}

impl Job {
    pub(crate) fn has_run(&self) -> bool {
        self.ran.load(Ordering::Relaxed)
    }

    pub(crate) fn waits_for_its_move(&self) -> bool {
        self.waits.load(Ordering::SeqCst)
    }

    pub(super) fn is_lost(&self) -> bool {
        self.acker.poisoned()
            || self
                .line
                .batch
                .as_ref()
                .is_some_and(|batch| batch.lost.is_cancelled())
    }

    pub(super) async fn lost(&self) {
        match &self.line.batch {
            Some(batch) => batch.lost.cancelled().await,
            None => {
                while !self.is_lost() {
                    tokio::time::sleep(LIVENESS_POLL).await;
                }
            }
        }
    }

    /// Gives `outcome`, unless the channel is gone.
    pub(super) async fn settled(&self, settlement: Settlement, outcome: Outcome) -> Outcome {
        if self.settle(settlement).await {
            outcome
        } else {
            Outcome::Abandoned
        }
    }

    async fn settle(&self, settlement: Settlement) -> bool {
        if self.is_settled.swap(true, Ordering::Relaxed) {
            return false;
        }
        if let Some(batch) = &self.line.batch {
            return !self.acker.poisoned()
                && batch.settlements.send((self.tag, settlement)).is_ok();
        }
        let nack = |requeue| BasicNackOptions {
            multiple: false,
            requeue,
        };
        let settled = Box::pin(async {
            match settlement {
                Settlement::Ack => self.acker.ack(BasicAckOptions::default()).await,
                Settlement::Nack => self.acker.nack(nack(false)).await,
                Settlement::Requeue => self.acker.nack(nack(true)).await,
            }
        });
        // lapin reports a dead channel as `Ok(false)`.
        settled.await == Ok(true)
    }
}
