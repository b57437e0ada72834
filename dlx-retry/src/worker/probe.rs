//! Waits out an outage, holding no deliveries, and tries a few messages now and then.

use std::time::Duration;

use tokio::time::sleep;
use tracing::{Instrument, info, warn};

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
                Err(error) if error.is_transient() => self.trouble.report("cannot probe", &error),
                Err(error) => {
                    info!(
                        queue = queue.name(),
                        error = error.message(),
                        "resumed, to probe by consuming"
                    );
                    break;
                }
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
        let queue = self.pipeline.queue.name();
        let depth = fetcher.depth(queue).await? as usize;
        if depth == 0 {
            return Ok((!self.line.stop.is_cancelled()).then_some("the queue is empty"));
        }
        for _ in 0..depth.min(outage.threshold) {
            let Some(delivery) = fetcher.consume_one(queue).await? else {
                return Ok(
                    (!self.line.stop.is_cancelled()).then_some("another worker has the messages")
                );
            };
            let mut job =
                self.pipeline
                    .admit(delivery, Source::Probe { charged: false }, &self.line);
            let fingerprint = job.message.fingerprint();
            // One message that keeps failing by itself is a bad message, and spends its retries.
            let charged = last_tried.replace(fingerprint) == Some(fingerprint) && depth == 1;
            job.source = Source::Probe { charged };

            // Its move may wait for an alarm that only our consuming can clear, so we go on without it.
            let move_waits = self.pipeline.move_waits.notified();
            let pipeline = self.pipeline.clone();
            let tried = self
                .jobs
                .spawn(async move { pipeline.process(job, None).await }.in_current_span());
            tokio::select! {
                outcome = tried => if matches!(outcome, Ok(Ok(Outcome::Handled))) {
                    return Ok(Some("a message succeeded"));
                },
                () = move_waits => break,
            }
        }
        Ok(None)
    }
}
