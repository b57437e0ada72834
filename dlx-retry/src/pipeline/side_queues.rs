//! Drains the suspects queue, one message at a time with nothing else running, and the forward queue.
//!
//! They are polled, not consumed: a suspect that waited in a prefetch window would be charged with
//! another message's crash.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use lapin::message::BasicGetMessage;
use lapin::options::BasicGetOptions;
use tokio::time::{Instant, sleep, timeout};

use super::{Line, Pipeline, Source};
use crate::amqp::short;
use crate::managed::{Declarer, Trouble};
use crate::{Error, ErrorKind};

/// Also the wait before the first look, in which a restarted worker clears its redeliveries.
const POLL: Duration = Duration::from_secs(1);
/// How long new work is first held back for the running handlers to finish.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
/// How long suspects may keep the worker to themselves before other work gets a turn.
const SITTING: Duration = Duration::from_secs(1);
const FORWARD_BATCH: usize = 64;

/// Takes single messages from queues, on a channel of its own.
pub(crate) struct Fetcher<'a> {
    pipeline: &'a Pipeline,
    line: &'a Arc<Line>,
    declarer: Option<Declarer>,
}

impl<'a> Fetcher<'a> {
    pub(crate) fn new(pipeline: &'a Pipeline, line: &'a Arc<Line>) -> Self {
        Self {
            pipeline,
            line,
            declarer: None,
        }
    }

    /// Gives `None` if the queue is empty, or the line has stopped.
    pub(crate) async fn get(&mut self, queue: &str) -> Result<Option<BasicGetMessage>, Error> {
        let stop = &self.line.stop;
        let Some(declarer) = stop
            .run_until_cancelled(self.declarer())
            .await
            .transpose()?
        else {
            return Ok(None);
        };
        let got = async {
            let channel = declarer.channel().await?;
            declarer
                .connection
                .request(channel.basic_get(short(queue), BasicGetOptions::default()))
                .await
        };
        let got = stop.run_until_cancelled(got).await.unwrap_or(Ok(None));
        got.map_err(|error| error.context(format!("cannot read from queue '{queue}'")))
    }

    async fn has_messages(&mut self, queue: &str) -> Result<bool, Error> {
        let stop = &self.line.stop;
        let found =
            stop.run_until_cancelled(async { self.declarer().await?.find_queue(queue).await });
        Ok(found
            .await
            .transpose()?
            .is_some_and(|found| found.message_count() > 0))
    }

    async fn declarer(&mut self) -> Result<&mut Declarer, Error> {
        let declarer = match self
            .declarer
            .take()
            .filter(|declarer| declarer.connection.is_open())
        {
            Some(declarer) => declarer,
            None => Declarer::new(self.pipeline.queue.control.connection().await?),
        };
        Ok(self.declarer.insert(declarer))
    }
}

impl Pipeline {
    /// Runs until the line stops.
    pub(crate) async fn drain_side_queues(&self, line: &Arc<Line>) {
        let trouble = Trouble::new(self.queue.name(), "the side queues can be read again");
        let mut fetcher = Fetcher::new(self, line);
        let mut patience = FIRST_PATIENCE;
        let mut next_trial = Instant::now();
        while line.stop.run_until_cancelled(sleep(POLL)).await.is_some() {
            if !self.queue.is_declared() {
                continue;
            }
            let mut drained = self.forward(&mut fetcher).await;
            if drained.is_ok() && Instant::now() >= next_trial {
                drained = self
                    .try_suspects(&mut fetcher, patience)
                    .await
                    .map(|had_turn| {
                        // One long handler must not idle the worker for as long as it runs.
                        next_trial =
                            Instant::now() + if had_turn { Duration::ZERO } else { patience };
                        patience = if had_turn {
                            FIRST_PATIENCE
                        } else {
                            patience.saturating_mul(2)
                        };
                    });
            }
            match drained {
                Ok(()) => trouble.over(),
                Err(error) if error.is_transient() => {}
                Err(error) if error.kind() == ErrorKind::NotFound => self.queue.request_repair(),
                Err(error) => trouble.report("cannot read the side queues", &error),
            }
        }
    }

    /// Gives `false` if the running handlers didn't finish in time.
    async fn try_suspects(
        &self,
        fetcher: &mut Fetcher<'_>,
        patience: Duration,
    ) -> Result<bool, Error> {
        let suspects = &self.queue.topology.names.suspects;
        if self.is_paused() || !fetcher.has_messages(suspects).await? {
            return Ok(true);
        }
        let Some(Ok(_alone)) = fetcher
            .line
            .stop
            .run_until_cancelled(timeout(patience, self.gate.write()))
            .await
        else {
            return Ok(false);
        };
        let began = Instant::now();
        while began.elapsed() < SITTING
            && let Some(got) = fetcher.get(suspects).await?
        {
            self.process(
                self.admit(got.delivery, Source::Suspects, fetcher.line),
                None,
            )
            .await?;
        }
        Ok(true)
    }

    /// Passes what the broker dead-lettered on to the user's exchange, with its original key.
    async fn forward(&self, fetcher: &mut Fetcher<'_>) -> Result<(), Error> {
        let topology = &self.queue.topology;
        if topology.queue.park_to.is_none() {
            return Ok(());
        }
        let began = Instant::now();
        while began.elapsed() < SITTING * 5 {
            let mut jobs = Vec::new();
            while jobs.len() < FORWARD_BATCH
                && let Some(got) = fetcher.get(&topology.names.forward).await?
            {
                jobs.push(self.process(
                    self.admit(got.delivery, Source::Forward, fetcher.line),
                    None,
                ));
            }
            if join_all(jobs).await.len() < FORWARD_BATCH {
                break;
            }
        }
        Ok(())
    }
}
