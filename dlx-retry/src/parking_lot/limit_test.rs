//! Finds out whether a requeue would reach the parking lot's delivery limit, before RabbitMQ 4.3.
//!
//! Only a message in this very queue can show that. So one is copied, which makes the original a
//! spare, and the spare is requeued until it has been delivered more often than any other.

use std::time::Duration;

use tokio::time::Instant;

use super::Id;
use super::copier::Copier;
use super::lanes::{self, Lanes, Taken};
use super::reader::{MAX_PAGE, PAGE_BYTES};
use crate::model::Error;

const PAGE: u16 = 32;
/// The most messages, and bytes, that are held in memory to get to a spare.
const FRONT: (usize, usize) = (4 * MAX_PAGE, 2 * PAGE_BYTES);
/// One delivery for this walk, and two for later ones that are killed before they can test.
const MARGIN: u32 = 3;
/// Each is a round trip. Past this, copies start the counts afresh.
const MOST_REQUEUES: u32 = 50;
/// A policy may change, so later walks rely on a test only for this long.
const PROOF_KEPT: Duration = Duration::from_secs(600);

/// What a test that was passed has shown.
#[derive(Clone, Copy)]
pub(super) struct Proof {
    requeues: u32,
    at: Instant,
}

impl Proof {
    /// Whether a message with this count is known to survive one more requeue.
    pub(super) fn covers(self, delivery_count: u32, now: Instant) -> bool {
        delivery_count < self.requeues && now < self.at + PROOF_KEPT
    }
}

/// Gives the spare's id if requeuing is harmless. Its copy is then at the back of the queue.
pub(super) async fn run(
    copier: &Copier<'_>,
    lanes: &mut Lanes<'_>,
    front: &mut Vec<Taken>,
) -> Result<Option<(Id, Proof)>, Error> {
    // A requeued message goes behind those requeued earlier, so we have to hold all of those for
    // the spare to come straight back.
    let mut bytes = 0;
    while front.last().is_none_or(|last| last.redelivered) {
        let page = lanes.take(if front.is_empty() { 1 } else { PAGE }).await?;
        let ended = page.is_empty();
        bytes += page.iter().map(|taken| taken.size).sum::<usize>();
        front.extend(page);
        if ended || front.len() > FRONT.0 || bytes > FRONT.1 {
            return Ok(None);
        }
    }
    let highest = front.iter().map(|taken| taken.delivery_count).max();
    let requeues = highest.unwrap_or(0).saturating_add(MARGIN);
    if requeues > MOST_REQUEUES {
        return Ok(None);
    }
    let Some(mut spare) = lanes.take(1).await?.pop() else {
        return Ok(None);
    };
    if copier.park_unchanged(&spare).await.is_err() {
        front.push(spare);
        return Ok(None);
    }
    let id = spare.message.id;
    for _ in 0..requeues {
        lanes.requeue_page(&spare.tag).await?;
        match lanes.take(1).await?.pop() {
            Some(next) if next.redelivered && next.message.id == id => spare = next,
            other => {
                front.extend(other);
                return Ok(None);
            }
        }
    }
    lanes::ack(&[spare.tag]).await?;
    let at = Instant::now();
    Ok(Some((id, Proof { requeues, at })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_covers_only_counts_that_the_spare_survived_and_only_for_a_while() {
        let (requeues, at) = (3, Instant::now());
        let covered = |now| [2, 3].map(|count| Proof { requeues, at }.covers(count, now));
        assert_eq!(covered(at), [true, false]);
        assert_eq!(covered(at + PROOF_KEPT), [false, false]);
    }
}
