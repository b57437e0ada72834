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
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::warn;

use self::sign::{Sign, SignKind};
use self::slow::SlowDeliveries;
use crate::{Message, lock};

/// A delivery that is held for longer is remembered, in case the broker takes it back.
pub(super) const SLOW: Duration = Duration::from_millis(250);
/// An inferred timeout may be wrong, so it is dropped after this long, or 100 times its length.
const INFERRED_KEPT: Duration = Duration::from_secs(3600);
/// A message that is taken back this often gets a timeout of its own.
const RETURNS_ALLOWED: u32 = 3;
/// Nothing says when such a message is done with, so their list is dropped when it is full.
const RETURNS_KEPT: usize = 1 << 14;

pub(crate) struct AttemptTimeout {
    queue: String,
    configured: Duration,
    lowered: Notify,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    lowered: Option<Lowered>,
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
    pub(super) fn new(queue: &str, configured: Duration) -> Self {
        Self {
            queue: queue.into(),
            configured,
            lowered: Notify::new(),
            state: Mutex::default(),
        }
    }

    /// Resolves with the timeout once an attempt that begins now has run that long.
    pub(super) async fn elapsed(&self, message: &Message) -> Duration {
        let began = Instant::now();
        // Most attempts end within this, and never touch the lock.
        sleep(SLOW.min(self.configured)).await;
        loop {
            let lowered = self.lowered.notified();
            let limit = self.limit_for(message);
            tokio::select! {
                () = sleep_until(began + limit) => return limit,
                () = lowered => {}
            }
        }
    }

    /// How long a handler may take to stop after the timeout, if the broker's leaves little time.
    pub(super) fn margin(&self, message: &Message) -> Option<Duration> {
        let limit = self.limit_for(message);
        (limit < self.configured).then_some(limit / 8)
    }

    /// The broker has named its timeout.
    pub(crate) fn fit_within(&self, brokers: Duration) {
        self.lower(brokers, Lowered::within(brokers));
    }

    /// The broker cancelled, at `now`, a consumer that began at `since`, and the queue is still there.
    pub(crate) fn note_cancel(&self, since: Instant, now: Instant) {
        let oldest = lock(&self.state).slow.oldest_since(since);
        if let Some(arrived) = oldest {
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
    pub(super) fn note_redelivery(&self, message: &Message, now: Instant) -> bool {
        let Some((slow, held)) = lock(&self.state).slow.find(message, now) else {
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
            self.note_return(message, Lowered::inferred(held, now));
        }
        true
    }

    /// `through_a_loop` if it was the user's loop that received it.
    pub(super) fn note_slow(&self, message: &Message, arrived: Instant, through_a_loop: bool) {
        lock(&self.state).slow.add(message, arrived, through_a_loop);
    }

    /// The layer kept the user's loop waiting this long before it was ready.
    pub(crate) fn note_unready(&self, waited: Duration) {
        if waited > SLOW / 5 {
            lock(&self.state).slow.loop_resumed();
        }
    }

    /// After `note_slow`.
    pub(super) fn note_settled(&self, message: &Message, arrived: Instant, requeued: bool) {
        lock(&self.state).slow.settle(message, arrived, requeued);
    }

    /// Whether the broker has taken the delivery back, or is about to, so that a copy would double it.
    pub(super) fn was_taken_back(&self, message: &Message, arrived: Instant) -> bool {
        let limit = self.limit();
        // The broker's timeout is a quarter longer than a lowered one, and runs from the delivery.
        (limit < self.configured && arrived.elapsed() > limit + limit / 5)
            || lock(&self.state).slow.has_come_back(message, arrived)
    }

    fn limit(&self) -> Duration {
        let lowered = lock(&self.state).lowered;
        lowered.and_then(Lowered::now).unwrap_or(self.configured)
    }

    fn limit_for(&self, message: &Message) -> Duration {
        let limit = self.limit();
        if lock(&self.state).returns.is_empty() {
            return limit;
        }
        let fingerprint = message.fingerprint();
        let own = lock(&self.state).returns.get(&fingerprint).copied();
        let own = own.and_then(|(_, lowered)| lowered?.now());
        own.map_or(limit, |own| own.min(limit))
    }

    fn note(&self, sign: Sign) {
        let confirmed = sign.confirm(&mut lock(&self.state).last_sign);
        if let Some(brokers) = confirmed {
            self.lower(brokers, Lowered::inferred(brokers, sign.seen));
        }
    }

    fn note_return(&self, message: &Message, lowered: Lowered) {
        let (fingerprint, limit) = (message.fingerprint(), self.limit_for(message));
        let returns = &mut lock(&self.state).returns;
        if returns.len() == RETURNS_KEPT && !returns.contains_key(&fingerprint) {
            *returns = HashMap::new();
        }
        let (count, own) = returns.entry(fingerprint).or_default();
        *count = count.saturating_add(1);
        if *count >= RETURNS_ALLOWED && lowered.timeout < limit {
            *own = Some(lowered);
            self.lowered.notify_waiters();
            warn!(queue = self.queue, timeout = ?lowered.timeout, slow = ?message, "lowered the timeout of a message that the broker keeps taking back");
        }
    }

    fn lower(&self, brokers: Duration, lowered: Lowered) {
        let timeout = lowered.timeout;
        // A second measure of the same timeout is no news.
        if timeout + timeout / 10 >= self.limit() && self.limit() < brokers {
            return;
        }
        lock(&self.state).lowered = Some(lowered);
        self.lowered.notify_waiters();
        warn!(queue = self.queue, ?timeout, consumer_timeout = ?brokers, "lowered the timeout to fit the broker's consumer timeout");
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
    fn now(self) -> Option<Duration> {
        let holds = self.lapses.is_none_or(|lapses| Instant::now() < lapses);
        holds.then_some(self.timeout)
    }
}
