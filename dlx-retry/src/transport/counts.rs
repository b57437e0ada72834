//! A quorum queue that is slow to answer is reported as empty and unused.

use std::time::Duration;

use crate::model::{Counts, Error};
use crate::support::now;

/// How long the broker waits for the queue.
pub(crate) const BROKERS_PATIENCE: Duration = Duration::from_millis(250);

/// Asks until the queue itself answers, or this many times: over a slow link every answer looks late.
pub(crate) async fn true_counts<F>(mut tries: u32, ask: impl Fn() -> F) -> Result<Counts, Error>
where
    F: Future<Output = Result<Counts, Error>>,
{
    loop {
        let asked = now();
        let found = ask().await?;
        tries = tries.saturating_sub(1);
        if tries == 0 || found != Counts::default() || now() - asked < BROKERS_PATIENCE {
            return Ok(found);
        }
    }
}
