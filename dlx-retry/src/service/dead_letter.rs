//! The tower service.

use std::fmt;
use std::sync::Arc;
use std::task::{self, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::{JoinError, JoinHandle};
use tokio::time::{Instant, sleep};
use tokio_util::sync::DropGuard;
use tokio_util::task::AbortOnDropHandle;
use tower::{Service, ServiceExt};

use super::acker::Acker;
use super::calls::Calls;
use super::driver::Driver;
use super::forward::forward_dead_letters;
use super::health::{Health, HealthSender, Status};
use super::ordering::{empty_earlier_ordered_queue, keep_turn};
use super::pause::pause_in_outages;
use super::queue::KeptQueue;
use super::returner::return_from_aside_queue;
use super::settings::Settings;
use super::stall::watch_for_stalls;
use super::suspects::run_suspects;
use super::task::Task;
use crate::engine::{Job, SLOW, Source};
use crate::format::record::Delivery;
use crate::handler::{Inner, unready};
use crate::model::{Error, ErrorKind, Outcome};
use crate::support::now;
use crate::transport::rabbit::split_delivery;

/// How long running handlers may take to finish in a drain, unless the user says otherwise.
pub(crate) const GRACE: Duration = Duration::from_secs(25);

/// A `Service<Delivery>` that runs a handler, and then acks, retries or parks.
///
/// [`Consumer::into_service`](crate::Consumer::into_service) makes one, and so does
/// [`DeadLetterLayer`](crate::DeadLetterLayer). A [`Worker`](crate::Worker) runs one for each
/// consumer. Its clones share the inner service.
///
/// It is ready once the last delivery has reached the inner service, and that is ready again.
/// Deliveries reach it in the order of their calls. A call runs as a task, so the delivery is
/// settled even if the response is dropped.
///
/// An error means that no message can run any more: the inner service failed in `poll_ready`, or a
/// handler lacks a [`State`](crate::State). The delivery then goes back to its queue.
pub struct DeadLetter {
    shared: Arc<Shared>,
    /// One ticket, so that we aren't ready again until the last delivery has reached the service.
    tickets: Arc<Semaphore>,
    readying: Option<AbortOnDropHandle<Readiness>>,
    ticket: Option<OwnedSemaphorePermit>,
}

type Readiness = Result<Option<OwnedSemaphorePermit>, Error>;

/// Dropping it ends the tasks that run beside the deliveries.
struct Shared {
    driver: Arc<Driver>,
    kept: Arc<KeptQueue>,
    health: HealthSender,
    _stop: DropGuard,
}

/// Who gives the service its deliveries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Feeder {
    Worker,
    UsersLoop,
}

impl DeadLetter {
    pub(super) fn start(
        kept: Arc<KeptQueue>,
        inner: Inner,
        settings: Settings,
        feeder: Feeder,
        health: HealthSender,
        runtime: Handle,
    ) -> Self {
        let calls = (feeder == Feeder::UsersLoop).then(Calls::default);
        let driver = Driver::new(kept.queue.clone(), inner, settings, calls, runtime);
        driver.spawn(run_suspects(driver.clone()));
        driver.spawn(watch_for_stalls(driver.clone(), health.clone()));
        match driver.ordering {
            Some(_) => driver.spawn(keep_turn(driver.clone())),
            None => driver.spawn(empty_earlier_ordered_queue(driver.clone())),
        };
        if driver.queue.topology.queue.park_to.is_some() {
            driver.spawn(forward_dead_letters(driver.clone()));
        }
        if let Some(outage) = driver.settings.outage {
            driver.spawn(pause_in_outages(driver.clone(), outage, health.clone()));
        }
        if feeder == Feeder::UsersLoop && driver.ordering.is_none() {
            driver.spawn(return_from_aside_queue(driver.clone()));
        }
        Self::sharing(Arc::new(Shared {
            _stop: driver.stop.clone().drop_guard(),
            driver,
            kept,
            health,
        }))
    }

    /// A handle for readiness checks. The subscription is yours to watch, so its status is never
    /// [`Status::Reconnecting`]. It is live until the service and its calls are gone.
    pub fn health(&self) -> Health {
        self.shared.health.health()
    }

    /// The consumer's prefetch, to give to `basic_qos`. For a layer's service it is 16.
    pub fn prefetch(&self) -> u16 {
        self.driver().settings.prefetch() as u16
    }

    /// Shuts down as a [`Worker`](crate::Worker) does. Running handlers are told to finish and get 25
    /// seconds. What is unfinished then, or has not started, goes back to its queue at no cost.
    ///
    /// Cancel your consumer first, and drain on a clone while your loop goes on: each later call
    /// hands its delivery back unrun. Once the loop has ended, drain again to wait for those, and
    /// then close your channel. [`Consumer::into_service`](crate::Consumer::into_service) shows it.
    ///
    /// Dropping the future ends the grace at once.
    pub async fn drain(&self) {
        self.drain_within(GRACE).await;
    }

    /// As [`drain`](Self::drain), with this long for the running handlers.
    pub async fn drain_within(&self, grace: Duration) {
        let grace = sleep(grace);
        let grace_ends = grace.deadline();
        self.drain_until(grace).await;
        self.driver().await_last_acks(grace_ends).await;
        // A layer may have other services, which still need its connections.
        if Arc::strong_count(&self.shared.kept) == 1 {
            self.driver().queue.group.close().await;
        }
    }

    pub(crate) async fn drain_until(&self, grace_is_over: impl Future) {
        let Shared {
            driver,
            kept,
            health,
            ..
        } = &*self.shared;
        let give_up = driver.give_up.clone().drop_guard();
        health.set(driver.queue.name(), Status::Draining);
        driver.draining.cancel();
        driver.tasks.close();
        tokio::select! {
            biased;
            () = driver.tasks.wait() => {}
            _ = grace_is_over => {}
        }
        drop(give_up);
        driver.tasks.wait().await;
        if Arc::strong_count(kept) == 1 {
            kept.stop_repairing();
        }
    }

    pub(crate) fn driver(&self) -> &Arc<Driver> {
        &self.shared.driver
    }

    /// As `call`, for a delivery from any channel and either queue.
    pub(crate) fn submit(
        &mut self,
        delivery: Delivery,
        acker: Acker,
        source: Source,
    ) -> JoinHandle<Result<Outcome, Error>> {
        let (driver, ticket) = (&self.shared.driver, self.ticket.take());
        if source == Source::WorkQueue && (delivery.tag == 1 || driver.calls.is_some()) {
            driver.note_active(&acker);
        }
        let Some(calls) = &driver.calls else {
            return driver
                .spawn(Task::new(driver, delivery, acker, Job::new(source, now())).start(None));
        };
        // The inner service may be called right here, and the user's loop may run on another executor.
        let _runtime = driver.runtime.enter();
        let redelivered = delivery.redelivered;
        calls.note_tag(delivery.tag);
        if driver.queue.has_aside_queue() || calls.run_one_at_a_time() {
            calls.begin(&delivery, &acker, &driver.queue.topology.names);
        }
        let task = Task::new(driver, delivery, acker, Job::new(source, now())).start(ticket);
        // The user may drop the service, and still await the call.
        let shared = self.shared.clone();
        driver.spawn(async move {
            let outcome = task.await;
            // More redeliveries may wait behind this one, and must be moved before anything runs.
            if let Some(calls) = shared.driver.calls.as_ref().filter(|_| !redelivered) {
                calls.end().await;
            }
            outcome
        })
    }

    fn sharing(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            tickets: Arc::new(Semaphore::new(1)),
            readying: None,
            ticket: None,
        }
    }

    fn get_ready(&self) -> BoxFuture<'static, Readiness> {
        let (driver, tickets) = (self.driver().clone(), self.tickets.clone());
        Box::pin(async move {
            let began = Instant::now();
            let ticket = tickets.acquire_owned().await.ok();
            let ready = driver.inner.lock().await.ready().await.map(drop);
            if began.elapsed() > SLOW / 5 {
                (driver.engine).update(|engine| engine.timeout.note_unready(now()));
            }
            ready.map_err(|error| unready(error).on_queue(driver.queue.name()))?;
            driver.broken.get().cloned().map_or(Ok(ticket), Err)
        })
    }
}

impl Service<lapin::message::Delivery> for DeadLetter {
    type Response = Outcome;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Outcome, Error>>;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        if self.ticket.is_none() && self.readying.is_none() {
            let mut readying = self.get_ready();
            match readying.as_mut().now_or_never() {
                Some(ready) => self.ticket = ready?,
                // It may hold the service's lock, so it must finish even if our caller stops polling.
                None => {
                    let ordering = self.driver().ordering.as_ref();
                    let waiting = ordering.map(|it| it.intake.note_waiting_loop());
                    let readying = readying.inspect(|_| drop(waiting));
                    let task = self.driver().runtime.spawn(readying);
                    self.readying = Some(AbortOnDropHandle::new(task));
                }
            }
        }
        if let Some(readying) = &mut self.readying {
            let ready = ready!(readying.poll_unpin(cx));
            self.readying = None;
            self.ticket = joined(ready)?;
        }
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, delivery: lapin::message::Delivery) -> Self::Future {
        let (delivery, acker) = split_delivery(delivery);
        let call = self.submit(delivery, Acker::Lapin(acker), Source::WorkQueue);
        call.map(joined).boxed()
    }
}

pub(crate) fn joined<T>(result: Result<Result<T, Error>, JoinError>) -> Result<T, Error> {
    result.unwrap_or_else(|error| Err(Error::from_source(ErrorKind::Service, error)))
}

impl Clone for DeadLetter {
    fn clone(&self) -> Self {
        Self::sharing(self.shared.clone())
    }
}

impl fmt::Debug for DeadLetter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let queue = self.driver().queue.name();
        f.debug_tuple("DeadLetter").field(&queue).finish()
    }
}
