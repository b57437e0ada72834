//! What the tasks of one service share.

use std::any::type_name;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{Semaphore, SetOnce};
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::ack_sink::IsOpen;
use super::acker::Acker;
use super::calls::Calls;
use super::moving::Refusals;
use super::notes::MoveLog;
use super::ordering::Ordering;
use super::publishing::HandlerOutbox;
use super::queue::ManagedQueue;
use super::routes::ActiveRoute;
use super::settings::{Settings, UNKNOWN_CONCURRENCY};
use super::shared_engine::SharedEngine;
use crate::engine::{Engine, Lane, Order, Situation};
use crate::handler::{Context, Inner, Message, RouteSettings, Router};
use crate::model::Error;
use crate::support::{lock, now};
use crate::transport::Connection;

/// How long each step of the end may still take once the grace has run out.
const GOODBYE: Duration = Duration::from_secs(1);

pub(crate) struct Driver {
    pub(crate) queue: Arc<ManagedQueue>,
    pub(crate) engine: Arc<SharedEngine>,
    pub(crate) settings: Settings,
    /// After those of a router comes one more, for the messages that match none.
    pub(super) routes: Vec<ActiveRoute>,
    /// With batches the engine counts messages, and this limits the calls.
    pub(super) batch_calls: Option<Semaphore>,
    pub(super) inner: tokio::sync::Mutex<Inner>,
    /// How often it has been called, and how many of those futures have had their first turn.
    pub(super) called: AtomicU64,
    pub(super) begun: AtomicU64,
    pub(super) context: Arc<Context>,
    /// What is known of the user's loop. A worker has none.
    pub(super) calls: Option<Calls>,
    pub(crate) ordering: Option<Ordering>,
    /// The channel on which the work queue has last delivered.
    active_on: Mutex<Option<IsOpen>>,
    pub(super) refusals: Refusals,
    pub(super) move_log: MoveLog,
    /// Set once no message can ever run, as when the inner service has failed in `poll_ready`.
    pub(crate) broken: SetOnce<Error>,
    /// Start nothing more, and hand back what waits. Draining implies it.
    pub(crate) stop: CancellationToken,
    /// Tell running handlers to finish.
    pub(crate) draining: CancellationToken,
    /// Drop running handlers, and hand their messages back.
    pub(crate) give_up: CancellationToken,
    pub(super) tasks: TaskTracker,
    pub(super) runtime: Handle,
}

impl Driver {
    pub(super) fn new(
        queue: Arc<ManagedQueue>,
        inner: Inner,
        settings: Settings,
        calls: Option<Calls>,
        runtime: Handle,
    ) -> Arc<Self> {
        let (concurrency, prefetch) = (settings.concurrency(), settings.prefetch());
        let has_batches = settings.largest_batch().is_some();
        let slots = if has_batches { prefetch } else { concurrency };
        let mut engine = Engine::new(slots, prefetch, settings.longest_timeout(), settings.outage);
        engine.order = settings
            .key_of
            .as_ref()
            .map(|_| Order::new(fastrand::u64(..)));
        let engine = Arc::new(SharedEngine::new(engine));
        queue.group.options.process.join(&engine);
        let mut context = settings.context.clone();
        let outbox = || Arc::new(HandlerOutbox::new(queue.clone(), engine.clone())) as _;
        context.outbox.get_or_insert_with(outbox);
        let unrouted = settings
            .selector
            .as_ref()
            .map(|_| RouteSettings::new(type_name::<Router>(), settings.routes[0].policy.clone()));
        let routes = settings.routes.iter().cloned().chain(unrouted);
        let draining = CancellationToken::new();
        Arc::new(Self {
            routes: Vec::from_iter(routes.map(|route| ActiveRoute::new(route, &queue.topology))),
            batch_calls: has_batches.then(|| Semaphore::new(concurrency)),
            ordering: settings.key_of.clone().map(Ordering::new),
            active_on: Mutex::default(),
            move_log: MoveLog::new(queue.name()),
            refusals: Refusals::new(queue.name()),
            context: Arc::new(context),
            inner: inner.into(),
            called: AtomicU64::new(0),
            begun: AtomicU64::new(0),
            broken: SetOnce::new(),
            stop: draining.child_token(),
            give_up: CancellationToken::new(),
            tasks: TaskTracker::new(),
            queue,
            engine,
            settings,
            calls,
            draining,
            runtime,
        })
    }

    /// Runs a task that a drain waits for.
    pub(crate) fn spawn<F>(&self, task: F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.tasks.spawn_on(task.in_current_span(), &self.runtime)
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.engine.read(Engine::is_paused)
    }

    /// Whether the work queue has delivered on a channel that is still open. Nothing else tells
    /// a queue's single active consumer from one that stands by.
    pub(super) fn is_known_to_be_active(&self) -> bool {
        lock(&self.active_on)
            .as_ref()
            .is_some_and(|is_open| is_open())
    }

    pub(super) fn note_active(&self, acker: &Acker) {
        if self.calls.is_none() || !self.is_known_to_be_active() {
            *lock(&self.active_on) = Some(acker.watch());
        }
    }

    /// Awaits a step of winding down for as long as the grace lasts. A broker that is merely slow has
    /// yet to read our acks, and would deliver those messages again if we left without waiting.
    pub(crate) async fn within_grace(&self, connection: &Connection, step: impl Future) {
        tokio::select! {
            biased;
            _ = step => {}
            _ = connection.lost() => {}
            _ = async { tokio::join!(self.give_up.cancelled(), sleep(GOODBYE)) } => {}
        }
    }

    /// The broker has named its consumer timeout.
    pub(crate) fn fit_timeout_within(&self, brokers: Duration) {
        self.update(None, |engine| engine.timeout.fit_within(brokers, now()));
    }

    /// The broker cancelled a subscription that lasted this long, and the queue is still there.
    pub(crate) fn note_cancel(&self, lasted: std::ops::Range<std::time::Instant>) {
        self.update(None, |engine| {
            engine.timeout.note_cancel(lasted.start, lasted.end);
        });
    }

    /// Changes the engine, and deals with its notes, which are about `message` if there is one.
    pub(super) fn update<T>(
        &self,
        message: Option<&Message>,
        change: impl FnOnce(&mut Engine) -> T,
    ) -> T {
        let (result, notes) = (self.engine).update(|engine| (change(engine), engine.take_notes()));
        for note in notes {
            self.take_note(note, message);
        }
        result
    }

    pub(super) fn route_of(&self, message: &Message) -> &ActiveRoute {
        &self.routes[message.route_number()]
    }

    /// Stops the service, since no message can ever run. Gives the error with the queue's name.
    pub(super) fn break_with(&self, error: Error) -> Error {
        let error = error.on_queue(self.queue.name());
        let _ = self.broken.set(error.clone());
        self.stop.cancel();
        error
    }

    pub(super) fn situation(&self, message: &Message) -> Situation<'_> {
        let (queue, route) = (&self.queue, self.route_of(message));
        Situation {
            now: now(),
            policy: &route.policy,
            schedule: &route.schedule,
            capabilities: queue.capabilities(),
            has_aside_queue: queue.has_aside_queue(),
            declares: queue.group.options.declares,
        }
    }

    /// For a message that runs beside a layer's loop, which may count on one handler at a time.
    pub(super) fn lane_beside_the_loop(&self) -> Lane {
        let is_unknown = self.settings.concurrency() == UNKNOWN_CONCURRENCY;
        match is_unknown && self.calls.as_ref().is_some_and(Calls::run_one_at_a_time) {
            true => Lane::Exclusive,
            false => Lane::Ordinary,
        }
    }
}
