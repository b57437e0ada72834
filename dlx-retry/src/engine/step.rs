//! One step in a delivery's life: from an event to the next action.
//!
//! ```text
//! Arriving ──► Waiting ──► Running ──► ack, or CheckingQueue ──► nack
//!    │           ▲            │
//!    └───────► Moving ◄───────┘   Moving ──► Parking, if it is parked ──► ack
//! ```
//!
//! With `ordered_by` a delivery is `InLine` before it is `Waiting`: see [`order`](super::order).

use std::task::Waker;
use std::time::{Duration, SystemTime};

use super::Engine;
use super::event::{Action, Event, Note, Settlement, Situation};
use super::job::{BarrierHold, Company, Job, Source, State};
use super::order::Keyed;
use super::outage::{Blame, Probe};
use super::verdict::{DeliveryFacts, Destination, IfStuck, Move, QueueCapabilities, Verdict};
use crate::format::record::Received;
use crate::format::schedule::Holding;
use crate::model::{Decision, Disposition, Outcome, Reason};

/// How long retries go by move after a nack was misrouted. The policy may be gone by then.
const MISROUTING_KEPT: Duration = Duration::from_secs(600);

/// All that a step reads and changes.
pub(super) struct Step<'a> {
    pub(super) engine: &'a mut Engine,
    pub(super) job: &'a mut Job,
    pub(super) message: &'a Received,
    pub(super) situation: Situation<'a>,
}

impl Engine {
    pub(crate) fn handle(
        &mut self,
        job: &mut Job,
        message: &Received,
        event: Event<'_>,
        situation: Situation<'_>,
    ) -> Action {
        let mut step = Step {
            engine: self,
            job,
            message,
            situation,
        };
        match event {
            Event::Arrived(keyed) => step.arrive(keyed),
            Event::Due => step.fell_due(),
            Event::MovesMade => step.moves_are_made(),
            Event::Isolated => {
                step.engine.scheduler.take_slot(&mut step.job.place);
                step.mark_if_suspect().unwrap_or(Action::Call)
            }
            Event::Polled(waker) => step.ask_for_turn(waker),
            Event::Called => step.called(),
            Event::Succeeded => step.succeed(),
            Event::Failed {
                decision,
                is_shared,
                time,
                roll,
            } => {
                step.job.shares_failure = is_shared;
                step.fail(decision, time, roll)
            }
            Event::Interrupted => step.hand_back(),
            Event::ChannelLost => Action::Abandon,
            Event::LostWhileRunning => {
                self.excuse(job, message);
                Action::AwaitHandler
            }
            Event::QueueChecked(unchanged) => step.queue_checked(unchanged),
            Event::Copied { whole } => step.copied(whole),
            Event::Confirmed => step.confirmed(),
            Event::Refused { error, is_draining } => step.refused(error, is_draining),
            Event::Unanswered {
                is_blocked,
                is_draining,
                grace_is_over,
            } => step.unanswered(is_blocked, is_draining, grace_is_over),
            Event::HookEnded => step.hook_ended(),
            Event::Panicked => step.requeue(),
        }
    }

    /// Ends a job, however far it has come. `outcome` is what really became of the delivery.
    pub(crate) fn finish(&mut self, job: &mut Job, message: &Received, outcome: Outcome) {
        if outcome == Outcome::Abandoned {
            self.excuse(job, message);
        }
        self.end_move(job, message);
        self.finish_in_order(job, outcome != Outcome::Abandoned);
        self.release(job, outcome == Outcome::Handled);
        self.progress.settled();
    }

    /// Lets others go on without waiting for this job.
    pub(super) fn release(&mut self, job: &mut Job, succeeded: bool) {
        self.scheduler.leave(&mut job.place);
        if let Some((probe, outage)) = job.probe.take().zip(self.outage.as_mut()) {
            outage.probe_ended(probe, succeeded);
            self.notes.push(Note::Changed);
        } else if self.scheduler.is_held_back && self.scheduler.is_idle() {
            self.notes.push(Note::Changed);
        }
    }

    /// Remembers that the delivery's coming back will not be a sign of a crash.
    fn excuse(&mut self, job: &mut Job, message: &Received) {
        if !std::mem::replace(&mut job.is_excused, true) {
            self.survived.add(message.fingerprint(), job.has_run);
        }
    }
}

impl<'a> Step<'a> {
    pub(super) fn facts(&self) -> DeliveryFacts<'a> {
        let source = self.job.source;
        DeliveryFacts {
            history: &self.message.history,
            routing_key: self.message.delivery.routing_key.as_str(),
            has_route: self.job.has_route,
            is_suspect: matches!(source, Source::Suspects { .. } | Source::PassingOn),
            isolated: source == Source::Suspects { isolated: true },
            policy: self.situation.policy,
            schedule: self.situation.schedule,
            capabilities: match source {
                // A nack from the aside queue would lead to no holding queue.
                Source::AsideQueue | Source::Returning | Source::TakenBack | Source::Ordered => {
                    QueueCapabilities::default()
                }
                _ => QueueCapabilities {
                    ladder: self.situation.capabilities.ladder && self.job.in_order.is_none(),
                    ..self.situation.capabilities
                },
            },
        }
    }

    fn is_last_attempt(&self) -> bool {
        self.message.history.failures >= self.situation.policy.retry_limit()
    }

    pub(super) fn note(&mut self, note: Note) {
        self.engine.notes.push(note);
    }

    fn arrive(&mut self, keyed: Option<Keyed>) -> Action {
        self.engine.progress.arrived();
        let timeout = self.situation.policy.timeout;
        if self.is_last_attempt() && !self.engine.timeout.may_hold(timeout * 2) {
            // The broker would leave no time to call it again after its batch has timed out.
            self.job.company = Company::None;
        }
        if let Some(keyed) = keyed {
            return self.arrive_in_order(keyed);
        }
        let facts = self.facts();
        let plan = match self.job.source {
            Source::Forward => {
                let reason = facts.history.dead_lettered_for.unwrap_or(Reason::Unknown);
                Some(facts.unchanged(Destination::ParkingLot(reason), IfStuck::Wait))
            }
            Source::TakenBack => self.triage().or(Some(facts.set_aside())),
            Source::Returning => self.triage().or(Some(facts.move_unrun())),
            Source::PassingOn => Some(facts.pass_on(self.triage())),
            _ => self.triage().or_else(|| self.set_aside_in_a_pause()),
        };
        match plan {
            Some(plan) => self.begin_arrival_move(plan),
            None => self.wait_for_turn(),
        }
    }

    pub(super) fn begin_arrival_move(&mut self, plan: Move) -> Action {
        // It holds off a suspect, whose crash would double the message, but never waits for one.
        if !self.engine.scheduler.is_held_back {
            self.engine.scheduler.count_as_busy(&mut self.job.place);
        }
        self.begin_move(plan)
    }

    /// The move that its past calls for, in place of an attempt.
    fn triage(&mut self) -> Option<Move> {
        let facts = self.facts();
        let redelivered = facts.history.redelivered;
        let survived = redelivered && self.saw_the_interruption();
        if facts.nack_was_misrouted() {
            let last = self.engine.last_misrouted_nack.replace(self.situation.now);
            if last.is_none() {
                self.note(Note::FirstMisroutedNack);
            }
        }
        let plan = facts.triage(survived);
        // If it ended the last process, its copy could end this one before the original is acked.
        let returns_after_crash =
            self.job.source == Source::Returning && facts.history.noted_interruptions > 0;
        // A crash while a suspect is only being put back would count as if it had run alone.
        if ((redelivered || facts.is_suspect) && plan.is_some()) || returns_after_crash {
            self.job.barrier = Some(self.hold_for_redelivery(survived));
        }
        plan
    }

    pub(super) fn hold_for_redelivery(&self, survived: bool) -> BarrierHold {
        // The ordered queue parks at a limit, and its own consumer waits for a move that is stuck.
        let may_last = self.job.source != Source::Ordered;
        BarrierHold {
            may_be_deleted: self.facts().may_be_deleted(survived),
            near_limit: may_last && self.facts().is_near_delivery_limit(survived),
            cause: None,
        }
    }

    /// Whether this process held the message when it was last interrupted, which then was no crash.
    pub(super) fn saw_the_interruption(&mut self) -> bool {
        let (engine, message) = (&mut *self.engine, self.message);
        let timed_out = message.history.may_have_timed_out()
            && engine.timeout.note_redelivery(message, self.job.arrived);
        (!engine.survived.is_empty() && engine.survived.claim(message.fingerprint())) || timed_out
    }

    /// Someone else's work queue may drop what waits in it, so a pause keeps emptying it.
    fn set_aside_in_a_pause(&self) -> Option<Move> {
        let may_drop = self.job.source == Source::WorkQueue && self.situation.has_aside_queue;
        (may_drop && self.engine.is_paused()).then(|| self.facts().set_aside())
    }

    pub(super) fn wait_for_turn(&mut self) -> Action {
        self.job.state = State::Waiting;
        if self.job.place.has_slot() {
            return Action::Call;
        }
        self.engine.release(self.job, false);
        (self.engine.scheduler).join(&mut self.job.place, self.job.lane);
        Action::WaitForTurn
    }

    fn ask_for_turn(&mut self, waker: &Waker) -> Action {
        if matches!(self.job.state, State::InLine) {
            let action = self.advance(Some(waker));
            if !matches!(self.job.state, State::Waiting) {
                return action;
            }
        }
        if let Some(plan) = self.set_aside_in_a_pause() {
            self.engine.release(self.job, false);
            return self.begin_move(plan);
        }
        let Engine {
            scheduler, outage, ..
        } = self.engine;
        let is_open = outage.as_ref().is_none_or(|outage| outage.admits_one());
        if !is_open || !scheduler.try_start(&mut self.job.place) {
            scheduler.wake_when_due(&self.job.place, waker);
            return Action::WaitForTurn;
        }
        if let Some(marking) = self.mark_if_suspect() {
            return marking;
        }
        self.job.probe = (self.engine.outage.as_mut())
            .and_then(|outage| outage.begin_probe(self.message, self.situation.now));
        if self.job.probe != Some(Probe::PassOver) {
            return Action::Call;
        }
        self.engine.scheduler.free_slot(&mut self.job.place);
        self.begin_move(self.facts().move_unrun())
    }

    fn called(&mut self) -> Action {
        self.engine.scheduler.started(&mut self.job.place);
        (self.job.state, self.job.has_run) = (State::Running, true);
        Action::AwaitHandler
    }

    fn succeed(&mut self) -> Action {
        self.engine.scheduler.free_slot(&mut self.job.place);
        if let Some(outage) = &mut self.engine.outage {
            outage.succeeded(self.message);
        }
        self.settle(Settlement::Ack, Outcome::Handled)
    }

    fn fail(&mut self, decision: Decision, time: SystemTime, roll: usize) -> Action {
        self.engine.scheduler.free_slot(&mut self.job.place);
        self.job.failure = Some(decision);
        let (now, disposition) = (self.situation.now, decision.disposition);
        let may_requeue = self.job.in_order.is_none();
        if may_requeue && (self.engine.timeout).was_taken_back(self.message, self.job.arrived, now)
        {
            return self.settle(Settlement::Requeue, Outcome::Abandoned);
        }
        let mut facts = self.facts();
        match self.blame(disposition) {
            Blame::Message => {}
            Blame::Outage => return self.begin_move(facts.to_the_back()),
            Blame::Unknown(wait) => {
                let wait = Some(wait).filter(|_| self.situation.declares);
                return self.begin_move(facts.wait_uncharged(disposition, wait));
            }
        }
        let misrouted = self.engine.last_misrouted_nack;
        facts.capabilities.ladder &= misrouted.is_none_or(|at| now >= at + MISROUTING_KEPT);
        match facts.judge(disposition, time, roll) {
            verdict if self.job.shares_failure && verdict.is_final() => self.run_again_alone(),
            Verdict::Ack => self.settle(Settlement::Ack, Outcome::Discarded),
            Verdict::Move(plan) => self.begin_move(plan),
            Verdict::Nack(holding) => self.nack(holding, Some(facts.move_instead_of_nack(holding))),
        }
    }

    /// For an item of a batch that would be parked or dropped for what may be another's error.
    pub(super) fn run_again_alone(&mut self) -> Action {
        (self.job.failure, self.job.shares_failure) = (None, false);
        self.job.company = Company::None;
        self.wait_for_turn()
    }

    fn blame(&mut self, disposition: Disposition) -> Blame {
        let is_last = self.is_last_attempt();
        let is_a_retry = matches!(disposition, Disposition::Retry | Disposition::RetryAfter(_));
        let Some(outage) = self.engine.outage.as_mut().filter(|_| is_a_retry) else {
            return Blame::Message;
        };
        let was_paused = outage.is_paused();
        let blame = outage.failed(self.message, is_last, self.job.probe);
        if outage.is_paused() && !was_paused {
            let waiting = self.engine.scheduler.take_all_wakers();
            self.note(Note::Wake(waiting));
            self.note(Note::Changed);
        }
        blame
    }

    /// A queue that was deleted and made again by someone else may have no dead-letter exchange.
    pub(super) fn nack(&mut self, holding: Holding, otherwise: Option<Move>) -> Action {
        self.job.state = State::CheckingQueue(holding, otherwise);
        match self.job.queue_is_checked {
            true => self.queue_checked(true),
            false => Action::CheckQueue,
        }
    }

    fn queue_checked(&mut self, unchanged: bool) -> Action {
        match self.job.state {
            State::CheckingQueue(holding, _) if unchanged => {
                self.note(Note::Retried("nack"));
                self.settle(Settlement::Nack, Outcome::Retrying(holding.delay))
            }
            State::CheckingQueue(_, Some(plan)) => self.begin_move(plan),
            _ => self.requeue(),
        }
    }

    fn hand_back(&mut self) -> Action {
        if self.job.is_busy() {
            self.engine.scheduler.free_slot(&mut self.job.place);
        } else {
            self.engine.release(self.job, false);
        }
        if self.job.in_order.is_some() {
            return self.hand_back_in_order();
        }
        match self.facts().hand_back() {
            Some(plan) => self.begin_move(plan),
            None => self.requeue(),
        }
    }

    fn hook_ended(&mut self) -> Action {
        match self.job.state {
            State::Parking(outcome) => self.settle(Settlement::Ack, outcome),
            _ => self.requeue(),
        }
    }

    pub(super) fn requeue(&mut self) -> Action {
        // Settling a delivery twice would close its channel.
        if matches!(self.job.state, State::Done) {
            return Action::Abandon;
        }
        if self.job.in_order.is_some() {
            return self.leave_unsettled();
        }
        self.engine.excuse(self.job, self.message);
        self.settle(Settlement::Requeue, Outcome::Requeued)
    }

    pub(super) fn settle(&mut self, settlement: Settlement, outcome: Outcome) -> Action {
        self.engine.end_move(self.job, self.message);
        self.protect_ack_if_marked();
        self.job.state = State::Done;
        Action::Settle(settlement, outcome)
    }
}
