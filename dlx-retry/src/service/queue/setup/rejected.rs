//! Where a message goes that a consumer rejects.
//!
//! With a ladder, that is a retry. Without one, it comes from some other consumer of the queue,
//! and is parked: left alone, it would come straight back to that consumer, without end. The two
//! routes must not both be bound, or every retry would be parked as well.

use super::pointer::is_foreign_pointer;
use super::{Piece, Setup};
use crate::format::topology::Topology;
use crate::model::{Error, ErrorKind};

impl Setup<'_> {
    pub(super) async fn leave_rejected_to_the_ladder(&mut self) -> Result<(), Error> {
        self.memory.rejected_settled_for = None;
        for binding in self.topology.ways_to_park_rejected() {
            self.declarer.unbind(&binding).await?;
        }
        Ok(())
    }

    /// `ladder_possible` says that a worker with other settings might retry this queue by nack.
    pub(super) async fn park_rejected(
        &mut self,
        topology: &Topology,
        ladder_possible: bool,
    ) -> Result<(), Error> {
        let [wanted, other] = topology.ways_to_park_rejected();
        if ladder_possible {
            // Only once: the look is an error in the logs, and a ladder may be mid-swap or mid-repair.
            if self.memory.rejected_settled_for.as_ref() == Some(&wanted.destination) {
                return Ok(());
            }
            if self.has_pointer().await? {
                self.memory.rejected_settled_for = Some(wanted.destination);
                return Ok(());
            }
        } else {
            // An earlier queue of this name may have left its ladder.
            for binding in topology.pointer().bindings {
                self.declarer.unbind(&binding).await?;
            }
        }
        self.declarer.unbind(&other).await?;
        self.declarer.bind(&wanted).await?;
        self.memory.rejected_settled_for = Some(wanted.destination);
        Ok(())
    }

    /// Whether `Q.retry` exists and is a ladder's, for any schedule.
    async fn has_pointer(&mut self) -> Result<bool, Error> {
        let pointer = self.topology.pointer_exchange();
        let piece = Piece::Exchange(pointer.name.clone());
        if let Some(refusal) = self.memory.refusals.get(&piece) {
            return Ok(!is_foreign_pointer(refusal));
        }
        if self.is_missing(&piece).await? {
            return Ok(false);
        }
        match self.declarer.exchange(&pointer).await {
            Err(error) if error.kind() == ErrorKind::Conflict => Ok(!is_foreign_pointer(&error)),
            declared => declared.map(|()| true),
        }
    }
}
