//! The time that an attempt may take: the policy's, or less to fit the broker's consumer timeout.
//!
//! Only our own timeout counts as a failed attempt, so it has to fire first. Before 4.3 the broker
//! names its timeout when it closes the channel. From 4.3 it silently takes the delivery back and
//! cancels the consumer, so the length is inferred from how long deliveries had been held.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::warn;

use crate::{Message, lock};

/// A delivery that is held for longer is remembered, in case the broker takes it back.
pub(super) const SLOW: Duration = Duration::from_millis(250);
const SETTLED_KEPT: usize = 1024;
/// An inferred timeout may be wrong, so it is dropped after this long, or 100 times its length.
const INFERRED_KEPT: Duration = Duration::from_secs(3600);

pub(crate) struct AttemptTimeout {
    queue: String,
    configured: Duration,
    lowered: Notify,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// With the time at which it lapses, if it does.
    lowered: Option<(Duration, Option<Instant>)>,
    /// Slow deliveries, by their arrival and id.
    unsettled: BTreeMap<(Instant, usize), SlowDelivery>,
    /// The identity, arrival and holding time of the last slow ones that were settled.
    settled: VecDeque<(Identity, Instant, Duration)>,
    last_sign: Option<Sign>,
}

/// A message's fingerprint and its failures so far.
type Identity = (u64, u32);

struct SlowDelivery {
    identity: Identity,
    taken_back: bool,
}

/// Something that suggests a consumer timeout of about `held`. Each kind has other causes too.
#[derive(Clone, Copy, Debug)]
struct Sign {
    kind: SignKind,
    arrived: Instant,
    held: Duration,
    seen: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SignKind {
    Cancelled,
    Redelivered,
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
    pub(super) async fn elapsed(&self) -> Duration {
        let began = Instant::now();
        // Most attempts end within this, and never touch the lock.
        sleep(SLOW.min(self.configured)).await;
        loop {
            let lowered = self.lowered.notified();
            let limit = self.limit();
            tokio::select! {
                () = sleep_until(began + limit) => return limit,
                () = lowered => {}
            }
        }
    }

    /// How long a handler may take to stop after the timeout, if the broker's leaves little time.
    pub(super) fn margin(&self) -> Option<Duration> {
        let limit = self.limit();
        (limit < self.configured).then_some(limit / 8)
    }

    /// The broker has named its timeout.
    pub(crate) fn fit_within(&self, brokers: Duration) {
        self.lower(brokers, None);
    }

    /// The broker cancelled, at `now`, a consumer that began at `since`, and the queue is still there.
    pub(crate) fn note_cancel(&self, since: Instant, now: Instant) {
        let state = lock(&self.state);
        let oldest = state.unsettled.range((since, 0)..).next();
        let oldest = oldest.map(|((arrived, _), _)| *arrived);
        drop(state);
        if let Some(arrived) = oldest {
            self.note(Sign {
                kind: SignKind::Cancelled,
                arrived,
                held: now.saturating_duration_since(arrived),
                seen: now,
            });
        }
    }

    /// For a message that has come back with no connection lost. Gives whether we were the ones who
    /// held it for long.
    pub(super) fn note_redelivery(&self, message: &Message, now: Instant) -> bool {
        let wanted = identity(message);
        let mut state = lock(&self.state);
        let mut unsettled = state.unsettled.iter_mut();
        let found = unsettled.find(|(_, slow)| slow.identity == wanted && !slow.taken_back);
        let found = found.map(|((arrived, _), slow)| {
            slow.taken_back = true;
            (*arrived, now.saturating_duration_since(*arrived))
        });
        let found = found.or_else(|| {
            let index = state.settled.iter().rposition(|slow| slow.0 == wanted)?;
            let (_, arrived, held) = state.settled.remove(index)?;
            Some((arrived, held))
        });
        drop(state);
        if let Some((arrived, held)) = found {
            self.note(Sign {
                kind: SignKind::Redelivered,
                arrived,
                held,
                seen: now,
            });
        }
        found.is_some()
    }

    pub(super) fn note_slow(&self, message: &Message, arrived: Instant) {
        let slow = SlowDelivery {
            identity: identity(message),
            taken_back: false,
        };
        let key = (arrived, message.delivery_id());
        lock(&self.state).unsettled.insert(key, slow);
    }

    /// After `note_slow`. One that we `requeued` comes back whatever the broker's timeout.
    pub(super) fn note_settled(&self, message: &Message, arrived: Instant, requeued: bool) {
        let mut state = lock(&self.state);
        let slow = state.unsettled.remove(&(arrived, message.delivery_id()));
        if let Some(slow) = slow.filter(|slow| !slow.taken_back && !requeued) {
            if state.settled.len() == SETTLED_KEPT {
                state.settled.pop_front();
            }
            let held = arrived.elapsed();
            state.settled.push_back((slow.identity, arrived, held));
        }
    }

    /// Whether the broker has taken the delivery back, or is about to, so that a copy would double it.
    pub(super) fn was_taken_back(&self, message: &Message, arrived: Instant) -> bool {
        let limit = self.limit();
        // The broker's timeout is a quarter longer than a lowered one, and runs from the delivery.
        if limit < self.configured && arrived.elapsed() > limit + limit / 5 {
            return true;
        }
        let state = lock(&self.state);
        let slow = state.unsettled.get(&(arrived, message.delivery_id()));
        slow.is_some_and(|slow| slow.taken_back)
    }

    fn limit(&self) -> Duration {
        match lock(&self.state).lowered {
            Some((limit, lapses)) if lapses.is_none_or(|lapses| Instant::now() < lapses) => limit,
            _ => self.configured,
        }
    }

    fn note(&self, sign: Sign) {
        let confirmed = sign.confirm(&mut lock(&self.state).last_sign);
        if let Some(brokers) = confirmed {
            self.lower(brokers, Some(sign.seen + INFERRED_KEPT.max(brokers * 100)));
        }
    }

    fn lower(&self, brokers: Duration, lapses: Option<Instant>) {
        let timeout = Duration::from_millis((brokers / 5 * 4).as_millis() as u64);
        // A second measure of the same timeout is no news.
        if timeout + timeout / 10 >= self.limit() && self.limit() < brokers {
            return;
        }
        lock(&self.state).lowered = Some((timeout, lapses));
        self.lowered.notify_waiters();
        warn!(queue = self.queue, ?timeout, consumer_timeout = ?brokers, "lowered the timeout to fit the broker's consumer timeout");
    }
}

impl Sign {
    /// Gives the broker's timeout if this sign and the last are independent, and agree.
    fn confirm(self, last: &mut Option<Self>) -> Option<Duration> {
        match *last {
            // Deliveries that are taken back together count once.
            Some(last) if last.kind == self.kind && self.arrived < last.seen => None,
            Some(earlier) if earlier.held.max(self.held) <= earlier.held.min(self.held) * 2 => {
                *last = Some(self);
                Some(earlier.held.min(self.held))
            }
            _ => {
                *last = Some(self);
                None
            }
        }
    }
}

fn identity(message: &Message) -> Identity {
    (message.fingerprint(), message.history().failures)
}

#[cfg(test)]
mod tests {
    use super::SignKind::{Cancelled, Redelivered};
    use super::*;

    /// Each sign is its kind, and the seconds at which its delivery arrived and it was seen.
    fn inferred(signs: &[(SignKind, u64, u64)]) -> Option<u64> {
        let (start, mut last) = (Instant::now(), None);
        let at = |seconds| start + Duration::from_secs(seconds);
        signs.iter().find_map(|&(kind, arrived, seen)| {
            let sign = Sign {
                kind,
                arrived: at(arrived),
                held: at(seen) - at(arrived),
                seen: at(seen),
            };
            Some(sign.confirm(&mut last)?.as_secs())
        })
    }

    #[cfg(feature = "testing")]
    #[test]
    fn a_delivery_as_old_as_the_brokers_timeout_counts_as_taken_back() {
        let seconds = Duration::from_secs;
        let timeout = AttemptTimeout::new("q", seconds(60));
        let message = crate::testing::MessageBuilder::new("").build();
        let taken_back = |age| timeout.was_taken_back(&message, Instant::now() - seconds(age));
        assert!(!taken_back(20));
        timeout.fit_within(seconds(20));
        assert_eq!([taken_back(16), taken_back(20)], [false, true]);
    }

    #[test]
    fn a_timeout_is_inferred_only_from_two_independent_signs_that_agree() {
        assert_eq!(inferred(&[(Cancelled, 0, 60)]), None);
        assert_eq!(
            inferred(&[(Redelivered, 0, 60), (Redelivered, 1, 61)]),
            None
        );
        assert_eq!(inferred(&[(Cancelled, 0, 60), (Cancelled, 70, 75)]), None);
        assert_eq!(
            inferred(&[(Cancelled, 0, 60), (Redelivered, 0, 62)]),
            Some(60)
        );
        assert_eq!(
            inferred(&[(Redelivered, 0, 65), (Redelivered, 65, 126)]),
            Some(61)
        );
    }
}
