//! Turns many settlements into few frames.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;

use super::connection::Channel;
use crate::engine::Settlement;
use crate::model::Error;

/// The frames for one batch. The singles must be on the wire before the multiple.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Frames {
    singles: Vec<(u64, Settlement)>,
    /// Covers every tag up to this one that is still unsettled.
    multiple: Option<(u64, Settlement)>,
}

impl Frames {
    pub(crate) async fn write(self, channel: &Channel) -> Result<(), Error> {
        let single = |(tag, settlement)| channel.settle(tag, settlement, false);
        try_join_all(self.singles.into_iter().map(single)).await?;
        match self.multiple {
            Some((tag, settlement)) => channel.settle(tag, settlement, true).await,
            None => Ok(()),
        }
    }
}

/// Knows which tags of one channel are unsettled, from the fact that they count up from 1.
#[derive(Debug, Default)]
pub(crate) struct Batching {
    highest: u64,
    /// The tags below `highest` that are still running or being moved.
    open: BTreeSet<u64>,
}

impl Batching {
    /// Empties `batch`, in which no tag may appear twice, or have appeared before.
    pub(crate) fn frames(&mut self, batch: &mut Vec<(u64, Settlement)>) -> Frames {
        batch.sort_unstable_by_key(|(tag, _)| *tag);
        for &(tag, _) in batch.iter() {
            if tag > self.highest {
                self.open.extend(self.highest + 1..tag);
                self.highest = tag;
            } else {
                self.open.remove(&tag);
            }
        }
        let first_open = self.open.first().copied().unwrap_or(u64::MAX);
        let coverable = &batch[..batch.partition_point(|(tag, _)| *tag < first_open)];
        let count = |wanted| {
            coverable
                .iter()
                .filter(|(_, settlement)| *settlement == wanted)
                .count()
        };
        let most = if count(Settlement::Nack) > count(Settlement::Ack) {
            Settlement::Nack
        } else {
            Settlement::Ack
        };
        let multiple = coverable
            .iter()
            .rfind(|(_, settlement)| *settlement == most)
            .copied();
        let singles = batch
            .drain(..)
            .filter(|(tag, settlement)| *tag > first_open || *settlement != most);
        Frames {
            singles: singles.collect(),
            multiple,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::support::seeded;

    #[test]
    fn a_run_of_acks_is_one_frame() {
        let mut batch = [3, 1, 2].map(|tag| (tag, Settlement::Ack)).to_vec();
        let expected = Frames {
            singles: Vec::new(),
            multiple: Some((3, Settlement::Ack)),
        };
        assert_eq!(Batching::default().frames(&mut batch), expected);
    }

    /// Settlements for tags from 1, nearly in order, with a few far out of it, cut into batches.
    fn batches() -> impl Strategy<Value = Vec<Vec<(u64, Settlement)>>> {
        use Settlement::{Ack, Nack, Requeue};
        let delivery = (
            select(vec![Ack, Ack, Ack, Nack, Nack, Requeue]),
            select(vec![0u64, 0, 0, 0, 0, 0, 2, 5, 500]),
        );
        (prop::collection::vec(delivery, 1..100), 1..20usize).prop_map(|(deliveries, size)| {
            let mut finished: Vec<_> = deliveries.into_iter().zip(1u64..).collect();
            finished.sort_by_key(|((_, lateness), tag)| tag + lateness);
            let batch = |chunk: &[_]| {
                chunk
                    .iter()
                    .map(|&((settlement, _), tag)| (tag, settlement))
                    .collect()
            };
            finished.chunks(size).map(batch).collect()
        })
    }

    proptest! {
        #![proptest_config(seeded())]

        /// So a multiple covers nothing that is running, and nothing waits for a slow handler.
        #[test]
        fn the_broker_settles_each_batch_exactly_and_at_once(batches in batches()) {
            let mut unsettled: BTreeSet<u64> = batches.iter().flatten().map(|(tag, _)| *tag).collect();
            let mut batching = Batching::default();
            for mut batch in batches {
                let wanted: BTreeMap<_, _> = batch.iter().copied().collect();
                let frames = batching.frames(&mut batch);
                let mut settled = BTreeMap::new();
                for (tag, settlement) in frames.singles {
                    prop_assert!(unsettled.remove(&tag), "the broker would close the channel");
                    settled.insert(tag, settlement);
                }
                if let Some((last, settlement)) = frames.multiple {
                    prop_assert!(unsettled.contains(&last), "the broker would close the channel");
                    settled.extend(unsettled.extract_if(..=last, |_| true).map(|tag| (tag, settlement)));
                }
                prop_assert_eq!(settled, wanted);
            }
        }
    }
}
