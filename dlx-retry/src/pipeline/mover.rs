//! The move: publish a copy, wait for its confirm, and only then ack.

use std::panic::AssertUnwindSafe;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use tokio::time::{Instant, timeout};
use tracing::{error, warn};

use super::attempt::panicked;
use super::sending::Fate;
use super::{Fault, Job, Pipeline, Settlement, Source, Turn};
use crate::failure::describe;
use crate::record::copy::{Copy, MAX_ERROR, Parked, Stamp, copy};
use crate::record::headers;
use crate::schedule::Holding;
use crate::text::printable;
use crate::verdict::{Destination, IfStuck, Move};
use crate::{Cause, Outcome, Reason};

const HOOK_DEADLINE: Duration = Duration::from_secs(30);

impl Pipeline {
    /// Gives `None` if the handler should run after all.
    pub(super) async fn make_move(
        &self,
        job: &Job,
        mut plan: Move,
        fault: Option<&Fault>,
        mut turn: Turn<'_>,
    ) -> Option<Outcome> {
        let sets_aside = self.queue.has_aside_queue() && job.source != Source::Returning;
        if plan.to == Destination::WorkQueue && sets_aside {
            plan.to = Destination::AsideQueue;
        }
        let (mut copy, mut cause) = self.prepare(job, plan, fault);
        if !copy.whole {
            match (plan.to, plan.if_stuck) {
                (Destination::ParkingLot(_), _) => {}
                // Bookkeeping is not worth a publisher's header.
                (Destination::Suspects, _) => return None,
                (_, IfStuck::Wait | IfStuck::RunOnceResumed) => {
                    plan.to = Destination::ParkingLot(Reason::Unmovable);
                    (copy, cause) = self.prepare(job, plan, fault);
                }
                (_, instead) => return self.instead(job, instead).await,
            }
        }
        let arrived = match self.send_copy(job, plan, &copy.properties, &mut turn).await {
            Fate::Confirmed(arrived) => arrived,
            Fate::Lost => return Some(Outcome::Abandoned),
            Fate::Instead(instead) => return self.instead(job, instead).await,
        };
        if let Some(cause) = cause.as_ref().filter(|_| arrived == plan.to) {
            self.parked(job, cause, fault).await;
        }
        let outcome = match (plan.to, arrived) {
            (Destination::WorkQueue | Destination::AsideQueue, _)
            | (_, Destination::WorkQueue | Destination::AsideQueue) => Outcome::Requeued,
            (Destination::ParkingLot(_), Destination::Holding(via)) => {
                Outcome::Postponed(via.delay)
            }
            (_, Destination::Holding(Holding { delay, .. })) => match fault {
                Some(fault) if plan.failures == job.message.history().failures => {
                    self.queue.metrics.postponed(fault.decision.kind);
                    Outcome::Postponed(delay)
                }
                Some(_) => {
                    self.queue.metrics.retried("move");
                    Outcome::Retrying(delay)
                }
                None => Outcome::Retrying(delay),
            },
            (_, Destination::ParkingLot(reason)) => Outcome::Parked(reason),
            (_, Destination::Suspects) if job.source == Source::Suspects => Outcome::Requeued,
            (_, Destination::Suspects) => {
                self.queue.metrics.suspected();
                warn!(queue = self.queue.name(), suspect = ?job.message, "interrupted twice; it will run alone");
                Outcome::Requeued
            }
        };
        Some(job.settled(Settlement::Ack, outcome).await)
    }

    async fn instead(&self, job: &Job, instead: IfStuck) -> Option<Outcome> {
        match instead {
            IfStuck::Run => None,
            IfStuck::Nack(holding) if self.may_nack(job).await => {
                Some(self.nack(job, holding).await)
            }
            _ => Some(self.requeue(job).await),
        }
    }

    fn prepare(&self, job: &Job, plan: Move, fault: Option<&Fault>) -> (Copy, Option<Cause>) {
        let message = &job.message;
        let now = SystemTime::now();
        let cause = match plan.to {
            Destination::ParkingLot(reason) => Some(Cause {
                reason,
                error: fault.map_or_else(
                    || self.parked_unrun(job, reason),
                    |fault| fault.text.clone(),
                ),
                kind: fault.and_then(|fault| fault.decision.kind),
                attempts: plan.failures,
            }),
            _ => None,
        };
        let failed = fault.is_some() || cause.is_some();
        let stamp = Stamp {
            queue: self.queue.name(),
            exchange: message.exchange(),
            routing_key: message.routing_key(),
            failures: plan.failures,
            interruptions: plan.interruptions,
            // A time in the future would let a message be postponed for ever.
            first_failure: message
                .history()
                .first_failure
                .map(|first| first.min(now))
                .or(failed.then_some(now)),
            parked: cause.as_ref().map(|cause| Parked {
                id: crate::random_id(),
                cause,
                kind: cause.kind.or_else(|| recorded(job, headers::KIND)),
                time: now,
                handler: self.settings.handler,
                host: crate::host(),
            }),
        };
        // Federation reads its header to keep the copy from travelling back to the other site.
        let delivered = &message.delivered().properties;
        let hops = headers::get(delivered, headers::RECEIVED_FROM)
            .filter(|_| plan.to == Destination::ParkingLot(Reason::Federated));
        let with_hops = hops.map(|hops| {
            let mut table = message.properties().headers().clone().unwrap_or_default();
            table.insert(headers::RECEIVED_FROM.into(), hops.clone());
            message.properties().clone().with_headers(table)
        });
        let properties = with_hops.as_ref().unwrap_or(message.properties());
        (copy(properties, stamp, self.queue.frame_max()), cause)
    }

    fn parked_unrun(&self, job: &Job, reason: Reason) -> String {
        if let Some(error) = recorded(job, headers::ERROR) {
            return printable(error, MAX_ERROR);
        }
        match reason {
            Reason::Federated => {
                "it is a copy of another site's retry; a policy federates the exchanges that \
                 retries go through, and `dlx check` has the remedy"
                    .into()
            }
            Reason::Crash => format!(
                "the process ended {} times while running only this message",
                self.queue.policy.crashes
            ),
            Reason::Exhausted => "it came back with its retries already spent".into(),
            Reason::Unmovable => "its headers are too large to be published again".into(),
            Reason::Unreadable => {
                let cause = headers::text(&job.message.delivered().properties, headers::UNREADABLE);
                printable(cause.unwrap_or_default(), 255)
            }
            reason => format!("dead-lettered by the broker: {reason}"),
        }
    }

    /// Logs, counts and calls the hook. That comes before the ack, so it happens at least once.
    async fn parked(&self, job: &Job, cause: &Cause, fault: Option<&Fault>) {
        let (queue, message) = (self.queue.name(), &job.message);
        self.queue.metrics.parked(cause.reason, cause.kind);
        let error = match fault {
            Some(fault) => &fault.logged,
            // The recorded text may quote the body.
            None if message.history().to_be_parked.is_some() => "the parked copy says why",
            None => &cause.error,
        };
        error!(queue, reason = %cause.reason, kind = cause.kind, attempts = cause.attempts, error, parked = ?message, "parked");

        // A crash past the limit happened while parking, so the hook is what ends the process.
        let history = message.history();
        let crashes = (history.delivery_count).saturating_add(history.noted_interruptions);
        let hook_crashes = cause.reason == Reason::Crash && crashes > self.queue.policy.crashes;
        let Some(hook) = self.settings.on_parked.as_ref().filter(|_| !hook_crashes) else {
            return;
        };
        let started = Instant::now();
        // The hook is dropped inside this block, so that a panic in a destructor is caught too.
        let called = async {
            let called = timeout(HOOK_DEADLINE, hook(message.clone(), cause.clone()));
            job.line.give_up.run_until_cancelled(called).await
        };
        let failure = match AssertUnwindSafe(called).catch_unwind().await {
            Ok(Some(Ok(Ok(())))) => return,
            Ok(Some(Ok(Err(error)))) => describe(&error),
            Ok(Some(Err(_)) | None) => format!("still running after {:.0?}", started.elapsed()),
            Err(panic) => describe(&panicked(panic)),
        };
        warn!(
            queue,
            error = printable(&failure, 1024),
            "the on_parked hook failed; the message is parked"
        );
    }
}

/// A header of the copy that the parking lot had no room for, if this is such a copy.
fn recorded<'a>(job: &'a Job, name: &str) -> Option<&'a str> {
    job.message.history().to_be_parked?;
    headers::text(&job.message.delivered().properties, name)
}
