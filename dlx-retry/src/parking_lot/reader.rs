//! Walks a queue of any length, in pages, with few messages kept in memory.
//!
//! AMQP cannot browse, so the walk takes each message, and has [`PutBack`] return those that its
//! caller lets go of.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

pub(super) use super::lanes::taken_back;
use super::lanes::{self, Lanes, Tag, Taken};
use super::put_back::{Purpose, PutBack};
use super::selection::Claim;
use super::{Id, Parked, ParkingLot, Selection};
use crate::model::Error;

/// Pages start small, until the size of the messages is known.
const FIRST_PAGE: usize = 16;
pub(super) const MAX_PAGE: usize = 1000;
pub(super) const PAGE_BYTES: usize = 8 << 20;
/// The most pages that are read only to keep the queue in order.
pub(super) const PAGES_FOR_ORDER: usize = 10;

pub(super) struct Reader<'a> {
    lot: &'a ParkingLot,
    purpose: Purpose,
    lanes: Lanes<'a>,
    /// `None` until the first page.
    put_back: Option<PutBack<'a>>,
    /// Taken from the queue, and not yet given to the caller.
    unseen: VecDeque<Taken>,
    /// What the caller has let go of.
    passed: Arc<Mutex<Vec<Taken>>>,
    page_size: usize,
    largest: usize,
    /// How many messages it has taken, apart from those that it put back itself.
    delivered: u64,
    /// What `delivered` will be when it reaches the first of its own copies.
    end: Option<u64>,
    priorities: Priorities,
    /// Whether the last message had been read before.
    among_requeued: bool,
    /// Whether it may be at a delivery limit. Pages then stay small, so that a kill catches few.
    among_fragile: bool,
    failed: bool,
}

/// With priorities, what is parked during a walk can come before what was there at the start.
#[derive(Clone, Copy, PartialEq)]
enum Priorities {
    NoneSeen,
    Seen,
    AllowedFor,
}

/// A delivered message, which goes back to the parking lot unless it is acked.
pub(super) struct Held {
    tag: Tag,
    id: Id,
    claim: Option<Claim>,
    /// `None` once it is acked.
    taken: Mutex<Option<Taken>>,
    passed: Arc<Mutex<Vec<Taken>>>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(lot: &'a ParkingLot, purpose: Purpose) -> Self {
        Self {
            lot,
            purpose,
            lanes: Lanes::new(lot),
            put_back: None,
            unseen: VecDeque::new(),
            passed: Arc::default(),
            page_size: FIRST_PAGE,
            largest: 1,
            delivered: 0,
            end: None,
            priorities: Priorities::NoneSeen,
            among_requeued: false,
            among_fragile: false,
            failed: false,
        }
    }

    /// The messages that this walk has been given, and those ahead of it at the last count.
    pub(super) fn total(&self) -> u64 {
        self.delivered + self.others_ready()
    }

    /// Counts the messages ahead.
    pub(super) async fn count(&mut self) -> Result<(), Error> {
        self.lanes.count().await
    }

    /// At most `limit` more messages, and none only at the end of the queue.
    pub(super) async fn page(&mut self, limit: u64) -> Result<Vec<(Held, Parked)>, Error> {
        let filled = Box::pin(self.fill(limit)).await;
        self.failed |= filled.is_err();
        filled?;
        let size = limit.min(self.unseen.len().min(self.page_size) as u64);
        let hold = |taken: Taken| {
            let message = taken.message.clone();
            let held = Held {
                tag: taken.tag.clone(),
                id: message.id,
                claim: None,
                taken: Mutex::new(Some(taken)),
                passed: self.passed.clone(),
            };
            (held, message)
        };
        let page = self.unseen.drain(..size as usize).map(hold).collect();
        let largest = if self.among_fragile {
            FIRST_PAGE
        } else {
            MAX_PAGE
        };
        self.page_size = self.full_page().min(self.page_size * 4).min(largest);
        Ok(page)
    }

    /// Deals with the messages that the caller has let go of. The next page does so too.
    pub(super) async fn put_back(&mut self) -> Result<(), Error> {
        let mut passed = std::mem::take(&mut *crate::support::lock(&self.passed));
        passed.sort_by_key(|taken| taken.position);
        let end = self.total();
        let Some(put_back) = &mut self.put_back else {
            return Ok(());
        };
        let outcome = Box::pin(put_back.pass(&mut self.lanes, passed)).await;
        if put_back.has_copied() {
            self.end.get_or_insert(end);
        }
        self.failed |= outcome.is_err();
        outcome
    }

    /// Puts back everything that was not acked.
    pub(super) async fn release(mut self) -> Result<(), Error> {
        let read_on = self.read_on_for_order().await;
        crate::support::lock(&self.passed).extend(self.unseen.drain(..));
        let passed = self.put_back().await;
        let released = match self.put_back {
            Some(put_back) => Box::pin(put_back.finish(&mut self.lanes)).await,
            None => self.lanes.release().await.map(drop),
        };
        released.and(read_on).and(passed)
    }

    /// Takes messages until there is one for the caller, or the walk is over.
    async fn fill(&mut self, limit: u64) -> Result<(), Error> {
        if self.put_back.is_none() {
            self.begin().await?;
        }
        let mut among_own = false;
        loop {
            self.put_back().await?;
            self.count().await?;
            let ahead = self.ahead().min(limit);
            if ahead == 0 || !self.unseen.is_empty() {
                return Ok(());
            }
            // Any number of our own copies can have overtaken the last few messages.
            let wanted = if among_own { self.lanes.ready } else { ahead };
            let size = wanted.min(self.page_size as u64) as u16;
            let page = self.lanes.take(size).await?;
            among_own = true;
            self.receive(page);
        }
    }

    async fn begin(&mut self) -> Result<(), Error> {
        self.count().await?;
        if self.lanes.ready == 0 {
            return Ok(());
        }
        let put_back = PutBack::choose(self.lot, self.purpose, self.lanes.ready).await?;
        let put_back = self.put_back.insert(put_back);
        if put_back.tries_one_first() {
            self.page_size = 1;
        }
        let mut front = Vec::new();
        let tested = put_back.test_limit(&mut self.lanes, &mut front).await;
        self.receive(front);
        tested
    }

    fn receive(&mut self, page: Vec<Taken>) {
        self.largest = page.iter().map(|taken| taken.size).max().unwrap_or(1);
        self.page_size = self.page_size.min(self.full_page());
        for taken in page {
            self.among_requeued = taken.redelivered;
            self.among_fragile = self.put_back.iter().any(|it| it.is_fragile(&taken));
            if self.priorities == Priorities::NoneSeen
                && taken.message.properties.priority().is_some()
            {
                self.priorities = Priorities::Seen;
            }
            let new = match &mut self.put_back {
                Some(put_back) => put_back.unless_own(&mut self.lanes, taken),
                None => Some(taken),
            };
            self.delivered += u64::from(new.is_some());
            self.unseen.extend(new);
        }
    }

    /// The messages in the queue that this walk didn't put there.
    fn others_ready(&self) -> u64 {
        let own = self.put_back.as_ref().map_or(0, PutBack::own_in_queue);
        self.lanes.ready.saturating_sub(own)
    }

    /// How many messages the walk has yet to take.
    fn ahead(&mut self) -> u64 {
        let others = self.others_ready();
        let Some(end) = &mut self.end else {
            return if self.put_back.is_some() { others } else { 0 };
        };
        // Only once, or a steady flow of new messages would keep the walk going for ever.
        if self.delivered >= *end && self.priorities == Priorities::Seen {
            (*end, self.priorities) = (self.delivered + others, Priorities::AllowedFor);
        }
        others.min(end.saturating_sub(self.delivered))
    }

    /// Copies join the back of the queue, and requeued messages go behind those requeued earlier.
    /// Either way a walk that stops short rotates the queue, so it goes on where that is quick.
    async fn read_on_for_order(&mut self) -> Result<(), Error> {
        self.put_back().await?;
        let quick = (PAGES_FOR_ORDER * self.full_page()) as u64;
        while !self.failed
            && (self.end.is_some() || self.among_requeued)
            && (1..=quick).contains(&self.ahead())
        {
            self.page(u64::MAX).await?;
        }
        Ok(())
    }

    fn full_page(&self) -> usize {
        (PAGE_BYTES / self.largest).clamp(1, MAX_PAGE)
    }
}

impl Held {
    /// Takes the message out of the selection, and says whether it was in it.
    pub(super) fn claim(&mut self, selection: &mut Selection) -> bool {
        self.claim = selection.claim(self.id);
        self.claim.is_some()
    }

    /// False once the broker has taken the message back, after which a copy would be a duplicate.
    pub(super) fn is_ours(&self) -> bool {
        self.tag.is_ours()
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        crate::support::lock(&self.passed).extend(crate::support::lock(&self.taken).take());
    }
}

/// Removes these messages from the queue.
pub(super) async fn ack(messages: &[Held]) -> Result<(), Error> {
    for held in messages {
        *crate::support::lock(&held.taken) = None;
    }
    let tags = Vec::from_iter(messages.iter().map(|held| held.tag.clone()));
    lanes::ack(&tags).await?;
    let claims = messages.iter().flat_map(|held| &held.claim);
    claims.for_each(Claim::removed);
    Ok(())
}
