//! Waits out an outage, and tries a few messages now and then.
//!
//! The broker deletes an auto-delete queue when its last consumer leaves, and an expiring one soon
//! after. We cannot see whether a queue is either. So a paused consumer stays subscribed, with a
//! prefetch of one, and the delivery that it holds is its next try.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use lapin::message::Delivery;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{Instrument, info, warn};

use super::subscription::Subscription;
use super::supervisor::Supervisor;
use crate::amqp::pause_after;
use crate::pipeline::{Fetcher, Outage};
use crate::{Error, Outcome, Status};

const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// How long a try waits for its delivery.
const DELIVERY_WAIT: Duration = Duration::from_secs(1);

/// What became of one delivery during a pause.
enum Tried {
    Succeeded,
    Failed,
    /// It was moved without being run, which says nothing about the outage.
    NotRun,
    /// Its move may wait for an alarm that only our consuming can clear, so we go on without it.
    Stuck,
}

impl Supervisor {
    /// Returns when the consumer should consume again, or the worker is shutting down. `narrow` is
    /// the subscription for the pause, which the caller ends once it has another.
    pub(super) async fn wait_out(&self, outage: &Outage, narrow: &mut Option<Subscription>) {
        let queue = &self.pipeline.queue;
        self.set(Status::Paused);
        queue.metrics.paused(true);
        warn!(
            queue = queue.name(),
            failures = outage.threshold,
            "paused: different messages failed in a row"
        );
        let probing = self.probe_until_over(outage, narrow);
        match self.line.stop.run_until_cancelled(probing).await {
            Some(Ok(reason)) => info!(queue = queue.name(), reason, "resumed"),
            Some(Err(error)) => info!(
                queue = queue.name(),
                error = error.message(),
                "resumed, to probe by consuming"
            ),
            None => {}
        }
        outage.resume();
        queue.metrics.paused(false);
    }

    pub(super) async fn subscribe_narrowly(&self) -> Result<Subscription, Error> {
        let connection = self.pipeline.queue.control.connection().await?;
        Subscription::open(connection, self.queue_name(), 1).await
    }

    /// Cancels the subscription, and treats what it still holds like any other delivery.
    pub(super) async fn end(&self, mut narrow: Subscription) {
        for delivery in narrow.cancel(&self.line.give_up).await {
            let pipeline = self.pipeline.clone();
            let (job, pass) = self.admit(delivery, &self.line);
            let channel = narrow.channel.clone();
            let processed = async move {
                drop(pipeline.process(&job, pass).await);
                // The last handle closes the channel.
                drop(channel);
            };
            self.jobs.spawn(processed.in_current_span());
        }
    }

    /// Gives the reason to resume.
    async fn probe_until_over(
        &self,
        outage: &Outage,
        narrow: &mut Option<Subscription>,
    ) -> Result<&'static str, Error> {
        let policy = &self.pipeline.queue.policy;
        let mut fetcher = Fetcher::new(&self.pipeline, &self.line);
        let (mut last_tried, mut wait, mut failures) = (None, FIRST_WAIT, 0);
        let mut next_try = Instant::now() + policy.scaled(wait);
        loop {
            let round = async {
                let subscription = match narrow {
                    Some(subscription) => subscription,
                    None => narrow.insert(self.subscribe_narrowly().await?),
                };
                tokio::select! {
                    () = sleep_until(next_try) => {}
                    error = subscription.connection.lost() => return Err(error),
                }
                self.probe(outage, subscription, &mut fetcher, &mut last_tried)
                    .await
            };
            match round.await {
                Ok(Some(reason)) => return Ok(reason),
                Ok(None) => {
                    self.trouble.over();
                    (wait, failures) = (LONGEST_WAIT.min(wait * 2), 0);
                    next_try = Instant::now() + policy.scaled(wait);
                }
                Err(error) if error.is_transient() => {
                    self.trouble.report("cannot probe", &error);
                    if let Some(broken) = narrow.take() {
                        self.end(broken).await;
                    }
                    sleep(pause_after(failures)).await;
                    // What it held now has a delivery count, which only a try clears.
                    (next_try, failures) = (Instant::now(), failures + 1);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Gives the reason to resume, if there is one.
    ///
    /// A message that fails goes to the back, so bad ones cannot hide the good ones behind them.
    async fn probe(
        &self,
        outage: &Outage,
        subscription: &mut Subscription,
        fetcher: &mut Fetcher<'_>,
        last_tried: &mut Option<u64>,
    ) -> Result<Option<&'static str>, Error> {
        let behind = fetcher.depth(self.queue_name()).await? as usize;
        let mut tries_left = outage.threshold.min(behind + 1);
        while tries_left > 0 {
            let Ok(next) = timeout(DELIVERY_WAIT, subscription.deliveries.next()).await else {
                return Ok(Some(match behind {
                    0 => "the queue is empty",
                    _ => "another worker has the messages",
                }));
            };
            let delivery = subscription.delivered(next).await?;
            match self
                .try_one(delivery, subscription, behind == 0, last_tried)
                .await
            {
                Tried::Succeeded => return Ok(Some("a message succeeded")),
                Tried::Failed => tries_left -= 1,
                Tried::NotRun => {}
                Tried::Stuck => {
                    let wider = self.subscribe_narrowly().await?;
                    self.end(std::mem::replace(subscription, wider)).await;
                    break;
                }
            }
        }
        Ok(None)
    }

    async fn try_one(
        &self,
        delivery: Delivery,
        subscription: &Subscription,
        alone: bool,
        last_tried: &mut Option<u64>,
    ) -> Tried {
        let pipeline = Arc::clone(&self.pipeline);
        // It needs a slot, since handlers from before the pause may still be running.
        let (mut job, pass) = self.admit(delivery, &self.line);
        let fingerprint = job.message.fingerprint();
        // One message that keeps failing by itself is a bad message, and spends its retries.
        job.charged_probe = Some(alone && *last_tried == Some(fingerprint));
        let job = Arc::new(job);

        // Every stuck move wakes this again and again, so only the job itself can say if it is one.
        let move_waits = async {
            while !job.waits_for_its_move() {
                self.pipeline.move_waits.notified().await;
            }
        };
        let (channel, running) = (subscription.channel.clone(), job.clone());
        let processed = async move { (pipeline.process(&running, pass).await, channel).0 };
        let tried = tokio::select! {
            outcome = self.jobs.spawn(processed.in_current_span()) => match outcome {
                Ok(Ok(Outcome::Handled)) => Tried::Succeeded,
                Ok(Ok(_)) if !job.has_run() => Tried::NotRun,
                _ => Tried::Failed,
            },
            () = move_waits => Tried::Stuck,
        };
        if job.has_run() {
            *last_tried = Some(fingerprint);
        }
        tried
    }
}
