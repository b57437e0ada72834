//! Takes one delivery from its arrival to its settlement, by doing what the engine says.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{join, poll_immediate};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span};

use super::acker::Acker;
use super::attempt::Started;
use super::barrier::Hold;
use super::driver::Driver;
use super::isolation::IsolationGuard;
use super::ordering::ChainLink;
use super::routes::ActiveRoute;
use crate::engine::{Action, Company, Event, Fault, Job, Move, SLOW, Source};
use crate::format::record::{Delivery, History, Received};
use crate::handler::Message;
use crate::model::{Error, ErrorKind, Outcome};
use crate::support::{lock, now};

/// How long the barrier stands after a redelivery that came through the user's loop.
const NEXT_REDELIVERY: Duration = Duration::from_millis(250);

pub(crate) struct Task {
    pub(super) driver: Arc<Driver>,
    pub(super) message: Message,
    pub(super) acker: Acker,
    pub(super) arrived: Instant,
    first_action: Action,
    held: Mutex<Held>,
}

/// The job, and what others wait for until the job has come far enough.
struct Held {
    job: Job,
    barrier: Option<Hold>,
    isolation: Option<IsolationGuard>,
    chain_link: Option<Box<ChainLink>>,
    /// Holds the user's loop back until the inner service has been called.
    ticket: Option<OwnedSemaphorePermit>,
    is_finished: bool,
}

/// What the steps of an attempt leave for those after them.
#[derive(Default)]
pub(super) struct Attempted {
    pub(super) span: Option<Span>,
    pub(super) started: Option<Started>,
    /// How many calls of the inner service came before this one.
    pub(super) number: u64,
    pub(super) fault: Option<Box<Fault>>,
    pub(super) broke: Option<Error>,
}

impl Task {
    /// Reads the delivery's history and gives it its place in line, so call it in delivery order.
    pub(crate) fn new(driver: &Arc<Driver>, delivery: Delivery, acker: Acker, job: Job) -> Self {
        let queue = &driver.queue;
        let (names, envelope) = (&queue.topology.names, delivery.envelope());
        let history = match job.source {
            Source::Forward => History::of_parked(names, envelope).0,
            _ => History::read(names, envelope),
        };
        let received = Received::new(queue.activity.note(), delivery, history);
        let selector = driver.settings.selector.as_ref();
        let route = selector.map_or(Some(0), |selector| selector.select(&received));
        let job = job.with_route(route.is_some());
        let route = route.unwrap_or(driver.routes.len() - 1);
        let retries = driver.routes[route].policy.retry_limit();
        let message = Message::new(received, route, retries, driver.context.clone());
        let keyed = driver.keyed(&message, job.source);
        let mut task = Self {
            driver: driver.clone(),
            message,
            arrived: job.arrived,
            first_action: Action::Abandon,
            held: Mutex::new(Held {
                job: job.on_checked_queue(matches!(acker, Acker::Batched(_))),
                barrier: None,
                isolation: None,
                chain_link: None,
                ticket: None,
                is_finished: false,
            }),
            acker,
        };
        task.first_action = task.handle(Event::Arrived(keyed));
        if let Some(ordering) = &driver.ordering {
            let held = &mut *lock(&task.held);
            ordering.intake.note_arrival(held.job.source);
            held.chain_link = held
                .job
                .is_chained()
                .then(|| ordering.chain.extend().into());
        }
        task
    }

    pub(super) fn take_chain_link(&self) -> Option<Box<ChainLink>> {
        lock(&self.held).chain_link.take()
    }

    pub(super) fn isolated_by(self, guard: Option<IsolationGuard>) -> Self {
        lock(&self.held).isolation = guard;
        self
    }

    pub(super) fn route(&self) -> &ActiveRoute {
        self.driver.route_of(&self.message)
    }

    pub(super) fn source(&self) -> Source {
        lock(&self.held).job.source
    }

    pub(super) fn company(&self) -> Company {
        lock(&self.held).job.company()
    }

    pub(super) fn plan(&self) -> Option<Move> {
        lock(&self.held).job.plan()
    }

    /// As `run`, but it calls the inner service right now if it can. Deliveries that arrive
    /// together then needn't wait for each other's tasks. If it cannot, it keeps `ticket` until it has.
    pub(super) fn start(
        mut self,
        ticket: Option<OwnedSemaphorePermit>,
    ) -> impl Future<Output = Result<Outcome, Error>> {
        let mut attempted = Attempted::default();
        lock(&self.held).ticket = ticket.filter(|_| self.first_action == Action::WaitForTurn);
        if self.first_action == Action::WaitForTurn {
            self.first_action = self.handle(Event::Polled(Waker::noop()));
        }
        if self.first_action == Action::Call {
            self.first_action = self.call_at_once(&mut attempted).unwrap_or(Action::Call);
        }
        self.run_from(attempted)
    }

    /// Settles the delivery. It fails only if the service is broken.
    pub(crate) fn run(self) -> impl Future<Output = Result<Outcome, Error>> {
        self.run_from(Attempted::default())
    }

    async fn run_from(self, mut attempted: Attempted) -> Result<Outcome, Error> {
        let settled = {
            let settling = AssertUnwindSafe(self.follow(self.first_action, &mut attempted));
            self.noting_slowness(pin!(settling.catch_unwind())).await
        };
        let outcome = match settled {
            Some(outcome) => outcome,
            None => {
                if self.driver.ordering.is_some() {
                    // Its key cannot go on until its channel has closed.
                    let text = "a panic has left a message unsettled";
                    self.driver.break_with(Error::new(ErrorKind::Service, text));
                }
                Box::pin(self.follow(self.handle(Event::Panicked), &mut attempted)).await
            }
        };
        self.finish(outcome);
        if let Some(error) = attempted.broke {
            return Err(error);
        }
        let error = attempted.fault.as_ref().map(|fault| fault.text.as_str());
        for hook in &self.driver.settings.on_outcome {
            // The panic handler has reported it, and the delivery is settled.
            let _ = catch_unwind(AssertUnwindSafe(|| hook(&self.message, outcome, error)));
        }
        Ok(outcome)
    }

    /// The rare steps are boxed, which keeps the task for a success small.
    async fn follow(&self, mut action: Action, attempted: &mut Attempted) -> Outcome {
        loop {
            action = match action {
                Action::WaitForTurn => {
                    // An error that it shared with its batch no longer counts.
                    attempted.fault = None;
                    self.wait_for_turn().await
                }
                Action::WaitToMove => Box::pin(self.wait_to_move()).await,
                Action::Sleep(length) => {
                    let slept = self.driver.queue.group.options.transport.sleep(length);
                    match Box::pin(self.unless_stopped(slept)).await {
                        Some(()) => self.handle(Event::Due),
                        None => self.interrupted(),
                    }
                }
                Action::AwaitMoves => {
                    let made = self.driver.await_moves_of_redeliveries();
                    match Box::pin(self.unless_stopped(made)).await {
                        Some(()) => self.handle(Event::MovesMade),
                        None => self.interrupted(),
                    }
                }
                Action::Isolate => Box::pin(self.isolate()).await,
                Action::Call => self.call_when_ready(attempted).await,
                Action::AwaitHandler => self.attempt(attempted).await,
                Action::CheckQueue => {
                    let checked = self.driver.queue.unchanged_since(now().into());
                    self.handle(Event::QueueChecked(Box::pin(checked).await))
                }
                Action::Copy(plan) => {
                    let span = attempted.span.clone().unwrap_or_else(Span::none);
                    let moved = self.make_move(plan, attempted.fault.as_deref());
                    Box::pin(moved.instrument(span)).await
                }
                Action::Settle(settlement, outcome) => {
                    let tag = self.message.received().delivery.tag;
                    let settled = self
                        .acker
                        .settle(tag, settlement, &self.driver.give_up)
                        .await;
                    return if settled { outcome } else { Outcome::Abandoned };
                }
                Action::Abandon => return Outcome::Abandoned,
                inner => unreachable!("{inner:?} is part of a move"),
            };
        }
    }

    pub(super) fn handle(&self, event: Event<'_>) -> Action {
        self.handle_and_tell_if_others_wait(event).0
    }

    /// Also gives whether another task may have been woken, which then waits for this thread.
    pub(super) fn handle_and_tell_if_others_wait(&self, event: Event<'_>) -> (Action, bool) {
        let (driver, held) = (&self.driver, &mut *lock(&self.held));
        let situation = driver.situation(&self.message);
        let (action, is_paused, next) = driver.update(Some(&self.message), |engine| {
            let action = engine.handle(&mut held.job, self.message.received(), event, situation);
            (action, engine.is_paused(), engine.take_waker())
        });
        match held.job.barrier_hold() {
            Some(wanted) => {
                let barrier = driver.queue.group.barriers()[usize::from(wanted.may_be_deleted)];
                let hold = held.barrier.get_or_insert_with(|| barrier.hold());
                if let Some(cause) = &wanted.cause {
                    hold.explain(cause.clone());
                }
            }
            None => held.barrier = None,
        }
        if !held.job.is_busy() {
            held.isolation = None;
        }
        // A pause has to see all that the loop holds, to count it or set it aside.
        let ticket = (held.ticket).take_if(|_| is_paused || !held.job.is_waiting());
        let others_wait = ticket.is_some() || next.is_some();
        next.into_iter().for_each(Waker::wake);
        (action, others_wait)
    }

    async fn wait_for_turn(&self) -> Action {
        let turn = poll_fn(|cx| match self.handle(Event::Polled(cx.waker())) {
            Action::WaitForTurn => Poll::Pending,
            action => Poll::Ready(action),
        });
        match self.unless_stopped(turn).await {
            Some(action) => action,
            None => self.interrupted(),
        }
    }

    async fn wait_to_move(&self) -> Action {
        let turn = poll_fn(|cx| match self.handle(Event::Polled(cx.waker())) {
            Action::WaitToMove => Poll::Pending,
            action => Poll::Ready(action),
        });
        tokio::select! {
            biased;
            () = self.acker.lost() => self.interrupted(),
            action = turn => action,
            () = self.driver.give_up.cancelled() => self.interrupted(),
        }
    }

    async fn isolate(&self) -> Action {
        let Some(end_when_idle) = self.unless_stopped(self.driver.isolate_in_order()).await else {
            return self.interrupted();
        };
        let action = self.handle(Event::Isolated);
        end_when_idle();
        action
    }

    pub(super) fn interrupted(&self) -> Action {
        self.handle(match self.acker.is_lost() {
            true => Event::ChannelLost,
            false => Event::Interrupted,
        })
    }

    pub(super) fn stop(&self) -> &CancellationToken {
        match &self.acker {
            Acker::Batched(scope) => &scope.stop,
            _ => &self.driver.stop,
        }
    }

    /// Awaits something that comes before the handler, unless the delivery should no longer start.
    pub(super) async fn unless_stopped<T>(&self, wait: impl Future<Output = T>) -> Option<T> {
        let mut wait = pin!(wait);
        if let Some(done) = poll_immediate(&mut wait).await {
            return Some(done);
        }
        let waited = Box::pin(async {
            tokio::select! {
                biased;
                () = self.stop().cancelled() => None,
                () = self.acker.lost() => None,
                done = wait => Some(done),
            }
        });
        waited.await
    }

    /// Polls `settling` once for each wake-up, since a second poll would undo its `step_aside`.
    async fn noting_slowness(
        &self,
        settling: impl Future<Output = std::thread::Result<Outcome>> + Unpin,
    ) -> Option<Outcome> {
        let (engine, message) = (&self.driver.engine, self.message.received());
        let mut is_slow = false;
        // A delivery that is done at once never starts this, and so needs no timer.
        let noting = async {
            Box::pin(sleep_until((self.arrived + SLOW).into())).await;
            if self.source() == Source::Ordered {
                // It is meant to be held for long, which says nothing of the work queue's timeout.
                return std::future::pending().await;
            }
            let through_a_loop =
                self.driver.calls.is_some() && lock(&self.held).job.source == Source::WorkQueue;
            engine.update(|it| it.timeout.note_slow(message, self.arrived, through_a_loop));
            is_slow = true;
            std::future::pending().await
        };
        let outcome = tokio::select! {
            biased;
            settled = settling => settled.ok(),
            never = noting => never,
        };
        if is_slow {
            let requeued = outcome == Some(Outcome::Requeued);
            engine.update(|it| (it.timeout).note_settled(message, self.arrived, now(), requeued));
        }
        outcome
    }

    fn finish(&self, outcome: Outcome) {
        let (driver, held) = (&self.driver, &mut *lock(&self.held));
        if std::mem::replace(&mut held.is_finished, true) {
            return;
        }
        driver.update(Some(&self.message), |engine| {
            engine.finish(&mut held.job, self.message.received(), outcome);
        });
        (held.isolation, held.ticket) = (None, None);
        if outcome != Outcome::Handled {
            // A queue that was empty may now hold it, and has to be kept in use.
            driver.queue.activity.note();
        }
        if let Some(hold) = held.barrier.take() {
            // A crash before the broker has read the ack would double the message.
            let (queue, stop) = (driver.queue.clone(), self.stop().clone());
            // The next redelivery may be waiting in the user's loop, where we cannot see it.
            let in_a_loop = driver.calls.is_some() && held.job.source == Source::WorkQueue;
            let next = async move { sleep(NEXT_REDELIVERY * u32::from(in_a_loop)).await };
            driver.spawn(async move {
                stop.run_until_cancelled(join(queue.acks_read(), next))
                    .await;
                drop(hold);
            });
        }
    }
}

/// A runtime that shuts down drops its tasks, and other runtimes may be waiting for this one.
impl Drop for Task {
    fn drop(&mut self) {
        self.finish(Outcome::Abandoned);
    }
}
