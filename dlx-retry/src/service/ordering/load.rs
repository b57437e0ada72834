//! The start of a turn: all of the ordered queue has to arrive before the work queue is taken.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::marker::{Markers, PATIENCE, Sent};
use super::take::Vacancy;
use super::{Turn, until};
use crate::engine::{Engine, Order};
use crate::model::{Error, ErrorKind};
use crate::service::driver::Driver;
use crate::transport::true_counts;

/// Many, since a wrong answer here would put a second consumer on the work queue.
const COUNT_TRIES: u32 = 20;
/// Between tries of whether the broker takes moves again.
const TRY_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Load<'a> {
    pub(super) driver: &'a Driver,
    pub(super) turn: &'a watch::Sender<Turn>,
    pub(super) markers: &'a Markers,
    /// How many the ordered queue has delivered. They must be dispatched meanwhile.
    pub(super) deliveries: &'a AtomicU32,
    pub(super) vacancy: Vacancy,
}

impl Load<'_> {
    /// Returns once the work queue can be taken.
    pub(super) async fn complete(self) -> Result<(), Error> {
        let queue = &self.driver.queue;
        self.await_backlog().await?;
        // The work queue may delete its redeliveries at the next interruption, so we don't take
        // them while their moves would have to wait, for the broker or behind other moves.
        if !self.vacancy.loop_is_subscribed {
            self.await_room_for_moves().await?;
        }
        self.await_recounts().await;

        let work = true_counts(COUNT_TRIES, || queue.counts(queue.name())).await?;
        match work.consumers > self.vacancy.work_consumers {
            true => Err(failed("the work queue has another consumer after all")),
            false => Ok(()),
        }
    }

    async fn await_backlog(&self) -> Result<(), Error> {
        let sent = timeout(PATIENCE, self.markers.send(self.driver)).await;
        let sent = sent.map_err(|_| failed("the ordered queue confirms nothing"))??;
        let arrived = until(|| match sent {
            Sent::Confirmed => self.markers.one_came(),
            // Only consuming may end an alarm, so the count has to do.
            Sent::Prevented(_) => self.deliveries.load(SeqCst) >= self.vacancy.backlog,
        });
        (timeout(PATIENCE, arrived).await).map_err(|_| failed("part of the backlog never came"))
    }

    async fn await_recounts(&self) {
        let engine = &self.driver.engine;
        let are_done = || !engine.read(|it| it.order.iter().any(Order::is_recounting));
        while timeout(TRY_INTERVAL, until(are_done)).await.is_err() {
            if let Some(standstill) = engine.read(Engine::standstill) {
                self.turn.send_replace(Turn::CannotMove(standstill.cause));
            }
        }
    }

    /// Those behind a failure can neither run nor be moved in an alarm, so each restart would bring
    /// a whole prefetch nearer to the limit. A message's count shows only once it has been taken.
    async fn await_room_for_moves(&self) -> Result<(), Error> {
        let mut is_waiting = false;
        while let Sent::Prevented(cause) = self.markers.send_like_a_move(self.driver).await? {
            if !std::mem::replace(&mut is_waiting, true) {
                if !self.driver.queue.may_delete_at_a_delivery_limit().await? {
                    break;
                }
                self.turn.send_replace(Turn::CannotMove(cause.context(
                    "nothing is taken from the queue while nothing can be moved, since it may \
                     delete messages at a delivery limit",
                )));
            }
            sleep(TRY_INTERVAL).await;
        }
        Ok(())
    }
}

fn failed(text: &str) -> Error {
    Error::new(ErrorKind::Unreachable, text)
}
