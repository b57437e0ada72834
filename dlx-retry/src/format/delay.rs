//! A delay of any length, as a few waits in a fixed set of holding queues.
//!
//! The message waits first in the longest queue that isn't too long, with the rest of its delay in
//! a header. The worker that gets it then holds it again, unrun, until nothing is left.

use std::time::Duration;

use super::schedule::{Holding, chosen_grid};

/// How much longer than asked the waits may be in all: this, or one part in `SLACK_PARTS`. That
/// leaves half of the promised second, or 1%, for the trips between them.
const SLACK: Duration = Duration::from_millis(250);
const SLACK_PARTS: u32 = 200;
/// A delay under this is a single wait, which is still less than a second late.
const SHORT: Duration = Duration::from_secs(1);

/// The next wait, and how much is left after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Wait {
    pub(crate) holding: Holding,
    pub(crate) rest: Duration,
}

impl Wait {
    /// The first for this delay, or `None` if that is beyond the longest holding queue.
    pub(crate) fn first_of(delay: Duration) -> Option<Self> {
        let (slack, mut whole) = (SLACK.max(delay / SLACK_PARTS), Duration::ZERO);
        loop {
            let left = delay - whole;
            let above = chosen_grid().find(|point| *point >= left)?;
            if above <= left + slack || delay < SHORT {
                return Some(Self::next_of(whole + above));
            }
            whole += point_within(left);
        }
    }

    /// The next, for the `rest` of an earlier one. It adds no slack, since the first has.
    pub(crate) fn next_of(rest: Duration) -> Self {
        let delay = point_within(rest);
        Self {
            holding: Holding { step: None, delay },
            rest: rest.saturating_sub(delay),
        }
    }

    pub(crate) fn total(self) -> Duration {
        self.holding.delay + self.rest
    }
}

impl From<Holding> for Wait {
    fn from(holding: Holding) -> Self {
        let rest = Duration::ZERO;
        Self { holding, rest }
    }
}

/// The longest holding queue's delay that is at most `length`, or else the shortest.
fn point_within(length: Duration) -> Duration {
    let longest = |shorter, point| if point <= length { point } else { shorter };
    chosen_grid().reduce(longest).unwrap_or(length)
}

#[cfg(test)]
mod tests {
    use dlx_retry_syntax::limits::MAX_DELAY;
    use proptest::prelude::*;

    use super::*;
    use crate::support::seeded;

    fn waits(delay: Duration) -> Vec<Duration> {
        let next = |wait: &Wait| (!wait.rest.is_zero()).then(|| Wait::next_of(wait.rest));
        let waits = std::iter::successors(Wait::first_of(delay), next);
        waits.map(|wait| wait.holding.delay).collect()
    }

    #[test]
    fn ten_minutes_are_three_waits_and_a_day_is_two() {
        let seconds = Duration::from_secs;
        assert_eq!(waits(seconds(600)), [560, 39, 1].map(seconds));
        assert_eq!(waits(seconds(86_400)), [82_000, 4700].map(seconds));
        assert_eq!(waits(Duration::ZERO), [Duration::from_millis(100)]);
        assert_eq!(Wait::first_of(Duration::MAX), None);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_waits_are_few_and_add_up_to_the_delay_or_little_more(
            micros in 0..=MAX_DELAY.as_micros() as u64, shift in 0..26u32
        ) {
            let delay = Duration::from_micros(micros >> shift);
            let (waits, first) = (waits(delay), Wait::first_of(delay).unwrap());
            prop_assert_eq!(waits.iter().sum::<Duration>(), first.total());
            prop_assert!(waits.len() <= 4 && first.total() >= delay);
            let latest = (delay + SLACK.max(delay / SLACK_PARTS)).max(SHORT);
            prop_assert!(first.total() <= latest);
        }
    }
}
