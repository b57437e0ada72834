//! The I/O of a move: publishes its copy, and calls the hook if that was parked.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use lapin::BasicProperties;
use tokio::time::{Instant, sleep, timeout};
use tracing::{error, warn};

use super::call::panicked;
use super::log_once::LogOnce;
use super::ordering::ChainLink;
use super::task::Task;
use crate::engine::{Action, Author, Destination, Event, Fault, Move, PATIENCE, Source, copy_for};
use crate::format::headers;
use crate::handler::describe;
use crate::model::{Cause, Error, ErrorKind, Reason};
use crate::support::text::printable;
use crate::support::{host, random_id};
use crate::transport::{Cooldown, Publish, pause_after};

const HOOK_DEADLINE: Duration = Duration::from_secs(30);
const UNANSWERED_POLL: Duration = Duration::from_millis(250);

/// What the broker has lately said of the two exchanges that copies go through.
pub(super) struct Refusals {
    moves: Cooldown,
    park_to: Cooldown,
    park_to_log: LogOnce,
}

impl Refusals {
    pub(super) fn new(queue: &str) -> Self {
        let cooldown = || Cooldown::new(Duration::from_millis(100), Duration::from_secs(30));
        Self {
            moves: cooldown(),
            park_to: cooldown(),
            park_to_log: LogOnce::new(queue, "the exchange takes parked messages again"),
        }
    }
}

impl Task {
    /// Gives the first action that is not about this copy.
    pub(super) async fn make_move(&self, plan: Move, fault: Option<&Fault>) -> Action {
        let (queue, route) = (&self.driver.queue, self.route());
        let selector = self.driver.settings.selector.as_ref();
        let why_unrouted = selector
            .filter(|_| plan.to == Destination::ParkingLot(Reason::Unrouted))
            .map(|selector| selector.why_unrouted(self.message.received()));
        let author = Author {
            queue: queue.name(),
            policy: &route.policy,
            handler: route.handler,
            route: route.name.as_deref(),
            why_unrouted: why_unrouted.as_deref(),
            is_from_ordered_queue: self.source() == Source::Ordered,
            host: host(),
            frame_max: queue.frame_max(),
            time: queue.group.options.transport.now(),
            id: random_id(),
        };
        let (copy, cause) = copy_for(plan, self.message.received(), fault, &author);
        let mut link = self.take_chain_link();
        let mut action = self.handle(Event::Copied { whole: copy.whole });
        while let Action::Publish { to, failures } = action {
            let sent = self.publish_until_answered(to, failures, &copy.properties, link.take());
            action = tokio::select! {
                biased;
                action = sent => action,
                () = self.acker.lost() => self.handle(Event::ChannelLost),
            };
        }
        if let (Action::ReportParked, Some(cause)) = (action, &cause) {
            let id = headers::text(&copy.properties, headers::ID);
            self.report_parked(id, cause, fault).await;
            action = self.handle(Event::HookEnded);
        }
        action
    }

    async fn publish_until_answered(
        &self,
        to: Destination,
        failures: u32,
        properties: &BasicProperties,
        link: Option<Box<ChainLink>>,
    ) -> Action {
        let (driver, draining) = (&self.driver, &self.driver.draining);
        if let Some(earlier) = failures.checked_sub(1) {
            let pause = sleep(pause_after(earlier));
            // A drain that begins shouldn't wait for it, but one that has begun mustn't spin.
            match draining.is_cancelled() {
                true => pause.await,
                false => drop(draining.run_until_cancelled(pause).await),
            }
        }
        if self.acker.is_lost() {
            return self.handle(Event::ChannelLost);
        }
        let unanswered = async {
            sleep(PATIENCE).await;
            loop {
                match self.handle(Event::Unanswered {
                    is_blocked: driver.queue.publishing.is_blocked(),
                    is_draining: draining.is_cancelled(),
                    grace_is_over: driver.give_up.is_cancelled(),
                }) {
                    Action::AwaitConfirm => sleep(UNANSWERED_POLL).await,
                    other => return other,
                }
            }
        };
        tokio::select! {
            biased;
            sent = self.publish(to, properties, link) => self.handle(match sent {
                Ok(()) => Event::Confirmed,
                Err(error) => Event::Refused { error, is_draining: draining.is_cancelled() },
            }),
            action = unanswered => action,
        }
    }

    async fn publish(
        &self,
        to: Destination,
        properties: &BasicProperties,
        link: Option<Box<ChainLink>>,
    ) -> Result<(), Error> {
        let (queue, refusals, message) = (&self.driver.queue, &self.driver.refusals, &self.message);
        let names = &queue.topology.names;
        let copy = Publish {
            exchange: &names.moves,
            routing_key: &names.ordered,
            body: message.body(),
            properties,
            mandatory: true,
        };
        if let Some(link) = link {
            return Box::pin(link.send(&queue.moves, copy)).await;
        }
        let send = async |refusals: &Cooldown, exchange: &str, routing_key: &str| {
            refusals.check()?;
            let publish = Publish {
                exchange,
                routing_key,
                ..copy
            };
            let sent = queue.moves.send(publish).await;
            // Any other refusal is about this message, not about the exchange.
            let kind = sent.as_ref().err().map(Error::kind);
            if let None | Some(ErrorKind::NotFound | ErrorKind::Permission) = kind {
                refusals.note(&sent);
            }
            sent
        };
        if let Destination::Holding(holding) = to {
            let returns_to = queue.returns_to();
            queue.provide(holding, returns_to).await?;
            let key = names.holding(holding, returns_to);
            return send(&refusals.moves, &names.moves, &key).await;
        }
        if let (Destination::ParkingLot(_), Some((exchange, key))) = (to, &queue.topology.queue.park_to)
            && let key = key.as_deref().unwrap_or(message.routing_key())
            // The way that it came would only lead back here.
            && (exchange.name.as_str(), key) != (message.exchange(), message.routing_key())
        {
            match Box::pin(send(&refusals.park_to, &exchange.name, key)).await {
                Err(error) if !error.is_transient() => {
                    let instead = "parking in the queue's own parking lot instead";
                    refusals.park_to_log.report(instead, &error);
                }
                sent => return sent.inspect(|()| refusals.park_to_log.over()),
            }
        }
        send(&refusals.moves, &names.moves, &queue.name_of(to)).await
    }

    /// Logs, counts and calls the hook. That comes before the ack, so it happens at least once.
    async fn report_parked(&self, id: Option<&str>, cause: &Cause, fault: Option<&Fault>) {
        let (driver, message) = (&self.driver, &self.message);
        let (queue, history) = (driver.queue.name(), &message.received().history);
        let (route, crashes) = (self.route().name.as_deref(), self.route().policy.crashes);
        self.route().metrics.parked(cause.reason, cause.kind);
        let error = match fault {
            Some(fault) => &fault.logged,
            // The recorded text may quote the body.
            None if history.to_be_parked.is_some() => "the parked copy says why",
            None => &cause.error,
        };
        error!(queue, id, route, reason = %cause.reason, kind = cause.kind, attempts = cause.attempts, error, parked = ?message, "parked");

        // A crash past the limit happened while parking, so the hook is what ends the process.
        let interruptions = (history.delivery_count).saturating_add(history.noted_interruptions);
        // In the ordered queue, a run's mark and its delivery both count.
        let crashes_alone =
            interruptions.saturating_sub(1 + u32::from(self.source() == Source::Ordered));
        let hook_crashes = cause.reason == Reason::Crash && crashes_alone > crashes;
        let Some(hook) = driver.settings.on_parked.as_ref().filter(|_| !hook_crashes) else {
            return;
        };
        let started = Instant::now();
        // The hook is dropped inside this block, so that a panic in a destructor is caught too.
        let called = async {
            let called = timeout(HOOK_DEADLINE, hook(message.clone(), cause.clone()));
            driver.give_up.run_until_cancelled(called).await
        };
        let failure = match AssertUnwindSafe(called).catch_unwind().await {
            Ok(Some(Ok(Ok(())))) => return,
            Ok(Some(Ok(Err(error)))) => describe(&error),
            Ok(Some(Err(_)) | None) => format!("still running after {:.0?}", started.elapsed()),
            Err(panic) => describe(&panicked(panic)),
        };
        let error = printable(&failure, 1024);
        warn!(
            queue,
            error, "the on_parked hook failed; the message is parked"
        );
    }
}
