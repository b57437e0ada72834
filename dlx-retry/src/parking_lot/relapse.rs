//! Notices that replayed messages are being parked again. It does no I/O.
//!
//! They join the far end of the queue, out of sight, so the evidence is the queue's growth.

use std::collections::VecDeque;

/// Fewer arrivals than this may be chance.
const LEAST_PARKED: u64 = 10;
/// Only the latest replays are compared, because the first relapse comes a whole schedule late.
const WINDOW: u64 = 2000;

/// Totals since the run began.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub(super) replayed: u64,
    pub(super) parked: u64,
}

#[derive(Debug, Default)]
pub(super) struct Relapse {
    start: Tally,
    since: VecDeque<Tally>,
}

impl Relapse {
    /// Whether messages have lately been parked at least half as fast as they were replayed.
    pub(super) fn is_evident(&mut self, now: Tally) -> bool {
        if self.since.back().unwrap_or(&self.start).replayed < now.replayed {
            self.since.push_back(now);
        }
        while let Some(&next) = self.since.front()
            && now.replayed - next.replayed >= WINDOW
        {
            self.start = next;
            self.since.pop_front();
        }
        let replayed = now.replayed - self.start.replayed;
        let parked = now.parked.saturating_sub(self.start.parked);
        replayed.min(parked) >= LEAST_PARKED && parked * 2 >= replayed
    }
}
