//! What start-up and repair do about the ordered queue, beyond declaring it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use lapin::types::FieldTable;
use tokio::sync::SetOnce;

use super::ManagedQueue;
use super::setup::Setup;
use crate::format::headers::from_text;
use crate::format::topology::QueuePart;
use crate::model::{Error, ErrorKind};
use crate::support::lock;

#[derive(Default)]
pub(super) struct OrderedState {
    is_left_over: SetOnce<()>,
    refused: AtomicBool,
}

impl ManagedQueue {
    /// Waits until this consumer, which keeps no order, finds that an earlier one did.
    pub(crate) async fn earlier_ordered_queue_found(&self) {
        self.ordered.is_left_over.wait().await;
    }

    /// Leaves the sign that there is an ordered queue, or looks for it. It fails only if the broker
    /// is out of reach.
    pub(super) async fn mind_ordered_queue(&self, setup: &Setup<'_>) -> Result<(), Error> {
        let topology = &self.topology;
        // Each refusal is an error in the broker's log, so a periodic repair doesn't ask again.
        let was_refused = setup.periodic && self.ordered.refused.load(Relaxed);
        let outcome = if was_refused || self.ordered.is_left_over.initialized() {
            Ok(())
        } else if topology.is_ordered {
            self.bind_in_a_race(&topology.sign_of_ordered_queue()).await
        } else {
            let sign = &topology.names.ordered_sign;
            (setup.declarer.delete_unused_exchange(sign).await).inspect_err(|error| {
                if matches!(error.kind(), ErrorKind::Refused | ErrorKind::Conflict) {
                    let _ = self.ordered.is_left_over.set(());
                }
            })
        };
        match outcome {
            Err(error) if error.is_transient() => return Err(error),
            Err(_) => self.ordered.refused.store(true, Relaxed),
            Ok(()) => {}
        }
        Ok(())
    }

    /// Whether the work queue is known not to be auto-delete. It fails if it is known to be.
    pub(crate) async fn outlives_its_consumers(&self) -> Result<bool, Error> {
        if !self.group.options.declares || !self.topology.queue.existing {
            return Ok(self.group.options.declares);
        }
        let Some(error) = self.difference_from_a_plain_quorum_queue().await? else {
            return Ok(true);
        };
        let differs_in = |what| error.refusal().is_some_and(|why| why.differs_in(what));
        match error.kind() {
            _ if differs_in("auto_delete") => Err(Error::new(
                ErrorKind::Conflict,
                "`ordered_by` cannot keep order on an auto-delete queue, which would vanish \
                 whenever another worker takes over; declare it without auto-delete",
            )),
            kind => Ok(kind == ErrorKind::Conflict && !differs_in("durable")),
        }
    }

    /// False if the work queue is known to park at its delivery limit, or to be classic and have none.
    pub(crate) async fn may_delete_at_a_delivery_limit(&self) -> Result<bool, Error> {
        let differs = (lock(&self.state).findings.as_ref()).is_none_or(|it| it.differs);
        let is_our_classic = self.topology.queue.classic && !self.topology.queue.existing;
        if !self.group.options.declares {
            return Ok(true);
        }
        if self.capabilities().counts_deliveries || (is_our_classic && !differs) {
            return Ok(false);
        }
        let difference = self.difference_from_a_plain_quorum_queue().await?;
        let refusal = difference.as_ref().and_then(Error::refusal);
        let shows_classic = |what| refusal.is_some_and(|why| why.differs_in(what));
        Ok(!["durable", "x-queue-type"].into_iter().any(shows_classic))
    }

    /// The broker names the first difference: durability, then auto-delete, then the arguments.
    async fn difference_from_a_plain_quorum_queue(&self) -> Result<Option<Error>, Error> {
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), from_text("quorum"));
        let name = self.name().into();
        let declarer = self.declarer().await?;
        declarer.find_queue(self.name()).await?;
        match declarer.queue(&QueuePart { name, arguments }, true).await {
            Err(error) if error.is_transient() => Err(error),
            declared => Ok(declared.err()),
        }
    }
}
