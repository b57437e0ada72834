//! One call of the inner service, for a message or a batch: its timeout, its cancellation and its
//! error.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use dlx_retry_syntax::format_duration;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, poll_immediate};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tower::{BoxError, Service, ServiceExt};
use tracing::{Instrument, Span};

use super::driver::Driver;
use super::routes::ActiveRoute;
use crate::engine::{Engine, Fault, SLOW};
use crate::format::record::copy::MAX_ERROR;
use crate::handler::{
    Failure, Message, ProgramFault, Start, decision_in, describe, unready, without_json,
};
use crate::model::{Disposition, Error};
use crate::support::now;
use crate::support::text::printable;

/// How long a handler that took `Cancellation` gets to stop after its timeout.
const WIND_DOWN: Duration = Duration::from_secs(5);

/// `None` if it should no longer start, and an error if the service is broken.
pub(super) type Called = Result<Option<Running>, Error>;
pub(super) type Running = BoxFuture<'static, Result<(), BoxError>>;

#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub(super) driver: &'a Driver,
    pub(super) message: &'a Message,
}

/// What became of one message in its attempt.
#[derive(Clone)]
pub(super) enum Answer {
    Succeeded,
    Failed(Box<Fault>),
    /// Through no fault of its own.
    Interrupted,
    /// The program is at fault, so no message can run.
    Broke(Error),
}

impl Call<'_> {
    /// Waits until the inner service is ready, and then calls it if that is still wanted.
    pub(super) async fn start(self, span: &Span, is_wanted: impl Fn() -> bool) -> Called {
        let called = async {
            self.driver.queue.group.barriers_lifted().await;
            let mut inner = self.driver.inner.lock().await;
            inner.ready().await.map_err(unready)?;
            Ok(is_wanted().then(|| span.in_scope(|| inner.call(self.message.clone()))))
        };
        let called = AssertUnwindSafe(called).catch_unwind().await;
        called.unwrap_or_else(|panic| Ok(Some(std::future::ready(Err(panicked(panic))).boxed())))
    }

    /// `lost` resolves if the broker takes the delivery back.
    pub(super) async fn finish(self, handler: Running, span: &Span, lost: impl Future) -> Answer {
        let (started, message) = (Instant::now(), self.message);
        // The handler is dropped in here, so that a panic in a destructor is caught too.
        let ran = AssertUnwindSafe(self.await_handler(handler, lost).instrument(span.clone()));
        let result = ran.catch_unwind().await;
        self.route().metrics.attempted(started.elapsed());
        match result.unwrap_or_else(|panic| Some(Err(panicked(panic)))) {
            Some(Ok(())) => Answer::Succeeded,
            Some(Err(_)) if self.was_told_to_stop() => Answer::Interrupted,
            Some(Err(error)) => {
                // An inner timeout layer drops the handler, but not a job that the handler spawned.
                message.cancel();
                span.in_scope(|| self.read(error))
            }
            None => Answer::Interrupted,
        }
    }

    /// Whether an error may only be the handler's answer to a shutdown.
    pub(super) fn was_told_to_stop(self) -> bool {
        let Self { driver, message } = self;
        message.is_cancellable() && message.is_cancelled() && driver.draining.is_cancelled()
    }

    /// Classifiers, `Display` and `source` are the user's code too, and may panic.
    pub(super) fn read(self, error: BoxError) -> Answer {
        let read = catch_unwind(AssertUnwindSafe(|| self.classify(error)));
        read.unwrap_or_else(|panic| self.classify(panicked(panic)))
    }

    fn route(&self) -> &ActiveRoute {
        self.driver.route_of(self.message)
    }

    /// Gives `None` if a shutdown ran out of patience.
    async fn await_handler(
        self,
        mut handler: Running,
        lost: impl Future,
    ) -> Option<Result<(), BoxError>> {
        // A handler that is done at once needs no timer.
        match poll_immediate(&mut handler).await {
            Some(result) => Some(result),
            None => Box::pin(self.await_slow_handler(handler, lost)).await,
        }
    }

    async fn await_slow_handler(
        self,
        mut handler: Running,
        lost: impl Future,
    ) -> Option<Result<(), BoxError>> {
        let Self { driver, message } = self;
        let ask_to_stop = async {
            tokio::select! {
                biased;
                _ = lost => {}
                () = driver.draining.cancelled() => {}
            }
            message.cancel();
            // One that still waits for its route's layer has nothing to finish.
            if !matches!(message.start(), Start::NotYet) {
                driver.give_up.cancelled().await;
            }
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
            let is_lowered = limit < self.route().policy.timeout;
            let wind_down = WIND_DOWN.min(if is_lowered { limit / 8 } else { WIND_DOWN });
            let stopped = timeout(wind_down, &mut handler);
            driver.give_up.run_until_cancelled(stopped).await;
        }
        let text = format!("timed out after {}", format_duration(limit));
        Some(Err(Failure::retry(text).kind("timeout").into()))
    }

    /// Resolves with the timeout once an attempt that begins now has run that long.
    async fn timed_out(self) -> Duration {
        let (engine, mut began) = (&self.driver.engine, Instant::now());
        let (message, configured) = (self.message.received(), self.route().policy.timeout);
        let current = |engine: &Engine| engine.timeout.limit_for(message, now()).min(configured);
        // Most attempts end within this, and never look.
        sleep(SLOW.min(configured)).await;
        loop {
            let limit = engine.read(current);
            let lowered = engine.until(|engine| current(engine) < limit);
            if timeout_at(began + limit, lowered).await.is_ok() {
                continue;
            }
            began = match self.message.start() {
                Start::NotYet => Instant::now(),
                Start::At(later) if later > began.into_std() => later.into(),
                _ => return limit,
            };
        }
    }

    fn classify(self, error: BoxError) -> Answer {
        if let Some(cause) = ProgramFault::find(&error) {
            return Answer::Broke(cause.clone());
        }
        let error = self.message.context().classify(error);
        let (decision, text) = (decision_in(&error).unwrap_or_default(), describe(&error));
        let logged = match decision.disposition {
            Disposition::Undecodable => {
                "the body cannot be decoded; the parked copy says why".into()
            }
            _ => printable(&without_json(&error, text.clone()), MAX_ERROR),
        };
        Answer::Failed(Box::new(Fault {
            decision,
            text: printable(&text, MAX_ERROR),
            logged,
            is_shared: false,
        }))
    }
}

pub(super) fn panicked(panic: Box<dyn Any + Send>) -> BoxError {
    let text = panic.downcast_ref::<&str>().copied();
    let text = text.or(panic.downcast_ref::<String>().map(String::as_str));
    let text = format!("panicked: {}", text.unwrap_or("(not text)"));
    Failure::retry(text).kind("panic").into()
}
