//! A message's body: its number, and what the handler is to do with it.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::RETRIES;

/// One message in this many ends the process. Each costs several worker restarts.
const ABORT_EVERY: u32 = 2500;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Ticket {
    pub(crate) number: u32,
    pub(crate) script: Script,
    /// Set if it is sent with a delay. All the processes share one clock.
    pub(crate) due: Option<SystemTime>,
}

/// One message in twenty has one. All but the first of these take two holding queues.
pub(crate) fn delay_of(number: u32) -> Option<Duration> {
    let millis = [700, 1900, 2400, 2900][number as usize / 20 % 4];
    (number % 20 == 19).then(|| Duration::from_millis(millis))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Script {
    /// Returns an error on this many attempts, and then succeeds.
    SucceedAfter(u32),
    Fail,
    Panic,
    Abort,
}

impl Script {
    /// The attempt after which the message is handled or parked.
    pub(crate) fn last_attempt(self) -> u32 {
        match self {
            Self::SucceedAfter(failures) => failures + 1,
            Self::Fail | Self::Panic => RETRIES + 1,
            Self::Abort => 1,
        }
    }

    pub(crate) fn draw(number: u32, aborts: bool, rng: &mut fastrand::Rng) -> Self {
        match rng.u32(..100) {
            _ if aborts && number % ABORT_EVERY == 50 => Self::Abort,
            0..80 => Self::SucceedAfter(0),
            80..94 => Self::SucceedAfter(rng.u32(1..=RETRIES)),
            94..98 => Self::Fail,
            _ => Self::Panic,
        }
    }
}
