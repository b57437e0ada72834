//! Moves messages from the aside queue to the work queue, as fast as they are taken from there.
//!
//! This is for whoever cannot run them straight from the aside queue: a service whose messages
//! come through the user's loop, and a worker that may be standing by.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::calls::Calls;
use super::driver::Driver;
use super::fetcher::{Fetcher, run_all};
use super::side_queues::Polling;
use crate::engine::room::{BATCH, LoopLoad, Next, Room};
use crate::engine::{Destination, Job, Source};
use crate::model::{Error, ErrorKind};
use crate::support::now;

/// Between looks while messages wait for room.
const BUSY_PAUSE: Duration = Duration::from_millis(20);
/// The longest between looks while none waits, and so how late a retry can be.
const IDLE_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct Returner<'a> {
    driver: &'a Arc<Driver>,
    /// Each queue has its own, since a refusal closes the channel with all that it holds.
    aside: Fetcher<'a>,
    work: Fetcher<'a>,
    room: Room,
    polling: Polling<'a>,
    /// The last message that was run where it is.
    run: Option<JoinHandle<()>>,
    /// Unknown until it is tried. A quorum queue with a single active consumer doesn't let us.
    can_take_back: Option<bool>,
}

/// How long to wait before the next round.
enum Pause {
    Busy(Duration),
    Idle(Duration),
}

/// Runs until the service stops.
pub(super) async fn return_from_aside_queue(driver: Arc<Driver>) {
    let found = driver.queue.aside_queue_found();
    driver.stop.run_until_cancelled(found).await;
    let mut returner = Returner::new(&driver);
    while !driver.stop.is_cancelled() {
        Box::pin(returner.round()).await;
    }
    Box::pin(returner.close()).await;
}

impl<'a> Returner<'a> {
    pub(crate) fn new(driver: &'a Arc<Driver>) -> Self {
        let names = &driver.queue.topology.names;
        Self {
            driver,
            aside: Fetcher::new(driver, &names.aside),
            work: Fetcher::new(driver, &names.work),
            room: Room::default(),
            polling: Polling::new(&driver.queue, "the aside queue can be read again"),
            run: None,
            can_take_back: None,
        }
    }

    /// Returns what there is room for, and waits until it is time to do so again.
    pub(crate) async fn round(&mut self) {
        let returned = match self.driver.is_paused() {
            true => self.supply_a_try().await,
            false => self.return_some().await,
        };
        self.polling.note(&returned);
        let paused = async {
            match returned.unwrap_or(Pause::Busy(IDLE_PAUSE)) {
                Pause::Busy(pause) => self.polling.after(pause).await,
                Pause::Idle(pause) => self.polling.after_idle(pause).await,
            }
        };
        self.driver.stop.run_until_cancelled(paused).await;
    }

    pub(crate) async fn close(self) {
        tokio::join!(self.aside.close(), self.work.close());
    }

    /// In a pause the work queue only sets messages aside, so those to be tried are run from there.
    async fn supply_a_try(&mut self) -> Result<Pause, Error> {
        if let Some(run) = self.run.as_mut() {
            if timeout(IDLE_PAUSE, run).await.is_err() {
                return Ok(Pause::Busy(Duration::ZERO));
            }
            self.run = None;
        }
        let started = self.driver.is_paused() && self.start_one(None).await?;
        Ok(Pause::Busy(if started {
            Duration::ZERO
        } else {
            IDLE_PAUSE
        }))
    }

    async fn return_some(&mut self) -> Result<Pause, Error> {
        let topology = &self.driver.queue.topology;
        let (earlier, began) = (self.load(), now());
        let aside = self.aside.counts().await?;
        // A worker leaves the aside queue to another that consumes it.
        let is_a_worker = self.driver.calls.is_none();
        let deferring = is_a_worker && aside.consumers > 0;
        let waiting = if deferring { 0 } else { aside.ready };
        self.room.note_aside_queue(waiting, now());
        if waiting == 0 && !self.room.copies_may_wait() {
            self.room.start_over(earlier);
            let shortest = topology.schedule.steps().map(|step| step.delay).min();
            let pause = shortest.unwrap_or_default() / 20;
            return Ok(Pause::Idle(pause.clamp(BUSY_PAUSE, IDLE_PAUSE)));
        }
        let work = self.work.counts().await?;
        if work.ready > 0 {
            self.forget_room_above(1);
        }
        let before = self.load().without_acks_since(earlier);
        let step = self.room.next(work, before, now());
        let count = match step {
            Next::TakeBack { copies, among } => {
                self.forget_room_above(0);
                self.take_back(copies, among).await?;
                return Ok(Pause::Busy(IDLE_PAUSE));
            }
            _ if waiting == 0 => 0,
            _ if work.consumers == 0 => return Ok(Pause::Busy(IDLE_PAUSE)),
            Next::Run if self.run.as_ref().is_none_or(JoinHandle::is_finished) => {
                self.room.start_over(before);
                let open_call = self.driver.calls.as_ref().map(Calls::keep_one_open);
                self.start_one(open_call).await?;
                return Ok(Pause::Busy(Duration::ZERO));
            }
            Next::Wait | Next::Run => 0,
            // A busy worker would be consuming the aside queue, so the active one has room.
            Next::Nudge if is_a_worker => 1,
            Next::Try | Next::Nudge => {
                if self.can_take_back.is_none() {
                    self.take_back(1, 1).await?;
                }
                let can_take_back = self.can_take_back == Some(true);
                usize::from(self.room.may_risk(step, can_take_back, now()))
            }
            Next::Send(count) => count.min(waiting as usize),
        };
        let sent = match step {
            Next::Try if count > 0 && work.consumers > 1 => {
                if aside.consumers > 0 || !self.send_unless_another_does().await? {
                    // Of different lengths, so that the same processes don't meet again.
                    return Ok(Pause::Busy(BUSY_PAUSE.mul_f32(0.5 + fastrand::f32())));
                }
                1
            }
            _ => match self.send(count).await? {
                // Those took no room in the work queue, so the next can follow at once.
                (1.., 0) => return Ok(Pause::Busy(Duration::ZERO)),
                (_, sent) => sent,
            },
        };
        if sent == 0 {
            return Ok(Pause::Busy(BUSY_PAUSE));
        }
        self.room.sent(step, sent, before, began..now());
        Ok(Pause::Busy(Duration::ZERO))
    }

    /// Moves messages until `count` have gone to the work queue: a suspect, or one with more to wait,
    /// goes elsewhere. Gives how many there were, and how many of those went there.
    async fn send(&mut self, count: usize) -> Result<(usize, usize), Error> {
        let (mut moves, mut sent) = (Vec::new(), 0);
        while sent < count
            && moves.len() < BATCH
            && let Some(got) = self.aside.get().await?
        {
            let task = got.into_task(Source::Returning);
            sent += usize::from(
                task.plan()
                    .is_some_and(|it| it.to == Destination::WorkQueue),
            );
            moves.push(task);
        }
        let counts = (moves.len(), sent);
        run_all(moves).await;
        Ok(counts)
    }

    /// Sends one, and says whether it did. If several processes tried for more room at once, their
    /// copies could push each other out. Whoever holds a message from the aside queue counts as its
    /// consumer, so of two that each take one and then look, at least one sees the other.
    async fn send_unless_another_does(&mut self) -> Result<bool, Error> {
        let Some(got) = self.aside.get().await? else {
            return Ok(false);
        };
        let is_alone = async {
            let nobody_else = self.aside.counts().await?.consumers <= 1;
            // A queue that is too busy to answer, or a service that has stopped, gives no consumers.
            let work = self.work.counts().await?;
            Ok(nobody_else && work.ready == 0 && work.consumers > 0)
        };
        let is_alone = is_alone.await;
        let source = match is_alone {
            Ok(true) => Source::Returning,
            _ => Source::TakenBack,
        };
        run_all(vec![got.into_task(source)]).await;
        is_alone
    }

    /// Gives whether there was one. `open_call` is dropped once it is settled.
    async fn start_one(&mut self, open_call: Option<oneshot::Sender<()>>) -> Result<bool, Error> {
        let job = Job::new(Source::AsideQueue, now()).in_lane(self.driver.lane_beside_the_loop());
        let Some(got) = self.aside.get().await? else {
            return Ok(false);
        };
        let task = got.into_task_for(job);
        self.run = Some(self.driver.spawn(async move {
            // The loop hears of a broken service from its own next call.
            let _ = task.run().await;
            drop(open_call);
        }));
        Ok(true)
    }

    fn load(&self) -> LoopLoad {
        self.driver
            .calls
            .as_ref()
            .map(Calls::deliveries)
            .unwrap_or_default()
    }

    fn forget_room_above(&self, most: usize) {
        if let Some(calls) = &self.driver.calls {
            calls.forget_room_above(most);
        }
    }

    /// Messages ahead of the copies are set aside too, since a requeue could drop them.
    async fn take_back(&mut self, mut copies: usize, among: usize) -> Result<(), Error> {
        let mut moves = Vec::new();
        let names = &self.driver.queue.topology.names;
        while copies > 0 && moves.len() < among && self.can_take_back != Some(false) {
            let got = match self.work.get().await {
                Err(error) if !error.is_transient() && error.kind() != ErrorKind::NotFound => {
                    self.can_take_back = Some(false);
                    break;
                }
                got => got?,
            };
            self.can_take_back = Some(true);
            let Some(got) = got else { break };
            copies -= usize::from(got.delivery.exchange.as_str() == names.moves);
            moves.push(got.into_task(Source::TakenBack));
        }
        run_all(moves).await;
        Ok(())
    }
}
