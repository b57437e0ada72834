//! Runs the handler once, and turns whatever happens into an event.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use dlx_retry_syntax::format_duration;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, poll_immediate};
use tokio::task::unconstrained;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tower::{BoxError, Service, ServiceExt};
use tracing::{Instrument, Span, debug, warn};

use super::driver::unready;
use super::task::{Attempted, Task};
use crate::engine::{Action, Engine, Event, Fault, SLOW};
use crate::format::record::copy::MAX_ERROR;
use crate::handler::{
    Failure, MissingState, attempt_span, chain, decision_in, describe, record_failure, without_json,
};
use crate::model::{Disposition, Error};
use crate::support::text::printable;
use crate::support::{now, step_aside};

/// How long a handler that took `Cancellation` gets to stop after its timeout.
const WIND_DOWN: Duration = Duration::from_secs(5);

/// `None` if the delivery should no longer start, and an error if the service is broken.
type Called = Result<Option<Running>, Error>;
pub(super) type Running = BoxFuture<'static, Result<(), BoxError>>;

impl Task {
    /// Gives `None` if it would have to wait.
    pub(super) fn call_at_once(&self, attempted: &mut Attempted) -> Option<Action> {
        let called = unconstrained(self.call(self.span(attempted))).now_or_never()?;
        Some(self.note_call(called, attempted).0)
    }

    pub(super) async fn call_when_ready(&self, attempted: &mut Attempted) -> Action {
        let called = self.unless_stopped(self.call(self.span(attempted))).await;
        let (action, others_wait) = self.note_call(called.unwrap_or(Ok(None)), attempted);
        // The next in line is woken on this thread, which the handler may now block.
        if others_wait {
            step_aside().await;
        }
        action
    }

    pub(super) async fn attempt(&self, attempted: &mut Attempted) -> Action {
        let handler = attempted.handler.take().expect("it has been called");
        let span = self.span(attempted).clone();
        // Tokio runs the task that was spawned last before those that were spawned with it.
        if self.driver.begun.fetch_add(1, Relaxed) < attempted.number {
            step_aside().await;
        }
        let started = Instant::now();
        // The handler is dropped in here, so that a panic in a destructor is caught too.
        let ran = AssertUnwindSafe(self.await_handler(handler).instrument(span.clone()));
        let result = ran.catch_unwind().await;
        self.driver.queue.metrics.attempted(started.elapsed());
        let message = &self.message;
        match result.unwrap_or_else(|panic| Some(Err(panicked(panic)))) {
            Some(Ok(())) => {
                self.driver.queue.metrics.handled();
                self.handle(Event::Succeeded)
            }
            Some(Err(_))
                if message.is_cancellable()
                    && message.is_cancelled()
                    && self.driver.draining.is_cancelled() =>
            {
                self.interrupted()
            }
            Some(Err(error)) => span.in_scope(|| self.fail(error, attempted)),
            None => self.interrupted(),
        }
    }

    fn span<'a>(&self, attempted: &'a mut Attempted) -> &'a Span {
        (attempted.span)
            .get_or_insert_with(|| attempt_span(self.driver.queue.name(), &self.message))
    }

    async fn call(&self, span: &Span) -> Called {
        let called = async {
            let barriers = self.driver.queue.group.barriers();
            while let Some(barrier) = barriers.iter().find(|barrier| barrier.stands()) {
                barrier.lifted().await;
            }
            let mut inner = self.driver.inner.lock().await;
            inner.ready().await.map_err(unready)?;
            let may_start = !self.stop().is_cancelled() && !self.acker.is_lost();
            Ok(may_start.then(|| span.in_scope(|| inner.call(self.message.clone()))))
        };
        let called = AssertUnwindSafe(called).catch_unwind().await;
        called.unwrap_or_else(|panic| Ok(Some(std::future::ready(Err(panicked(panic))).boxed())))
    }

    /// Also gives whether another task may have been woken.
    fn note_call(&self, called: Called, attempted: &mut Attempted) -> (Action, bool) {
        match called {
            Ok(Some(handler)) => {
                attempted.handler = Some(handler);
                attempted.number = self.driver.called.fetch_add(1, Relaxed);
                self.handle_and_tell_if_others_wait(Event::Called)
            }
            Ok(None) => (self.interrupted(), false),
            Err(error) => (self.break_service(error, attempted), false),
        }
    }

    /// Gives `None` if a shutdown ran out of patience.
    async fn await_handler(&self, mut handler: Running) -> Option<Result<(), BoxError>> {
        // A handler that is done at once needs no timer.
        match poll_immediate(&mut handler).await {
            Some(result) => Some(result),
            None => Box::pin(self.await_slow_handler(handler)).await,
        }
    }

    async fn await_slow_handler(&self, mut handler: Running) -> Option<Result<(), BoxError>> {
        let (driver, message) = (&self.driver, &self.message);
        let ask_to_stop = async {
            tokio::select! {
                biased;
                () = self.acker.lost() => drop(self.handle(Event::LostWhileRunning)),
                () = driver.draining.cancelled() => {}
            }
            message.cancel();
            driver.give_up.cancelled().await;
        };
        let limit = tokio::select! {
            biased;
            result = &mut handler => return Some(result),
            () = ask_to_stop => return None,
            limit = self.timed_out() => limit,
        };
        message.cancel();
        if message.is_cancellable() {
            // The broker's own timeout is close behind one that was lowered for it.
            let is_lowered = limit < driver.queue.policy.timeout;
            let wind_down = WIND_DOWN.min(if is_lowered { limit / 8 } else { WIND_DOWN });
            let stopped = timeout(wind_down, &mut handler);
            driver.give_up.run_until_cancelled(stopped).await;
        }
        let text = format!("timed out after {}", format_duration(limit));
        Some(Err(Failure::retry(text).kind("timeout").into()))
    }

    /// Resolves with the timeout once an attempt that begins now has run that long.
    async fn timed_out(&self) -> Duration {
        let (engine, began) = (&self.driver.engine, Instant::now());
        let current = |engine: &Engine| engine.timeout.limit_for(self.message.received(), now());
        // Most attempts end within this, and never look.
        sleep(SLOW.min(self.driver.queue.policy.timeout)).await;
        loop {
            let limit = engine.read(current);
            let lowered = engine.until(|engine| current(engine) < limit);
            if timeout_at(began + limit, lowered).await.is_err() {
                return limit;
            }
        }
    }

    fn fail(&self, error: BoxError, attempted: &mut Attempted) -> Action {
        // An inner timeout layer drops the handler, but not a job that the handler spawned.
        self.message.cancel();
        // Classifiers, `Display` and `source` are the user's code too.
        let read = catch_unwind(AssertUnwindSafe(|| self.read(error)));
        let fault = match read.unwrap_or_else(|panic| self.read(panicked(panic))) {
            Ok(fault) => attempted.fault.insert(Box::new(fault)),
            Err(error) => return self.break_service(error, attempted),
        };
        self.report(fault);
        if self.acker.is_lost() {
            return self.handle(Event::ChannelLost);
        }
        self.handle(Event::Failed {
            decision: fault.decision,
            time: self.driver.queue.group.options.transport.now(),
            roll: fastrand::usize(..),
        })
    }

    /// It fails if the program is at fault, and not the message.
    fn read(&self, error: BoxError) -> Result<Fault, Error> {
        if let Some(MissingState(cause)) = chain(&error).find_map(|error| error.downcast_ref()) {
            return Err(cause.clone());
        }
        let error = self.message.context().classify(error);
        let (decision, text) = (decision_in(&error).unwrap_or_default(), describe(&error));
        let logged = match decision.disposition {
            Disposition::Undecodable => {
                "the body cannot be decoded; the parked copy says why".into()
            }
            _ => printable(&without_json(&error, text.clone()), MAX_ERROR),
        };
        Ok(Fault {
            decision,
            text: printable(&text, MAX_ERROR),
            logged,
        })
    }

    fn report(&self, fault: &Fault) {
        let (metrics, queue) = (&self.driver.queue.metrics, self.driver.queue.name());
        let (kind, error) = (fault.decision.kind, fault.logged.as_str());
        match fault.decision.disposition {
            Disposition::Discard => {
                metrics.discarded(kind);
                warn!(queue, kind, error, discarded = ?self.message, "discarded");
            }
            Disposition::Postpone(delay) => debug!(queue, kind, error, ?delay, "postponed"),
            _ => {
                metrics.failed(kind);
                record_failure(&Span::current(), kind);
                let attempt = self.message.attempt().number();
                warn!(queue, kind, error, attempt, "attempt failed");
            }
        }
    }

    fn break_service(&self, error: Error, attempted: &mut Attempted) -> Action {
        let error = attempted
            .broke
            .insert(error.on_queue(self.driver.queue.name()));
        let _ = self.driver.broken.set(error.clone());
        self.driver.stop.cancel();
        self.interrupted()
    }
}

pub(super) fn panicked(panic: Box<dyn Any + Send>) -> BoxError {
    let text = panic.downcast_ref::<&str>().copied();
    let text = text.or(panic.downcast_ref::<String>().map(String::as_str));
    let text = format!("panicked: {}", text.unwrap_or("(not text)"));
    Failure::retry(text).kind("panic").into()
}
