//! Drains the suspects queue, one message at a time with nothing else running, and the forward queue.
//!
//! They are polled, not consumed: a suspect that waited in a prefetch window would be charged with
//! another message's crash.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::{Fetcher, Line, Pass, Pipeline, Source};
use crate::managed::Trouble;
use crate::{Error, ErrorKind};

/// Also the wait before the first look, in which a restarted worker clears its redeliveries.
const POLL: Duration = Duration::from_secs(1);
/// How long new work is first held back for the running handlers to finish.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
/// How long forwarding may go on before suspects get a turn.
const FORWARD_TURN: Duration = Duration::from_secs(5);
const FORWARD_BATCH: usize = 64;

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
                    .map(|emptied| {
                        // One long handler must not idle the worker for as long as it runs.
                        (next_trial, patience) = match emptied {
                            true => (Instant::now(), FIRST_PATIENCE),
                            false => (Instant::now() + patience, patience * 2),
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
        // The gate is fair, so other work gets a turn between one suspect and the next.
        while !self.is_paused() && fetcher.depth(suspects).await? > 0 {
            let waiting = timeout(patience, self.gate.clone().write_owned());
            let Some(Ok(alone)) = fetcher.line.stop.run_until_cancelled(waiting).await else {
                return Ok(false);
            };
            let Some(got) = fetcher.get(suspects).await? else {
                break;
            };
            let job = self.admit(got, Source::Suspects, fetcher.line);
            self.process(job, Some(Pass::Alone(alone))).await?;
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
        while began.elapsed() < FORWARD_TURN {
            let mut jobs = Vec::new();
            while jobs.len() < FORWARD_BATCH
                && let Some(got) = fetcher.get(&topology.names.forward).await?
            {
                jobs.push(self.process(self.admit(got, Source::Forward, fetcher.line), None));
            }
            if join_all(jobs).await.len() < FORWARD_BATCH {
                break;
            }
        }
        Ok(())
    }
}
