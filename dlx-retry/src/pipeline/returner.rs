//! Moves messages from the aside queue to the work queue, as fast as they are taken from there.
//!
//! This is for whoever cannot run them straight from the aside queue: the layer, whose messages
//! come through the user's loop, and a worker that may be standing by.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use super::room::{Room, Step};
use super::side_queues::Pace;
use super::{Calls, Fetcher, Line, Pass, Pipeline, Source};
use crate::{Error, ErrorKind};

/// Between looks while messages wait for room.
const BUSY_PAUSE: Duration = Duration::from_millis(20);
/// The longest between looks while none waits, and so how late a retry can be.
const IDLE_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct Returner<'a> {
    pipeline: &'a Arc<Pipeline>,
    line: &'a Arc<Line>,
    calls: &'a Calls,
    /// Each queue has its own, since a refusal closes the channel with all that it holds.
    aside: Fetcher<'a>,
    work: Fetcher<'a>,
    room: Room,
    pace: Pace,
    /// The last message that was run where it is.
    run: Option<JoinHandle<()>>,
    /// Unknown until it is tried. A quorum queue with a single active consumer doesn't let us.
    can_take_back: Option<bool>,
    /// Whether to leave the aside queue alone while it has a consumer.
    defers_to_consumers: bool,
}

impl<'a> Returner<'a> {
    pub(crate) fn new(pipeline: &'a Arc<Pipeline>, line: &'a Arc<Line>, calls: &'a Calls) -> Self {
        Self {
            aside: Fetcher::new(pipeline, line),
            work: Fetcher::new(pipeline, line),
            room: Room::default(),
            pace: Pace::new(pipeline.queue.name(), "the aside queue can be read again"),
            run: None,
            can_take_back: None,
            defers_to_consumers: false,
            pipeline,
            line,
            calls,
        }
    }

    pub(crate) fn deferring_to_consumers(self) -> Self {
        Self {
            defers_to_consumers: true,
            ..self
        }
    }

    /// Returns what there is room for, and waits until it is time to do so again.
    pub(crate) async fn round(&mut self) {
        let returned = self.return_some().await;
        let next = Instant::now() + *returned.as_ref().unwrap_or(&IDLE_PAUSE);
        self.pipeline.keep_pace(&mut self.pace, returned.map(drop));
        if next.max(self.pace.next) > Instant::now() {
            let paused = sleep_until(next.max(self.pace.next));
            self.line.stop.run_until_cancelled(paused).await;
        }
    }

    /// Keeps the channel open until a message that still runs is settled.
    pub(crate) async fn finish(&mut self) {
        if let Some(run) = self.run.take() {
            let _ = run.await;
        }
    }

    /// Gives the pause before the next round.
    async fn return_some(&mut self) -> Result<Duration, Error> {
        let topology = &self.pipeline.queue.topology;
        let (earlier, began) = (self.calls.deliveries(), Instant::now());
        let aside = self.aside.counts(&topology.names.aside).await?;
        let deferring = self.defers_to_consumers && aside.consumers > 0;
        let waiting = if deferring { 0 } else { aside.ready };
        self.room.note_aside_queue(waiting, Instant::now());
        if waiting == 0 && !self.room.copies_may_wait() {
            self.room.start_over(earlier);
            let shortest = topology.schedule.steps().map(|step| step.delay).min();
            return Ok((shortest.unwrap_or_default() / 20).clamp(BUSY_PAUSE, IDLE_PAUSE));
        }
        let work = self.work.counts(&topology.names.work).await?;
        if work.ready > 0 {
            self.calls.forget_room_above(1);
        }
        let before = self.calls.deliveries().without_acks_since(earlier);
        let step = self.room.next(work, before, Instant::now());
        let count = match step {
            Step::TakeBack { copies, among } => {
                self.calls.forget_room_above(0);
                self.take_back(copies, among).await?;
                return Ok(IDLE_PAUSE);
            }
            _ if waiting == 0 => 0,
            _ if work.consumers == 0 => return Ok(IDLE_PAUSE),
            Step::Run if self.run.as_ref().is_none_or(JoinHandle::is_finished) => {
                self.room.start_over(before);
                self.start_one().await?;
                return Ok(Duration::ZERO);
            }
            Step::Wait | Step::Run => 0,
            // A busy worker would be consuming the aside queue, so the active one has room.
            Step::Nudge if self.defers_to_consumers => 1,
            Step::Try | Step::Nudge => {
                if self.can_take_back.is_none() {
                    self.take_back(1, 1).await?;
                }
                let can_take_back = self.can_take_back == Some(true);
                usize::from(self.room.may_risk(step, can_take_back, Instant::now()))
            }
            Step::Send(count) => count.min(waiting as usize),
        };
        let sent = match step {
            Step::Try if count > 0 && work.consumers > 1 => {
                if aside.consumers > 0 || !self.send_unless_another_does().await? {
                    // Of different lengths, so that the same processes don't meet again.
                    return Ok(BUSY_PAUSE.mul_f32(0.5 + fastrand::f32()));
                }
                1
            }
            _ => self.send(count).await?,
        };
        if sent == 0 {
            return Ok(BUSY_PAUSE);
        }
        self.room.sent(step, sent, before, began..Instant::now());
        Ok(Duration::ZERO)
    }

    /// Gives how many there were.
    async fn send(&mut self, count: usize) -> Result<usize, Error> {
        let (pipeline, mut moves) = (self.pipeline, Vec::new());
        while moves.len() < count
            && let Some(got) = self.aside.get(&pipeline.queue.topology.names.aside).await?
        {
            moves.push(pipeline.admit(got, Source::Returning, self.line));
        }
        pipeline.process_all(&moves).await;
        Ok(moves.len())
    }

    /// Sends one, and says whether it did. If several processes tried for more room at once, their
    /// copies could push each other out. Whoever holds a message from the aside queue counts as its
    /// consumer, so of two that each take one and then look, at least one sees the other.
    async fn send_unless_another_does(&mut self) -> Result<bool, Error> {
        let (pipeline, names) = (self.pipeline, &self.pipeline.queue.topology.names);
        let Some(got) = self.aside.get(&names.aside).await? else {
            return Ok(false);
        };
        let is_alone = async {
            let nobody_else = self.aside.counts(&names.aside).await?.consumers <= 1;
            // A queue that is too busy to answer, or a line that has stopped, gives no consumers.
            let work = self.work.counts(&names.work).await?;
            Ok(nobody_else && work.ready == 0 && work.consumers > 0)
        };
        let is_alone = is_alone.await;
        let source = match is_alone {
            Ok(true) => Source::Returning,
            _ => Source::TakenBack,
        };
        let job = pipeline.admit(got, source, self.line);
        pipeline.process_all(&[job]).await;
        is_alone
    }

    async fn start_one(&mut self) -> Result<(), Error> {
        let alone = self.calls.run_one_at_a_time();
        let (pipeline, line) = (self.pipeline.clone(), self.line.clone());
        let open_call = self.calls.keep_one_open();
        let Some(got) = self.aside.get(&pipeline.queue.topology.names.aside).await? else {
            return Ok(());
        };
        let run = async move {
            let pass = match alone {
                true => Some(Pass::Alone(pipeline.gate.lock.clone().write_owned().await)),
                false => None,
            };
            let job = pipeline.admit(got, Source::AsideQueue, &line);
            // The loop hears of a broken service from its own next call.
            let _ = pipeline.process(&job, pass).await;
            drop(open_call);
        };
        self.run = Some(tokio::spawn(run.in_current_span()));
        Ok(())
    }

    /// Messages ahead of the copies are set aside too, since a requeue could drop them.
    async fn take_back(&mut self, mut copies: usize, among: usize) -> Result<(), Error> {
        let (pipeline, mut moves) = (self.pipeline, Vec::new());
        let names = &pipeline.queue.topology.names;
        while copies > 0 && moves.len() < among && self.can_take_back != Some(false) {
            let got = match self.work.get(&names.work).await {
                Err(error) if !error.is_transient() && error.kind() != ErrorKind::NotFound => {
                    self.can_take_back = Some(false);
                    break;
                }
                got => got?,
            };
            self.can_take_back = Some(true);
            let Some(got) = got else { break };
            copies -= usize::from(got.exchange.as_str() == names.moves);
            moves.push(pipeline.admit(got, Source::TakenBack, self.line));
        }
        pipeline.process_all(&moves).await;
        Ok(())
    }
}
