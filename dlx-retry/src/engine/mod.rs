//! Decides what happens to each delivery, and when. Events and the time go in, and actions come out.
//!
//! Nothing here does I/O, reads a clock or waits. [`Engine::handle`] takes one [`Job`] a step
//! further, and the service carries out the [`Action`] that it gives.

mod copy;
mod event;
mod isolation;
mod job;
mod moving;
mod order;
mod outage;
mod progress;
pub(crate) mod room;
mod scheduler;
mod split;
mod step;
mod survived;
mod timeout;
mod verdict;

use std::task::Waker;
use std::time::{Duration, Instant};

pub(crate) use self::copy::{Author, Fault, copy_for};
pub(crate) use self::event::{Action, Event, Note, Settlement, Situation};
pub(crate) use self::isolation::IsolationPlan;
pub(crate) use self::job::{Company, Job, Source};
pub(crate) use self::order::{Keyed, Order};
use self::outage::Outage;
pub(crate) use self::outage::OutageSettings;
use self::progress::Progress;
pub(crate) use self::progress::{PATIENCE, Standstill, unconfirmed};
use self::scheduler::Scheduler;
pub(crate) use self::scheduler::{Lane, Place};
pub(crate) use self::split::Split;
use self::survived::SurvivedInterruptions;
use self::timeout::AttemptTimeout;
pub(crate) use self::timeout::SLOW;
pub(crate) use self::verdict::{Destination, Move, QueueCapabilities};

/// What one consumer's deliveries share.
pub(crate) struct Engine {
    pub(crate) scheduler: Scheduler,
    pub(crate) outage: Option<Outage>,
    pub(crate) order: Option<Order>,
    pub(crate) timeout: AttemptTimeout,
    pub(crate) progress: Progress,
    survived: SurvivedInterruptions,
    stuck_moves: usize,
    /// How many deliveries may wait for a stuck move before the rest take another way.
    stuck_limit: usize,
    last_misrouted_nack: Option<Instant>,
    notes: Vec<Note>,
}

impl Engine {
    pub(crate) fn new(
        concurrency: usize,
        prefetch: usize,
        timeout: Duration,
        outage: Option<OutageSettings>,
    ) -> Self {
        Self {
            scheduler: Scheduler::new(concurrency),
            outage: outage.map(Outage::new),
            order: None,
            timeout: AttemptTimeout::new(timeout),
            progress: Progress::default(),
            survived: SurvivedInterruptions::default(),
            stuck_moves: 0,
            stuck_limit: prefetch / 2,
            last_misrouted_nack: None,
            notes: Vec::new(),
        }
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.outage.as_ref().is_some_and(Outage::is_paused)
    }

    /// Begins a round of tries in a pause. `ready` is how many messages wait in the broker, and
    /// `unseen` how many more may wait in the user's loop.
    pub(crate) fn begin_round(&mut self, ready: usize, unseen: usize, now: Instant) {
        if let Some(outage) = &mut self.outage {
            outage.begin_round(ready + self.scheduler.waiting(), unseen, now);
        }
    }

    pub(crate) fn resume(&mut self) {
        self.outage.iter_mut().for_each(Outage::resume);
    }

    /// This many stuck deliveries have kept all others out, so the prefetch is no larger.
    pub(crate) fn prefetch_is_at_most(&mut self, prefetch: usize) {
        self.stuck_limit = self.stuck_limit.min(prefetch / 2);
    }

    /// Gives the moment at which every delivery that has had its turn is stuck, if this is one.
    pub(crate) fn standstill(&self) -> Option<Standstill> {
        // Those that wait behind their key are in no line of the scheduler's.
        let others_wait = self.order.is_some() && self.scheduler.is_idle();
        self.progress
            .standstill(self.scheduler.waiting(), others_wait)
    }

    /// Whoever can start now. The caller wakes it after every change.
    pub(crate) fn take_waker(&mut self) -> Option<Waker> {
        let is_open = self.outage.as_ref().is_none_or(Outage::admits_one);
        is_open.then(|| self.scheduler.take_waker()).flatten()
    }

    /// What has happened since the last call, for the caller to log, count or pass on.
    pub(crate) fn take_notes(&mut self) -> Vec<Note> {
        self.notes.append(&mut self.timeout.notes);
        if let Some(order) = &mut self.order {
            order.take_notes(&mut self.notes);
        }
        std::mem::take(&mut self.notes)
    }
}
