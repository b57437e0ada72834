//! What a queue is for, read from its name.

use std::fmt;
use std::time::Duration;

use dlx_retry_syntax::{format_duration, parse_duration};

/// What a queue does for its work queue. Roles sort in the order that a message meets them.
///
/// ```
/// use dlx_retry::Role;
///
/// assert_eq!(Role::of("orders", "orders.parked"), Some(Role::ParkingLot));
/// assert_eq!(Role::of("orders", "orders.eu"), None);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Role {
    /// The work queue itself.
    Work,
    /// The holding queue for a step of the schedule, counted from 1, and its delay.
    Step(usize, Duration),
    /// The holding queue for a chosen or jittered delay.
    Wait(Duration),
    /// Retries that are due, and whatever else a worker has put back, where the work queue is
    /// someone else's and might drop them.
    Aside,
    /// With [`ordered_by`](crate::Consumer::ordered_by): the messages that wait for a retry, or
    /// behind one. The active worker holds them all unacked.
    Ordered,
    /// Messages that may have ended a process, and will each run alone.
    Suspects,
    /// Dead letters on their way to the exchange given to [`park_to`](crate::Queue::park_to).
    Forward,
    /// The parking lot.
    ParkingLot,
}

impl Role {
    /// The role of the queue `name` beside the work queue `work`, if it has one.
    pub fn of(work: &str, name: &str) -> Option<Self> {
        let delay = |text| {
            let delay = parse_duration(text).ok();
            delay.filter(|delay| format_duration(*delay) == text)
        };
        Some(
            match name.strip_prefix(work)?.split('.').collect::<Vec<_>>()[..] {
                [""] => Self::Work,
                ["", "retry", step, text] | ["", "retry", step, text, "aside"] => {
                    Self::Step(step.parse().ok()?, delay(text)?)
                }
                ["", "wait", "aside"] => Self::Aside,
                ["", "wait", "ordered"] => Self::Ordered,
                ["", "wait", text] | ["", "wait", text, "aside"] => Self::Wait(delay(text)?),
                ["", "suspects"] => Self::Suspects,
                ["", "forward"] => Self::Forward,
                ["", "parked"] => Self::ParkingLot,
                _ => return None,
            },
        )
    }

    /// How long a holding queue keeps each message.
    pub fn delay(self) -> Option<Duration> {
        match self {
            Self::Step(_, delay) | Self::Wait(delay) => Some(delay),
            _ => None,
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Work => "work queue",
            Self::Step(..) | Self::Wait(_) => "holding queue",
            Self::Aside => "aside queue",
            Self::Ordered => "ordered queue",
            Self::Suspects => "suspects",
            Self::Forward => "forward",
            Self::ParkingLot => "parking lot",
        })
    }
}
