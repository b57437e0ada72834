//! What all requests share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dlx_retry::Address;
use indicatif::ProgressBar;
use tokio::sync::OwnedMutexGuard;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::jobs::Jobs;
use super::looks::Looks;
use crate::broker::Broker;
use crate::exit::{Code, Outcome};
use crate::work::depths::Row;
use crate::work::lot::Lot;
use crate::work::reading::Progress;
use crate::work::session::Session;
use crate::work::summary::{History, Summary};

pub(super) struct App {
    pub(super) broker: Broker,
    /// The first node and the vhost, with no password.
    pub(super) broker_name: String,
    pub(super) is_read_only: bool,
    pub(super) looks: Looks,
    pub(super) jobs: Jobs,
    pub(super) tasks: TaskTracker,
    pub(super) stop: CancellationToken,
    address: Address,
    depths: Mutex<(History, Depths)>,
    /// Our own tasks take turns at a parking lot, where the broker's lock would refuse the second.
    sessions: Mutex<HashMap<Lot, Arc<tokio::sync::Mutex<Session>>>>,
}

#[derive(Clone, Default)]
pub(super) struct Depths {
    pub(super) summaries: Vec<Summary>,
    /// Why they are out of date, if they are.
    pub(super) fault: Option<String>,
}

impl App {
    pub(super) fn new(
        broker: Broker,
        is_read_only: bool,
        stop: CancellationToken,
    ) -> Outcome<Arc<Self>> {
        let address = broker.address()?;
        let node = address.nodes()?.swap_remove(0);
        let (host, port) = (node.authority.host, node.authority.port);
        Ok(Arc::new(Self {
            broker_name: format!("{host}:{port}, vhost {}", node.vhost),
            looks: Looks::default(),
            jobs: Jobs::default(),
            tasks: TaskTracker::new(),
            depths: Mutex::default(),
            sessions: Mutex::default(),
            broker,
            is_read_only,
            stop,
            address,
        }))
    }

    pub(super) fn note_depths(&self, rows: Outcome<Vec<Row>>) {
        let (history, depths) = &mut *lock(&self.depths);
        let summarized = rows.map(|rows| depths.summaries = history.summarize(&rows));
        depths.fault = summarized.err().map(|exit| exit.message);
    }

    pub(super) fn depths(&self) -> Depths {
        lock(&self.depths).1.clone()
    }

    /// Refuses a queue that the command line didn't ask for.
    pub(super) fn summary_of(&self, lot: &Lot) -> Outcome<Summary> {
        let depths = lock(&self.depths);
        let found = depths.1.summaries.iter().find(|it| it.lot == *lot);
        let unknown = || format!("'{}' is not one of the queues shown here", lot.name());
        found
            .cloned()
            .ok_or_else(|| Code::NotFound.because(unknown()))
    }

    /// For a task, which the end of the process stops too.
    pub(super) fn progress(&self) -> Progress {
        let bar = ProgressBar::hidden();
        bar.set_length(0);
        let stop = self.stop.child_token();
        Progress { bar, stop }
    }

    /// Waits until no other task of ours is at this lot. Close the session before dropping it.
    pub(super) async fn turn_at(
        &self,
        lot: &Lot,
        stop: &CancellationToken,
    ) -> Outcome<OwnedMutexGuard<Session>> {
        let new = || Arc::new(Session::new(self.address.clone(), None).into());
        let session = (lock(&self.sessions).entry(lot.clone()).or_insert_with(new)).clone();
        let turn = stop.run_until_cancelled(session.lock_owned()).await;
        turn.ok_or_else(|| Code::Unfinished.because("interrupted"))
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
