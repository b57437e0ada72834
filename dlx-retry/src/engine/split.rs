//! Finds the bad items of a batch that has failed, by calling its parts.

use std::collections::VecDeque;

/// After this many failed calls in a row it is an outage, and not a few bad items.
const MOST_FAILURES: u32 = 20;
/// From this many on it tries single items, one of which is likely good even if many are bad.
const FAILURES_BEFORE_SINGLES: u32 = 15;

/// `E` is the error that a part last shared.
pub(crate) struct Split<T, E> {
    /// The largest come first, so that a run of bad items is not taken for an outage.
    parts: VecDeque<(Vec<T>, Option<E>)>,
    failures_in_a_row: u32,
}

impl<T, E: Clone> Split<T, E> {
    pub(crate) fn new(items: Vec<T>) -> Self {
        Self {
            parts: [(items, None)].into(),
            failures_in_a_row: 0,
        }
    }

    /// The items to call next, or `None` once it is done or has given up.
    pub(crate) fn next(&mut self) -> Option<Vec<T>> {
        if self.failures_in_a_row >= MOST_FAILURES {
            return None;
        }
        let (mut items, error) = self.parts.pop_front()?;
        if self.failures_in_a_row >= FAILURES_BEFORE_SINGLES {
            self.add(items.split_off(1), error);
        }
        Some(items)
    }

    pub(crate) fn succeeded(&mut self) {
        self.failures_in_a_row = 0;
    }

    /// `unsure` are the items of the call that may or may not be the cause.
    pub(crate) fn failed(&mut self, mut unsure: Vec<T>, error: E) {
        let second_half = unsure.split_off(unsure.len() / 2);
        self.add(second_half, Some(error.clone()));
        self.failed_for_others(unsure, error);
    }

    /// The cause is known, and is none of these.
    pub(crate) fn failed_for_others(&mut self, items: Vec<T>, error: E) {
        self.failures_in_a_row += 1;
        self.add(items, Some(error));
    }

    /// The items that have no result of their own, each with the error that it last shared.
    pub(crate) fn into_rest(self) -> impl Iterator<Item = (T, Option<E>)> {
        let parts = self.parts.into_iter();
        parts.flat_map(|(items, error)| items.into_iter().map(move |item| (item, error.clone())))
    }

    fn add(&mut self, items: Vec<T>, error: Option<E>) {
        if !items.is_empty() {
            self.parts.push_back((items, error));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::support::seeded;

    /// Gives the number of calls, the items that failed alone, and those that were given up.
    fn search(size: usize, is_bad: impl Fn(usize) -> bool) -> (usize, Vec<usize>, Vec<usize>) {
        let (mut split, mut calls, mut alone) = (Split::new((0..size).collect()), 0, Vec::new());
        while let Some(items) = split.next() {
            calls += 1;
            match items[..] {
                _ if !items.iter().any(|item| is_bad(*item)) => split.succeeded(),
                [item] => {
                    alone.push(item);
                    split.failed(Vec::new(), ());
                }
                _ => split.failed(items, ()),
            }
        }
        alone.sort_unstable();
        let rest = split.into_rest().map(|(item, _)| item);
        (calls, alone, rest.collect())
    }

    #[test]
    fn one_bad_item_among_100_costs_at_most_15_calls_wherever_it_is() {
        for bad in 0..100 {
            let (calls, alone, given_up) = search(100, |item| item == bad);
            assert!(calls <= 15, "{calls} for {bad}");
            assert_eq!((alone, given_up), (vec![bad], vec![]));
        }
    }

    #[test]
    fn an_outage_costs_at_most_20_calls_and_leaves_no_item_out() {
        for size in (1..=130).chain([10_000]) {
            let (calls, alone, given_up) = search(size, |_| true);
            assert!(calls <= 20, "{calls} for {size}");
            assert_eq!(alone.len() + given_up.len(), size);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn up_to_five_bad_items_or_a_run_of_them_cost_no_good_one_a_retry(
            scattered in prop::collection::btree_set(0..100usize, 0..=5), start in 0..100usize, length in 0..9usize
        ) {
            let run = (start..100).take(length).collect();
            for bad in [Vec::from_iter(scattered), run] {
                let (_, alone, given_up) = search(100, |item| bad.contains(&item));
                prop_assert_eq!((alone, given_up), (bad, vec![]));
            }
        }
    }
}
