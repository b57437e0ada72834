//! Replays and purges. Each runs as a task, whether or not a page is open on it.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use dlx_retry::parking_lot::{Parked, Report, Run, Selection};
use tokio::sync::SetOnce;

use super::app::{App, lock};
use super::editing;
use crate::exit::{Code, Outcome};
use crate::work::choice::Way;
use crate::work::ending::{Ended, name_of};
use crate::work::export_file::Archive;
use crate::work::lot::Lot;
use crate::work::pacing::Pacing;
use crate::work::reading::Progress;
use crate::work::session::Session;

/// How many that have ended are remembered.
const MOST_KEPT: usize = 30;

pub(super) enum Action {
    /// With the body to send in place of the message's own, if it has been edited.
    Replay(Box<Pacing>, Option<String>),
    Purge(Option<Archive>),
}

pub(super) struct Job {
    pub(super) number: u64,
    /// The number of the reading whose page started it.
    look: u64,
    pub(super) lot: Lot,
    pub(super) is_purge: bool,
    pub(super) count: u64,
    pub(super) saved_to: Option<PathBuf>,
    pub(super) progress: Progress,
    pub(super) latest: Mutex<Report>,
    /// What the operator should hear of: why a part was left unfinished, and the like.
    pub(super) remarks: Mutex<Vec<String>>,
    pub(super) ended: SetOnce<()>,
}

#[derive(Default)]
pub(super) struct Jobs {
    kept: Mutex<VecDeque<Arc<Job>>>,
    was_cut_short: AtomicBool,
}

impl Jobs {
    /// If that reading has started one already, as with a form that is sent twice, gives that one.
    pub(super) fn start(
        &self,
        app: &Arc<App>,
        (look, lot): (u64, &Lot),
        parts: Vec<(Way, Selection)>,
        (action, saved_to): (Action, Option<PathBuf>),
    ) -> Arc<Job> {
        let mut kept = lock(&self.kept);
        if let Some(job) = kept.iter().find(|job| job.look == look) {
            return job.clone();
        }
        let job = Arc::new(Job {
            number: kept.front().map_or(1, |latest| latest.number + 1),
            lot: lot.clone(),
            is_purge: matches!(action, Action::Purge(_)),
            count: parts.iter().map(|(_, part)| part.len()).sum(),
            progress: app.progress(),
            latest: Mutex::default(),
            remarks: Mutex::default(),
            ended: SetOnce::new(),
            look,
            saved_to,
        });
        kept.push_front(job.clone());
        kept.retain(|it| !it.ended.initialized() || job.number - it.number < MOST_KEPT as u64);
        app.tasks.spawn(job.clone().run(app.clone(), parts, action));
        job
    }

    /// The latest first.
    pub(super) fn all(&self) -> Vec<Arc<Job>> {
        Vec::from_iter(lock(&self.kept).iter().cloned())
    }

    pub(super) fn numbered(&self, number: u64) -> Outcome<Arc<Job>> {
        let found = self.all().into_iter().find(|job| job.number == number);
        found.ok_or_else(|| Code::NotFound.because("there is no such replay or purge"))
    }

    pub(super) fn was_any_cut_short_by_the_end(&self) -> bool {
        self.was_cut_short.load(Relaxed)
    }
}

impl Job {
    pub(super) fn url(&self) -> String {
        format!("job?number={}", self.number)
    }

    pub(super) fn done(&self) -> u64 {
        self.progress.bar.position()
    }

    async fn run(self: Arc<Self>, app: Arc<App>, parts: Vec<(Way, Selection)>, mut action: Action) {
        if let Action::Replay(pacing, _) = &mut action {
            let note = tokio::task::block_in_place(|| pacing.read_policies(&app.broker));
            lock(&self.remarks).extend(note);
        }
        if let Ok(mut session) = app.turn_at(&self.lot, &self.progress.stop).await {
            self.take_all(&mut session, parts, &mut action).await;
            session.close().await;
            app.looks.forget_all_of(&self.lot);
        }
        let is_cut_short = app.stop.is_cancelled() && self.done() < self.count;
        app.jobs.was_cut_short.fetch_or(is_cut_short, Relaxed);
        let _ = self.ended.set(());
    }

    async fn take_all(
        &self,
        session: &mut Session,
        parts: Vec<(Way, Selection)>,
        action: &mut Action,
    ) {
        let has_several = parts.len() > 1;
        for (way, selection) in parts {
            let (count, before) = (selection.len(), self.done());
            if count == 0 || self.progress.stop.is_cancelled() {
                continue;
            }
            let result = self.take(session, &way, selection, action).await;
            if let Some(exit) = Ended::of(result, &way, count, self.done() - before).exit {
                let name = has_several.then(|| name_of(&way) + ": ");
                lock(&self.remarks).push(name.unwrap_or_default() + &exit.message);
            }
        }
    }

    async fn take(
        &self,
        session: &mut Session,
        way: &Way,
        selection: Selection,
        action: &mut Action,
    ) -> Outcome<Report> {
        let (lot, before) = (session.open(&way.lot).await?, self.done());
        let observe = move |report: &Report| {
            self.progress.bar.set_position(before + report.done);
            *lock(&self.latest) = *report;
        };
        let run = (Run::default().progress(observe)).until(self.progress.stop.cancelled());
        Ok(match action {
            Action::Replay(pacing, None) => lot.replay(selection, pacing.apply(way, run)).await?,
            Action::Replay(pacing, Some(body)) => {
                let edit = |message| Ok(editing::apply(message, body));
                (lot.replay_edited(selection, pacing.apply(way, run), edit)).await?
            }
            Action::Purge(archive) => {
                let save =
                    |batch: &[Parked]| archive.as_mut().map_or(Ok(()), |it| it.append(batch));
                lot.purge(selection, run, save).await?
            }
        })
    }
}
