//! What became of a delivery.

use std::time::Duration;

use crate::model::Reason;

/// What became of a delivery. It is settled by the time that you see this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The handler succeeded, and it was acked.
    Handled,
    /// It waits this long for its retry.
    Retrying(Duration),
    /// It waits this long, at no cost in retries.
    Postponed(Duration),
    /// It was parked.
    Parked(Reason),
    /// The handler dropped it on purpose.
    Discarded,
    /// It went back to the broker to be run again, or for the rest of its delay, at no cost in retries.
    Requeued,
    /// Its channel closed first, so the broker will deliver it again.
    Abandoned,
}
