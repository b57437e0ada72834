//! Which consumers to hold back, and for how long, to reach a moment when no handler runs.
//!
//! Holding all back until the slowest is idle would stop the quick ones for no reason. So each has
//! a level, which rises while it stays busy, and the quicker ones are held back only at the end.

use std::collections::BTreeMap;
use std::time::Duration;

/// How long the quickest consumers get to become idle. Each level has four times as long.
const FIRST_WAIT: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct IsolationPlan {
    /// Consumers of this level and above are held back now.
    level: u32,
    /// By consumer. One that is not listed has level 0.
    levels: BTreeMap<u64, u32>,
}

impl IsolationPlan {
    pub(crate) fn holds_back(&self, consumer: u64) -> bool {
        self.levels.get(&consumer).copied().unwrap_or(0) >= self.level
    }

    pub(crate) fn holds_back_all(&self) -> bool {
        self.level == 0
    }

    /// How long to wait for those that are held back.
    pub(crate) fn wait(&self) -> Duration {
        FIRST_WAIT.saturating_mul(4u32.saturating_pow(self.level))
    }

    /// Takes those that were still busy after the wait. Gives whether all are held back and idle.
    pub(crate) fn advance(&mut self, busy: &[u64]) -> bool {
        if !busy.is_empty() {
            self.level += 1;
            self.levels.extend(busy.iter().map(|id| (*id, self.level)));
            return false;
        }
        let was_last = self.holds_back_all();
        let lower = self.levels.values().filter(|level| **level < self.level);
        self.level = lower.max().copied().unwrap_or(0);
        was_last
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_consumer_is_held_back_only_for_about_as_long_as_its_own_handlers_take() {
        let handlers = [1, 300, 8000].map(Duration::from_millis);
        let (mut plan, mut left) = (IsolationPlan::default(), handlers);
        let mut held = [Duration::ZERO; 3];
        loop {
            let holds = |id: &usize| plan.holds_back(*id as u64);
            let slowest = (0..3).filter(holds).map(|id| left[id]).max().unwrap();
            let waited = slowest.min(plan.wait());
            for id in 0..3 {
                held[id] += waited * u32::from(holds(&id));
                left[id] = if holds(&id) {
                    left[id].saturating_sub(waited)
                } else {
                    handlers[id]
                };
            }
            let busy = (0..3).filter(|id| holds(id) && !left[*id].is_zero());
            if plan.advance(&Vec::from_iter(busy.map(|id| id as u64))) {
                break;
            }
        }
        assert_eq!(held.map(|held| held.as_millis()), [101, 801, 8301]);
    }
}
