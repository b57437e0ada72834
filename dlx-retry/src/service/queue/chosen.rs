//! Declares the holding queues for handlers' chosen delays, each when it is first needed.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;

use super::ManagedQueue;
use super::setup::Setup;
use crate::format::delay::Wait;
use crate::format::schedule::Holding;
use crate::format::topology::{Parts, ReturnsTo};
use crate::model::Error;
use crate::service::unsaved::Declaration;
use crate::support::lock;
use crate::transport::Cooldown;

pub(super) struct ChosenState {
    /// Those that have been used. A worker that declares nothing has no declaration.
    used: Mutex<BTreeMap<(Holding, ReturnsTo), Option<Arc<Declaration>>>>,
    refusals: Cooldown,
    pub(super) added: Notify,
}

impl Default for ChosenState {
    fn default() -> Self {
        Self {
            used: Mutex::default(),
            refusals: Cooldown::new(Duration::from_secs(1), Duration::from_secs(60)),
            added: Notify::new(),
        }
    }
}

impl ManagedQueue {
    /// Declares the holding queue unless we have. Gives nothing for one that isn't ours to declare here.
    pub(in crate::service) async fn provide(
        &self,
        holding: Holding,
        to: ReturnsTo,
    ) -> Result<Option<Arc<Declaration>>, Error> {
        let provided = || match self.topology.has_holding(holding) {
            true => Some(None),
            false => (lock(&self.chosen.used).get(&(holding, to)).cloned())
                .filter(|declaration| declaration.as_ref().is_none_or(|it| it.stands())),
        };
        if let Some(declaration) = provided() {
            return Ok(declaration);
        }
        let mut declaration = None;
        let _one_at_a_time;
        if self.group.options.declares {
            _one_at_a_time = self.declaring.lock().await;
            if let Some(declaration) = provided() {
                return Ok(declaration);
            }
            declaration = Some(Box::pin(self.declare_holding(holding, to)).await?);
        }
        lock(&self.chosen.used).insert((holding, to), declaration.clone());
        self.chosen.added.notify_one();
        Ok(declaration)
    }

    /// For a copy that begins this wait: returns once each queue of its whole delay has been saved.
    /// The workers that pass it from one to the next then needn't wait, which would make others late.
    pub(in crate::service) async fn await_saved(
        &self,
        first: Option<Arc<Declaration>>,
        wait: Wait,
        to: ReturnsTo,
    ) -> Result<(), Error> {
        let mut declarations = Vec::from_iter(first);
        for later in wait.later() {
            // The copy is on its way, and whoever passes it on deals with a refusal.
            declarations.extend(self.provide(later.holding, to).await.unwrap_or_default());
        }
        for declaration in declarations {
            declaration.saved().await?;
        }
        Ok(())
    }

    pub(super) fn chosen_parts(&self) -> Parts {
        let mut parts = Parts::default();
        for (holding, to) in lock(&self.chosen.used).keys() {
            parts.add(self.topology.holding(*holding, *to));
        }
        parts
    }

    async fn declare_holding(
        &self,
        holding: Holding,
        to: ReturnsTo,
    ) -> Result<Arc<Declaration>, Error> {
        self.chosen.refusals.check()?;
        let mut setup = Setup::new(self.declarer().await?, &self.topology);
        let declared = setup.parts(&self.topology.holding(holding, to)).await;
        self.chosen.refusals.note(&declared);
        if let Err(error) = declared {
            self.control.renew_after(&error).await;
            return Err(error);
        }
        let name = self.topology.names.holding(holding, to);
        let time_to_save = self.group.options.time_to_save;
        let declaration = Declaration::new(name, &setup.declarer.connection, time_to_save);
        // Only `dlx status` needs it.
        let _ = setup.parts(&self.topology.sign_of_chosen_delays()).await;
        Ok(declaration)
    }
}
