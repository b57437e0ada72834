//! Returns the messages that a walk has passed over, without using them up.
//!
//! A requeue is the obvious way, but policies that AMQP doesn't show can make it harmful. Before
//! RabbitMQ 4.3 it counts against a `delivery-limit`, past which the broker deletes the message.
//! From 4.3 only a lost connection counts, but `delayed-retry-type` hides a requeued message.
//!
//! | | how messages go back |
//! |---|---|
//! | as a rule | A fresh copy is confirmed, and then the original is acked. |
//! | a long parking lot, which copies would reorder | They are requeued, if a test shows that to be harmless. |
//! | someone else's classic queue | They are requeued, which is harmless there. |
//! | no copy can be published | They are requeued, one ahead of the rest, with a [`Backup`]. |

use std::sync::atomic::Ordering;

use tokio::time::Instant;

use super::backup::{self, Backup};
use super::copier::Copier;
use super::lanes::{Lanes, Taken};
use super::reader::{MAX_PAGE, PAGE_BYTES, PAGES_FOR_ORDER};
use super::{Id, Parked, ParkingLot, limit_test};
use crate::model::{Error, ErrorKind};
use crate::support::lock;
use crate::transport::Version;

const FIRST_WITH_FREE_REQUEUE: Version = Version([4, 3, 0]);
/// Above this, a walk that stops early doesn't go on to the end to restore the order.
const LONG: u64 = (PAGES_FOR_ORDER * MAX_PAGE) as u64;
/// The most that is kept in memory to be copied later.
const WAITING_BYTES: usize = 4 * PAGE_BYTES;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Look,
    /// Only a copy will do. The walk goes to the end, so a long parking lot keeps its order too.
    Renew,
}

pub(super) struct PutBack<'a> {
    lot: &'a ParkingLot,
    purpose: Purpose,
    /// How many messages are to be requeued, apart from this walk's copies.
    uncopied: u64,
    /// Or why no copy can be published.
    copier: Result<Copier<'a>, Error>,
    copying: bool,
    is_long: bool,
    /// Whether a requeue might reach a delivery limit.
    requeue_is_risky: bool,
    first: First,
    /// Marks this walk's copies.
    walk: i64,
    has_copied: bool,
    /// How many of them are in the queue.
    copies: u64,
    /// A full parking lot refused their copies. It has more room once the walk holds more.
    refused: Vec<Taken>,
    /// Our own copies, which came round again because of their priority.
    overtakers: Vec<Taken>,
    /// The message that [`limit_test`] sent to the back, and its place.
    displaced: Option<(Id, usize)>,
    backup: Backup,
}

/// The first message, when it is requeued ahead of the rest to see what the broker does with it.
#[derive(Clone, Copy, PartialEq)]
enum First {
    ToBeTried,
    InQueue(Id),
    Done,
}

pub(super) fn requeue_is_free(lot: &ParkingLot) -> bool {
    lot.traits.is_classic || lot.connection.version() >= FIRST_WITH_FREE_REQUEUE
}

pub(super) fn requeue_may_hide(lot: &ParkingLot) -> bool {
    requeue_is_free(lot) && !lot.traits.is_classic
}

impl<'a> PutBack<'a> {
    /// Decides before any message is taken, since a message that is held has to go back somehow.
    pub(super) async fn choose(
        lot: &'a ParkingLot,
        purpose: Purpose,
        depth: u64,
    ) -> Result<Self, Error> {
        let copier = match lot.traits.is_classic && purpose == Purpose::Look {
            true => Err(Error::invalid("a classic queue needs no copies")),
            false => Copier::open(lot).await,
        };
        let (free, is_long) = (
            requeue_is_free(lot),
            depth > LONG && purpose == Purpose::Look,
        );
        match &copier {
            Err(error) if purpose == Purpose::Renew => return Err(error.clone()),
            // We had to publish on the connection that reads, and it can no longer settle.
            Err(error) if lot.connection.is_blocked() => return Err(error.clone()),
            Err(obstacle) if !free => backup::refuse_after_rescue(&lot.names, obstacle)?,
            _ => {}
        }
        let copying = copier.is_ok() && !(free && is_long);
        // On 4.3 the point is to change to copies, and before that to stop while few are held.
        let try_first = !copying && (copier.is_ok() || !free);
        Ok(Self {
            lot,
            purpose,
            uncopied: 0,
            copier,
            copying,
            is_long,
            requeue_is_risky: !free,
            first: if try_first {
                First::ToBeTried
            } else {
                First::Done
            },
            walk: fastrand::i64(..),
            has_copied: false,
            copies: 0,
            refused: Vec::new(),
            overtakers: Vec::new(),
            displaced: None,
            backup: Backup::new(),
        })
    }

    pub(super) fn tries_one_first(&self) -> bool {
        self.first == First::ToBeTried
    }

    /// Whether this message may be at a delivery limit, where one more kill would drop it.
    pub(super) fn is_fragile(&self, taken: &Taken) -> bool {
        let untested = self.requeue_is_risky || requeue_is_free(self.lot);
        let count = taken.delivery_count;
        let covered =
            || lock(&self.lot.limit_proof).is_some_and(|proof| proof.covers(count, Instant::now()));
        count > 0 && untested && self.copier.is_ok() && !covered()
    }

    pub(super) fn has_copied(&self) -> bool {
        self.has_copied
    }

    pub(super) fn own_in_queue(&self) -> u64 {
        self.copies + u64::from(matches!(self.first, First::InQueue(_)))
    }

    /// Changes to requeuing in a long parking lot, if that proves harmless. The messages that it
    /// takes on the way are left in `front`.
    pub(super) async fn test_limit(
        &mut self,
        lanes: &mut Lanes<'_>,
        front: &mut Vec<Taken>,
    ) -> Result<(), Error> {
        if let Ok(copier) = &self.copier
            && self.is_long
            && self.requeue_is_risky
            && let Some((spare, proof)) = limit_test::run(copier, lanes, front).await?
        {
            (self.copying, self.requeue_is_risky) = (false, false);
            self.displaced = Some((spare, lanes.place()));
            *lock(&self.lot.limit_proof) = Some(proof);
        }
        Ok(())
    }

    /// Keeps a message that this walk has met before, and gives back any other.
    pub(super) fn unless_own(&mut self, lanes: &mut Lanes<'_>, taken: Taken) -> Option<Taken> {
        let id = taken.message.id;
        if taken.copied_by == Some(self.walk) {
            self.copies = self.copies.saturating_sub(1);
            self.overtakers.push(taken);
            return None;
        }
        if taken.redelivered && self.first == First::InQueue(id) {
            self.first = First::Done;
            lanes.requeue_at(0, &taken.tag);
            self.requeue_later([taken]);
            return None;
        }
        if let Some((_, place)) = self.displaced.take_if(|(spare, _)| *spare == id) {
            lanes.requeue_at(place, &taken.tag);
        }
        Some(taken)
    }

    pub(super) async fn pass(
        &mut self,
        lanes: &mut Lanes<'_>,
        mut passed: Vec<Taken>,
    ) -> Result<(), Error> {
        let free = requeue_is_free(self.lot);
        // These were held by a reader that was killed, which does count on 4.3.
        if free && self.copier.is_ok() && passed.iter().any(|taken| taken.delivery_count > 0) {
            self.copying = true;
        }
        let mut tried = Ok(());
        if self.tries_one_first() && !passed.is_empty() {
            self.first = First::Done;
            // One that has never been requeued would come straight back, and be counted twice.
            if !self.copying && (free || passed[0].redelivered) {
                tried = self.try_first(lanes, passed.remove(0)).await;
            }
        }
        // From 4.3 priorities are strict, so another copy would only overtake again.
        if !free {
            passed.append(&mut self.overtakers);
        } else if size(&self.overtakers) > WAITING_BYTES {
            self.overtakers.clear();
        }
        let copied = self.copy(lanes, passed).await;
        if size(&self.refused) > WAITING_BYTES {
            let refused = std::mem::take(&mut self.refused);
            self.requeue_later(refused);
        }
        tried.and(copied).and(self.backup.fault())
    }

    /// Copies or requeues whatever is still held, and checks that it is all back.
    pub(super) async fn finish(mut self, lanes: &mut Lanes<'_>) -> Result<(), Error> {
        let overtakers = std::mem::take(&mut self.overtakers);
        let copied = self.copy(lanes, overtakers).await;
        let refused = std::mem::take(&mut self.refused);
        self.requeue_later(refused);
        let requeued = lanes.release().await?;
        // A few can go by other means, such as a time to live.
        if requeue_may_hide(self.lot) && requeued.missing * 2 > requeued.all {
            self.lot
                .hidden
                .fetch_add(requeued.missing, Ordering::Relaxed);
        }
        let dropped = self.backup.dropped(requeued.missing)?;
        rescue(self.lot, &self.copier, dropped).await.and(copied)?;
        if self.purpose == Purpose::Look || self.uncopied == 0 {
            return Ok(());
        }
        let cause = self.copier.err().unwrap_or_else(|| {
            let cause = "the parking lot is full, or they are too large to publish again";
            Error::new(ErrorKind::Refused, cause)
        });
        Err(cause.context(format!("{} could not be copied", self.uncopied)))
    }

    async fn try_first(&mut self, lanes: &mut Lanes<'_>, first: Taken) -> Result<(), Error> {
        if lanes.requeue_one(&first.tag).await? {
            self.first = First::InQueue(first.message.id);
        } else if requeue_is_free(self.lot) {
            self.lot.hidden.fetch_add(1, Ordering::Relaxed);
            self.copying = true;
        } else {
            rescue(self.lot, &self.copier, [Ok(first.message)].into_iter()).await?;
        }
        Ok(())
    }

    async fn copy(&mut self, lanes: &mut Lanes<'_>, mut passed: Vec<Taken>) -> Result<(), Error> {
        let Some(copier) = self.copier.as_ref().ok().filter(|_| self.copying) else {
            self.requeue_later(passed);
            return Ok(());
        };
        passed.splice(..0, self.refused.drain(..));
        let outcome = copier.replace(passed, self.walk).await?;
        self.has_copied |= outcome.copied > 0;
        self.copies += outcome.copied;
        lanes.ready += outcome.copied;
        self.refused = outcome.refused;
        self.requeue_later(outcome.left);
        if let Some(obstacle) = outcome.obstacle {
            self.copier = Err(obstacle);
        }
        Ok(())
    }

    /// They stay unacked until the walk ends.
    fn requeue_later(&mut self, messages: impl IntoIterator<Item = Taken>) {
        for taken in messages {
            self.uncopied += u64::from(taken.copied_by != Some(self.walk));
            if self.requeue_is_risky {
                self.backup.keep(&taken.message, taken.delivery_count);
            }
        }
    }
}

/// Parks again what the broker has dropped, or else saves it to a file and fails.
async fn rescue(
    lot: &ParkingLot,
    copier: &Result<Copier<'_>, Error>,
    dropped: impl Iterator<Item = Result<Parked, Error>>,
) -> Result<(), Error> {
    let (mut copier, mut dropped) = (copier.as_ref().map_err(Error::clone), dropped);
    while let Some(message) = dropped.next() {
        let message = message?;
        if let Ok(working) = copier
            && let Err(error) = working.park(&message).await
        {
            copier = Err(error);
        }
        if let Err(obstacle) = &copier {
            let rest = [Ok(message)].into_iter().chain(dropped);
            return Err(backup::save(&lot.names, rest, obstacle));
        }
    }
    Ok(())
}

fn size(messages: &[Taken]) -> usize {
    messages.iter().map(|taken| taken.size).sum()
}
