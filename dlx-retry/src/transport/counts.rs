//! What a quorum queue's counts do and don't show. One that is slow to answer is reported as empty
//! and unused.

use std::time::Duration;

use crate::model::{Counts, Error};
use crate::support::now;

/// How long the broker waits for the queue.
pub(crate) const BROKERS_PATIENCE: Duration = Duration::from_millis(250);
/// Past this many acks in flight to a quorum queue, the broker's channel keeps the rest to send
/// later, and drops them if it is closed first.
pub(crate) const BROKERS_ACK_WINDOW: u16 = 32;
/// How long a shutdown waits for a quorum queue's count of consumers to show the last acks.
pub(crate) const ACKS_PATIENCE: Duration = Duration::from_secs(10);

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
