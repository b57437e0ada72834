//! Waits until nobody consumes the work queue or the ordered queue, and takes the turn.
//!
//! The ordered queue has a single active consumer, so the broker frees it when the worker's channel
//! or node is gone. But it doesn't say which of two that subscribe together is the active one. So
//! each also subscribes to an empty queue, and has the turn only if that count rose by one.
//!
//! A quorum queue with no single active consumer goes on counting a consumer whose node is down.
//! So the empty queue also shows how many of the work queue's consumers are such leftovers.

use std::mem::discriminant;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::Turn;
use crate::model::{Error, ErrorKind};
use crate::service::driver::Driver;
use crate::service::log_once::LogOnce;
use crate::transport::{Channel, Connection, Consume, Deliveries, Request, true_counts};

/// Between a standby's looks, on average.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
const COUNT_TRIES: u32 = 5;
const MOMENT: Duration = Duration::from_millis(20);
/// For a new leader to be elected, where we cannot ask whether there is one.
const ELECTION: Duration = Duration::from_secs(2);
/// How long a user's loop is taken to need from `into_service` to its subscription.
const SUBSCRIBING: Duration = Duration::from_secs(1);
/// By now, what keeps us from the turn is not just passing.
const LASTING: Duration = Duration::from_secs(10);
/// By now the work queue too has noticed that a node is gone, and put back what was held there.
/// This is the broker's default `net_ticktime`.
const NODE_GIVEN_UP: Duration = Duration::from_secs(60);

pub(super) struct Taker<'a> {
    driver: &'a Arc<Driver>,
    turn: &'a watch::Sender<Turn>,
    log: &'a LogOnce,
    has_stood_by: bool,
    has_had_turn: bool,
    /// Whether a visit leaves the work queue as it was. An auto-delete one would be deleted.
    may_visit_work_queue: Option<bool>,
}

pub(super) struct Taken {
    pub(super) channel: Channel,
    pub(super) deliveries: Deliveries,
    pub(super) vacancy: Vacancy,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Vacancy {
    /// How many messages the ordered queue had.
    pub(super) backlog: u32,
    /// How many earlier workers are still counted, since their node is down.
    pub(super) leftovers: u32,
    /// How many consumers the work queue may have: leftovers, and the user's loop.
    pub(super) work_consumers: u32,
    pub(super) loop_is_subscribed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Found {
    Free(Vacancy),
    /// The same, but the work queue's leftovers may still hold its first messages.
    NodeIsDown(Vacancy),
    AnotherHasTheTurn,
    /// Nobody has the turn, but the work queue has a consumer.
    OtherConsumer,
}

impl<'a> Taker<'a> {
    pub(super) fn new(
        driver: &'a Arc<Driver>,
        turn: &'a watch::Sender<Turn>,
        log: &'a LogOnce,
    ) -> Self {
        Self {
            driver,
            turn,
            log,
            has_stood_by: false,
            has_had_turn: false,
            may_visit_work_queue: None,
        }
    }

    /// Whether it has neither had the turn nor stood by.
    pub(super) fn is_starting(&self) -> bool {
        !self.has_stood_by && !self.has_had_turn
    }

    pub(super) async fn take(&mut self) -> Result<Taken, Error> {
        let queue = &self.driver.queue;
        queue.declared().await;
        if self.may_visit_work_queue.is_none() {
            self.may_visit_work_queue = Some(queue.outlives_its_consumers().await?);
        }
        let (mut last, mut since, mut was_lasting) = (None, Instant::now(), false);
        loop {
            let found = self.look().await?;
            if last.replace(discriminant(&found)) != Some(discriminant(&found)) {
                (since, was_lasting) = (Instant::now(), false);
                self.note_change(found);
            }
            let lasted = since.elapsed();
            let is_free = match found {
                Found::Free(_) => true,
                Found::NodeIsDown(_) => lasted >= NODE_GIVEN_UP,
                _ => false,
            };
            if is_free && let Some(taken) = self.try_to_take(lasted).await? {
                self.has_had_turn = true;
                self.log.over();
                return Ok(taken);
            }
            if lasted >= LASTING {
                self.note_lasting(found, !std::mem::replace(&mut was_lasting, true));
            }
            // Of different lengths, so that two workers that met don't meet again.
            sleep(LOOK_INTERVAL.mul_f32(0.5 + fastrand::f32())).await;
        }
    }

    fn note_change(&mut self, found: Found) {
        if !matches!(found, Found::Free(_)) {
            self.has_stood_by = true;
            self.log.over();
            self.turn.send_replace(Turn::SomeoneElses);
        }
        if found == Found::AnotherHasTheTurn {
            let queue = self.driver.queue.name();
            info!(queue, "standing by, since another worker has the turn");
        }
    }

    fn note_lasting(&self, found: Found, is_news: bool) {
        let (driver, queue) = (self.driver, self.driver.queue.name());
        let holds_deliveries = !driver.engine.read(|engine| engine.progress.is_idle());
        match found {
            Found::OtherConsumer if is_news => warn!(
                queue,
                "standing by, since order cannot be kept beside the queue's other consumers; stop \
                 them, or give them `ordered_by` too"
            ),
            Found::NodeIsDown(_) if is_news => warn!(
                queue,
                "the last worker's node is down, so this one takes over only after a minute; a \
                 work queue with `x-single-active-consumer` needs no such wait"
            ),
            Found::AnotherHasTheTurn if self.loop_is_subscribed() && holds_deliveries => {
                driver.break_with(Error::new(
                    ErrorKind::Conflict,
                    "another worker has taken over the order; close your channel, and call \
                     `into_service` again before you subscribe again",
                ));
            }
            _ => {}
        }
    }

    /// A user's loop subscribes after our first turn, and stays subscribed if we lose it.
    fn loop_is_subscribed(&self) -> bool {
        self.has_had_turn && self.driver.calls.is_some()
    }

    async fn look(&self) -> Result<Found, Error> {
        let queue = &self.driver.queue;
        let counts = async |name| {
            (true_counts(COUNT_TRIES, || queue.counts(name)).await).map_err(|error| {
                match error.kind() {
                    ErrorKind::Permission => error.advise(
                        "`ordered_by` has to count the queue's consumers; grant read and configure \
                     permission on it",
                    ),
                    _ => error,
                }
            })
        };
        let names = &queue.topology.names;
        // First, since a worker that is counted here has subscribed to the ordered queue already.
        let leftovers = counts(&names.turn).await?.consumers;
        let ordered = counts(&names.ordered).await?;
        if ordered.consumers > 0 {
            return Ok(Found::AnotherHasTheTurn);
        }
        let ours = u32::from(self.loop_is_subscribed());
        let others = counts(&names.work).await?.consumers.saturating_sub(ours);
        let vacancy = Vacancy {
            backlog: ordered.ready,
            leftovers,
            work_consumers: ours + others,
            loop_is_subscribed: ours > 0,
        };
        Ok(match others {
            0 => Found::Free(vacancy),
            _ if others <= leftovers => Found::NodeIsDown(vacancy),
            _ => Found::OtherConsumer,
        })
    }

    /// `lasted` is for how long it has looked free.
    async fn try_to_take(&self, lasted: Duration) -> Result<Option<Taken>, Error> {
        let connection = self.driver.queue.control.connection().await?;
        self.await_leaders(&connection).await?;
        // Our own visit may still be counted.
        for _ in 0..5 {
            sleep(MOMENT).await;
            match self.look().await? {
                Found::NodeIsDown(_) if lasted < NODE_GIVEN_UP => break,
                Found::Free(vacancy) | Found::NodeIsDown(vacancy) => {
                    return self.subscribe(&connection, vacancy).await;
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// A quorum queue with no leader is reported as empty and unused. A new leader may also serve
    /// us before it has put back what the last worker held. A visit gets through only to a leader.
    async fn await_leaders(&self, connection: &Connection) -> Result<(), Error> {
        let (options, names) = (
            &self.driver.queue.group.options,
            &self.driver.queue.topology.names,
        );
        let visits_work_queue = self.may_visit_work_queue == Some(true);
        let visited = async {
            let client = format!("{} (turn)", options.client_name);
            let mut visitor = options
                .transport
                .visitor(&client, connection.peer())
                .await?;
            visitor.visit(&names.ordered).await?;
            if visits_work_queue {
                visitor.visit(&names.work).await?;
            }
            visitor.close().await;
            Ok::<(), Error>(())
        };
        match visited.await {
            Err(error) if error.is_transient() => return Err(error),
            Ok(()) if visits_work_queue => {}
            _ => sleep(ELECTION).await,
        }
        Ok(())
    }

    /// Gives `None` if another worker has done the same.
    async fn subscribe(
        &self,
        connection: &Arc<Connection>,
        vacancy: Vacancy,
    ) -> Result<Option<Taken>, Error> {
        let names = &self.driver.queue.topology.names;
        let (queue, backlog) = (&names.ordered, vacancy.backlog);
        if backlog > u16::MAX.into() {
            return Err(Error::new(
                ErrorKind::Refused,
                format!(
                    "'{queue}' has {backlog} messages, which is more than a worker can hold; run \
                     the consumer without `ordered_by` until it is empty"
                ),
            ));
        }
        let channel = connection.channel().await?;
        let consume = |queue| {
            channel.consume(Consume {
                queue,
                prefetch: u16::MAX,
                ..Consume::default()
            })
        };
        let deliveries = consume(queue).await?;
        consume(&names.turn).await?;
        let claims = true_counts(COUNT_TRIES, || {
            channel.request(Request::FindQueue(&names.turn))
        })
        .await?;
        let is_ours = claims.consumers == vacancy.leftovers + 1;
        if is_ours && self.driver.calls.is_some() && !self.has_had_turn {
            // Another loop may have had the turn, lost it at once, and be about to subscribe. The
            // work queue's consumers are counted again before the turn begins.
            sleep(SUBSCRIBING).await;
        }
        Ok(is_ours.then_some(Taken {
            channel,
            deliveries,
            vacancy,
        }))
    }
}
