//! Takes a delivery from its arrival to its settlement. The layer and the worker both run on this.

mod attempt;
mod barrier;
mod calls;
mod fetcher;
mod job;
mod mover;
mod outage;
mod pardons;
mod pass;
mod returner;
mod room;
mod sending;
mod side_queues;
mod stall;
mod timeout;

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use lapin::message::Delivery;
use tokio::sync::{Notify, SetOnce};
use tokio::time::{Instant, sleep_until};
use tower::util::BoxService;
use tower::{BoxError, Service, ServiceExt};
use tracing::{Instrument, Span, debug, warn};

pub(crate) use self::attempt::Fault;
use self::attempt::{Ending, panicked, unready};
pub(crate) use self::barrier::Hold;
pub(crate) use self::calls::Calls;
pub(crate) use self::fetcher::Fetcher;
pub(crate) use self::job::{Batch, Job, Line, Settlement, Source};
pub(crate) use self::outage::Outage;
use self::pardons::Pardons;
use self::pass::Turn;
pub(crate) use self::pass::{Gate, Pass};
pub(crate) use self::returner::Returner;
use self::sending::Moves;
use self::timeout::{AttemptTimeout, SLOW};
use crate::amqp::Sender;
use crate::context::Context;
use crate::extract::Outbox;
use crate::failure::{Wish, boxed};
use crate::managed::ManagedQueue;
use crate::message::Delivered;
use crate::progress::Progress;
use crate::record::{Envelope, History};
use crate::schedule::Holding;
use crate::telemetry::{attempt_span, record_failure};
use crate::verdict::{Abilities, Case, Destination, IfStuck, Verdict};
use crate::{Cause, Error, HandlerResult, Message, Outcome, Reason, lock};

/// How long retries go by move after a nack was misrouted. The policy may be gone by then.
const MISROUTING_KEPT: Duration = Duration::from_secs(600);

pub(crate) type Inner = BoxService<Message, (), BoxError>;
pub(crate) type ParkedHook =
    Arc<dyn Fn(Message, Cause) -> BoxFuture<'static, Result<(), BoxError>> + Send + Sync>;
/// A job's result, or the panic that cut it short.
type Settled = std::thread::Result<Result<Outcome, Error>>;
pub(crate) type Observer = Arc<dyn Fn(&Message, Outcome, Option<&Fault>) + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) handler: &'static str,
    pub(crate) on_parked: Option<ParkedHook>,
    /// Sees every outcome. The `testing` feature sets it.
    pub(crate) observer: Option<Observer>,
    pub(crate) outage_threshold: Option<usize>,
    /// Half of the prefetch, or a guess at it.
    pub(crate) stuck_limit: usize,
}

impl Settings {
    pub(crate) fn new(handler: &'static str) -> Self {
        Self {
            handler,
            on_parked: None,
            observer: None,
            outage_threshold: None,
            stuck_limit: 8,
        }
    }
}

pub(crate) struct Pipeline {
    pub(crate) queue: Arc<ManagedQueue>,
    pub(crate) outage: Option<Outage>,
    /// Set once the service has failed in `poll_ready`.
    pub(crate) broken: SetOnce<Error>,
    /// Wakes whoever would rather not wait for a stuck move.
    pub(crate) move_waits: Notify,
    pub(crate) timeout: AttemptTimeout,
    settings: Settings,
    service: Arc<tokio::sync::Mutex<Inner>>,
    context: Arc<Context>,
    pub(crate) gate: Gate,
    pardons: Mutex<Pardons>,
    progress: Arc<Progress>,
    moves: Moves,
    /// How many deliveries may wait for a stuck move before the rest take another way.
    stuck_limit: AtomicUsize,
    last_misrouting: Mutex<Option<Instant>>,
}

impl Pipeline {
    pub(crate) fn new(
        queue: Arc<ManagedQueue>,
        service: Inner,
        mut context: Context,
        settings: Settings,
        gate: Gate,
    ) -> Self {
        // Its own channels, so that a handler's bad publish cannot fail a move.
        let sender = Box::new(Sender::new(queue.publishing.clone()));
        let progress = Arc::new(Progress::default());
        context.outbox = Outbox::Broker(sender, progress.clone());
        Self {
            outage: settings.outage_threshold.map(Outage::new),
            broken: SetOnce::new(),
            move_waits: Notify::new(),
            service: Arc::new(service.into()),
            context: Arc::new(context),
            pardons: Mutex::default(),
            timeout: AttemptTimeout::new(queue.name(), queue.policy.timeout),
            moves: Moves::new(queue.name()),
            stuck_limit: settings.stuck_limit.into(),
            last_misrouting: Mutex::default(),
            progress,
            queue,
            settings,
            gate,
        }
    }

    pub(crate) async fn ready(&self) -> Result<(), Error> {
        let ready = self.service.lock().await.ready().await.map(drop);
        ready.map_err(|error| unready(error).on_queue(self.queue.name()))
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.outage.as_ref().is_some_and(Outage::is_paused)
    }

    /// Reads a delivery's history, and decides whether it will run.
    pub(crate) fn admit(&self, delivery: Delivery, source: Source, line: &Arc<Line>) -> Job {
        let names = &self.queue.topology.names;
        let envelope = Envelope::of(&delivery);
        let (history, death) = match source {
            Source::Forward => History::of_parked(names, envelope),
            _ => (History::read(names, envelope), None),
        };
        let Delivery {
            delivery_tag: tag,
            exchange,
            routing_key,
            redelivered,
            properties,
            data,
            acker,
        } = delivery;
        let delivered = Delivered {
            exchange,
            routing_key,
            properties,
            body: data.into(),
        };
        let message = Message::new(
            delivered,
            history,
            self.queue.policy.retry_limit(),
            self.context.clone(),
        );
        let mut job = Job {
            message,
            source,
            charged_probe: None,
            triage: None,
            hold: Mutex::default(),
            near_limit: false,
            arrived: Instant::now(),
            line: line.clone(),
            acker,
            tag,
            ran: AtomicBool::new(false),
            waits: AtomicBool::new(false),
            pardoned: AtomicBool::new(false),
            is_settled: AtomicBool::new(false),
        };
        job.triage = if source == Source::Forward {
            let reason = death.map_or(Reason::Unknown, |death| death.reason);
            Some(
                self.case(&job)
                    .unchanged(Destination::ParkingLot(reason), IfStuck::Wait),
            )
        } else {
            let pardoned = redelivered && self.saw_the_interruption(&job);
            let case = self.case(&job);
            if case.nack_was_misrouted() {
                self.note_misrouting();
            }
            let (triage, near_limit) =
                (case.triage(pardoned), case.is_near_delivery_limit(pardoned));
            // If it ended the last process, its copy could end this one before the original is acked.
            let returns_after_crash =
                source == Source::Returning && job.message.history().noted_interruptions > 0;
            if (redelivered && triage.is_some()) || returns_after_crash {
                job.hold = Some(self.gate.barrier.hold()).into();
                job.near_limit = near_limit;
            }
            let may_drop = source == Source::WorkQueue && self.queue.has_aside_queue();
            let set_aside = source == Source::TakenBack || (may_drop && self.is_paused());
            match triage {
                None if set_aside => Some(self.case(&job).set_aside()),
                None if source == Source::Returning => Some(self.case(&job).return_from_aside()),
                triage => triage,
            }
        };
        job
    }

    /// Whether this process held the message when it was last interrupted, which then was no crash.
    fn saw_the_interruption(&self, job: &Job) -> bool {
        let (message, history) = (&job.message, job.message.history());
        let timed_out =
            history.may_have_timed_out() && self.timeout.note_redelivery(message, job.arrived);
        let worth_asking = !lock(&self.pardons).is_empty();
        let fingerprint = worth_asking.then(|| message.fingerprint());
        fingerprint.is_some_and(|print| lock(&self.pardons).claim(print)) || timed_out
    }

    fn note_misrouting(&self) {
        if lock(&self.last_misrouting)
            .replace(Instant::now())
            .is_none()
        {
            warn!(
                queue = self.queue.name(),
                "a nack didn't lead to its step, so retries go by move for now; \
                 a `dead-letter-routing-key` policy on the queue does that"
            );
        }
    }

    /// Settles the job. It fails only if the service is broken.
    pub(crate) async fn process(&self, job: &Job, pass: Option<Pass>) -> Result<Outcome, Error> {
        let _unsettled = self.progress.unsettled();
        let mut fault = None;
        let settled = {
            let settling = AssertUnwindSafe(self.settle(job, pass, &mut fault));
            self.noting_slowness(job, pin!(settling.catch_unwind()))
                .await
        };
        let outcome = match settled {
            Ok(outcome) => outcome,
            Err(panic) => Ok(Box::pin(self.after_panic(job, panicked(panic), &mut fault)).await),
        };
        if outcome == Ok(Outcome::Abandoned) {
            self.pardon(job);
        }
        if let (Some(observe), Ok(outcome)) = (&self.settings.observer, &outcome) {
            observe(&job.message, *outcome, fault.as_ref());
        }
        outcome
    }

    /// Settles jobs that are only to be moved, so that their copies are confirmed together.
    async fn process_all(&self, jobs: &[Job]) {
        join_all(jobs.iter().map(|job| self.process(job, None))).await;
    }

    /// Polls `settling` once for each wake-up, since a second poll would undo its `step_aside`.
    async fn noting_slowness(
        &self,
        job: &Job,
        settling: impl Future<Output = Settled> + Unpin,
    ) -> Settled {
        let mut is_slow = false;
        // A job that is done at once never starts this, and so needs no timer.
        let noting = async {
            Box::pin(sleep_until(job.arrived + SLOW)).await;
            let through_a_loop = job.source == Source::WorkQueue && job.line.batch.is_none();
            (self.timeout).note_slow(&job.message, job.arrived, through_a_loop);
            is_slow = true;
            std::future::pending().await
        };
        let settled = tokio::select! {
            biased;
            settled = settling => settled,
            never = noting => never,
        };
        if is_slow {
            let requeued = matches!(settled, Ok(Ok(Outcome::Requeued)));
            self.timeout
                .note_settled(&job.message, job.arrived, requeued);
        }
        settled
    }

    /// The user's code also runs where no call of ours is, as in the destructor of a handler that
    /// timed out. The delivery must be settled all the same.
    async fn after_panic(&self, job: &Job, panic: BoxError, noted: &mut Option<Fault>) -> Outcome {
        drop(lock(&job.hold).take());
        if job.is_settled.load(Ordering::Relaxed) {
            return Outcome::Abandoned;
        }
        job.message.cancel();
        let failed = async {
            let fault = noted.insert(self.fault(job, panic));
            self.fail(job, fault, Turn::default()).await
        };
        match AssertUnwindSafe(failed).catch_unwind().await {
            Ok(outcome) => outcome,
            Err(_) => self.requeue(job).await,
        }
    }

    /// The rare paths are boxed, which keeps the task for a success small.
    async fn settle(
        &self,
        job: &Job,
        mut pass: Option<Pass>,
        noted: &mut Option<Fault>,
    ) -> Result<Outcome, Error> {
        if let Some(plan) = job.triage {
            // Only a place in line is of use later, should the move fall through.
            pass.take_if(|pass| !matches!(pass, Pass::InLine(_)));
            // It holds off a suspect, whose crash would double the message, but never waits for one.
            let turn = Turn {
                _shared: self.gate.lock.try_read().ok(),
                _alone: None,
            };
            let moved = Box::pin(self.make_move(job, plan, None, turn)).await;
            let hold = lock(&job.hold).take();
            if let Some(outcome) = moved {
                if let Some(hold) = hold {
                    // A crash before the broker has read the ack would double the message.
                    let (queue, stop) = (self.queue.clone(), job.line.stop.clone());
                    tokio::spawn(async move {
                        stop.run_until_cancelled(queue.acks_read()).await;
                        drop(hold);
                    });
                }
                return Ok(outcome);
            }
        }
        let admitted = self.unless_stopped(job, async {
            let mut turn = Turn::default();
            let (mut slot, mut ticket) = (None, None);
            match pass {
                Some(Pass::Slot(taken)) => slot = Some(taken),
                Some(Pass::InLine(line)) => slot = line.await,
                Some(Pass::Ticket(taken)) => ticket = Some(taken),
                Some(Pass::Alone(alone)) => turn._alone = Some(alone),
                None => {}
            }
            if turn._alone.is_none() {
                turn._shared = Some(self.gate.lock.read().await);
            }
            self.gate.barrier.lifted().await;
            (slot, ticket, turn)
        });
        let Some((slot, ticket, turn)) = admitted
            .await
            .filter(|_| !job.line.stop.is_cancelled() && !job.is_lost())
        else {
            return Ok(Box::pin(self.hand_back(job)).await);
        };

        let span = attempt_span(self.queue.name(), &job.message);
        let ending = self.attempt(job, &span, ticket).await;
        drop(slot);
        match ending {
            Ending::Succeeded => {
                self.queue.metrics.handled();
                self.outage.as_ref().inspect(|outage| outage.succeeded());
                Ok(job.settled(Settlement::Ack, Outcome::Handled).await)
            }
            Ending::Failed(fault) => {
                Ok(Box::pin(self.fail(job, noted.insert(fault), turn).instrument(span)).await)
            }
            Ending::Interrupted => Ok(Box::pin(self.hand_back(job)).await),
            Ending::Broken(error) => {
                let error = error.on_queue(self.queue.name());
                let _ = self.broken.set(error.clone());
                Box::pin(self.requeue(job)).await;
                Err(error)
            }
        }
    }

    async fn fail(&self, job: &Job, fault: &Fault, turn: Turn<'_>) -> Outcome {
        let (queue, message) = (self.queue.name(), &job.message);
        let (wish, kind) = (fault.decision.wish, fault.decision.kind);
        let error = fault.logged.as_str();
        match wish {
            Wish::Discard => {
                self.queue.metrics.discarded(kind);
                warn!(queue, kind, error, discarded = ?message, "discarded");
            }
            Wish::Postpone(delay) => debug!(queue, kind, error, ?delay, "postponed"),
            _ => {
                self.queue.metrics.failed(kind);
                record_failure(&Span::current(), kind);
                warn!(
                    queue,
                    kind,
                    error,
                    attempt = message.attempt().number(),
                    "attempt failed"
                );
            }
        }
        if job.is_lost() {
            return Outcome::Abandoned;
        }
        if self.timeout.was_taken_back(message, job.arrived) {
            return job.settled(Settlement::Requeue, Outcome::Abandoned).await;
        }

        let mut case = self.case(job);
        let mut verdict = case.judge(wish, SystemTime::now(), fastrand::usize(..));
        let misrouted =
            lock(&self.last_misrouting).is_some_and(|at| at.elapsed() < MISROUTING_KEPT);
        if self.outage_excuses(job, wish) {
            verdict = Verdict::Move(case.to_the_back());
        } else if matches!(verdict, Verdict::Nack(_)) && (misrouted || !self.may_nack(job).await) {
            case.abilities.ladder = false;
            verdict = case.judge(wish, SystemTime::now(), 0);
        }
        match verdict {
            Verdict::Ack => job.settled(Settlement::Ack, Outcome::Discarded).await,
            Verdict::Nack(holding) => self.nack(job, holding).await,
            Verdict::Move(plan) => {
                match Box::pin(self.make_move(job, plan, Some(fault), turn)).await {
                    Some(outcome) => outcome,
                    None => self.requeue(job).await,
                }
            }
        }
    }

    fn outage_excuses(&self, job: &Job, wish: Wish) -> bool {
        let Some(outage) = self
            .outage
            .as_ref()
            .filter(|_| matches!(wish, Wish::Retry | Wish::RetryAfter(_)))
        else {
            return false;
        };
        match job.charged_probe {
            Some(charged) => !charged,
            None => outage.failed(&job.message),
        }
    }

    /// A worker checks the queue once for each channel. Other deliveries may be from any channel.
    async fn may_nack(&self, job: &Job) -> bool {
        job.line.batch.is_some() || Box::pin(self.queue.unchanged_since(Instant::now())).await
    }

    async fn nack(&self, job: &Job, holding: Holding) -> Outcome {
        self.queue.metrics.retried("nack");
        job.settled(Settlement::Nack, Outcome::Retrying(holding.delay))
            .await
    }

    async fn hand_back(&self, job: &Job) -> Outcome {
        let moved = match self.case(job).hand_back() {
            Some(plan) => self.make_move(job, plan, None, Turn::default()).await,
            None => None,
        };
        match moved {
            Some(outcome) => outcome,
            None => self.requeue(job).await,
        }
    }

    async fn requeue(&self, job: &Job) -> Outcome {
        self.pardon(job);
        job.settled(Settlement::Requeue, Outcome::Requeued).await
    }

    fn pardon(&self, job: &Job) {
        if !job.pardoned.swap(true, Ordering::Relaxed) {
            let fingerprint = job.message.fingerprint();
            lock(&self.pardons).grant(fingerprint, job.has_run());
        }
    }

    fn case<'a>(&'a self, job: &'a Job) -> Case<'a> {
        Case {
            history: job.message.history(),
            routing_key: job.message.delivered().routing_key.as_str(),
            on_trial: job.source == Source::Suspects,
            policy: &self.queue.policy,
            schedule: &self.queue.topology.schedule,
            abilities: match job.source {
                // A nack from the aside queue would lead to no holding queue.
                Source::AsideQueue | Source::Returning | Source::TakenBack => Abilities::default(),
                _ => self.queue.abilities(),
            },
        }
    }
}

pub(crate) fn erase<S>(service: S) -> Inner
where
    S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
{
    BoxService::new(service.map_response(drop).map_err(boxed))
}

pub(crate) fn parked_hook<F>(
    hook: impl Fn(Message, Cause) -> F + Send + Sync + 'static,
) -> ParkedHook
where
    F: Future<Output: HandlerResult> + Send + 'static,
{
    Arc::new(move |message, cause| hook(message, cause).map(HandlerResult::into_result).boxed())
}
