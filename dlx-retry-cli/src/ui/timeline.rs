//! Counts messages by when they were parked, in a few bars whatever the span.

use std::collections::BTreeMap;
use std::time::SystemTime;

const MOST_BARS: u64 = 72;
/// A few bars would be as wide as the page.
const LEAST_BARS: u64 = 24;
/// In seconds. Each divides the next, so that bars can be joined.
const WIDTHS: [u64; 10] = [1, 5, 15, 60, 300, 900, 3600, 6 * 3600, 86_400, 7 * 86_400];

pub(super) struct Timeline {
    pub(super) width: u64,
    /// By the second at which each bar starts.
    counts: BTreeMap<u64, u64>,
    /// The messages that don't say.
    pub(super) undated: u64,
}

impl Default for Timeline {
    fn default() -> Self {
        Self {
            width: WIDTHS[0],
            counts: BTreeMap::new(),
            undated: 0,
        }
    }
}

impl Timeline {
    pub(super) fn add(&mut self, time: Option<SystemTime>) {
        let Some(since) = time.and_then(|it| it.duration_since(SystemTime::UNIX_EPOCH).ok()) else {
            self.undated += 1;
            return;
        };
        self.count(since.as_secs(), 1);
        while (self.ends()).is_some_and(|(first, last)| (last - first) / self.width >= MOST_BARS) {
            let wider = WIDTHS.into_iter().find(|width| *width > self.width);
            self.width = wider.unwrap_or(self.width * 4);
            for (second, count) in std::mem::take(&mut self.counts) {
                self.count(second, count);
            }
        }
    }

    /// Each bar's start and count, up to the last message.
    pub(super) fn bars(&self) -> Vec<(u64, u64)> {
        let starts = self.ends().into_iter().flat_map(|(first, last)| {
            let first = first.min(last.saturating_sub((LEAST_BARS - 1) * self.width));
            (first..=last).step_by(self.width as usize)
        });
        Vec::from_iter(starts.map(|start| (start, *self.counts.get(&start).unwrap_or(&0))))
    }

    fn count(&mut self, second: u64, count: u64) {
        *(self.counts.entry(second - second % self.width)).or_default() += count;
    }

    fn ends(&self) -> Option<(u64, u64)> {
        let mut starts = self.counts.keys().copied();
        starts.clone().next().zip(starts.next_back())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn of(seconds: impl IntoIterator<Item = u64>) -> Timeline {
        let mut timeline = Timeline::default();
        for second in seconds {
            timeline.add(Some(SystemTime::UNIX_EPOCH + Duration::from_secs(second)));
        }
        timeline
    }

    #[test]
    fn a_gap_is_an_empty_bar() {
        assert_eq!(of([92, 90, 90]).bars()[21..], [(90, 2), (91, 0), (92, 1)]);
    }

    #[test]
    fn any_span_takes_few_bars_and_loses_no_message() {
        let timeline = of((0..3000).chain([253_402_300_799]));
        let bars = timeline.bars();
        assert!(bars.len() <= MOST_BARS as usize);
        assert_eq!(bars.iter().map(|(_, count)| count).sum::<u64>(), 3001);
        assert_eq!(of(0..3000).width, 60);
    }
}
