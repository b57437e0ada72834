//! Runs the messages in the suspects queue, one message or one batch at a time.
//!
//! Most are innocent, so each first runs beside ordinary work. Only one that is interrupted there
//! too runs with nothing else in the process, and only a crash then counts against it.
//!
//! The queue is polled, and a message is fetched only once it can start. One that waited in a
//! prefetch window would be charged with another message's crash.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::driver::Driver;
use super::fetcher::Fetcher;
use super::isolation::IsolationGuard;
use super::side_queues::{Polling, take_own};
use super::task::Task;
use crate::engine::{Destination, Job, Lane, Order, Place, Source};
use crate::format::topology::SideQueue;
use crate::model::{Counts, Error, ErrorKind};
use crate::support::now;

/// How long consumers are first held back for their running handlers to finish.
pub(super) const FIRST_PATIENCE: Duration = Duration::from_secs(10);
/// How long a suspect runs before another consumer may fetch one.
const TURN: Duration = Duration::from_millis(250);
/// The most suspects in one batch. If that is interrupted too, each of them has to run alone.
const MOST_IN_A_BATCH: usize = 100;

struct Suspects<'a> {
    driver: &'a Arc<Driver>,
    fetcher: Fetcher<'a>,
    /// How many in a row were put back to run alone. Once that is all of them, they do.
    awaiting_isolation: u32,
    patience: Duration,
    /// The looks at which there were suspects that this worker could not run.
    looks_standing_by: u32,
}

/// A slot that is taken before there is a message for it.
struct Reservation<'a>(&'a Driver, Place);

/// Runs until the service stops.
pub(super) async fn run_suspects(driver: Arc<Driver>) {
    let mut polling = Polling::new(&driver.queue, "the suspects queue can be read again");
    let mut suspects = Suspects {
        driver: &driver,
        fetcher: Fetcher::new(&driver, &driver.queue.topology.names.suspects),
        awaiting_isolation: 0,
        patience: FIRST_PATIENCE,
        looks_standing_by: 0,
    };
    while (driver.stop.run_until_cancelled(polling.next()).await).is_some() {
        polling.note(&Box::pin(suspects.run_some()).await);
    }
    Box::pin(suspects.fetcher.close()).await;
}

impl Suspects<'_> {
    async fn run_some(&mut self) -> Result<(), Error> {
        let (driver, mut isolating_since) = (self.driver, None);
        while !driver.is_paused() && driver.queue.owns(SideQueue::Suspects) {
            let Counts {
                ready: depth,
                consumers,
            } = self.fetcher.counts().await?;
            if depth == 0 || consumers > 0 {
                self.looks_standing_by = 0;
            }
            if depth == 0 {
                self.awaiting_isolation = 0;
                break;
            }
            driver.queue.activity.note();
            if self.stands_by().await? {
                break;
            }
            if self.awaiting_isolation >= depth {
                let since = *isolating_since.get_or_insert_with(now);
                self.run_one_alone().await?;
                // Other work has a turn before the next, unless these are quick.
                if now() - since >= TURN {
                    break;
                }
            } else if !self.run_one_beside_other_work().await? {
                break;
            }
        }
        Ok(())
    }

    /// A queue's single active consumer must be the only one to run anything, but knows what it is
    /// only from a delivery. So if nobody runs the suspects, one is sent through the work queue.
    async fn stands_by(&mut self) -> Result<bool, Error> {
        let (driver, queue) = (self.driver, &self.driver.queue);
        if let Some(has_turn) = driver
            .engine
            .read(|it| it.order.as_ref().map(Order::is_open))
        {
            return Ok(!has_turn);
        }
        if driver.is_known_to_be_active() || !queue.may_have_single_active_consumer() {
            return Ok(false);
        }
        let work = match queue.counts(queue.name()).await {
            Err(error) if error.kind() == ErrorKind::Permission => return Ok(false),
            work => work?,
        };
        // A count of one proves nothing, since a quorum queue doesn't count those who stand by.
        if work.consumers == 0 {
            return Ok(false);
        }
        self.looks_standing_by += 1;
        let looks = self.looks_standing_by;
        // More and more rarely, in case the active worker is only busy.
        let is_time = looks.is_power_of_two() || looks.is_multiple_of(64);
        // With nothing ahead of it, it should not have to wait in a queue that might drop it.
        if is_time
            && work.ready == 0
            && let Some(got) = take_own(queue, &mut self.fetcher, SideQueue::Suspects).await?
        {
            got.into_task(Source::PassingOn).run().await?;
        }
        Ok(true)
    }

    /// Gives whether there was one.
    async fn run_one_beside_other_work(&mut self) -> Result<bool, Error> {
        let driver = self.driver;
        let reserved = async {
            let reservation = Reservation::in_turn(driver).await?;
            let process = &driver.queue.group.options.process;
            Some((reservation, process.suspect_turn.lock().await))
        };
        let Some(Some((reservation, turn))) = driver.stop.run_until_cancelled(reserved).await
        else {
            return Ok(false);
        };
        let Some(first) = self.fetch(reservation, None).await? else {
            return Ok(false);
        };
        self.note_fetched(&first);
        let tasks = match first.plan() {
            Some(_) => vec![first],
            None => self.batch_beginning_with(first).await,
        };
        let mut running = pin!(join_all(tasks.into_iter().map(Task::run)));
        let in_turn = timeout(TURN, &mut running).await;
        drop(turn);
        let ran = match in_turn {
            Ok(ran) => ran,
            Err(_) => running.await,
        };
        ran.into_iter().try_for_each(|ran| ran.map(drop))?;
        Ok(true)
    }

    /// Adds the suspects that follow, if the handler takes batches. It doesn't fail, since those in
    /// hand must be run whatever becomes of the next.
    async fn batch_beginning_with(&mut self, first: Task) -> Vec<Task> {
        let most = first.route().batch_size().unwrap_or(1).min(MOST_IN_A_BATCH);
        let mut tasks = vec![first];
        while tasks.len() < most
            && let Ok(Some(task)) = self
                .fetch(Reservation::out_of_turn(self.driver), None)
                .await
        {
            self.note_fetched(&task);
            if task.plan().is_none() {
                tasks.push(task);
                continue;
            }
            // It is only to be moved. If the batch crashed while we held it, that would count
            // against it as if it had run alone. The count comes behind its ack.
            let _ = task.run().await;
            let _ = self.fetcher.counts().await;
            break;
        }
        tasks
    }

    fn note_fetched(&mut self, task: &Task) {
        self.awaiting_isolation = match awaits_isolation(task) {
            true => self.awaiting_isolation + 1,
            false => 0,
        };
    }

    async fn run_one_alone(&mut self) -> Result<(), Error> {
        let driver = self.driver;
        let isolating = driver.queue.group.options.process.isolate(self.patience);
        let Some(Some(guard)) = driver.stop.run_until_cancelled(isolating).await else {
            // One long handler must not hold back its consumer for as long as it runs.
            driver.stop.run_until_cancelled(sleep(self.patience)).await;
            self.patience *= 2;
            return Ok(());
        };
        self.patience = FIRST_PATIENCE;
        let reservation = Reservation::out_of_turn(driver);
        if let Some(task) = self.fetch(reservation, Some(guard)).await? {
            self.awaiting_isolation -= u32::from(!awaits_isolation(&task));
            task.run().await?;
        }
        Ok(())
    }

    async fn fetch(
        &mut self,
        mut reservation: Reservation<'_>,
        guard: Option<IsolationGuard>,
    ) -> Result<Option<Task>, Error> {
        let got = take_own(&self.driver.queue, &mut self.fetcher, SideQueue::Suspects).await?;
        Ok(got.map(|got| {
            let isolated = guard.is_some();
            let job = Job::new(Source::Suspects { isolated }, now());
            let job = job.in_place(std::mem::take(&mut reservation.1));
            got.into_task_for(job).isolated_by(guard)
        }))
    }
}

/// Whether it is only being put back, to run when nothing else does.
fn awaits_isolation(task: &Task) -> bool {
    task.plan()
        .is_some_and(|plan| plan.to == Destination::Suspects)
}

impl<'a> Reservation<'a> {
    fn out_of_turn(driver: &'a Driver) -> Self {
        let mut reservation = Self(driver, Place::default());
        (driver.engine).update(|engine| engine.scheduler.take_slot(&mut reservation.1));
        reservation
    }

    /// Gives `None` if the consumer pauses first.
    async fn in_turn(driver: &'a Driver) -> Option<Self> {
        // Those behind an exclusive one wait too, and may show that the loop runs several at once.
        while driver.lane_beside_the_loop() == Lane::Exclusive {
            if let Ok(reservation) = timeout(TURN, Self::in_lane(driver, Lane::Exclusive)).await {
                return reservation;
            }
        }
        Self::in_lane(driver, Lane::Ordinary).await
    }

    async fn in_lane(driver: &'a Driver, lane: Lane) -> Option<Self> {
        let mut reservation = Self(driver, Place::default());
        let place = &mut reservation.1;
        (driver.engine).update(|engine| engine.scheduler.join(place, lane));
        let has_slot = poll_fn(|cx| {
            driver.engine.update(|engine| {
                if engine.is_paused() {
                    return Poll::Ready(false);
                }
                if !engine.scheduler.try_start(place) {
                    engine.scheduler.wake_when_due(place, cx.waker());
                    return Poll::Pending;
                }
                // Those behind it needn't wait for the fetch.
                engine.scheduler.started(place);
                Poll::Ready(true)
            })
        });
        has_slot.await.then_some(reservation)
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let engine = &self.0.engine;
        engine.update(|engine| engine.scheduler.leave(&mut self.1));
        engine.announce();
    }
}
