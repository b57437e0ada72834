//! Which messages a replay or a purge takes. It does no I/O.

use std::time::SystemTime;

use super::{Id, Parked};

/// A fixed set of parked messages. What is parked later is not in it, so a replay ends even if
/// every message fails again.
///
/// It comes from [`select`](super::ParkingLot::select),
/// [`select_all`](super::ParkingLot::select_all), or by collecting [`Id`]s, one for each message.
#[derive(Clone, Debug)]
pub struct Selection {
    remaining: u64,
    members: Members,
}

#[derive(Clone, Debug)]
enum Members {
    /// The front of the queue, since requeued messages go before newer ones.
    Oldest { at: SystemTime },
    /// Sorted, each with the number of messages that are still wanted under it.
    Ids(Vec<(Id, u32)>),
}

impl Selection {
    pub(super) fn oldest(count: u64, at: SystemTime) -> Self {
        Self {
            remaining: count,
            members: Members::Oldest { at },
        }
    }

    /// How many messages it holds.
    pub fn len(&self) -> u64 {
        self.remaining
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.remaining == 0
    }

    /// How far to read ahead. A later message that was read and requeued could come to the front.
    pub(super) fn reach(&self) -> u64 {
        match self.members {
            Members::Oldest { .. } => self.remaining,
            Members::Ids(_) => u64::MAX,
        }
    }

    /// Takes the message out of the selection, and says whether it was in it.
    pub(super) fn claim(&mut self, message: &Parked, now: SystemTime) -> bool {
        let claimed = match &mut self.members {
            Members::Oldest { at } => self.remaining > 0 && !has_overtaken(message, *at, now),
            Members::Ids(ids) => match ids.binary_search_by_key(&message.id, |(id, _)| *id) {
                Ok(index) if ids[index].1 > 0 => {
                    ids[index].1 -= 1;
                    true
                }
                _ => false,
            },
        };
        self.remaining -= u64::from(claimed);
        claimed
    }

    /// Prepares for another walk, which meets again the `left` messages that were claimed and
    /// not removed. Says how many of them it will claim again.
    pub(super) fn rewind(&mut self, left: u64) -> u64 {
        let again = match self.members {
            Members::Oldest { .. } => left,
            Members::Ids(_) => 0,
        };
        self.remaining += again;
        again
    }
}

impl FromIterator<Id> for Selection {
    fn from_iter<Ids: IntoIterator<Item = Id>>(ids: Ids) -> Self {
        let mut ids = Vec::from_iter(ids);
        ids.sort_unstable();
        let counted = ids
            .chunk_by(Id::eq)
            .map(|same| (same[0], same.len() as u32));
        Self {
            remaining: ids.len() as u64,
            members: Members::Ids(counted.collect()),
        }
    }
}

/// From RabbitMQ 4.0, a message with a priority can be delivered before older ones. A time that is
/// still to come is from a wrong clock, and shows nothing.
pub(super) fn has_overtaken(message: &Parked, began: SystemTime, now: SystemTime) -> bool {
    message.properties.priority().is_some()
        && message
            .parked_at
            .is_some_and(|parked| began < parked && parked <= now)
}
