//! Notices that a consumer can run nothing, and says so in its health, the log and the metrics.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::driver::Driver;
use super::health::HealthSender;
use crate::engine::{Engine, Standstill};
use crate::model::Counts;

/// A standstill must last from one look to the next.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// Runs until the service stops.
pub(super) async fn watch_for_stalls(driver: Arc<Driver>, health: HealthSender) {
    let (queue, metrics) = (driver.queue.name(), &driver.queue.metrics);
    let (mut arrived_before, mut reported) = (None, None);
    let watch = async {
        loop {
            sleep(LOOK_INTERVAL).await;
            let standstill = driver.engine.read(Engine::standstill);
            let arrived = standstill.as_ref().map(|standstill| standstill.arrived);
            let lasting = std::mem::replace(&mut arrived_before, arrived) == arrived;
            let mut cause = (driver.queue.group.barriers().iter()).find_map(|it| it.cause());
            cause = cause.or_else(|| driver.engine.read(|it| it.order.as_ref()?.why_full()));
            cause = cause.or_else(|| driver.ordering.as_ref()?.why_stalled());
            if cause.is_none()
                && let Some(standstill) = standstill.filter(|_| lasting)
                && Box::pin(holds_up_work(&driver, &standstill)).await
            {
                (driver.engine).update(|engine| engine.prefetch_is_at_most(standstill.stuck));
                cause = Some(standstill.cause);
            }
            match (&reported, &cause) {
                _ if reported == cause => continue,
                (None, Some(cause)) => {
                    warn!(
                        queue,
                        cause = cause.message(),
                        "stalled: no message can run"
                    );
                }
                (Some(_), None) => info!(queue, "no longer stalled"),
                _ => {}
            }
            metrics.stalled(cause.is_some());
            health.set_stall(queue, cause.clone());
            reported = cause;
        }
    };
    driver.stop.run_until_cancelled(watch).await;
    if reported.is_some() {
        metrics.stalled(false);
        health.set_stall(queue, None);
    }
}

/// A few stuck deliveries beside an empty queue keep nothing from running.
async fn holds_up_work(driver: &Driver, standstill: &Standstill) -> bool {
    if driver.is_paused() {
        return false;
    }
    // The user's loop may have any prefetch.
    let fill_the_prefetch =
        driver.calls.is_none() && standstill.stuck >= driver.settings.prefetch();
    if standstill.waiting > 0 || fill_the_prefetch {
        return true;
    }
    let (queue, names) = (&driver.queue, &driver.queue.topology.names);
    let aside = queue.has_aside_queue().then_some(&names.aside);
    for name in [&names.work].into_iter().chain(aside) {
        // A broker that doesn't answer is not delivering either.
        let counted = timeout(LOOK_INTERVAL * 5, queue.counts(name)).await;
        if !matches!(counted, Ok(Ok(Counts { ready: 0, .. }))) {
            return true;
        }
    }
    false
}
