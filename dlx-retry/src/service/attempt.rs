//! One delivery's attempt, alone or in a batch, and the event that it ends in.

use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use tokio::sync::oneshot::Receiver;
use tokio::task::unconstrained;
use tracing::{Span, debug, warn};

use super::batcher::join_batch;
use super::call::{Answer, Call, Called, Running};
use super::task::{Attempted, Task};
use crate::engine::{Action, Event, Fault};
use crate::handler::{attempt_span, record_failure};
use crate::model::{Disposition, Error};
use crate::support::step_aside;

pub(super) enum Started {
    Alone(Running),
    InBatch(Receiver<Answer>),
}

impl Task {
    /// Gives `None` if it would have to wait.
    pub(super) fn call_at_once(&self, attempted: &mut Attempted) -> Option<Action> {
        if self.driver.batch_calls.is_some() {
            return Some(self.join_batch(attempted));
        }
        let called = unconstrained(self.start_call(self.span(attempted))).now_or_never()?;
        Some(self.note_call(called, attempted).0)
    }

    pub(super) async fn call_when_ready(&self, attempted: &mut Attempted) -> Action {
        if self.driver.batch_calls.is_some() {
            return self.join_batch(attempted);
        }
        let called = self.unless_stopped(self.start_call(self.span(attempted)));
        let called = called.await.unwrap_or(Ok(None));
        let (action, others_wait) = self.note_call(called, attempted);
        // The next in line is woken on this thread, which the handler may now block.
        if others_wait {
            step_aside().await;
        }
        action
    }

    pub(super) async fn attempt(&self, attempted: &mut Attempted) -> Action {
        let span = self.span(attempted).clone();
        let lost = async {
            self.acker.lost().await;
            self.handle(Event::LostWhileRunning);
        };
        let answer = match attempted.started.take().expect("it has been called") {
            Started::Alone(handler) => {
                // Tokio runs the task that was spawned last before those that were spawned with it.
                if self.driver.begun.fetch_add(1, Relaxed) < attempted.number {
                    step_aside().await;
                }
                self.call().finish(handler, &span, lost).await
            }
            Started::InBatch(answer) => Box::pin(await_batch(answer, lost)).await,
        };
        match answer {
            Answer::Succeeded => {
                self.route().metrics.handled();
                self.handle(Event::Succeeded)
            }
            Answer::Failed(fault) => span.in_scope(|| self.fail(fault, attempted)),
            Answer::Interrupted => self.interrupted(),
            Answer::Broke(error) => self.break_service(error, attempted),
        }
    }

    fn span<'a>(&self, attempted: &'a mut Attempted) -> &'a Span {
        let (queue, route) = (self.driver.queue.name(), self.route().name.as_deref());
        (attempted.span).get_or_insert_with(|| attempt_span(queue, route, &self.message))
    }

    fn call(&self) -> Call<'_> {
        Call {
            driver: &self.driver,
            message: &self.message,
        }
    }

    fn may_start(&self) -> bool {
        !self.stop().is_cancelled() && !self.acker.is_lost()
    }

    async fn start_call(&self, span: &Span) -> Called {
        self.call().start(span, || self.may_start()).await
    }

    fn join_batch(&self, attempted: &mut Attempted) -> Action {
        let company = self.company();
        if !self.may_start() {
            return self.interrupted();
        }
        let answer = join_batch(&self.driver, &self.message, &self.acker, company);
        attempted.started = Some(Started::InBatch(answer));
        self.handle(Event::Called)
    }

    /// Also gives whether another task may have been woken.
    fn note_call(&self, called: Called, attempted: &mut Attempted) -> (Action, bool) {
        match called {
            Ok(Some(handler)) => {
                attempted.started = Some(Started::Alone(handler));
                attempted.number = self.driver.called.fetch_add(1, Relaxed);
                self.handle_and_tell_if_others_wait(Event::Called)
            }
            Ok(None) => (self.interrupted(), false),
            Err(error) => (self.break_service(error, attempted), false),
        }
    }

    fn fail(&self, fault: Box<Fault>, attempted: &mut Attempted) -> Action {
        let action = self.handle(match self.acker.is_lost() {
            true => Event::ChannelLost,
            false => Event::Failed {
                decision: fault.decision,
                is_shared: fault.is_shared,
                time: self.driver.queue.group.options.transport.now(),
                roll: fastrand::usize(..),
            },
        });
        // Otherwise the attempt goes on, with a call for this message alone.
        if action != Action::WaitForTurn {
            self.report(attempted.fault.insert(fault));
        }
        action
    }

    fn report(&self, fault: &Fault) {
        let (metrics, queue) = (&self.route().metrics, self.driver.queue.name());
        let (kind, error) = (fault.decision.kind, fault.logged.as_str());
        let route = self.route().name.as_deref();
        match fault.decision.disposition {
            Disposition::Discard if !fault.is_shared => {
                metrics.discarded(kind);
                warn!(queue, route, kind, error, discarded = ?self.message, "discarded");
            }
            Disposition::Postpone(delay) => debug!(queue, route, kind, error, ?delay, "postponed"),
            _ => {
                metrics.failed(kind);
                record_failure(&Span::current(), kind);
                let attempt = self.message.attempt().number();
                warn!(queue, route, kind, error, attempt, "attempt failed");
            }
        }
    }

    fn break_service(&self, error: Error, attempted: &mut Attempted) -> Action {
        attempted.broke = Some(self.driver.break_with(error));
        self.interrupted()
    }
}

async fn await_batch(mut answer: Receiver<Answer>, lost: impl Future) -> Answer {
    let answer = tokio::select! {
        biased;
        answer = &mut answer => answer,
        _ = lost => answer.await,
    };
    answer.unwrap_or(Answer::Interrupted)
}
