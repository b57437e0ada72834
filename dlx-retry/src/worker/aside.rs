//! A worker's second subscription, to the aside queue.
//!
//! A work queue may have a single active consumer, and AMQP doesn't tell the others that they stand
//! by. So a worker reads the aside queue only once the work queue has delivered to it. Until then,
//! if nobody reads it, it moves a waiting message to the work queue, which delivers that to a worker
//! that is active.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::watch;
use tokio::time::sleep;

use super::supervisor::{START_PATIENCE, Supervisor};
use crate::lock;
use crate::pipeline::{Calls, Hold, Pipeline, Returner};

/// What a consumer's two subscriptions share.
#[derive(Default)]
pub(super) struct Activity {
    /// Whether the present subscription to the work queue has had a delivery.
    is_active: watch::Sender<bool>,
    has_been_active: AtomicBool,
    /// Keeps handlers from crashing before the aside queue's redeliveries have been seen.
    starting: Mutex<Option<Hold>>,
}

impl Activity {
    pub(super) fn work_queue_delivered(&self, pipeline: &Pipeline) {
        if !self.has_been_active.swap(true, Ordering::Relaxed) && pipeline.queue.has_aside_queue() {
            *lock(&self.starting) = Some(pipeline.gate.barrier.hold());
        }
        self.set(true);
    }

    pub(super) fn work_queue_lost(&self) {
        self.set(false);
    }

    pub(super) fn aside_queue_started(&self) {
        lock(&self.starting).take();
    }

    pub(super) async fn until_active(&self, active: bool) {
        // The sender is in `self`, so it cannot close.
        let _ = (self.is_active.subscribe().wait_for(|is| *is == active)).await;
    }

    fn set(&self, active: bool) {
        self.is_active
            .send_if_modified(|is| std::mem::replace(is, active) != active);
    }
}

impl Supervisor {
    /// Runs until the worker shuts down.
    pub(super) async fn consume_aside_queue(&self) {
        let found = self.pipeline.queue.aside_queue_found();
        if (self.line.shutdown.run_until_cancelled(found).await).is_none() {
            return;
        }
        let second = self.for_aside_queue();
        let slow_start = async {
            self.activity.until_active(true).await;
            sleep(START_PATIENCE).await;
            self.activity.aside_queue_started();
            std::future::pending().await
        };
        tokio::select! {
            // It fails only at start-up, which is over.
            _ = async { tokio::join!(Box::pin(second.consume()), self.return_while_inactive()) } => {}
            () = slow_start => {}
        }
    }

    async fn return_while_inactive(&self) {
        let none = Calls::default();
        let mut returner =
            Returner::new(&self.pipeline, &self.line, &none).deferring_to_consumers();
        let inactive = || self.activity.until_active(false);
        while (self.line.stop.run_until_cancelled(inactive()).await).is_some() {
            Box::pin(returner.round()).await;
        }
    }
}
