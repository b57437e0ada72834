//! Waits out an outage, holding no deliveries, and tries a few messages now and then.

use std::time::Duration;

use tokio::time::sleep;
use tracing::{info, warn};

use super::supervisor::Supervisor;
use crate::pipeline::{Fetcher, Outage, Source};
use crate::{Error, Outcome, Status};

const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(30);

impl Supervisor {
    /// Returns when the consumer should consume again, or the worker is shutting down.
    pub(super) async fn wait_out(&self, outage: &Outage) {
        let queue = &self.pipeline.queue;
        self.set(Status::Paused);
        queue.metrics.paused(true);
        warn!(
            queue = queue.name(),
            failures = outage.threshold,
            "paused: different messages failed in a row"
        );
        let mut fetcher = Fetcher::new(&self.pipeline, &self.line);
        let mut last_tried = None;
        let mut wait = FIRST_WAIT;
        while self
            .line
            .stop
            .run_until_cancelled(sleep(queue.policy.scaled(wait)))
            .await
            .is_some()
        {
            match self.probe(outage, &mut fetcher, &mut last_tried).await {
                Ok(Some(reason)) => {
                    info!(queue = queue.name(), reason, "resumed");
                    break;
                }
                Ok(None) => self.trouble.over(),
                Err(error) => self.trouble.report("cannot probe", &error),
            }
            wait = LONGEST_WAIT.min(wait * 2);
        }
        outage.resume();
        queue.metrics.paused(false);
    }

    /// Gives the reason to resume, if there is one.
    ///
    /// A message that fails goes to the back, so bad ones cannot hide the good ones behind them.
    async fn probe(
        &self,
        outage: &Outage,
        fetcher: &mut Fetcher<'_>,
        last_tried: &mut Option<u64>,
    ) -> Result<Option<&'static str>, Error> {
        for round in 0..outage.threshold {
            let Some(got) = fetcher.get(self.pipeline.queue.name()).await? else {
                return Ok(
                    (round == 0 && !self.line.stop.is_cancelled()).then_some("the queue is empty")
                );
            };
            let alone = got.message_count == 0;
            let mut job =
                self.pipeline
                    .admit(got.delivery, Source::Probe { charged: false }, &self.line);
            let fingerprint = job.message.fingerprint();
            // One message that keeps failing by itself is a bad message, and spends its retries.
            job.source = Source::Probe {
                charged: last_tried.replace(fingerprint) == Some(fingerprint) && alone,
            };
            if self.pipeline.process(job, None).await? == Outcome::Handled {
                return Ok(Some("a message succeeded"));
            }
            if alone {
                break;
            }
        }
        Ok(None)
    }
}
