//! Waits out an outage, and has a few messages tried now and then.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::calls::Calls;
use super::driver::Driver;
use super::health::HealthSender;
use crate::engine::{Engine, OutageSettings};
use crate::support::now;
use crate::transport::pause_after;

/// How long a round waits for its next delivery.
const DELIVERY_WAIT: Duration = Duration::from_secs(1);

/// Runs until the service stops.
pub(super) async fn pause_in_outages(
    driver: Arc<Driver>,
    settings: OutageSettings,
    health: HealthSender,
) {
    let (queue, stop) = (driver.queue.name(), &driver.stop);
    let show = |paused| {
        health.set_paused(queue, paused);
        driver.queue.metrics.paused(paused);
    };
    let paused = || driver.engine.until(Engine::is_paused);
    while stop.run_until_cancelled(paused()).await.is_some() {
        show(true);
        let failures = settings.threshold;
        warn!(
            queue,
            failures, "paused: different messages failed in a row"
        );
        let reason = stop
            .run_until_cancelled(try_until_over(&driver, settings))
            .await;
        show(false);
        if let Some(reason) = reason {
            info!(queue, reason, "resumed");
        }
    }
}

/// Gives the reason to resume.
async fn try_until_over(driver: &Driver, settings: OutageSettings) -> &'static str {
    let wait = |engine: &Engine| Some(engine.outage.as_ref()?.wait_before_round());
    while driver.is_paused() {
        sleep(driver.engine.read(wait).unwrap_or_default()).await;
        let ready = backlog(driver).await.unwrap_or(settings.threshold);
        // A loop that awaits each call shows us one delivery of its prefetch at a time.
        let hides = driver.calls.as_ref().is_some_and(Calls::run_one_at_a_time);
        let hides = hides && !driver.queue.has_aside_queue();
        let unseen = usize::from(hides) * (driver.settings.prefetch() - 1);
        (driver.engine).update(|engine| engine.begin_round(ready, unseen, now()));
        if !round_has_deliveries(driver).await {
            driver.engine.update(Engine::resume);
            driver.engine.announce();
            return match ready {
                0 => "the queue is empty",
                _ => "no message came to be tried, so it tries by consuming",
            };
        }
    }
    "a message succeeded"
}

/// How many messages wait in the broker, or `None` if it refuses to say.
async fn backlog(driver: &Driver) -> Option<usize> {
    let (queue, names) = (&driver.queue, &driver.queue.topology.names);
    let name = if queue.has_aside_queue() {
        &names.aside
    } else {
        &names.work
    };
    let mut failures = 0;
    loop {
        match queue.counts(name).await {
            // Whoever consumes reports an unreachable broker.
            Err(error) if error.is_transient() => sleep(pause_after(failures)).await,
            counted => return counted.ok().map(|counts| counts.ready as usize),
        }
        failures += 1;
    }
}

/// Waits for the round to end. Gives `false` if the deliveries do first, as when another worker has
/// the messages, or a stuck move takes up the prefetch.
async fn round_has_deliveries(driver: &Driver) -> bool {
    let engine = &driver.engine;
    let round = |engine: &Engine| engine.outage.as_ref()?.round_progress();
    let progress = |engine: &Engine| (round(engine), engine.progress.arrived);
    while let before @ (Some((_, wants_one)), _) = engine.read(progress) {
        let changed = engine.until(|engine| round(engine) != before.0);
        let _ = timeout(DELIVERY_WAIT, changed).await;
        if wants_one && engine.read(|it| progress(it) == before && it.scheduler.waiting() == 0) {
            return false;
        }
    }
    true
}
