//! What the consumers of one worker share. A layer or a lone service is a group of one.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard, Semaphore};
use tokio::time::{Instant, timeout};

use super::barrier::Barrier;
use super::isolation::Process;
use super::publishing::HoldingQueues;
use super::saver::Saver;
use crate::support::host;
use crate::transport::{Link, Pool, Transport, Visitor};

/// For consuming, and as many again for publishing.
const CONNECTIONS: usize = 3;
/// Declaring more at once only makes each request slower, until one passes its deadline.
const DECLARING_AT_ONCE: usize = 8;
/// One that takes longer makes room for another, since it may be waiting for a queue that is down.
const DECLARING_TURN: Duration = Duration::from_secs(5);
/// The shortest and longest time between visits that keep a queue in use. Each opens a connection.
const LEASE_INTERVALS: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(30));

#[derive(Clone)]
pub(crate) struct ConnectOptions {
    pub(crate) transport: Arc<dyn Transport>,
    pub(crate) client_name: String,
    pub(crate) declares: bool,
    pub(crate) repair_interval: Duration,
    pub(crate) process: Arc<Process>,
}

pub(crate) struct Group {
    pub(crate) options: ConnectOptions,
    pub(crate) barrier: Arc<Barrier>,
    pub(super) consumers: usize,
    /// These publish only at the broker's connection limit, so that an alarm doesn't block them.
    consuming: Arc<Pool>,
    publishing: Arc<Pool>,
    links_given: AtomicUsize,
    spare: Link,
    pub(super) holding_queues: Arc<HoldingQueues>,
    pub(super) saver: Saver,
    /// For requests whose refusal may close the whole connection. They go one at a time.
    pub(super) expendable: Mutex<Link>,
    declaring: Semaphore,
    visitor: Mutex<Option<Box<dyn Visitor>>>,
    visitors_waiting: AtomicUsize,
    began: Instant,
}

impl ConnectOptions {
    pub(crate) fn new(transport: Arc<dyn Transport>) -> Self {
        let program = std::env::current_exe().ok();
        let program = program.as_ref().and_then(|path| path.file_stem());
        Self {
            transport,
            client_name: format!("{}@{}", program.unwrap_or_default().display(), host()),
            declares: true,
            repair_interval: Duration::from_secs(30),
            process: Process::this_one(),
        }
    }

    pub(super) fn lease_interval(&self) -> Duration {
        (self.repair_interval).clamp(LEASE_INTERVALS.0, LEASE_INTERVALS.1)
    }
}

impl Group {
    pub(crate) fn new(options: ConnectOptions, consumers: usize) -> Arc<Self> {
        let name = |job| format!("{} ({job})", options.client_name);
        let pool = |job| Pool::new(options.transport.clone(), name(job), consumers, CONNECTIONS);
        let link = |job| Link::new(options.transport.clone(), name(job));
        let consuming = pool("consume");
        let lender = consuming.link(0, name("consume"));
        Arc::new(Self {
            holding_queues: HoldingQueues::new(&options, lender),
            saver: Saver::default(),
            barrier: Arc::default(),
            consumers,
            consuming,
            publishing: pool("publish"),
            links_given: AtomicUsize::new(0),
            spare: link("spare"),
            expendable: link("declare").into(),
            declaring: Semaphore::new(DECLARING_AT_ONCE),
            visitor: Mutex::default(),
            visitors_waiting: AtomicUsize::new(0),
            began: Instant::now(),
            options,
        })
    }

    /// Its own barrier, and the one for the whole process.
    pub(super) fn barriers(&self) -> [&Arc<Barrier>; 2] {
        [&self.barrier, &self.options.process.barrier]
    }

    pub(super) async fn barriers_lifted(&self) {
        while let Some(barrier) = self.barriers().into_iter().find(|barrier| barrier.stands()) {
            barrier.lifted().await;
        }
    }

    /// The next consumer's links, for consuming and for publishing.
    pub(super) fn links(&self, queue: &str) -> (Link, Link) {
        let index = self.links_given.fetch_add(1, Ordering::Relaxed);
        let name = |job| format!("{} {queue} ({job})", self.options.client_name);
        let consuming = self.consuming.link(index, name("consume"));
        let publishing = self.publishing.link(index, name("publish"));
        (consuming.clone(), publishing.or_borrow_from(consuming))
    }

    /// Where to subscribe to a queue that is in trouble, if others would suffer with it. The broker
    /// closes a connection that subscribes to a queue that is being deleted or has no leader.
    pub(crate) fn spare_link(&self) -> Option<&Link> {
        self.consuming.is_shared().then_some(&self.spare)
    }

    pub(super) async fn in_declaring_turn<T>(&self, declare: impl Future<Output = T>) -> T {
        let turn = self.declaring.acquire().await;
        let mut declare = Box::pin(declare);
        let in_time = timeout(DECLARING_TURN, &mut declare).await;
        drop(turn);
        match in_time {
            Ok(declared) => declared,
            Err(_) => declare.await,
        }
    }

    /// The same for all its consumers, so that one visitor serves them all.
    pub(super) fn next_visit(&self, interval: Duration) -> Instant {
        let passed = self.began.elapsed().div_duration_f64(interval) as u32;
        self.began + interval * passed.saturating_add(1)
    }

    /// The visitor that the last consumer left, if it did.
    pub(super) async fn borrow_visitor(&self) -> MutexGuard<'_, Option<Box<dyn Visitor>>> {
        self.visitors_waiting.fetch_add(1, Ordering::Relaxed);
        let visitor = self.visitor.lock().await;
        self.visitors_waiting.fetch_sub(1, Ordering::Relaxed);
        visitor
    }

    pub(super) fn visitor_is_wanted(&self) -> bool {
        self.visitors_waiting.load(Ordering::Relaxed) > 0
    }

    pub(crate) async fn close(&self) {
        let expendable = self.expendable.try_lock().map(|link| link.clone());
        let expendable = async {
            if let Ok(link) = expendable {
                link.close().await;
            }
        };
        let (consuming, publishing) = (self.consuming.close(), self.publishing.close());
        let (spare, delays) = (self.spare.close(), self.holding_queues.close());
        tokio::join!(consuming, publishing, spare, delays, expendable);
    }
}
