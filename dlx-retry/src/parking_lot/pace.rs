//! When each message of a throttled run is due. It reads no clock.

use std::time::Duration;

use tokio::time::Instant;

use super::reader::MAX_PAGE;

/// How much lost time is made up for. More would be a burst after every pause.
const CATCH_UP: Duration = Duration::from_millis(50);
/// How long a batch lasts. Between batches, a run takes stock.
const BATCH: Duration = Duration::from_millis(500);

pub(super) struct Pace {
    interval: Duration,
    next: Option<Instant>,
}

impl Pace {
    /// An interval of zero is no throttle.
    pub(super) fn new(interval: Duration) -> Self {
        Self {
            interval,
            next: None,
        }
    }

    pub(super) fn batch_size(&self) -> usize {
        let fitting = BATCH.as_nanos().checked_div(self.interval.as_nanos());
        fitting.map_or(MAX_PAGE, |size| size.clamp(1, MAX_PAGE as u128) as usize)
    }

    /// When the next message may go, unless that is now.
    pub(super) fn due(&mut self, now: Instant) -> Option<Instant> {
        let earliest = now.checked_sub(CATCH_UP).unwrap_or(now);
        let due = self.next.map_or(now, |next| next.max(earliest));
        self.next = Some(due + self.interval);
        (due > now).then_some(due)
    }
}
