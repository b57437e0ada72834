//! The steps of a move: publish a copy, wait for its confirm, and only then ack.
//!
//! While the broker won't take the copy, these also find what else can safely be done.

use std::time::Duration;

use super::Engine;
use super::event::{Action, Note, Settlement};
use super::job::{BarrierHold, Job, Moving, Source, State};
use super::outage::Probe;
use super::progress::{PATIENCE, unconfirmed};
use super::step::Step;
use super::verdict::{Destination, IfStuck, Move};
use crate::format::record::Received;
use crate::format::schedule::Holding;
use crate::model::{Error, ErrorKind, Outcome, Reason};

/// How long a copy that is merely slow may hold up a shutdown whose grace has run out.
const LAST_PATIENCE: Duration = Duration::from_secs(5);

impl Engine {
    pub(super) fn end_move(&mut self, job: &mut Job, message: &Received) {
        if let State::Moving(moving) = &mut job.state
            && std::mem::take(&mut moving.is_stuck)
        {
            self.progress.unstuck(message.id);
            self.stuck_moves -= 1;
            self.notes.push(Note::StuckMoves(self.stuck_moves));
        }
    }
}

impl Step<'_> {
    pub(super) fn begin_move(&mut self, mut plan: Move) -> Action {
        let sets_aside = self.situation.has_aside_queue && self.job.source != Source::Returning;
        if self.job.in_order.is_some() {
            plan = self.keep_its_place(plan);
        } else if plan.to == Destination::WorkQueue && sets_aside {
            plan.to = Destination::AsideQueue;
        }
        self.job.state = State::Moving(Box::new(Moving {
            plan,
            to: plan.to,
            began: self.situation.now,
            failures: 0,
            is_stuck: false,
            detours: None,
        }));
        Action::Copy(plan)
    }

    pub(super) fn copied(&mut self, whole: bool) -> Action {
        let plan = self.moving().plan;
        if whole || matches!(plan.to, Destination::ParkingLot(_)) {
            return self.publish(plan.to, 0);
        }
        self.expect_no_copy();
        match (plan.to, plan.if_stuck) {
            (_, IfStuck::Wait) if self.job.shares_failure => self.run_again_alone(),
            // Bookkeeping is not worth a publisher's header.
            (Destination::Suspects, _) => self.give_up_move(IfStuck::Run),
            (_, IfStuck::Wait | IfStuck::RunOnceResumed) => self.begin_move(Move {
                to: Destination::ParkingLot(Reason::Unmovable),
                ..plan
            }),
            (_, instead) => self.give_up_move(instead),
        }
    }

    pub(super) fn confirmed(&mut self) -> Action {
        self.engine.end_move(self.job, self.message);
        let moving = self.moving();
        let (plan, to) = (moving.plan, moving.to);
        let note = match moving.detours.take() {
            Some((cause, _)) => Note::Detoured {
                from: plan.to,
                via: to,
                cause,
            },
            None => Note::Moved {
                to,
                others_stuck: self.engine.stuck_moves > 0,
            },
        };
        self.note(note);
        if matches!(to, Destination::Ordered { .. }) {
            self.copy_is_stored();
        }
        let outcome = self.outcome_of(plan, to);
        if let Outcome::Parked(_) = outcome {
            self.job.state = State::Parking(outcome);
            return Action::ReportParked;
        }
        self.settle(Settlement::Ack, outcome)
    }

    pub(super) fn refused(&mut self, error: Error, is_draining: bool) -> Action {
        if self.job.is_chained() {
            self.engine.end_move(self.job, self.message);
            let plan = self.moving().plan;
            return self.move_in_turn_instead(plan);
        }
        if self.moving().detours.is_none() {
            if error.kind() == ErrorKind::NotFound {
                self.note(Note::RepairWanted);
            }
            self.moving().failures += 1;
            // A reconnect, a repair or fresh credentials soon mend anything else.
            let lasting = matches!(error.kind(), ErrorKind::Blocked | ErrorKind::Refused)
                || self.has_taken_longer_than(PATIENCE);
            if !lasting {
                self.note(Note::MoveRefused(error));
                return self.publish_again();
            }
            self.count_as_stuck(&error);
            let detours = self.detours_after(&error);
            self.moving().detours = Some((error.clone(), detours));
        }
        let (cause, mut detours) = self.moving().detours.take().unwrap_or((error, Vec::new()));
        if let Some(holding) = detours.pop() {
            self.moving().detours = Some((cause, detours));
            return self.publish(Destination::Holding(holding), 0);
        }
        self.note(Note::MoveRefused(cause.clone()));
        match self.instead_of_waiting(&cause, is_draining) {
            Some(instead) => self.give_up_move(instead),
            None => self.publish_again(),
        }
    }

    /// A copy that is merely slow will still arrive, so giving it up would double the message.
    pub(super) fn unanswered(
        &mut self,
        is_blocked: bool,
        is_draining: bool,
        grace_is_over: bool,
    ) -> Action {
        let cause = unconfirmed();
        self.note(Note::MoveIsSlow(cause.clone()));
        if !self.moving().is_stuck {
            self.count_as_stuck(&cause);
        }
        if is_blocked && let Some(instead) = self.instead_of_waiting(&cause, is_draining) {
            return self.give_up_move(instead);
        }
        match grace_is_over && self.has_taken_longer_than(LAST_PATIENCE) {
            true => self.give_up_move(IfStuck::Requeue),
            false => Action::AwaitConfirm,
        }
    }

    fn moving(&mut self) -> &mut Moving {
        match &mut self.job.state {
            State::Moving(moving) => moving,
            other => unreachable!("only a move has a copy, and this job is {other:?}"),
        }
    }

    fn has_taken_longer_than(&mut self, limit: Duration) -> bool {
        self.moving().began + limit < self.situation.now
    }

    fn publish(&mut self, to: Destination, failures: u32) -> Action {
        self.moving().to = to;
        Action::Publish { to, failures }
    }

    fn publish_again(&mut self) -> Action {
        let Moving { plan, failures, .. } = *self.moving();
        self.publish(plan.to, failures)
    }

    fn outcome_of(&mut self, plan: Move, arrived: Destination) -> Outcome {
        let is_no_wait = |to| {
            use Destination::{ActiveWorker, AsideQueue, Ordered, WorkQueue};
            matches!(
                to,
                WorkQueue | AsideQueue | ActiveWorker | Ordered { delay: None, .. }
            )
        };
        match (plan.to, arrived) {
            (Destination::ParkingLot(_), Destination::Holding(via)) => {
                Outcome::Postponed(via.delay)
            }
            (wanted, _) if is_no_wait(wanted) => Outcome::Requeued,
            // Its whole delay was the outcome of an earlier delivery, or is its publisher's.
            (_, Destination::Holding(_)) if self.message.history.remaining.is_some() => {
                Outcome::Requeued
            }
            (_, Destination::Holding(via)) => self.outcome_of_waiting(plan, plan.delay_by(via)),
            (
                _,
                Destination::Ordered {
                    delay: Some(delay), ..
                },
            ) => self.outcome_of_waiting(plan, delay),
            (_, Destination::ParkingLot(reason)) => Outcome::Parked(reason),
            (_, Destination::Suspects) => {
                if !self.facts().is_suspect && !self.message.history.is_passed_on {
                    self.note(Note::Suspected);
                }
                Outcome::Requeued
            }
            _ => Outcome::Requeued,
        }
    }

    fn outcome_of_waiting(&mut self, plan: Move, delay: Duration) -> Outcome {
        match self.job.failure {
            Some(failure) if plan.failures == self.message.history.failures => {
                self.note(Note::Postponed(failure.kind));
                Outcome::Postponed(delay)
            }
            failure => {
                (self.engine.notes).extend(failure.map(|_| Note::Retried("move")));
                Outcome::Retrying(delay)
            }
        }
    }

    fn count_as_stuck(&mut self, cause: &Error) {
        let was_stuck = std::mem::replace(&mut self.moving().is_stuck, true);
        if was_stuck {
            self.engine.progress.unstuck(self.message.id);
        } else {
            self.engine.stuck_moves += 1;
            self.note(Note::StuckMoves(self.engine.stuck_moves));
            // Others go on meanwhile: this could last for hours.
            self.stop_passing_over();
            self.engine.release(self.job, false);
        }
        self.engine.progress.stuck(self.message.id, cause);
    }

    /// The holding queues in which the copy can wait if only its own queue won't take it.
    fn detours_after(&mut self, cause: &Error) -> Vec<Holding> {
        let to = self.moving().plan.to;
        // Waiting gets it parked as soon as there is room, so wait while that holds up nothing.
        let can_wait = matches!(to, Destination::ParkingLot(_)) && !self.is_crowded();
        let keeps_order = self.job.in_order.is_some();
        if can_wait || keeps_order || cause.is_transient() || cause.is_too_large() {
            return Vec::new();
        }
        self.facts().detours(to).into_iter().rev().collect()
    }

    /// What else to do, now that the copy is known not to get through.
    fn instead_of_waiting(&mut self, cause: &Error, is_draining: bool) -> Option<IfStuck> {
        // An oversized message would hold up the others for ever, to no end.
        let lasts = |hold: &BarrierHold| hold.near_limit && !cause.is_too_large();
        self.job.barrier.take_if(|hold| !lasts(hold));
        if let Some(hold) = &mut self.job.barrier {
            hold.cause = Some(cause.clone().context(
                "a crash could make the broker delete a redelivered message that cannot be moved",
            ));
        }
        let if_stuck = self.moving().plan.if_stuck;
        match if_stuck {
            _ if is_draining => Some(IfStuck::Requeue),
            IfStuck::Wait => None,
            IfStuck::RunOnceResumed => (!self.engine.is_paused()).then_some(IfStuck::Run),
            // Waiting keeps the error for the parked copy, so wait while there is room.
            IfStuck::Nack(_) if !self.is_crowded() => None,
            instead => Some(instead),
        }
    }

    fn give_up_move(&mut self, instead: IfStuck) -> Action {
        self.engine.end_move(self.job, self.message);
        self.job.barrier = None;
        self.stop_passing_over();
        self.expect_no_copy();
        match instead {
            IfStuck::Run if self.job.in_order.is_some() => self.stay_instead_of_moving(),
            IfStuck::Run => self.wait_for_turn(),
            IfStuck::Nack(holding) => self.nack(holding, None),
            _ => self.requeue(),
        }
    }

    fn stop_passing_over(&mut self) {
        if let (Some(Probe::PassOver), Some(outage)) = (self.job.probe, &mut self.engine.outage) {
            outage.try_every_message();
        }
    }

    fn is_crowded(&self) -> bool {
        self.engine.stuck_moves > self.engine.stuck_limit
    }
}
