//! The move: publish a copy, wait for its confirm, and only then ack.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use lapin::BasicProperties;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tracing::{error, warn};

use super::attempt::panicked;
use super::{Fault, Job, Pipeline, Settlement, Turn};
use crate::amqp::{Publish, pause_after};
use crate::failure::describe;
use crate::record::copy::{Copy, Parked, Stamp, copy};
use crate::record::headers;
use crate::schedule::Holding;
use crate::text::printable;
use crate::verdict::{Destination, IfStuck, Move};
use crate::{Cause, Error, ErrorKind, Outcome, Reason};

/// A move that takes longer than this is stuck.
const PATIENCE: Duration = Duration::from_secs(3);
const STUCK_POLL: Duration = Duration::from_millis(250);
const HOOK_DEADLINE: Duration = Duration::from_secs(30);

enum Fate {
    Confirmed,
    Lost,
    Instead(IfStuck),
}

impl Pipeline {
    /// Gives `None` if the handler should run after all.
    pub(super) async fn make_move(
        &self,
        job: &Job,
        mut plan: Move,
        fault: Option<&Fault>,
        mut turn: Turn<'_>,
    ) -> Option<Outcome> {
        let (mut copy, mut cause) = self.prepare(job, plan, fault);
        if !copy.whole {
            match (plan.to, plan.if_stuck) {
                (Destination::ParkingLot(_), _) => {}
                (Destination::Holding(_) | Destination::WorkQueue, IfStuck::Wait) => {
                    plan.to = Destination::ParkingLot(Reason::Unmovable);
                    (copy, cause) = self.prepare(job, plan, fault);
                }
                // Bookkeeping is not worth a publisher's header.
                (Destination::Suspects, _) => return None,
                (_, instead) => return self.instead(job, instead).await,
            }
        }
        match self
            .publish_or_give_way(job, plan, &copy.properties, &mut turn)
            .await
        {
            Fate::Confirmed => {}
            Fate::Lost => return Some(Outcome::Abandoned),
            Fate::Instead(instead) => return self.instead(job, instead).await,
        }
        if let Some(cause) = &cause {
            self.parked(job, cause, fault).await;
        }
        let outcome = match plan.to {
            Destination::Holding(Holding { delay, .. }) => match fault {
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
            Destination::ParkingLot(reason) => Outcome::Parked(reason),
            Destination::WorkQueue => Outcome::Requeued,
            Destination::Suspects => {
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
                time: now,
                handler: self.settings.handler,
                host: crate::host(),
            }),
        };
        (
            copy(message.properties(), stamp, self.queue.frame_max()),
            cause,
        )
    }

    fn parked_unrun(&self, job: &Job, reason: Reason) -> String {
        match reason {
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

    async fn publish_or_give_way(
        &self,
        job: &Job,
        plan: Move,
        properties: &BasicProperties,
        turn: &mut Turn<'_>,
    ) -> Fate {
        if job.is_lost() {
            return Fate::Lost;
        }
        let alarm = Notify::new();
        let mut published = pin!(self.publish(job, plan.to, properties, &alarm));
        let give_way = async {
            if timeout(PATIENCE, alarm.notified()).await.is_err() {
                let late = Error::new(
                    ErrorKind::Blocked,
                    "no confirm yet; the broker may have a memory or disk alarm",
                );
                self.move_trouble
                    .report_if_first("a move is waiting", &late);
            }
            // Others may run meanwhile: this could last for hours.
            *turn = Turn::default();
            let _counted = self.count_stuck();
            if plan.if_stuck == IfStuck::Wait {
                self.move_waits.notify_waiters();
            }
            loop {
                match plan.if_stuck {
                    _ if job.line.shutdown.is_cancelled() => return IfStuck::Requeue,
                    IfStuck::Wait => {}
                    // Waiting keeps the error for the parked copy, so wait while there is room.
                    IfStuck::Nack(_)
                        if self.stuck.load(Ordering::Relaxed) <= self.settings.stuck_limit => {}
                    instead => return instead,
                }
                sleep(STUCK_POLL).await;
            }
        };
        tokio::select! {
            biased;
            () = &mut published => Fate::Confirmed,
            () = job.lost() => Fate::Lost,
            instead = give_way => Fate::Instead(instead),
        }
    }

    /// Returns only once a copy is confirmed.
    async fn publish(
        &self,
        job: &Job,
        to: Destination,
        properties: &BasicProperties,
        alarm: &Notify,
    ) {
        let mut failures = 0;
        while let Err(error) = self.publish_once(job, to, properties).await {
            self.move_trouble.report("a move is waiting", &error);
            match error.kind() {
                ErrorKind::NotFound => self.queue.request_repair(),
                ErrorKind::Blocked => alarm.notify_one(),
                _ => {}
            }
            sleep(pause_after(failures)).await;
            failures += 1;
            if job.is_lost() {
                return std::future::pending().await;
            }
        }
        if self.stuck.load(Ordering::Relaxed) <= 1 {
            self.move_trouble.over();
        }
    }

    async fn publish_once(
        &self,
        job: &Job,
        to: Destination,
        properties: &BasicProperties,
    ) -> Result<(), Error> {
        let queue = &self.queue;
        let names = &queue.topology.names;
        let publish = |exchange, routing_key| Publish {
            exchange,
            routing_key,
            body: job.message.body(),
            properties,
            mandatory: true,
        };
        let holding_name;
        let destination = match to {
            Destination::Holding(holding) => {
                queue.provide(holding).await?;
                holding_name = names.holding(holding);
                &holding_name
            }
            Destination::WorkQueue => &names.work,
            Destination::Suspects => &names.suspects,
            Destination::ParkingLot(_) => {
                if let Some((exchange, key)) = &queue.topology.queue.park_to
                    && let key = key.as_deref().unwrap_or(job.message.routing_key())
                    // The way that it came would only lead back here.
                    && (exchange.name.as_str(), key) != (job.message.exchange(), job.message.routing_key())
                {
                    match Box::pin(queue.moves.send(publish(&exchange.name, key))).await {
                        Err(error) if !error.is_transient() => {
                            self.park_to_trouble
                                .report("parking in the queue's own parking lot instead", &error);
                        }
                        sent => return sent.inspect(|()| self.park_to_trouble.over()),
                    }
                }
                &names.parked
            }
        };
        queue.moves.send(publish(&names.moves, destination)).await
    }

    /// Logs, counts and calls the hook. That comes before the ack, so it happens at least once.
    async fn parked(&self, job: &Job, cause: &Cause, fault: Option<&Fault>) {
        let (queue, message) = (self.queue.name(), &job.message);
        self.queue.metrics.parked(cause.reason, cause.kind);
        let error = fault.map_or(cause.error.as_str(), |fault| &fault.logged);
        error!(queue, reason = %cause.reason, kind = cause.kind, attempts = cause.attempts, error, parked = ?message, "parked");

        // A crash past the limit happened while parking, so the hook is what ends the process.
        let hook_crashes = cause.reason == Reason::Crash
            && message.history().delivery_count > self.queue.policy.crashes;
        let Some(hook) = self.settings.on_parked.as_ref().filter(|_| !hook_crashes) else {
            return;
        };
        let called =
            AssertUnwindSafe(async { hook(message.clone(), cause.clone()).await }).catch_unwind();
        let started = Instant::now();
        let failure = match job
            .line
            .give_up
            .run_until_cancelled(timeout(HOOK_DEADLINE, called))
            .await
        {
            Some(Ok(Ok(Ok(())))) => return,
            Some(Ok(Ok(Err(error)))) => describe(&error),
            Some(Ok(Err(panic))) => describe(&panicked(panic)),
            Some(Err(_)) | None => format!("still running after {:.0?}", started.elapsed()),
        };
        warn!(
            queue,
            error = printable(&failure, 1024),
            "the on_parked hook failed; the message is parked"
        );
    }

    fn count_stuck(&self) -> impl Drop {
        struct Counted<'a>(&'a Pipeline);
        impl Drop for Counted<'_> {
            fn drop(&mut self) {
                self.0
                    .queue
                    .metrics
                    .stuck(self.0.stuck.fetch_sub(1, Ordering::Relaxed) - 1);
            }
        }
        self.queue
            .metrics
            .stuck(self.stuck.fetch_add(1, Ordering::Relaxed) + 1);
        Counted(self)
    }
}
