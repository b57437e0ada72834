//! Moves messages from the aside queue to the work queue, as fast as they are taken from there.
//!
//! This is for whoever cannot run them straight from the aside queue: the layer, whose messages
//! all come through the user's loop, and a worker that may be standing by.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep_until};

use super::room::{Deliveries, Room};
use super::side_queues::Pace;
use super::{Fetcher, Line, Pipeline, Source};
use crate::Error;

/// Between looks while messages wait for room.
const BUSY_PAUSE: Duration = Duration::from_millis(20);
/// The longest between looks while none waits, and so how late a retry can be.
const IDLE_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct Returner<'a> {
    pipeline: &'a Pipeline,
    fetcher: Fetcher<'a>,
    room: Room,
    pace: Pace,
    /// Whether to leave the aside queue alone while it has a consumer.
    defers_to_consumers: bool,
}

impl<'a> Returner<'a> {
    pub(crate) fn new(pipeline: &'a Pipeline, line: &'a Arc<Line>) -> Self {
        Self {
            fetcher: Fetcher::new(pipeline, line),
            room: Room::default(),
            pace: Pace::new(pipeline.queue.name(), "the aside queue can be read again"),
            defers_to_consumers: false,
            pipeline,
        }
    }

    pub(crate) fn deferring_to_consumers(self) -> Self {
        Self {
            defers_to_consumers: true,
            ..self
        }
    }

    /// Returns what there is room for, and waits until it is time to do so again.
    pub(crate) async fn round(&mut self, deliveries: impl Fn() -> Deliveries) {
        let returned = self.return_some(deliveries).await;
        let next = Instant::now() + *returned.as_ref().unwrap_or(&IDLE_PAUSE);
        self.pipeline.keep_pace(&mut self.pace, returned.map(drop));
        if next.max(self.pace.next) > Instant::now() {
            let paused = sleep_until(next.max(self.pace.next));
            self.fetcher.line.stop.run_until_cancelled(paused).await;
        }
    }

    /// Gives the pause before the next round.
    async fn return_some(
        &mut self,
        deliveries: impl Fn() -> Deliveries,
    ) -> Result<Duration, Error> {
        let pipeline = self.pipeline;
        let topology = &pipeline.queue.topology;
        let aside = self.fetcher.counts(&topology.names.aside).await?;
        if aside.ready == 0 || (self.defers_to_consumers && aside.consumers > 0) {
            self.room.nothing_waits(deliveries());
            let shortest = topology.schedule.steps().map(|step| step.delay).min();
            return Ok((shortest.unwrap_or_default() / 20).clamp(BUSY_PAUSE, IDLE_PAUSE));
        }
        let work = self.fetcher.counts(&topology.names.work).await?;
        if work.consumers == 0 {
            return Ok(IDLE_PAUSE);
        }
        let before = deliveries();
        let allowance = self.room.allowance(work.ready, before, Instant::now());
        let mut moves = Vec::new();
        while moves.len() < allowance.min(aside.ready as usize)
            && let Some(got) = self.fetcher.get(&topology.names.aside).await?
        {
            let job = pipeline.admit(got, Source::Returning, self.fetcher.line);
            moves.push(pipeline.process(job, None));
        }
        if moves.is_empty() {
            return Ok(BUSY_PAUSE);
        }
        let sent = join_all(moves).await.len();
        self.room.sent(sent, before, Instant::now());
        Ok(Duration::ZERO)
    }
}
