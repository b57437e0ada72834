//! The I/O of `ordered_by`: one worker at a time has the turn, and reads the ordered queue.

mod aside;
mod backlog;
mod chain;
mod earlier;
mod hold;
mod load;
mod marker;
mod take;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use dlx_retry_syntax::limits::MAX_DELAY;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::backlog::Intake;
use self::chain::Chain;
pub(super) use self::chain::ChainLink;
pub(super) use self::earlier::empty_earlier_ordered_queue;
use self::take::Taker;
use super::ack_sink::AckSink;
use super::driver::Driver;
use super::health::Status;
use super::log_once::LogOnce;
use super::suspects::FIRST_PATIENCE;
use crate::engine::{Engine, Keyed, Source};
use crate::format::headers;
use crate::handler::Message;
use crate::model::{Error, ErrorKind};
use crate::transport::{ACKS_PATIENCE, Channel, Connection, Consume, Request, pause_after};

/// By this long after a turn has begun, the work queue's redeliveries have come.
const REDELIVERIES: Duration = Duration::from_millis(250);
const MOMENT: Duration = Duration::from_millis(10);

/// Gives the hash of a message's key.
pub(super) type KeyOf = Arc<dyn Fn(&Message) -> u64 + Send + Sync>;

/// What an ordered consumer has beyond an ordinary one.
pub(crate) struct Ordering {
    key_of: KeyOf,
    turn: watch::Sender<Turn>,
    pub(super) chain: Chain,
    pub(super) intake: Intake,
    /// Held while a suspect runs alone, and for as long again, which leaves other work half the time.
    isolating: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone)]
enum Turn {
    Unknown,
    SomeoneElses,
    /// Ours, but the work queue is not to be taken yet.
    CannotMove(Error),
    Ours(OurTurn),
    /// The broker cannot be asked just now.
    OutOfReach,
    /// At start-up, for what waiting cannot mend.
    Refused(Error),
}

/// While it lasts, no other worker consumes either queue, and this one holds all of the ordered queue.
#[derive(Clone)]
pub(crate) struct OurTurn {
    /// A subscription to the work queue on this connection cannot outlive the turn unnoticed.
    pub(crate) connection: Arc<Connection>,
    /// Either side may end it.
    pub(crate) ended: CancellationToken,
}

pub(super) fn hashing<K: Hash>(key: impl Fn(&Message) -> K + Send + Sync + 'static) -> KeyOf {
    Arc::new(move |message| BuildHasherDefault::<DefaultHasher>::default().hash_one(key(message)))
}

impl Ordering {
    pub(super) fn new(key_of: KeyOf) -> Self {
        Self {
            key_of,
            turn: watch::Sender::new(Turn::Unknown),
            chain: Chain::default(),
            intake: Intake::default(),
            isolating: Arc::default(),
        }
    }

    /// Waits for the turn, and tells `show` why whenever that changes.
    pub(crate) async fn our_turn(&self, show: impl Fn(Status)) -> Result<OurTurn, Error> {
        let mut turns = self.turn.subscribe();
        loop {
            let turn = turns.borrow_and_update().clone();
            match turn {
                Turn::Ours(turn) if !turn.ended.is_cancelled() => return Ok(turn),
                Turn::Refused(error) => return Err(error),
                Turn::SomeoneElses => show(Status::Standby),
                Turn::CannotMove(cause) => show(Status::Stalled(cause.kind())),
                Turn::OutOfReach => show(Status::Reconnecting),
                Turn::Ours(_) | Turn::Unknown => {}
            }
            let _ = turns.changed().await;
        }
    }

    /// Why it has the turn and takes nothing from the work queue, if that is so.
    pub(super) fn why_stalled(&self) -> Option<Error> {
        match &*self.turn.borrow() {
            Turn::CannotMove(cause) => Some(cause.clone()),
            _ => None,
        }
    }
}

impl Driver {
    /// `None` unless the message is to keep its key's order.
    pub(super) fn keyed(&self, message: &Message, source: Source) -> Option<Keyed> {
        // One that was sent with a delay joins its key's line only once that is over.
        let is_due = || message.received().history.remaining.is_none();
        let keeps_order = matches!(
            source,
            Source::WorkQueue | Source::AsideQueue | Source::Ordered
        ) && is_due();
        let ordering = self.ordering.as_ref().filter(|_| keeps_order)?;
        let stored = (source == Source::Ordered).then(|| &message.received().delivery.properties);
        let place = stored.and_then(|it| headers::as_integer(headers::get(it, headers::PLACE)?));
        let due = stored.and_then(|it| headers::time(it, headers::DUE));
        let now = || self.queue.group.options.transport.now();
        let wait = due.and_then(|due| due.duration_since(now()).ok());
        Some(Keyed {
            key: catch_unwind(AssertUnwindSafe(|| (ordering.key_of)(message))).ok(),
            place: place.and_then(|place| place.try_into().ok()),
            // Jitter can double the longest delay.
            wait: wait.unwrap_or_default().min(MAX_DELAY * 2),
            moves_on_stop: self.calls.is_some() || self.queue.has_aside_queue(),
        })
    }

    /// For a suspect, of which there are any only when a turn begins.
    pub(super) async fn await_moves_of_redeliveries(&self) {
        sleep(REDELIVERIES).await;
        self.queue.group.barriers_lifted().await;
    }

    /// Waits until no handler in the process is running, and gives the function that starts the
    /// clock: they stay held back until this consumer is idle again.
    pub(super) async fn isolate_in_order(self: &Arc<Self>) -> impl FnOnce() + use<> {
        let ordering = self.ordering.as_ref().expect("the consumer is ordered");
        let one_at_a_time = ordering.isolating.clone().lock_owned().await;
        let (process, mut patience) = (&self.queue.group.options.process, FIRST_PATIENCE);
        let guard = loop {
            if let Some(guard) = process.isolate(patience).await {
                break guard;
            }
            // One long handler must not hold back its consumer for as long as it runs.
            sleep(patience).await;
            patience *= 2;
        };
        let (driver, began) = (self.clone(), Instant::now());
        move || {
            driver.clone().spawn(async move {
                let is_idle = |engine: &Engine| engine.scheduler.is_idle();
                driver.engine.until(is_idle).await;
                drop(guard);
                let pause = sleep(began.elapsed().min(Duration::from_secs(1)));
                driver.stop.run_until_cancelled(pause).await;
                drop(one_at_a_time);
            });
        }
    }

    async fn close_once_written(&self, sink: &mut AckSink, channel: &Channel, queue: &str) {
        (self.within_grace(&channel.connection, sink.all_written())).await;
        self.close_after_acks(channel, queue).await;
    }

    /// A close would drop the acks that the broker's channel is still keeping back. It sends those
    /// once the queue has applied the earlier ones, and the queue answers a subscription only then.
    async fn close_after_acks(&self, channel: &Channel, queue: &str) {
        let closed = async {
            let consume = Consume {
                queue,
                prefetch: 1,
                ..Consume::default()
            };
            let _subscribed = timeout(ACKS_PATIENCE, channel.consume(consume)).await;
            channel.request(Request::Close).await
        };
        self.within_grace(&channel.connection, closed).await;
    }
}

/// For what happens only as a turn begins or ends, and so isn't worth a wake-up for each message.
async fn until(holds: impl Fn() -> bool) {
    while !holds() {
        sleep(MOMENT).await;
    }
}

/// Takes the turn whenever it is free, until the service stops.
pub(super) async fn keep_turn(driver: Arc<Driver>) {
    let Some(ordering) = &driver.ordering else {
        return;
    };
    let log = LogOnce::new(driver.queue.name(), "the ordered queue can be read again");
    let (mut taker, mut failures) = (Taker::new(&driver, &ordering.turn, &log), 0);
    while let Some(taken) = driver
        .stop
        .run_until_cancelled(Box::pin(taker.take()))
        .await
    {
        let held = match taken {
            Ok(taken) => {
                failures = failures.min(2);
                Box::pin(hold::hold(&driver, taken, &ordering.turn)).await
            }
            Err(error) if taker.is_starting() && !error.is_transient() => {
                ordering.turn.send_replace(Turn::Refused(error.clone()));
                Err(error)
            }
            Err(error) => {
                ordering.turn.send_replace(Turn::OutOfReach);
                Err(error)
            }
        };
        if let Err(error) = held {
            if error.kind() == ErrorKind::NotFound {
                driver.queue.request_repair();
            }
            log.report(
                "cannot read the ordered queue, and will keep trying",
                &error,
            );
            driver.queue.control.renew_after(&error).await;
            let pause = sleep(pause_after(failures));
            driver.stop.run_until_cancelled(pause).await;
            failures += 1;
        }
    }
}
