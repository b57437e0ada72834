//! One line for each work queue, the worst first, and how its parking lot has been changing.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};

use dlx_retry::Role;

use super::depths::Row;
use super::lot::Lot;

/// How many readings a trend covers.
const READINGS: usize = 30;

/// A count is `None` where the source doesn't have it, or there is no such queue.
#[derive(Clone)]
pub(crate) struct Summary {
    pub(crate) lot: Lot,
    pub(crate) parked: Option<u64>,
    /// In the holding queues and the others beside the work queue.
    pub(crate) waiting: Option<u64>,
    pub(crate) ready: Option<u64>,
    pub(crate) unacked: Option<u64>,
    pub(crate) consumers: Option<u64>,
    pub(crate) lacks_work_queue: bool,
    /// The latest readings of `parked`, the oldest first.
    pub(crate) trend: VecDeque<u64>,
}

#[derive(Default)]
pub(crate) struct History(HashMap<Lot, VecDeque<u64>>);

impl History {
    /// Takes a reading.
    pub(crate) fn summarize(&mut self, rows: &[Row]) -> Vec<Summary> {
        let mut earlier = std::mem::take(&mut self.0);
        let families = rows.chunk_by(|one, next| one.lot == next.lot);
        let mut summaries = Vec::from_iter(families.map(|family| {
            let lot = &family[0].lot;
            let summary = Summary::of(family, earlier.remove(lot).unwrap_or_default());
            self.0.insert(lot.clone(), summary.trend.clone());
            summary
        }));
        summaries.sort_by_key(|it| {
            let counts = (it.parked, it.waiting, it.ready);
            Reverse((it.change().max(0), it.trouble().is_some(), counts))
        });
        summaries
    }
}

impl Summary {
    fn of(family: &[Row], mut trend: VecDeque<u64>) -> Self {
        let with_role = |role| family.iter().find(|row| row.role == role);
        let (lot, work) = (family[0].lot.clone(), with_role(Role::Work));
        let parked = with_role(Role::ParkingLot).and_then(Row::messages);
        let beside = (family.iter()).filter(|it| !matches!(it.role, Role::Work | Role::ParkingLot));
        // A queue that has only just been made has no statistics yet.
        let waiting = beside.filter_map(Row::messages).reduce(u64::saturating_add);
        trend.extend(parked);
        trend.drain(..trend.len().saturating_sub(READINGS));
        Self {
            lacks_work_queue: work.is_none() && !lot.is_foreign(),
            ready: work.and_then(|row| row.ready),
            unacked: work.and_then(|row| row.unacked),
            consumers: work.and_then(|row| row.consumers),
            lot,
            parked,
            waiting,
            trend,
        }
    }

    /// How many more are parked than at the start of the trend.
    pub(crate) fn change(&self) -> i64 {
        let ends = self.trend.front().zip(self.trend.back());
        ends.map_or(0, |(first, last)| *last as i64 - *first as i64)
    }

    /// What keeps its messages from being handled at all.
    pub(crate) fn trouble(&self) -> Option<&'static str> {
        let has_messages = self.ready > Some(0) || self.waiting > Some(0);
        match self.consumers {
            _ if self.lacks_work_queue => Some("no work queue"),
            Some(0) if has_messages => Some("no consumer"),
            _ => None,
        }
    }

    /// The trend as heights from 0 to `top`.
    pub(crate) fn heights(&self, top: u64) -> impl Iterator<Item = u64> {
        let least = self.trend.iter().min().copied().unwrap_or(0);
        let range = self
            .trend
            .iter()
            .max()
            .map_or(0, |most| most - least)
            .max(1);
        (self.trend.iter()).map(move |count| (count - least).saturating_mul(top) / range)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each queue's name, its parked and ready messages, and its consumers.
    fn order(history: &mut History, queues: &[(&str, u64, u64, u64)]) -> String {
        let rows = queues.iter().flat_map(|&(name, parked, ready, consumers)| {
            [(Role::Work, ready), (Role::ParkingLot, parked)].map(|(role, ready)| Row {
                lot: Lot::Ours(name.into()),
                queue: String::new(),
                role,
                ready: Some(ready),
                unacked: None,
                held: None,
                delayed: None,
                consumers: Some(consumers),
            })
        });
        let summaries = history.summarize(&Vec::from_iter(rows));
        summaries.iter().map(|it| it.lot.name()).collect()
    }

    #[test]
    fn a_growing_lot_is_worst_and_then_an_unread_queue_and_then_the_fullest() {
        let mut history = History::default();
        let mut queues = [
            ("a", 0, 0, 0),
            ("b", 1, 0, 1),
            ("c", 900, 0, 1),
            ("d", 0, 5, 0),
        ];
        assert_eq!(order(&mut history, &queues), "dcba");
        queues[1].1 = 2;
        for _ in 1..READINGS {
            assert_eq!(order(&mut history, &queues), "bdca");
        }
        assert_eq!(order(&mut history, &queues), "dcba");
    }
}
