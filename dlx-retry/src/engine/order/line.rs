//! The unfinished messages of one key, in their order.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Instant;

use super::{Standing, Stored, Ticket};
use crate::engine::scheduler::Place;

#[derive(Default)]
pub(super) struct Line {
    /// By place. A fault can double a message, so two may have the same.
    entries: VecDeque<Entry>,
    /// The owner of the entry that has been started.
    running: Option<u64>,
    pub(super) stored: Stored,
    /// Whether the log has said that this key is held back.
    pub(super) is_reported: bool,
}

#[derive(Default)]
pub(super) struct Entry {
    pub(super) place: u64,
    pub(super) owner: u64,
    pub(super) bytes: usize,
    /// Set while it is known to stand for a message that the ordered queue has.
    pub(super) fingerprint: Option<u64>,
    /// The failures and marks in its headers, or in those of the copy that it waits for. They tell
    /// that copy from a double's.
    pub(super) counts: (u32, u32),
    pub(super) presence: Presence,
    /// Whether the ordered queue has it.
    pub(super) is_stored: bool,
    pub(super) is_delayed: bool,
    /// Whether its copy is on its way in the chain, so that another can follow it there at once.
    pub(super) is_chained: bool,
    /// Whether another process held it when that ended.
    pub(super) was_interrupted: bool,
    /// Whether, besides, that process may have been running it.
    pub(super) is_suspect: bool,
    /// Kept for its copy, which is to run as soon as it arrives.
    pub(super) slot: Option<Place>,
    pub(super) waker: Option<Waker>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Presence {
    /// A task has the delivery.
    #[default]
    Delivered,
    /// A copy is being published, and the entry keeps the place for it.
    Copying,
    Copied {
        at: Instant,
    },
    /// It stays unsettled until its channel closes.
    Left,
}

impl Entry {
    fn awaits_copy(&self) -> bool {
        matches!(self.presence, Presence::Copying | Presence::Copied { .. })
    }
}

impl Line {
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn is_delayed(&self) -> bool {
        self.entries.front().is_some_and(|first| first.is_delayed)
    }

    pub(super) fn entry(&mut self, ticket: Ticket) -> Option<&mut Entry> {
        let index = self.index(ticket)?;
        Some(&mut self.entries[index])
    }

    /// Gives the slot that was kept for it, if one was.
    pub(super) fn insert(&mut self, mut entry: Entry) -> Option<Place> {
        let place = entry.place;
        let is_for = |it: &Entry| entry.is_stored && it.awaits_copy() && it.counts == entry.counts;
        let awaited = (self.at(place)).find(|at| is_for(&self.entries[*at]));
        let index = awaited.unwrap_or(self.at(place).end);
        let original = awaited.and_then(|index| self.remove_at(index));
        if let Some(original) = &original {
            entry.was_interrupted |= original.was_interrupted;
            entry.is_suspect = original.is_suspect;
        }
        if entry.is_stored {
            self.stored.add(entry.bytes);
        }
        self.entries.insert(index, entry);
        original?.slot
    }

    /// For a redelivery. After a node was out of reach, the broker delivers again on the same
    /// channel, so the others in its place may be earlier deliveries of this very message.
    pub(super) fn doubt_others_in_place_of(&mut self, ticket: Ticket) {
        let in_place = self.entries.range_mut(self.at(ticket.place));
        for other in in_place.filter(|other| other.owner != ticket.owner) {
            other.fingerprint = None;
        }
    }

    /// Whether the ordered queue has the same message again, at least as far along. Only owners
    /// from `first_owner` on count: the broker has taken back the earlier ones' deliveries.
    pub(super) fn has_double_of(&self, ticket: Ticket, first_owner: u64) -> bool {
        let Some(entry) = self.index(ticket).map(|index| &self.entries[index]) else {
            return false;
        };
        self.entries.range(self.at(ticket.place)).any(|other| {
            let is_another = other.owner != entry.owner && other.owner >= first_owner;
            let is_the_same = entry.fingerprint.is_some() && other.fingerprint == entry.fingerprint;
            is_another && is_the_same && other.is_stored && other.counts >= entry.counts
        })
    }

    pub(super) fn remove(&mut self, ticket: Ticket) -> Option<Place> {
        self.remove_at(self.index(ticket)?)?.slot
    }

    /// Also gives whether it is stored.
    pub(super) fn standing(&self, ticket: Ticket) -> Option<(Standing, bool)> {
        let index = self.index(ticket)?;
        let (entry, before) = (&self.entries[index], index.checked_sub(1));
        // The one before it was moved by this same rule, so there is no need to look further.
        let in_the_way = (before.map(|index| &self.entries[index]))
            .filter(|before| !before.is_stored && !entry.is_stored);
        let standing = Standing {
            may_start: index == 0 && self.running.is_none(),
            may_move: in_the_way.is_none(),
            may_chain: in_the_way.is_none_or(|before| before.is_chained),
            must_stay: in_the_way.is_some_and(|before| before.presence == Presence::Left),
            is_behind: index > 0,
            is_behind_a_delay: index > 0 && self.is_delayed(),
            is_suspect: entry.is_suspect,
        };
        Some((standing, entry.is_stored))
    }

    pub(super) fn start(&mut self, ticket: Ticket) {
        self.running = Some(ticket.owner);
        if let Some(entry) = self.entry(ticket) {
            (entry.was_interrupted, entry.is_suspect) = (false, false);
        }
    }

    /// Gives `false` if a copy has taken over the entry.
    pub(super) fn set_presence(&mut self, ticket: Ticket, presence: Presence) -> bool {
        self.running.take_if(|owner| *owner == ticket.owner);
        let Some(index) = self.index(ticket) else {
            return false;
        };
        let entry = &mut self.entries[index];
        (entry.presence, entry.is_chained) = (presence, false);
        if matches!(presence, Presence::Copied { .. }) && !entry.is_stored {
            entry.is_stored = true;
            self.stored.add(entry.bytes);
        }
        true
    }

    /// Only the first of a line can have been running, and only if it was due.
    pub(super) fn suspect_the_first(&mut self) {
        if let Some(first) = self.entries.front_mut() {
            first.is_suspect = first.was_interrupted && !first.is_delayed;
        }
    }

    /// Removes the entries that no task will end. Gives the slots that they kept.
    pub(super) fn forget_the_absent(&mut self) -> Vec<Place> {
        let mut slots = Vec::new();
        for index in (0..self.entries.len()).rev() {
            let entry = &mut self.entries[index];
            // The next turn has a chain of its own.
            entry.is_chained = false;
            if entry.is_stored && !matches!(entry.presence, Presence::Delivered | Presence::Copying)
            {
                slots.extend(self.remove_at(index).and_then(|entry| entry.slot));
            }
        }
        slots
    }

    pub(super) fn is_copying_a_stored_one(&self) -> bool {
        (self.entries.iter()).any(|it| it.is_stored && it.presence == Presence::Copying)
    }

    /// When each copy that is still expected was confirmed.
    pub(super) fn confirms(&self) -> impl Iterator<Item = Instant> {
        self.entries
            .iter()
            .filter_map(|entry| match entry.presence {
                Presence::Copied { at } => Some(at),
                _ => None,
            })
    }

    /// For the first, which may be able to start, and for those that may now move or have to stay.
    pub(super) fn take_wakers(&mut self, wakers: &mut Vec<Waker>) {
        wakers.extend(
            self.entries
                .front_mut()
                .and_then(|first| first.waker.take()),
        );
        for index in (1..self.entries.len()).rev() {
            let before = &self.entries[index - 1];
            let (is_stored, is_left) = (before.is_stored, before.presence == Presence::Left);
            if is_stored || is_left {
                wakers.extend(self.entries[index].waker.take());
            }
            if is_stored {
                break;
            }
        }
    }

    fn at(&self, place: u64) -> std::ops::Range<usize> {
        let start = self.entries.partition_point(|it| it.place < place);
        start..self.entries.partition_point(|it| it.place <= place)
    }

    fn index(&self, ticket: Ticket) -> Option<usize> {
        (self.at(ticket.place)).find(|index| self.entries[*index].owner == ticket.owner)
    }

    fn remove_at(&mut self, index: usize) -> Option<Entry> {
        let entry = self.entries.remove(index)?;
        self.running.take_if(|owner| *owner == entry.owner);
        if entry.is_stored {
            self.stored.remove(entry.bytes);
        }
        Some(entry)
    }
}
