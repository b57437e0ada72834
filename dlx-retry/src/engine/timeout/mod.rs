//! The time that an attempt may take: the policy's, or less to fit the broker's consumer timeout.
//!
//! Only our own timeout counts as a failed attempt, so it has to fire first. Before 4.3 the broker
//! names its timeout when it closes the channel. From 4.3 it silently takes the delivery back and
//! cancels the consumer, so the length is inferred from how long deliveries had been held.
//!
//! A length that is too short would park good messages. So a measure that may be wrong shortens
//! only the attempts of the message that gave it.

mod sign;
mod slow;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use self::sign::{Sign, SignKind};
use self::slow::SlowDeliveries;
use super::event::Note;
use crate::format::record::Received;

/// A delivery that is held for longer is remembered, in case the broker takes it back.
pub(crate) const SLOW: Duration = Duration::from_millis(250);
/// An inferred timeout may be wrong, so it is dropped after this long, or 100 times its length.
const INFERRED_KEPT: Duration = Duration::from_secs(3600);
/// A message that is taken back this often gets a timeout of its own.
const RETURNS_ALLOWED: u32 = 3;
/// Nothing says when such a message is done with, so their list is dropped when it is full.
const RETURNS_KEPT: usize = 1 << 14;

#[derive(Default)]
pub(crate) struct AttemptTimeout {
    configured: Duration,
    pub(super) notes: Vec<Note>,
    lowered: Option<Lowered>,
    /// The broker's consumer timeout, once it has been seen.
    brokers: Option<Duration>,
    slow: SlowDeliveries,
    last_sign: Option<Sign>,
    /// By fingerprint: how often a message came back with no reliable measure, and its own timeout.
    returns: HashMap<u64, (u32, Option<Lowered>)>,
}

#[derive(Clone, Copy)]
struct Lowered {
    timeout: Duration,
    lapses: Option<Instant>,
}

impl AttemptTimeout {
    pub(super) fn new(configured: Duration) -> Self {
        Self {
            configured,
            ..Self::default()
        }
    }

    pub(crate) fn limit_for(&self, message: &Received, now: Instant) -> Duration {
        let limit = self.limit(now);
        if self.returns.is_empty() {
            return limit;
        }
        let own = self.returns.get(&message.fingerprint());
        let own = own.and_then(|(_, lowered)| (*lowered)?.at(now));
        own.map_or(limit, |own| own.min(limit))
    }

    /// Whether the broker, as far as is known, leaves a delivery with us for this long.
    pub(crate) fn may_hold(&self, length: Duration) -> bool {
        (self.brokers).is_none_or(|brokers| length <= Lowered::within(brokers).timeout)
    }

    /// The broker has named its timeout.
    pub(crate) fn fit_within(&mut self, brokers: Duration, now: Instant) {
        self.lower(brokers, Lowered::within(brokers), now);
    }

    /// The broker cancelled, at `now`, a consumer that began at `since`, and the queue is still there.
    pub(crate) fn note_cancel(&mut self, since: Instant, now: Instant) {
        if let Some(arrived) = self.slow.oldest_since(since) {
            self.note(Sign {
                kind: SignKind::Cancelled,
                arrived,
                held: now.saturating_duration_since(arrived),
                seen: now,
                is_reliable: true,
            });
        }
    }

    /// For a message that has come back with no connection lost. Gives whether we were the ones who
    /// held it for long.
    pub(super) fn note_redelivery(&mut self, message: &Received, now: Instant) -> bool {
        let Some((slow, held)) = self.slow.find(message, now) else {
            return false;
        };
        self.note(Sign {
            kind: SignKind::Redelivered,
            arrived: slow.arrived,
            held,
            seen: now,
            is_reliable: slow.is_reliable,
        });
        if !slow.is_reliable {
            self.note_return(message, Lowered::inferred(held, now), now);
        }
        true
    }

    /// `through_a_loop` if it was the user's loop that received it.
    pub(crate) fn note_slow(&mut self, message: &Received, arrived: Instant, through_a_loop: bool) {
        self.slow.add(message, arrived, through_a_loop);
    }

    /// The service has just kept the user's loop waiting for long before it was ready.
    pub(crate) fn note_unready(&mut self, now: Instant) {
        self.slow.loop_resumed(now);
    }

    /// After `note_slow`.
    pub(crate) fn note_settled(
        &mut self,
        message: &Received,
        arrived: Instant,
        now: Instant,
        requeued: bool,
    ) {
        self.slow.settle(message, arrived, now, requeued);
    }

    /// Whether the broker has taken the delivery back, or is about to, so that a copy would double it.
    pub(super) fn was_taken_back(
        &self,
        message: &Received,
        arrived: Instant,
        now: Instant,
    ) -> bool {
        let limit = self.limit(now);
        // The broker's timeout is a quarter longer than a lowered one, and runs from the delivery.
        (limit < self.configured && now - arrived > limit + limit / 5)
            || self.slow.has_come_back(message, arrived)
    }

    fn limit(&self, now: Instant) -> Duration {
        let lowered = self.lowered.and_then(|lowered| lowered.at(now));
        lowered.unwrap_or(self.configured)
    }

    fn note(&mut self, sign: Sign) {
        if let Some(brokers) = sign.confirm(&mut self.last_sign) {
            self.lower(brokers, Lowered::inferred(brokers, sign.seen), sign.seen);
        }
    }

    fn note_return(&mut self, message: &Received, lowered: Lowered, now: Instant) {
        let (fingerprint, limit) = (message.fingerprint(), self.limit_for(message, now));
        if self.returns.len() == RETURNS_KEPT && !self.returns.contains_key(&fingerprint) {
            self.returns = HashMap::new();
        }
        let (count, own) = self.returns.entry(fingerprint).or_default();
        *count = count.saturating_add(1);
        if *count >= RETURNS_ALLOWED && lowered.timeout < limit {
            *own = Some(lowered);
            let note = Note::MessageTimeoutLowered(lowered.timeout);
            self.notes.extend([note, Note::Changed]);
        }
    }

    fn lower(&mut self, brokers: Duration, lowered: Lowered, now: Instant) {
        let (timeout, limit) = (lowered.timeout, self.limit(now));
        self.brokers = Some(brokers);
        // A second measure of the same timeout is no news.
        if timeout + timeout / 10 < limit || limit >= brokers {
            self.lowered = Some(lowered);
            let note = Note::TimeoutLowered { timeout, brokers };
            self.notes.extend([note, Note::Changed]);
        }
    }
}

impl Lowered {
    fn within(brokers: Duration) -> Self {
        Self {
            timeout: Duration::from_millis((brokers / 5 * 4).as_millis() as u64),
            lapses: None,
        }
    }

    fn inferred(brokers: Duration, seen: Instant) -> Self {
        Self {
            lapses: Some(seen + INFERRED_KEPT.max(brokers * 100)),
            ..Self::within(brokers)
        }
    }

    /// The timeout, unless it has lapsed.
    fn at(self, now: Instant) -> Option<Duration> {
        let holds = self.lapses.is_none_or(|lapses| now < lapses);
        holds.then_some(self.timeout)
    }
}
