//! The queue that takes a paused consumer's messages, where the work queue might drop them.

use std::sync::atomic::Ordering;

use super::ManagedQueue;
use super::setup::Setup;
use crate::Error;

impl ManagedQueue {
    pub(crate) fn has_outage_queue(&self) -> bool {
        self.has_outage_queue.load(Ordering::Relaxed)
    }

    /// Declares it, or finds it if we may not declare. Repairs then include it.
    pub(crate) async fn provide_outage_queue(&self) -> Result<(), Error> {
        let mut declarer = self.declarer().await?;
        if self.access.declares {
            let _one_at_a_time = self.declaring.lock().await;
            let parts = self.topology.outage_queue();
            Setup::new(declarer, &self.topology).parts(&parts).await?;
        } else {
            declarer.find_queue(&self.topology.names.outage).await?;
        }
        self.has_outage_queue.store(true, Ordering::Relaxed);
        Ok(())
    }
}
