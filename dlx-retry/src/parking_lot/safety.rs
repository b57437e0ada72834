//! What the work queue may do with a message that waits in it. It does no I/O.

use std::time::Duration;

use super::arguments::{Arguments, DEAD_LETTER_EXCHANGE};
use crate::model::Error;

const TTL: &str = "x-message-ttl";
const MAX_LENGTH: &str = "x-max-length";
const MAX_BYTES: &str = "x-max-length-bytes";
const EXPIRES: &str = "x-expires";

/// From the least harm to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Risk {
    /// When full it refuses, and it parks whatever a policy expires.
    None,
    /// It parks the copies that it has no room or no time for.
    ParksCopies,
    /// It makes room by parking older messages, at most once.
    ParksOthers,
    /// It may drop messages, or be deleted with them.
    Loses,
}

/// What may remove a message that is alone in the queue, as far as is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Limits {
    pub(super) ttl: Option<Duration>,
    /// Zero if the queue has no room for any message.
    pub(super) bytes: Option<u64>,
}

impl Limits {
    /// The stricter of each.
    pub(super) fn and(self, other: Self) -> Self {
        Self {
            ttl: self.ttl.into_iter().chain(other.ttl).min(),
            bytes: self.bytes.into_iter().chain(other.bytes).min(),
        }
    }

    /// Whether a message of this size may have been dropped within this time.
    pub(super) fn may_drop(self, size: usize, within: Duration) -> bool {
        self.ttl.is_some_and(|ttl| within >= ttl)
            || self.bytes.is_some_and(|bytes| size as u64 >= bytes)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Safety {
    pub(super) risk: Risk,
    /// Why the queue isn't safe, for an operator.
    pub(super) reason: String,
    pub(super) limits: Limits,
    /// Whether its arguments show a limit, as opposed to there being a policy that we cannot see.
    pub(super) has_a_limit: bool,
    pub(super) dead_letters: bool,
    /// Whether only one consumer at a time is given messages, if that is known.
    pub(super) single_active_consumer: Option<bool>,
}

impl Safety {
    /// `parking_exchange` is the exchange that leads to the parking lot, if there is one.
    pub(super) fn of(arguments: &Arguments, parking_exchange: Option<&str>) -> Self {
        let parks =
            parking_exchange.is_some() && arguments.text(DEAD_LETTER_EXCHANGE) == parking_exchange;
        let vanishes = arguments.auto_delete || arguments.number(EXPIRES).is_some();
        let number = |name| arguments.number(name).map(i64::unsigned_abs);
        let ttl = number(TTL).map(Duration::from_millis);
        let no_room = number(MAX_LENGTH).filter(|length| *length == 0);
        let bytes = no_room.or(number(MAX_BYTES));
        let risk = match arguments.text("x-overflow") {
            _ if !parks || vanishes => Risk::Loses,
            Some("reject-publish") if ttl.is_none() => Risk::None,
            Some("reject-publish" | "reject-publish-dlx") => Risk::ParksCopies,
            _ => Risk::ParksOthers,
        };
        let limits: Vec<_> = [MAX_LENGTH, MAX_BYTES, TTL, EXPIRES]
            .into_iter()
            .filter_map(|name| Some(format!("{name} {}", arguments.number(name)?)))
            .collect();
        let reason = match risk {
            _ if arguments.auto_delete => "it is auto-delete".into(),
            _ if !limits.is_empty() => format!("it has {}", limits.join(" and ")),
            Risk::Loses => "a policy, which AMQP doesn't show, could make it drop messages".into(),
            _ => "when full it pushes out its oldest messages".into(),
        };
        Self {
            risk,
            reason,
            limits: Limits { ttl, bytes },
            has_a_limit: arguments.has_a_limit(),
            dead_letters: arguments.text(DEAD_LETTER_EXCHANGE).is_some(),
            single_active_consumer: Some(arguments.is_set("x-single-active-consumer")),
        }
    }

    pub(super) fn unknown(cause: &Error) -> Self {
        Self {
            risk: Risk::Loses,
            reason: format!("its arguments cannot be read ({cause})"),
            limits: Limits::default(),
            has_a_limit: false,
            dead_letters: false,
            single_active_consumer: None,
        }
    }

    /// For a queue that the caller knows to have a dangerous policy.
    pub(super) fn distrusted(self) -> Self {
        match self.risk {
            Risk::Loses => self,
            _ => Self {
                risk: Risk::Loses,
                reason: "a policy can make it drop messages".into(),
                ..self
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use lapin::types::AMQPValue;

    use super::*;
    use crate::format::headers::from_text;
    use crate::format::topology::Names;

    fn risk(name: &str, value: AMQPValue, parking_exchange: Option<&str>) -> Risk {
        let mut arguments = Arguments::of_default_queue(&Names::new("q").unwrap()).unwrap();
        arguments.values.insert(name.into(), value);
        Safety::of(&arguments, parking_exchange).risk
    }

    #[test]
    fn the_stricter_limit_says_whether_a_lone_message_may_be_gone() {
        let millis = Duration::from_millis;
        let limits = |ttl, bytes| Limits {
            ttl: Some(millis(ttl)),
            bytes,
        };
        let both = limits(100, None).and(limits(500, Some(64)));
        assert!(!both.may_drop(63, millis(99)));
        assert!(both.may_drop(64, millis(0)) && both.may_drop(0, millis(100)));
        assert!(!Limits::default().may_drop(usize::MAX, Duration::MAX));
    }

    #[test]
    fn only_a_queue_that_refuses_when_full_and_parks_its_dead_letters_is_safe() {
        let ours = Some("q.dlx");
        assert_eq!(risk("x-max-length", 5.into(), ours), Risk::None);
        assert_eq!(risk("x-max-length", 5.into(), None), Risk::Loses);
        assert_eq!(risk(TTL, 5.into(), ours), Risk::ParksCopies);
        assert_eq!(risk(EXPIRES, 5.into(), ours), Risk::Loses);
        let (drop_head, theirs) = (from_text("drop-head"), from_text("theirs"));
        assert_eq!(risk("x-overflow", drop_head, ours), Risk::ParksOthers);
        assert_eq!(risk(DEAD_LETTER_EXCHANGE, theirs, ours), Risk::Loses);
    }
}
