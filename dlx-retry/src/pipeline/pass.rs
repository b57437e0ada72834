//! What decides when a job may run: a worker's slots, the layer's ticket, and the suspects' gate.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{
    Mutex, OwnedRwLockWriteGuard, OwnedSemaphorePermit, RwLock, RwLockReadGuard, Semaphore,
};

use super::Job;
use super::barrier::Barrier;

/// A worker has one for all its consumers, since a crash in one interrupts them all.
#[derive(Clone, Default)]
pub(crate) struct Gate {
    /// Handlers hold it shared, and a suspect holds it alone.
    pub(super) lock: Arc<RwLock<()>>,
    pub(crate) barrier: Arc<Barrier>,
}

/// A hold on the gate.
#[derive(Default)]
pub(super) struct Turn<'a> {
    pub(super) _shared: Option<RwLockReadGuard<'a, ()>>,
    pub(super) _alone: Option<OwnedRwLockWriteGuard<()>>,
}

/// What a job holds on its way to the handler.
pub(crate) enum Pass {
    /// One of a worker's places for running handlers.
    Slot(OwnedSemaphorePermit),
    /// A place in the line for one, which keeps the order of delivery.
    InLine(BoxFuture<'static, Option<OwnedSemaphorePermit>>),
    /// Holds the layer's `poll_ready` back until the inner service has been called.
    Ticket(OwnedSemaphorePermit),
    /// A suspect's hold on the gate.
    Alone(OwnedRwLockWriteGuard<()>),
}

impl Pass {
    /// As `for_slot`, but of the jobs that share `door` only one stands in line at a time. That
    /// leaves most slots to other jobs while there are any.
    pub(crate) fn for_spare_slot(slots: &Arc<Semaphore>, door: &Arc<Mutex<()>>) -> Self {
        let (slots, door) = (slots.clone(), door.clone());
        Self::InLine(Box::pin(async move {
            let _first = door.lock().await;
            slots.acquire_owned().await.ok()
        }))
    }

    pub(crate) fn for_slot(slots: &Arc<Semaphore>, job: &Job) -> Self {
        // Unconstrained, or a task that has used up its budget would not join the line yet.
        let line = || {
            tokio::task::unconstrained(slots.clone().acquire_owned())
                .map(Result::ok)
                .boxed()
        };
        // It joins the line only if its move falls through.
        if job.triage.is_some() {
            return Self::InLine(line());
        }
        if let Ok(slot) = slots.clone().try_acquire_owned() {
            return Self::Slot(slot);
        }
        let mut line = line();
        match (&mut line).now_or_never().flatten() {
            Some(slot) => Self::Slot(slot),
            None => Self::InLine(line),
        }
    }
}
