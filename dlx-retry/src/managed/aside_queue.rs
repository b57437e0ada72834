//! The queue for messages that a worker has to set aside, at a shutdown or during a pause.
//!
//! Putting them back in someone else's work queue could overrun a length limit, or leave them to a
//! TTL, that we cannot see.

use std::sync::atomic::Ordering;

use super::ManagedQueue;
use super::setup::Setup;
use crate::{Error, lock};

impl ManagedQueue {
    /// Whether the work queue isn't known to dead-letter to the parking lot.
    pub(crate) fn may_drop_messages(&self) -> bool {
        let state = lock(&self.state);
        self.topology.queue.existing || state.findings.iter().any(|findings| findings.differs)
    }

    pub(crate) fn has_aside_queue(&self) -> bool {
        self.has_aside_queue.load(Ordering::Relaxed)
    }

    /// Declares it, or finds it if we may not declare. Repairs then include it.
    pub(crate) async fn provide_aside_queue(&self) -> Result<(), Error> {
        let mut declarer = self.declarer().await?;
        if self.access.declares {
            let _one_at_a_time = self.declaring.lock().await;
            let parts = self.topology.aside_queue();
            Setup::new(declarer, &self.topology).parts(&parts).await?;
        } else {
            declarer.find_queue(&self.topology.names.aside).await?;
        }
        self.has_aside_queue.store(true, Ordering::Relaxed);
        Ok(())
    }
}
