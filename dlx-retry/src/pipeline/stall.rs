//! Notices that a consumer can run nothing, and says so in its health, the log and the metrics.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{Fetcher, Line, Pipeline};
use crate::Error;
use crate::health::HealthSender;
use crate::progress::Standstill;

/// A standstill must last from one look to the next.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

impl Pipeline {
    /// Runs until the line stops. The layer doesn't know its `prefetch`.
    pub(crate) async fn watch_for_stalls(
        &self,
        line: &Arc<Line>,
        prefetch: Option<usize>,
        health: &HealthSender,
    ) {
        let mut fetcher = Fetcher::new(self, line);
        let (mut arrived_before, mut reported) = (None, None);
        while (line.stop.run_until_cancelled(sleep(LOOK_INTERVAL)).await).is_some() {
            let standstill = self.progress.standstill();
            let arrived = standstill.as_ref().map(|standstill| standstill.arrived);
            let lasting = std::mem::replace(&mut arrived_before, arrived) == arrived;
            let mut cause = self.gate.barrier.cause();
            if cause.is_none()
                && let Some(standstill) = standstill.filter(|_| lasting)
                && self
                    .holds_up_work(&standstill, prefetch, &mut fetcher)
                    .await
            {
                // Now we know how many stuck deliveries are too many.
                self.stuck_limit
                    .fetch_min(standstill.stuck / 2, Ordering::Relaxed);
                cause = Some(standstill.cause);
            }
            if cause != reported {
                self.report_stall(cause.as_ref(), reported.is_some());
                health.set_stall(self.queue.name(), cause.clone());
                reported = cause;
            }
        }
        if reported.is_some() {
            self.queue.metrics.stalled(false);
            health.set_stall(self.queue.name(), None);
        }
    }

    /// A few stuck deliveries beside an empty queue keep nothing from running.
    async fn holds_up_work(
        &self,
        standstill: &Standstill,
        prefetch: Option<usize>,
        fetcher: &mut Fetcher<'_>,
    ) -> bool {
        if standstill.queued > 0 || prefetch.is_some_and(|window| standstill.stuck >= window) {
            return true;
        }
        if self.is_paused() {
            return false;
        }
        let names = &self.queue.topology.names;
        let aside = self.queue.has_aside_queue().then_some(&names.aside);
        for queue in [&names.work].into_iter().chain(aside) {
            // A broker that doesn't answer is not delivering either.
            let depth = timeout(LOOK_INTERVAL * 5, fetcher.depth(queue)).await;
            if !matches!(depth, Ok(Ok(0))) {
                return true;
            }
        }
        false
    }

    fn report_stall(&self, cause: Option<&Error>, was_stalled: bool) {
        let queue = self.queue.name();
        self.queue.metrics.stalled(cause.is_some());
        match cause {
            Some(_) if was_stalled => {}
            Some(cause) => warn!(
                queue,
                cause = cause.message(),
                "stalled: no message can run"
            ),
            None => info!(queue, "no longer stalled"),
        }
    }
}
