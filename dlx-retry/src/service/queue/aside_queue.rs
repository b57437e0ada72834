//! Decides whether a work queue has an aside queue, and keeps that in repair.
//!
//! Someone else's work queue may drop messages at a length limit or a TTL that we cannot see. So
//! whatever we would put back in it waits in the aside queue instead, until there is room to run it.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::SetOnce;
use tracing::warn;

use super::ManagedQueue;
use super::setup::{Findings, Setup};
use crate::format::topology::{Parts, ReturnsTo};
use crate::model::{Error, ErrorKind};

const BIND_TRIES: u32 = 20;

#[derive(Default)]
pub(super) struct AsideState {
    exists: SetOnce<()>,
    /// Whether the holding queues that return to it exist too.
    takes_retries: AtomicBool,
    /// Whether the broker has refused us something here, which a periodic repair doesn't ask again.
    refused: AtomicBool,
}

impl ManagedQueue {
    pub(crate) fn has_aside_queue(&self) -> bool {
        self.aside.exists.initialized()
    }

    /// Waits until there is one, and all that a move from it needs. Most work queues never get one.
    pub(crate) async fn aside_queue_found(&self) {
        self.aside.exists.wait().await;
        self.declared().await;
    }

    /// Which holding queues our moves go to.
    pub(crate) fn returns_to(&self) -> ReturnsTo {
        match self.aside.takes_retries.load(Ordering::Relaxed) {
            true => ReturnsTo::AsideQueue,
            false => ReturnsTo::WorkQueue,
        }
    }

    /// Those of its pieces that are in use.
    pub(super) fn aside_parts(&self) -> Parts {
        let mut parts = Parts::default();
        if self.has_aside_queue() {
            parts.add(self.topology.aside_queue());
            parts.add(self.topology.aside_exchange());
        }
        if self.returns_to() == ReturnsTo::AsideQueue {
            parts.add(self.topology.holdings(ReturnsTo::AsideQueue));
        }
        parts
    }

    /// Provides what is needed and not yet in use. It fails only if the broker is out of reach.
    pub(super) async fn set_up_aside_queue(
        &self,
        setup: &mut Setup<'_>,
        findings: &Findings,
    ) -> Result<(), Error> {
        let was_refused = self.aside.refused.load(Ordering::Relaxed);
        if self.returns_to() == ReturnsTo::AsideQueue || (was_refused && setup.periodic) {
            return Ok(());
        }
        let may_drop_messages = self.topology.queue.existing || findings.differs;
        let outcome = match may_drop_messages {
            true => self.provide_aside_queue().await,
            false => self.adopt_earlier_aside_queue(setup).await,
        };
        let Err(error) = outcome else { return Ok(()) };
        if error.is_transient() {
            return Err(error);
        }
        self.aside.refused.store(true, Ordering::Relaxed);
        if may_drop_messages && !was_refused {
            warn!(
                queue = self.name(),
                error = error.message(),
                "retries go straight back to the work queue, where a TTL or a length limit can drop \
                 them; `Topology::definitions` has the queues that prevent that"
            );
        }
        Ok(())
    }

    async fn provide_aside_queue(&self) -> Result<(), Error> {
        let topology = &self.topology;
        let mut setup = Setup::new(self.declarer().await?, topology);
        let mut provide = async |parts: Parts| match self.group.options.declares {
            true => setup.parts(&parts).await,
            false => setup.find(&parts).await,
        };
        provide(topology.aside_queue()).await?;
        match self.group.options.declares {
            true => self.bind_in_a_race(&topology.aside_exchange()).await?,
            false => provide(topology.aside_exchange()).await?,
        }
        let _ = self.aside.exists.set(());
        provide(topology.holdings(ReturnsTo::AsideQueue)).await?;
        self.aside.takes_retries.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Declares and binds an exchange that a worker with other settings deletes while it is unused.
    pub(super) async fn bind_in_a_race(&self, parts: &Parts) -> Result<(), Error> {
        let mut setup = Setup::new(self.declarer().await?, &self.topology);
        for _ in 1..BIND_TRIES {
            match setup.parts(parts).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                outcome => return outcome,
            }
        }
        setup.parts(parts).await
    }

    /// A worker with other settings may have left messages there, as in a deploy that was rolled back.
    ///
    /// Looking for a missing queue is an error in the broker's log and in lapin's. Deleting an
    /// exchange "if unused" is not: it does nothing if the exchange is missing, and is refused
    /// while the aside queue is bound to it.
    async fn adopt_earlier_aside_queue(&self, setup: &mut Setup<'_>) -> Result<(), Error> {
        if self.has_aside_queue() || !self.group.options.declares {
            return Ok(());
        }
        let exchange = self.topology.names.returns_to(ReturnsTo::AsideQueue);
        match setup.declarer.delete_unused_exchange(exchange).await {
            Err(error) if matches!(error.kind(), ErrorKind::Refused | ErrorKind::Conflict) => {
                let mut setup = Setup::new(self.declarer().await?, &self.topology);
                setup.parts(&self.topology.aside_exchange()).await?;
                let _ = self.aside.exists.set(());
                Ok(())
            }
            unused => unused,
        }
    }
}
