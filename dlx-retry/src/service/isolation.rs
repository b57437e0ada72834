//! Stops every handler in the process, so that a crash can only be one suspect's.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::OwnedMutexGuard;
use tokio::time::timeout;

use super::barrier::Barrier;
use super::shared_engine::SharedEngine;
use crate::engine::{Engine, IsolationPlan};
use crate::support::lock;

/// All the consumers that one crash would interrupt.
#[derive(Default)]
pub(crate) struct Process {
    members: Mutex<Members>,
    pub(super) barrier: Arc<Barrier>,
    one_at_a_time: Arc<tokio::sync::Mutex<()>>,
    /// Held from the fetch of a suspect until it has run for a moment. One that crashes at once
    /// would otherwise take with it the suspects that other consumers fetched in the same instant.
    pub(super) suspect_turn: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Members {
    engines: BTreeMap<u64, Weak<SharedEngine>>,
    joined: u64,
    holds_back_newcomers: bool,
}

/// The consumers stay held back until it is dropped.
pub(super) struct IsolationGuard {
    process: Arc<Process>,
    _one_at_a_time: OwnedMutexGuard<()>,
}

impl Process {
    pub(super) fn this_one() -> Arc<Self> {
        static PROCESS: LazyLock<Arc<Process>> = LazyLock::new(Arc::default);
        PROCESS.clone()
    }

    pub(super) fn join(&self, engine: &Arc<SharedEngine>) {
        let members = &mut *lock(&self.members);
        engine.update(|engine| engine.scheduler.is_held_back = members.holds_back_newcomers);
        members.engines.retain(|_, other| other.strong_count() > 0);
        members.joined += 1;
        (members.engines).insert(members.joined, Arc::downgrade(engine));
    }

    /// Gives `None` if the running handlers don't finish in time.
    pub(super) async fn isolate(self: &Arc<Self>, patience: Duration) -> Option<IsolationGuard> {
        let guard = IsolationGuard {
            _one_at_a_time: self.one_at_a_time.clone().lock_owned().await,
            process: self.clone(),
        };
        let is_idle = |engine: &Engine| engine.scheduler.is_idle();
        let all_idle = async {
            let mut plan = IsolationPlan::default();
            loop {
                let held = self.hold_back(|id| plan.holds_back(id), plan.holds_back_all());
                let idle = join_all(held.iter().map(|(_, engine)| engine.until(is_idle)));
                let _ = timeout(plan.wait(), idle).await;
                let busy = held.iter().filter(|(_, engine)| !engine.read(is_idle));
                if plan.advance(&Vec::from_iter(busy.map(|(id, _)| *id))) {
                    return;
                }
            }
        };
        timeout(patience, all_idle).await.ok().map(|()| guard)
    }

    /// Holds back the chosen consumers, which it gives, and lets the others go.
    fn hold_back(
        &self,
        chosen: impl Fn(u64) -> bool,
        newcomers: bool,
    ) -> Vec<(u64, Arc<SharedEngine>)> {
        let mut members = lock(&self.members);
        members.holds_back_newcomers = newcomers;
        let mut held = Vec::new();
        for (&id, engine) in &members.engines {
            let Some(engine) = engine.upgrade() else {
                continue;
            };
            engine.update(|engine| engine.scheduler.is_held_back = chosen(id));
            engine.announce();
            held.extend(chosen(id).then_some((id, engine)));
        }
        held
    }
}

impl Drop for IsolationGuard {
    fn drop(&mut self) {
        self.process.hold_back(|_| false, false);
    }
}
