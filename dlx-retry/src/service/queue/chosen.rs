//! Declares the holding queues for handlers' chosen delays, each when it is first needed.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, OnceCell};

use super::ManagedQueue;
use super::setup::Setup;
use crate::format::schedule::Holding;
use crate::format::topology::{Parts, ReturnsTo};
use crate::model::Error;
use crate::support::lock;
use crate::transport::Cooldown;

/// It is set once its queue is ready for use.
type Provided = Arc<OnceCell<()>>;

pub(super) struct ChosenState {
    wanted: Mutex<BTreeMap<(Holding, ReturnsTo), Provided>>,
    refusals: Cooldown,
    pub(super) added: Notify,
}

impl Default for ChosenState {
    fn default() -> Self {
        Self {
            wanted: Mutex::default(),
            refusals: Cooldown::new(Duration::from_secs(1), Duration::from_secs(60)),
            added: Notify::new(),
        }
    }
}

impl ManagedQueue {
    pub(crate) async fn provide(&self, holding: Holding, to: ReturnsTo) -> Result<(), Error> {
        if self.topology.has_holding(holding) {
            return Ok(());
        }
        let provided = (lock(&self.chosen.wanted).entry((holding, to)).or_default()).clone();
        if !provided.initialized() {
            let declare = || Box::pin(self.declare_holding(holding, to));
            provided.get_or_try_init(declare).await?;
            self.chosen.added.notify_one();
        }
        Ok(())
    }

    pub(super) fn chosen_parts(&self) -> Parts {
        let mut parts = Parts::default();
        for ((holding, to), provided) in &*lock(&self.chosen.wanted) {
            if provided.initialized() {
                parts.add(self.topology.holding(*holding, *to));
            }
        }
        parts
    }

    /// The queue is bound only once it is saved, so one that holds a message has been.
    async fn declare_holding(&self, holding: Holding, to: ReturnsTo) -> Result<(), Error> {
        if !self.group.options.declares {
            return Ok(());
        }
        let (queue, binding) = self.topology.holding(holding, to).bindings_apart();
        let mut setup = Setup::new(self.declarer().await?, &self.topology);
        self.declare_chosen(&mut setup, &queue).await?;
        let name = self.topology.names.holding(holding, to);
        if setup.declarer.find_queue(&name).await?.ready == 0 {
            let spare = self.topology.names.spare_queue(fastrand::u8(..));
            (self.group.saver.save(setup.declarer.make_and_delete(spare))).await;
        }
        self.declare_chosen(&mut setup, &binding).await?;
        // Only `dlx status` needs it.
        let _ = setup.parts(&self.topology.sign_of_chosen_delays()).await;
        Ok(())
    }

    async fn declare_chosen(&self, setup: &mut Setup<'_>, parts: &Parts) -> Result<(), Error> {
        let _one_at_a_time = self.declaring.lock().await;
        self.chosen.refusals.check()?;
        let declared = setup.parts(parts).await;
        self.chosen.refusals.note(&declared);
        if let Err(error) = &declared {
            self.control.renew_after(error).await;
        }
        declared
    }
}
