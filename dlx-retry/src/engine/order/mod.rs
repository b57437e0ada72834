//! Order by key: which message of each key is first, wherever that message is.
//!
//! A message that can run at once runs straight from the work queue. One that has to wait, for a
//! retry or behind one, is moved to the ordered queue with its place in a header. The worker holds
//! all of that queue unacked, so it sees every line whole, and so does the next worker.
//!
//! The next worker runs what is in the ordered queue first. So a message may be moved there only
//! once those before it with the same key are there too, or are done. Redeliveries cannot wait
//! for that, so their copies follow each other in a chain, on one channel.

mod line;
mod steps;

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::{Duration, Instant};

use self::line::{Entry, Line, Presence};
pub(super) use self::steps::InOrder;
pub(crate) use self::steps::Keyed;
use super::event::Note;
use super::scheduler::Place;
use crate::model::{Error, ErrorKind};

/// With this much in the ordered queue, nothing more is started from the work queue.
const FULL: Stored = Stored {
    messages: 10_000,
    bytes: 256 << 20,
};
/// Redeliveries are moved even to a full queue, but all of it must fit in the largest prefetch.
const MOST_STORED: usize = 50_000;
const PLACE_STEP: u64 = 1 << 20;
/// A copy that was confirmed this long ago, and has not been delivered, has gone elsewhere.
const COPY_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Order {
    /// By the hash of the key. Keys that share a hash only wait for each other.
    lines: BTreeMap<u64, Line>,
    next_place: u64,
    /// The low bits of the places that this worker gives, so that another's are never the same.
    signature: u64,
    next_owner: u64,
    /// Whether this worker has the turn, and has seen all of the ordered queue.
    is_open: bool,
    /// The owners from this one on came after the last turn had ended.
    first_of_turn: u64,
    stored: Stored,
    is_full: bool,
    /// The lines whose first message waits for a delay.
    delayed_keys: usize,
    counts_changed: bool,
    wakers: Vec<Waker>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Stored {
    messages: usize,
    bytes: usize,
}

impl Stored {
    fn add(&mut self, bytes: usize) {
        self.messages += 1;
        self.bytes += bytes;
    }

    fn remove(&mut self, bytes: usize) {
        self.messages -= 1;
        self.bytes -= bytes;
    }
}

/// Names one delivery's entry.
#[derive(Clone, Copy, Debug)]
struct Ticket {
    key: u64,
    place: u64,
    owner: u64,
}

/// What a delivery may do now.
#[derive(Default)]
struct Standing {
    may_start: bool,
    may_move: bool,
    may_chain: bool,
    /// One before it was left in the work queue, so it has to stay there too.
    must_stay: bool,
    is_behind: bool,
    is_behind_a_delay: bool,
    is_suspect: bool,
}

impl Order {
    /// `random` is any random number.
    pub(crate) fn new(random: u64) -> Self {
        Self {
            signature: random % PLACE_STEP,
            ..Self::default()
        }
    }

    /// All of the ordered queue has arrived.
    pub(crate) fn open(&mut self) {
        self.is_open = true;
        self.change_all(Line::suspect_the_first);
    }

    /// The turn is over, so the ordered queue has all its messages back. Gives the slots that were
    /// kept for copies.
    pub(super) fn close(&mut self) -> Vec<Place> {
        (self.is_open, self.first_of_turn) = (false, self.next_owner);
        let mut slots = Vec::new();
        self.change_all(|line| slots.extend(line.forget_the_absent()));
        slots
    }

    pub(crate) fn is_open(&self) -> bool {
        self.is_open
    }

    /// Why nothing more is started from the work queue, if that is so.
    pub(crate) fn why_full(&self) -> Option<Error> {
        let text = "too many messages wait for a retry or behind one, so no new one starts until \
                    some of them end";
        self.is_full.then(|| Error::new(ErrorKind::Refused, text))
    }

    /// Whether a message of the ordered queue is being moved within it.
    pub(crate) fn is_recounting(&self) -> bool {
        self.lines.values().any(Line::is_copying_a_stored_one)
    }

    pub(crate) fn misses_a_copy(&self, now: Instant) -> bool {
        let mut confirmed = self.lines.values().flat_map(Line::confirms);
        confirmed.any(|at| now > at + COPY_PATIENCE)
    }

    pub(super) fn take_notes(&mut self, notes: &mut Vec<Note>) {
        if !self.wakers.is_empty() {
            notes.push(Note::Wake(std::mem::take(&mut self.wakers)));
        }
        if std::mem::take(&mut self.counts_changed) {
            notes.push(Note::HeldBack {
                keys: self.delayed_keys,
                messages: self.stored.messages,
            });
        }
    }

    /// Adds a delivery. A copy takes over the entry that waited for it, and any slot kept there.
    fn enter(&mut self, key: u64, place: Option<u64>, entry: Entry) -> (Ticket, Option<Place>) {
        let place = place.unwrap_or(self.next_place + self.signature);
        self.next_place = self.next_place.max((place / PLACE_STEP + 1) * PLACE_STEP);
        let owner = self.next_owner;
        self.next_owner += 1;
        let entry = Entry {
            place,
            owner,
            ..entry
        };
        let slot = self.change(key, |line| line.insert(entry));
        (Ticket { key, place, owner }, slot)
    }

    /// Takes the entry out if its message is there twice, as after a move that was interrupted.
    fn remove_if_double(&mut self, ticket: Ticket, is_redelivered: bool) -> bool {
        let first_owner = self.first_of_turn;
        self.change(ticket.key, |line| {
            if is_redelivered {
                line.doubt_others_in_place_of(ticket);
            }
            let is_double = line.has_double_of(ticket, first_owner);
            if is_double {
                line.remove(ticket);
            }
            is_double
        })
    }

    fn standing(&self, ticket: Ticket) -> Standing {
        let standing = self
            .lines
            .get(&ticket.key)
            .and_then(|it| it.standing(ticket));
        let Some((mut standing, is_stored)) = standing else {
            return Standing::default();
        };
        standing.may_start &= self.is_open && (is_stored || !self.is_full);
        standing
    }

    fn wake_on_change(&mut self, ticket: Ticket, waker: &Waker) {
        let line = self.lines.get_mut(&ticket.key);
        if let Some(entry) = line.and_then(|line| line.entry(ticket)) {
            entry.waker = Some(waker.clone());
        }
    }

    /// Ends a delivery. Gives the slot that was kept for its copy, if that is no longer expected.
    fn finish(&mut self, ticket: Ticket, is_settled: bool) -> Option<Place> {
        let is_of_this_turn = ticket.owner >= self.first_of_turn;
        self.change(ticket.key, |line| {
            let entry = line.entry(ticket)?;
            match entry.presence {
                Presence::Copied { .. } => None,
                Presence::Left if is_of_this_turn || !entry.is_stored => None,
                // The ordered queue still has it, and its line must not go on without it.
                _ if is_of_this_turn && entry.is_stored && !is_settled => {
                    entry.presence = Presence::Left;
                    entry.slot.take()
                }
                _ => line.remove(ticket),
            }
        })
    }

    fn change_all(&mut self, mut change: impl FnMut(&mut Line)) {
        for key in Vec::from_iter(self.lines.keys().copied()) {
            self.change(key, &mut change);
        }
    }

    /// Every change goes through here, which keeps the totals and wakes those that can go on.
    fn change<T>(&mut self, key: u64, change: impl FnOnce(&mut Line) -> T) -> T {
        let line = self.lines.entry(key).or_default();
        let before = (line.stored, line.is_delayed());
        let result = change(line);
        let after = (line.stored, line.is_delayed());
        line.take_wakers(&mut self.wakers);
        if line.is_empty() {
            self.lines.remove(&key);
        }
        if before != after {
            self.counts_changed = true;
            self.stored.messages = self.stored.messages + after.0.messages - before.0.messages;
            self.stored.bytes = self.stored.bytes + after.0.bytes - before.0.bytes;
            self.delayed_keys = self.delayed_keys + usize::from(after.1) - usize::from(before.1);
            self.update_fullness();
        }
        result
    }

    /// It stays full until a tenth has gone, since opening again looks at every line.
    fn update_fullness(&mut self) {
        let tenths = if self.is_full { 9 } else { 10 };
        let is_full = self.stored.messages >= FULL.messages / 10 * tenths
            || self.stored.bytes >= FULL.bytes / 10 * tenths;
        if std::mem::replace(&mut self.is_full, is_full) && !is_full {
            self.change_all(|_| ());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Delivers the same message from the ordered queue. Gives `None` if it is taken for a double.
    fn deliver(order: &mut Order, is_redelivered: bool) -> Option<Ticket> {
        let entry = Entry {
            is_stored: true,
            fingerprint: Some(7),
            ..Entry::default()
        };
        let (ticket, _) = order.enter(1, Some(5), entry);
        (!order.remove_if_double(ticket, is_redelivered)).then_some(ticket)
    }

    #[test]
    fn a_move_wakes_the_next_even_if_a_later_one_has_been_left() {
        let mut order = Order::default();
        let [first, second, third] = [(); 3].map(|()| order.enter(1, None, Entry::default()).0);
        order.change(1, |line| line.set_presence(third, Presence::Left));
        order.wake_on_change(second, Waker::noop());
        let at = Instant::now();
        order.change(1, |line| line.set_presence(first, Presence::Copied { at }));
        assert!(order.wakers.len() == 1 && order.standing(second).may_move);
    }

    #[test]
    fn a_second_copy_is_a_double() {
        let mut order = Order::default();
        assert!(deliver(&mut order, false).is_some());
        assert!(deliver(&mut order, false).is_none());
    }

    #[test]
    fn neither_a_redelivery_nor_its_copy_is_a_double_of_the_earlier_delivery() {
        let mut order = Order::default();
        assert!(deliver(&mut order, false).is_some());
        let again = deliver(&mut order, true).unwrap();
        order.change(1, |line| line.set_presence(again, Presence::Copying));
        assert!(deliver(&mut order, false).is_some());
    }

    #[test]
    fn a_delivery_of_an_earlier_turn_makes_nothing_a_double() {
        let mut order = Order::default();
        assert!(deliver(&mut order, false).is_some());
        order.close();
        assert!(deliver(&mut order, false).is_some());
    }
}
