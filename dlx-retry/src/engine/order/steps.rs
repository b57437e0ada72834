//! The steps that differ for a delivery that keeps its key's order.
//!
//! It is never nacked or requeued, and never goes to a holding queue or the suspects queue: each of
//! those would let others past it. Every such move goes to the ordered queue, in its own place.
//!
//! A crash interrupts all of the ordered queue, so a redelivery says little. Instead a suspect is
//! marked before it runs: it is moved with one more interruption, and the copy is what runs. The
//! first marked run is beside other work, and the later ones are alone.

use std::task::Waker;
use std::time::{Duration, Instant};

use super::line::{Entry, Presence};
use super::{MOST_STORED, Order, Ticket};
use crate::engine::Engine;
use crate::engine::event::{Action, Note, Settlement};
use crate::engine::job::{BarrierHold, Company, Job, Source, State};
use crate::engine::step::Step;
use crate::engine::verdict::{Destination, IfStuck, Move, SUSPICION};
use crate::model::{Outcome, Reason};

/// What the service has read of a delivery.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Keyed {
    /// `None` if the user's function panicked.
    pub(crate) key: Option<u64>,
    /// These two are from the headers of a copy in the ordered queue.
    pub(crate) place: Option<u64>,
    pub(crate) wait: Duration,
    /// Whether to move it at a shutdown, and not leave it unsettled. Someone else's queue may drop
    /// what it gets back. And a user's loop may cancel its consumer, after which the broker puts a
    /// delivery that was on its way ahead of those that we have left.
    pub(crate) moves_on_stop: bool,
}

#[derive(Debug)]
pub(crate) struct InOrder {
    ticket: Ticket,
    due: Instant,
    /// The move to make as soon as those before it allow.
    wanted: Option<Move>,
    survived: bool,
    /// Set once a move that was only bookkeeping has failed.
    stays: bool,
    needs_mark: bool,
    is_marked: bool,
    moves_on_stop: bool,
    is_leaving: bool,
    is_chained: bool,
}

impl Job {
    /// Whether its copy is to be published in the chain, before those ahead of it are confirmed.
    pub(crate) fn is_chained(&self) -> bool {
        self.in_order.as_ref().is_some_and(|it| it.is_chained)
    }
}

impl Engine {
    /// The turn is over: see [`Order::close`].
    pub(crate) fn end_turn(&mut self) {
        for mut slot in self.order.iter_mut().flat_map(Order::close) {
            self.scheduler.leave(&mut slot);
        }
        self.notes.push(Note::Changed);
    }

    pub(in crate::engine) fn finish_in_order(&mut self, job: &Job, is_settled: bool) {
        if let Some((order, it)) = self.order.as_mut().zip(job.in_order.as_ref())
            && let Some(mut slot) = order.finish(it.ticket, is_settled)
        {
            self.scheduler.leave(&mut slot);
        }
    }
}

impl Step<'_> {
    pub(in crate::engine) fn arrive_in_order(&mut self, keyed: Keyed) -> Action {
        let (history, is_stored) = (&self.message.history, self.job.source == Source::Ordered);
        let survived = history.redelivered && self.saw_the_interruption();
        let entry = Entry {
            bytes: self.message.delivery.body.len(),
            fingerprint: is_stored.then(|| self.message.fingerprint()),
            counts: (history.failures, self.marks()),
            is_stored,
            is_delayed: !keyed.wait.is_zero(),
            was_interrupted: is_stored && history.redelivered && !survived,
            ..Entry::default()
        };
        let key = keyed.key.unwrap_or_else(|| self.message.fingerprint());
        let (ticket, slot) = self.order().enter(key, keyed.place, entry);
        let is_marked = slot.is_some();
        self.job.in_order = Some(Box::new(InOrder {
            ticket,
            due: self.situation.now + keyed.wait,
            wanted: None,
            survived,
            stays: false,
            needs_mark: false,
            is_marked,
            moves_on_stop: keyed.moves_on_stop,
            is_leaving: false,
            is_chained: false,
        }));
        self.job.place = slot.unwrap_or_default();
        if self.order().remove_if_double(ticket, history.redelivered) {
            return self.settle(Settlement::Ack, Outcome::Requeued);
        }
        if is_marked {
            return self.run_marked(self.marks());
        }

        let (facts, marks) = (self.facts(), if survived { 0 } else { self.marks() });
        let park = |reason| facts.unchanged(Destination::ParkingLot(reason), IfStuck::Wait);
        // The first mark was for a run beside other work, which proves nothing.
        let crashed = (marks > self.situation.policy.crashes).then(|| park(Reason::Crash));
        let keyless = keyed.key.is_none().then(|| park(Reason::Undecodable));
        // A move clears the broker's count, which a delivery limit is on. If that keeps rising, a
        // message may be ending the process, so nothing runs until it can be moved.
        let if_stuck = match !survived && facts.interruptions() >= SUSPICION {
            true => IfStuck::Wait,
            false => IfStuck::Run,
        };
        let recounted = history.redelivered.then(|| Move {
            interruptions: marks,
            ..facts.unchanged(Destination::WorkQueue, if_stuck)
        });
        let wanted = facts.triage_headers().or(crashed).or(keyless);
        let may_be_deleted = !is_stored && !facts.capabilities.counts_deliveries;
        if let (None, Some(plan)) = (wanted, recounted)
            && may_be_deleted
            && self.order().standing(ticket).may_chain
            && self.order().stored.messages < MOST_STORED
        {
            return self.move_in_the_chain(plan);
        }
        self.it().wanted = wanted.or(recounted);
        self.advance(None)
    }

    fn move_in_the_chain(&mut self, plan: Move) -> Action {
        let (action, ticket) = (self.make_wanted_move(plan), self.it().ticket);
        self.it().is_chained = true;
        self.order().change(ticket.key, |line| {
            line.entry(ticket).expect("it has just arrived").is_chained = true;
        });
        action
    }

    /// The chain has failed, so the move waits for those before it after all.
    pub(in crate::engine) fn move_in_turn_instead(&mut self, plan: Move) -> Action {
        self.job.barrier = None;
        self.expect_no_copy();
        self.engine.release(self.job, false);
        self.it().wanted = Some(plan);
        self.advance(None)
    }

    /// Does what its place in its key's line now allows, or else has `waker` woken on a change.
    pub(in crate::engine) fn advance(&mut self, waker: Option<&Waker>) -> Action {
        let (now, ticket) = (self.situation.now, self.it().ticket);
        let standing = self.order().standing(ticket);
        self.job.state = State::InLine;
        if let Some(waker) = waker {
            self.order().wake_on_change(ticket, waker);
        }
        if let Some(plan) = self.it().wanted {
            let parks = matches!(plan.to, Destination::ParkingLot(_));
            let adds_one = !parks && self.job.source != Source::Ordered;
            return match (standing.may_move || parks, standing.must_stay) {
                (true, _) if adds_one && self.order().stored.messages >= MOST_STORED => {
                    self.stay_instead_of_moving()
                }
                (true, _) => self.make_wanted_move(plan),
                (false, true) => self.leave_unsettled(),
                (false, false) => Action::WaitToMove,
            };
        }
        if now < self.it().due {
            return Action::Sleep(self.it().due - now);
        }
        if standing.may_start {
            return self.start(standing.is_suspect);
        }
        if standing.is_behind {
            // A key with a backlog must not pay the linger for each of its messages.
            self.job.company = self.job.company.min(Company::WhoeverIsReady);
        }
        if !standing.is_behind_a_delay {
            return Action::WaitForTurn;
        }
        self.report_held_back();
        // Moving it makes room in the prefetch for other keys.
        let may_move = standing.may_move && !self.it().stays && !self.order().is_full;
        match self.job.source != Source::Ordered && may_move {
            true => self.begin_move(self.facts().unchanged(Destination::WorkQueue, IfStuck::Run)),
            false => Action::WaitForTurn,
        }
    }

    pub(in crate::engine) fn fell_due(&mut self) -> Action {
        self.it().due = self.situation.now;
        let ticket = self.it().ticket;
        self.order().change(ticket.key, |line| {
            line.entry(ticket)
                .into_iter()
                .for_each(|it| it.is_delayed = false);
        });
        self.advance(None)
    }

    /// A suspect is marked only now, since a kill while it waited for those would count against it.
    pub(in crate::engine) fn moves_are_made(&mut self) -> Action {
        match self.marks() {
            0 => self.wait_for_turn(),
            _ => Action::Isolate,
        }
    }

    /// For a delivery that has just been given a slot. `None` unless it is a suspect.
    pub(in crate::engine) fn mark_if_suspect(&mut self) -> Option<Action> {
        self.job.in_order.as_ref().filter(|it| it.needs_mark)?;
        self.engine.scheduler.started(&mut self.job.place);
        // If the copy ended the process before this is acked, there would be two, again and again.
        self.job.barrier = Some(BarrierHold::until_acked());
        let action = self.begin_move(Move {
            interruptions: self.marks() + 1,
            ..self.facts().unchanged(Destination::WorkQueue, IfStuck::Run)
        });
        let (ticket, slot) = (self.it().ticket, std::mem::take(&mut self.job.place));
        self.order().change(ticket.key, |line| {
            line.entry(ticket).expect("it has just started").slot = Some(slot);
        });
        Some(action)
    }

    /// Sends the move to the ordered queue, unless it parks the message.
    pub(in crate::engine) fn keep_its_place(&mut self, plan: Move) -> Move {
        let ticket @ Ticket { key, place, .. } = self.it().ticket;
        let delay = match plan.to {
            Destination::ParkingLot(_) => return plan,
            Destination::Holding(holding) => Some(plan.delay_by(holding)),
            _ => None,
        };
        self.order().change(key, |line| {
            line.set_presence(ticket, Presence::Copying);
            if let Some(entry) = line.entry(ticket) {
                entry.counts = (plan.failures, plan.interruptions);
            }
        });
        Move {
            to: Destination::Ordered { place, delay },
            if_stuck: match plan.if_stuck {
                IfStuck::Run => IfStuck::Run,
                _ => IfStuck::Wait,
            },
            ..plan
        }
    }

    pub(in crate::engine) fn copy_is_stored(&mut self) {
        let at = self.situation.now;
        self.set_presence(Presence::Copied { at });
    }

    /// The delivery has its place back, with the slot that was kept for its copy.
    pub(in crate::engine) fn expect_no_copy(&mut self) {
        let Some(ticket) = self.job.in_order.as_ref().map(|it| it.ticket) else {
            return;
        };
        self.it().is_chained = false;
        if self.set_presence(Presence::Delivered) {
            let take_slot = |line: &mut super::Line| line.entry(ticket)?.slot.take();
            if let Some(slot) = self.order().change(ticket.key, take_slot) {
                self.job.place = slot;
            }
        } else {
            // A copy came although its confirm did not, so the message is now there twice.
            let entry = Entry::default();
            self.it().ticket = self.order().enter(ticket.key, Some(ticket.place), entry).0;
        }
    }

    /// For a move that was only bookkeeping, and cannot be made.
    pub(in crate::engine) fn stay_instead_of_moving(&mut self) -> Action {
        (self.it().stays, self.it().wanted) = (true, None);
        if self.it().is_leaving {
            return self.leave_unsettled();
        }
        if self.it().needs_mark && self.job.place.has_slot() {
            return self.run_marked(self.marks() + 1);
        }
        self.engine.release(self.job, false);
        self.advance(None)
    }

    pub(in crate::engine) fn hand_back_in_order(&mut self) -> Action {
        let is_stored = self.job.source == Source::Ordered;
        let it = self.it();
        // A move takes the mark off, since this was no crash.
        let moves = if is_stored {
            it.is_marked
        } else {
            it.moves_on_stop
        };
        if std::mem::replace(&mut it.is_leaving, true) || !moves {
            return self.leave_unsettled();
        }
        self.it().wanted = Some(
            self.facts()
                .unchanged(Destination::WorkQueue, IfStuck::Wait),
        );
        self.advance(None)
    }

    /// When its channel closes, the broker puts back all that is unsettled, in order.
    pub(in crate::engine) fn leave_unsettled(&mut self) -> Action {
        self.expect_no_copy();
        self.set_presence(Presence::Left);
        self.job.state = State::Done;
        Action::Abandon
    }

    /// The next of its key could crash the process before this ack is read, and get it blamed.
    pub(in crate::engine) fn protect_ack_if_marked(&mut self) {
        if self.job.in_order.as_ref().is_some_and(|it| it.is_marked) {
            self.job.barrier = Some(BarrierHold::until_acked());
        }
    }

    fn start(&mut self, is_suspect: bool) -> Action {
        let ticket = self.it().ticket;
        self.order().change(ticket.key, |line| line.start(ticket));
        self.it().needs_mark |= is_suspect || self.marks() > 0;
        match self.it().needs_mark {
            true => Action::AwaitMoves,
            false => self.wait_for_turn(),
        }
    }

    fn run_marked(&mut self, marks: u32) -> Action {
        let ticket = self.it().ticket;
        self.order().change(ticket.key, |line| line.start(ticket));
        self.it().needs_mark = false;
        self.job.company = match marks {
            0 | 1 => Company::WhoeverIsReady,
            _ => Company::None,
        };
        self.wait_for_turn()
    }

    fn make_wanted_move(&mut self, plan: Move) -> Action {
        self.it().wanted = None;
        if self.message.history.redelivered && !self.it().is_leaving {
            let survived = self.it().survived;
            self.job.barrier = Some(self.hold_for_redelivery(survived));
        }
        self.begin_arrival_move(plan)
    }

    fn report_held_back(&mut self) {
        let key = self.it().ticket.key;
        let line = self.order().lines.get_mut(&key);
        if line.is_some_and(|line| !std::mem::replace(&mut line.is_reported, true)) {
            self.note(Note::KeyHeldBack);
        }
    }

    /// How often it has been marked, and then run with no result.
    fn marks(&self) -> u32 {
        match self.job.source {
            Source::Ordered => self.message.history.noted_interruptions,
            _ => 0,
        }
    }

    fn set_presence(&mut self, presence: Presence) -> bool {
        let ticket = self.it().ticket;
        (self.order()).change(ticket.key, |line| line.set_presence(ticket, presence))
    }

    fn order(&mut self) -> &mut Order {
        self.engine.order.as_mut().expect("the consumer is ordered")
    }

    fn it(&mut self) -> &mut InOrder {
        self.job.in_order.as_mut().expect("it has arrived in order")
    }
}
