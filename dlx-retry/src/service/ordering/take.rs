//! Waits until nobody consumes the work queue or the ordered queue, and takes the turn.
//!
//! The turn is a subscription to the ordered queue that the broker has reported as the only one.
//! That needs no argument on the work queue, and ends by itself with the worker's connection.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{info, warn};

use super::Turn;
use crate::model::{Error, ErrorKind};
use crate::service::driver::Driver;
use crate::transport::{Channel, Connection, Consume, Deliveries, Request};

/// Between a standby's looks, on average.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
const MOMENT: Duration = Duration::from_millis(20);
/// For a new leader to be elected, where we cannot ask whether there is one.
const ELECTION: Duration = Duration::from_secs(2);
/// How long a user's loop is taken to need from `into_service` to its subscription.
const SUBSCRIBING: Duration = Duration::from_secs(1);
/// After this many looks, what keeps us from the turn is not just passing.
const LOOKS_UNTIL_LASTING: u32 = 20;

pub(super) struct Taker<'a> {
    driver: &'a Arc<Driver>,
    turn: &'a watch::Sender<Turn>,
    has_had_turn: bool,
    /// Whether a visit leaves the work queue as it was. An auto-delete one would be deleted.
    may_visit_work_queue: Option<bool>,
}

pub(super) struct Taken {
    pub(super) channel: Channel,
    pub(super) deliveries: Deliveries,
    /// How many messages the ordered queue had.
    pub(super) backlog: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Found {
    Free {
        backlog: u32,
    },
    AnotherHasTheTurn,
    /// Nobody has the turn, but the work queue has a consumer.
    OtherConsumer,
}

impl<'a> Taker<'a> {
    pub(super) fn new(driver: &'a Arc<Driver>, turn: &'a watch::Sender<Turn>) -> Self {
        Self {
            driver,
            turn,
            has_had_turn: false,
            may_visit_work_queue: None,
        }
    }

    pub(super) async fn take(&mut self) -> Result<Taken, Error> {
        let queue = &self.driver.queue;
        queue.declared().await;
        if self.may_visit_work_queue.is_none() {
            self.may_visit_work_queue = Some(queue.outlives_its_consumers().await?);
        }
        let (mut last, mut in_a_row) = (None, 0);
        loop {
            let found = self.look().await?;
            if matches!(found, Found::Free { .. }) {
                if let Some(taken) = self.try_to_take().await? {
                    self.has_had_turn = true;
                    return Ok(taken);
                }
            } else {
                in_a_row = if last == Some(found) { in_a_row + 1 } else { 0 };
                self.stand_by(found, in_a_row);
            }
            last = Some(found);
            // Of different lengths, so that two workers that met don't meet again.
            sleep(LOOK_INTERVAL.mul_f32(0.5 + fastrand::f32())).await;
        }
    }

    fn stand_by(&self, found: Found, looks: u32) {
        let (driver, queue) = (self.driver, self.driver.queue.name());
        if looks == 0 {
            self.turn.send_replace(Turn::SomeoneElses);
        }
        let is_lasting = looks >= LOOKS_UNTIL_LASTING;
        match found {
            Found::AnotherHasTheTurn if looks == 0 => {
                info!(queue, "standing by, since another worker has the turn");
            }
            Found::OtherConsumer if looks == LOOKS_UNTIL_LASTING => warn!(
                queue,
                "standing by, since order cannot be kept beside the queue's other consumers; stop \
                 them, or give them `ordered_by` too"
            ),
            _ if is_lasting
                && self.loop_is_subscribed()
                && !driver.engine.read(|it| it.progress.is_idle()) =>
            {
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
            (queue.counts(name).await).map_err(|error| match error.kind() {
                ErrorKind::Permission => error.advise(
                    "`ordered_by` has to count the queue's consumers; grant read and configure \
                     permission on it",
                ),
                _ => error,
            })
        };
        let ordered = counts(&queue.topology.names.ordered).await?;
        if ordered.consumers > 0 {
            return Ok(Found::AnotherHasTheTurn);
        }
        let ours = u32::from(self.loop_is_subscribed());
        Ok(match counts(queue.name()).await?.consumers > ours {
            true => Found::OtherConsumer,
            false => Found::Free {
                backlog: ordered.ready,
            },
        })
    }

    async fn try_to_take(&self) -> Result<Option<Taken>, Error> {
        let connection = self.driver.queue.control.connection().await?;
        self.await_leaders(&connection).await?;
        // Our own visit may still be counted.
        for _ in 0..5 {
            sleep(MOMENT).await;
            if let Found::Free { backlog } = self.look().await? {
                return self.subscribe(&connection, backlog).await;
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
        backlog: u32,
    ) -> Result<Option<Taken>, Error> {
        let queue = &self.driver.queue.topology.names.ordered;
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
        let consume = Consume {
            queue,
            prefetch: u16::MAX,
            ..Consume::default()
        };
        let deliveries = channel.consume(consume).await?;
        let mut consumers = 0;
        // A queue that is slow to answer is reported to have none.
        for _ in 0..50 {
            consumers = channel.request(Request::FindQueue(queue)).await?.consumers;
            if consumers > 0 {
                break;
            }
            sleep(MOMENT).await;
        }
        if consumers == 1 && self.driver.calls.is_some() && !self.has_had_turn {
            // Another loop may have had the turn, lost it at once, and be about to subscribe.
            sleep(SUBSCRIBING).await;
            let work = self.driver.queue.counts(self.driver.queue.name()).await?;
            consumers += work.consumers;
        }
        Ok((consumers == 1).then_some(Taken {
            channel,
            deliveries,
            backlog,
        }))
    }
}
