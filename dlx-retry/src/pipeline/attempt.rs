//! Runs the handler once, and turns whatever happens into a result.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use dlx_retry_syntax::format_duration;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, poll_immediate};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout};
use tower::{BoxError, Service, ServiceExt};
use tracing::{Instrument, Span};

use super::{Job, Pipeline};
use crate::failure::{Decision, Wish, decision_in, describe, without_json};
use crate::record::copy::MAX_ERROR;
use crate::scheduling::step_aside;
use crate::text::printable;
use crate::{Error, ErrorKind, Failure};

/// How long a handler that took `Cancellation` gets to stop after its timeout.
const WIND_DOWN: Duration = Duration::from_secs(5);

pub(super) enum Ending {
    Succeeded,
    Failed(Fault),
    /// Stopped or never started, through no fault of the message.
    Interrupted,
    /// The service will never be ready again.
    Broken(Error),
}

/// A failed attempt.
#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub(crate) decision: Decision,
    /// One printable line.
    pub(crate) text: String,
    /// The same without what may quote the body.
    pub(super) logged: String,
}

impl Pipeline {
    /// `ticket` is let go once the service has been called.
    pub(super) async fn attempt(
        &self,
        job: &Job,
        span: &Span,
        ticket: Option<OwnedSemaphorePermit>,
    ) -> Ending {
        let call = async {
            let mut service = self.service.clone().lock_owned().await;
            service.ready().await.map_err(unready)?;
            job.ran.store(true, Ordering::Relaxed);
            Ok(span.in_scope(|| service.call(job.message.clone())))
        };
        let called = self
            .unless_stopped(job, AssertUnwindSafe(call).catch_unwind())
            .await;
        // The next in line is woken on this thread, which the handler may now block.
        let others_wait = ticket.is_some() || Arc::strong_count(&self.service) > 1;
        drop(ticket);
        if others_wait {
            step_aside().await;
        }
        let started = Instant::now();
        let result = match called {
            None => return Ending::Interrupted,
            Some(Ok(Err(error))) => return Ending::Broken(error),
            Some(Ok(Ok(handler))) => self.drive(job, handler).instrument(span.clone()).await,
            Some(Err(panic)) => Some(Err(panicked(panic))),
        };
        self.queue.metrics.attempted(started.elapsed());
        match result {
            Some(Ok(())) => Ending::Succeeded,
            Some(Err(_))
                if job.message.is_cancellable()
                    && job.message.is_cancelled()
                    && job.line.shutdown.is_cancelled() =>
            {
                Ending::Interrupted
            }
            Some(Err(error)) => {
                // An inner timeout layer drops the handler, but not a job that the handler spawned.
                job.message.cancel();
                Ending::Failed(self.fault(job, error))
            }
            None => Ending::Interrupted,
        }
    }

    /// Gives `None` if a shutdown ran out of patience.
    async fn drive(
        &self,
        job: &Job,
        handler: BoxFuture<'static, Result<(), BoxError>>,
    ) -> Option<Result<(), BoxError>> {
        let handler = AssertUnwindSafe(handler).catch_unwind();
        let mut handler =
            pin!(async { handler.await.unwrap_or_else(|panic| Err(panicked(panic))) });
        // A handler that is done at once needs no timer.
        if let Some(result) = poll_immediate(&mut handler).await {
            return Some(result);
        }
        let result = Box::pin(async {
            // A handler that has lost its channel runs on: stopping it midway could do more harm.
            let warn = async {
                tokio::select! {
                    () = job.lost() => self.pardon(job),
                    () = job.line.shutdown.cancelled() => {}
                }
                job.message.cancel();
                job.line.give_up.cancelled().await;
            };
            let limit = tokio::select! {
                biased;
                result = &mut handler => return Some(result),
                () = warn => return None,
                limit = self.timeout.elapsed(&job.message) => limit,
            };
            job.message.cancel();
            if job.message.is_cancellable() {
                let wind_down =
                    WIND_DOWN.min(self.timeout.margin(&job.message).unwrap_or(WIND_DOWN));
                job.line
                    .give_up
                    .run_until_cancelled(timeout(wind_down, &mut handler))
                    .await;
            }
            let text = format!("timed out after {}", format_duration(limit));
            Some(Err(Failure::retry(text).kind("timeout").into()))
        });
        result.await
    }

    pub(super) fn fault(&self, job: &Job, error: BoxError) -> Fault {
        // Classifiers and `Display` are the user's code too.
        let read = |error| {
            let error = job.message.context().classify(error);
            let (decision, text) = (decision_in(&error).unwrap_or_default(), describe(&error));
            let logged = match decision.wish {
                Wish::Undecodable => "the body cannot be decoded; the parked copy says why".into(),
                _ => printable(&without_json(&error, text.clone()), MAX_ERROR),
            };
            Fault {
                decision,
                text: printable(&text, MAX_ERROR),
                logged,
            }
        };
        std::panic::catch_unwind(AssertUnwindSafe(|| read(error)))
            .unwrap_or_else(|panic| read(panicked(panic)))
    }

    /// Awaits something that comes before the handler, unless the job should no longer start.
    pub(super) async fn unless_stopped<T>(
        &self,
        job: &Job,
        wait: impl Future<Output = T>,
    ) -> Option<T> {
        let mut wait = pin!(wait);
        if let Some(done) = poll_immediate(&mut wait).await {
            return Some(done);
        }
        let _queued = self.progress.queued();
        let waited = Box::pin(async {
            tokio::select! {
                biased;
                () = job.line.stop.cancelled() => None,
                () = job.lost() => None,
                done = wait => Some(done),
            }
        });
        waited.await
    }
}

pub(super) fn panicked(panic: Box<dyn Any + Send>) -> BoxError {
    let text = panic
        .downcast_ref::<&str>()
        .copied()
        .or(panic.downcast_ref::<String>().map(String::as_str));
    Failure::retry(format!("panicked: {}", text.unwrap_or("(not text)")))
        .kind("panic")
        .into()
}

pub(super) fn unready(error: BoxError) -> Error {
    Error::new(ErrorKind::Service, describe(&error)).context("the service failed in poll_ready")
}
