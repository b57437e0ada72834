//! Which holding queue a retry waits in.

use std::hash::Hasher;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::delay::Wait;
use crate::model::Policy;

/// A holding queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Holding {
    /// Its place on the ladder, from 1. `None` for a delay on the grid.
    pub(crate) step: Option<usize>,
    pub(crate) delay: Duration,
}

const STEP_KEY: &str = "dlx-retry.step.";

/// The E24 preferred numbers. Every second one is E12, whose neighbours are at most 25% apart.
const DECADE: [u64; 24] = [
    10, 11, 12, 13, 15, 16, 18, 20, 22, 24, 27, 30, 33, 36, 39, 43, 47, 51, 56, 62, 68, 75, 82, 91,
];
/// The first point of the grid above the longest delay. It still fits a 32-bit timer.
const GRID_END: Duration = Duration::from_millis(2_700_000_000);

fn fine_grid() -> impl Iterator<Item = Duration> {
    (0..9)
        .flat_map(|power| DECADE.map(|point| Duration::from_millis(point * 10u64.pow(power))))
        .take_while(|delay| *delay <= GRID_END)
}

/// The delays of the holding queues that a chosen delay is made up of.
pub(crate) fn chosen_grid() -> impl Iterator<Item = Duration> {
    let seconds = fine_grid().step_by(2).filter(|delay| delay.as_secs() >= 1);
    [100, 220, 470]
        .map(Duration::from_millis)
        .into_iter()
        .chain(seconds)
}

/// The steps of the ladder.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    /// For each step, its own holding queue and then those that jitter may pick instead.
    steps: Vec<Vec<Holding>>,
    /// The delays that nacks lead to. They differ from the steps only for a route of a router.
    ladder: Vec<Duration>,
}

impl Schedule {
    /// The policy must have passed its check, so that there is at least one delay.
    pub(crate) fn new(policy: &Policy) -> Self {
        // With no retries one step remains, for the nacks of workers that still have some.
        let used = policy.retry_limit().max(1) as usize;
        let delays = policy.backoff.delays().iter().take(used);
        let steps = delays.zip(1..).map(|(delay, step)| {
            // A queue's TTL is in whole milliseconds, and a retry must not be early.
            let delay = Duration::from_millis(delay.as_nanos().div_ceil(1_000_000) as u64);
            let mut choices = vec![Holding {
                step: Some(step),
                delay,
            }];
            if policy.jitter > 0.0 {
                let longest = delay.mul_f64(1.0 + policy.jitter);
                // The first point counts in any case, or a small jitter would be none.
                let later = fine_grid().filter(|point| *point > delay).enumerate();
                let within = later.take_while(|(index, point)| *index == 0 || *point <= longest);
                choices.extend(within.map(|(_, delay)| Holding { step: None, delay }));
            }
            choices
        });
        let steps = Vec::from_iter(steps);
        Self {
            ladder: steps.iter().map(|choices| choices[0].delay).collect(),
            steps,
        }
    }

    /// The schedule of another policy on the same queue. Where its step is not the ladder's, it
    /// has a holding queue of exactly that delay, which only a move reaches.
    pub(crate) fn of_route(&self, policy: &Policy) -> Self {
        let mut steps = Self::new(policy).steps;
        for (index, choices) in steps.iter_mut().enumerate() {
            let own = &mut choices[0];
            let on_ladder = index.min(self.ladder.len() - 1);
            own.step = (self.ladder[on_ladder] == own.delay).then_some(on_ladder + 1);
        }
        let ladder = self.ladder.clone();
        Self { steps, ladder }
    }

    pub(crate) fn ladder(&self) -> &[Duration] {
        &self.ladder
    }

    pub(crate) fn steps(&self) -> impl ExactSizeIterator<Item = Holding> {
        self.steps.iter().map(|choices| choices[0])
    }

    /// The steps, and every delay that jitter can give.
    pub(crate) fn holdings(&self) -> impl Iterator<Item = Holding> {
        self.steps.iter().flatten().copied()
    }

    /// Where retry number `retry`, from 1, waits. `roll` is any random number.
    pub(crate) fn holding(&self, retry: u32, roll: usize) -> Holding {
        let choices = &self.steps[(retry as usize).clamp(1, self.steps.len()) - 1];
        choices[roll % choices.len()]
    }

    /// How a delay that the handler chose begins, unless it is too long.
    pub(crate) fn wait_for(&self, delay: Duration) -> Option<Wait> {
        let on_grid = Wait::first_of(delay)?;
        let step = self.step_within(delay..=on_grid.total());
        Some(step.map_or(on_grid, Wait::from))
    }

    /// One holding queue for a delay that needn't be exact.
    pub(crate) fn holding_for(&self, delay: Duration) -> Option<Holding> {
        let point = chosen_grid().find(|point| *point >= delay)?;
        Some(self.step_within(delay..=point).unwrap_or(Holding {
            step: None,
            delay: point,
        }))
    }

    /// Its queue exists already, and a nack may reach it.
    fn step_within(&self, delays: RangeInclusive<Duration>) -> Option<Holding> {
        let steps = self.steps().filter(|step| delays.contains(&step.delay));
        steps.min_by_key(|step| step.delay)
    }

    /// The step to which the broker routes a nacked message with this key.
    pub(crate) fn step_reached_by(&self, routing_key: &str) -> usize {
        let last = self.ladder.len();
        let step = routing_key
            .strip_prefix(STEP_KEY)
            .and_then(|step| step.parse().ok());
        match step {
            Some(step @ 1..) if step <= last + 1 && step_key(step) == routing_key => step.min(last),
            _ => 1,
        }
    }

    /// Names the schedule on the broker, so the hash and its input may never change.
    pub(crate) fn fingerprint(&self) -> String {
        let mut hasher = fnv::FnvHasher::default();
        for step in self.steps() {
            hasher.write(format!("{},", step.delay.as_millis()).as_bytes());
        }
        let hash = hasher.finish();
        format!("{:08x}", (hash >> 32) as u32 ^ hash as u32)
    }
}

pub(crate) fn step_key(step: usize) -> String {
    format!("{STEP_KEY}{step}")
}

#[cfg(test)]
mod tests {
    use dlx_retry_syntax::limits::MAX_DELAY;
    use proptest::prelude::*;

    use super::*;
    use crate::model::Backoff;
    use crate::support::seeded;

    #[test]
    fn a_key_leads_to_its_step_and_any_other_to_the_first() {
        let schedule = Schedule::new(&Policy::default());
        let reached = ["2", "3", "4", "5", "0", "02", "+2", ""]
            .map(|step| schedule.step_reached_by(&format!("dlx-retry.step.{step}")));
        assert_eq!(reached, [2, 3, 3, 1, 1, 1, 1, 1]);
    }

    #[test]
    fn chosen_delays_need_at_most_81_queues() {
        assert_eq!(chosen_grid().count(), 81);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_single_holding_queue_is_never_early_and_at_most_a_quarter_late(
            millis in 0..=MAX_DELAY.as_millis() as u64, shift in 0..24u32
        ) {
            let asked = Duration::from_millis(millis >> shift);
            let given = Schedule::new(&Policy::default()).holding_for(asked).unwrap().delay;
            prop_assert!(given >= asked);
            prop_assert!(given <= (asked * 5 / 4).max(Duration::from_secs(1)));
        }

        #[test]
        fn jitter_spreads_a_delay_within_its_share(
            millis in 1_000..=MAX_DELAY.as_millis() as u64, shift in 0..20u32, share in 0.25..=1.0
        ) {
            let delay = Duration::from_millis((millis >> shift).max(1_000));
            let policy = Policy::default().backoff(Backoff::new([delay])).jitter(share);
            let delays: Vec<_> = Schedule::new(&policy).holdings().map(|holding| holding.delay).collect();
            prop_assert!((2..=10).contains(&delays.len()));
            prop_assert!(delays.iter().all(|given| (delay..=delay.mul_f64(1.0 + share)).contains(given)));
        }
    }
}
