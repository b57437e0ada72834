//! Which messages a replay or a purge takes. It does no I/O.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::Id;

/// A fixed set of parked messages. What is parked later is not in it, so a replay ends even if
/// every message fails again.
///
/// It comes from [`select`](super::ParkingLot::select),
/// [`select_all`](super::ParkingLot::select_all), or by collecting [`Id`]s, one for each message.
/// A clone names the same messages, so it cannot take what the original has already taken.
#[derive(Clone, Debug)]
pub struct Selection {
    remaining: u64,
    /// Sorted by id, and shared with clones.
    members: Arc<[Member]>,
    /// During a run, how many messages of each member it has yet to meet.
    unclaimed: Vec<u32>,
}

#[derive(Debug)]
struct Member {
    id: Id,
    /// How many of the selected messages with this id have yet to be removed. Without it, a clone
    /// would go on to take another message that shares the id.
    parked: AtomicU32,
}

/// One message that a run has taken up.
pub(super) struct Claim {
    members: Arc<[Member]>,
    index: usize,
}

impl Selection {
    /// How many messages it holds.
    pub fn len(&self) -> u64 {
        self.remaining
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.remaining == 0
    }

    /// Starts a run, which is to take only what no clone has removed.
    pub(super) fn begin(&mut self) {
        let parked = |member: &Member| member.parked.load(Ordering::Relaxed);
        self.unclaimed = self.members.iter().map(parked).collect();
        self.remaining = self.unclaimed.iter().copied().map(u64::from).sum();
    }

    /// Takes a message with this id out of the selection, if one is in it.
    pub(super) fn claim(&mut self, id: Id) -> Option<Claim> {
        let found = self.members.binary_search_by_key(&id, |member| member.id);
        let index = found.ok()?;
        let unclaimed = self.unclaimed.get_mut(index)?;
        *unclaimed = unclaimed.checked_sub(1)?;
        self.remaining -= 1;
        Some(Claim {
            members: self.members.clone(),
            index,
        })
    }
}

impl Claim {
    /// Tells the selection's clones that the message has left the parking lot.
    pub(super) fn removed(&self) {
        let parked = &self.members[self.index].parked;
        let one_less = |count: u32| count.checked_sub(1);
        let _ = parked.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_less);
    }
}

impl FromIterator<Id> for Selection {
    fn from_iter<Ids: IntoIterator<Item = Id>>(ids: Ids) -> Self {
        let mut ids = Vec::from_iter(ids);
        ids.sort_unstable();
        let member = |same: &[Id]| Member {
            id: same[0],
            parked: AtomicU32::new(same.len() as u32),
        };
        Self {
            remaining: ids.len() as u64,
            members: ids.chunk_by(Id::eq).map(member).collect(),
            unclaimed: Vec::new(),
        }
    }
}
