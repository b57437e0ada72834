//! Why a message was parked.

use std::fmt;

/// Why a message was parked or dead-lettered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// Its retries were used up.
    Exhausted,
    /// The handler returned [`Failure::permanent`](crate::Failure::permanent).
    Permanent,
    /// An extractor could not decode it.
    Undecodable,
    /// It matched no route of a [`Router`](crate::Router) that has no fallback.
    Unrouted,
    /// It ended the process, while running alone, too often.
    Crash,
    /// It was postponed past [`Policy::max_age`](crate::Policy::max_age), or its handler chose
    /// a delay past the limit of 30 days.
    TooOld,
    /// A retry needed a copy, and its headers cannot be published whole.
    Unmovable,
    /// Its routing key, a property or a header name is not valid UTF-8.
    Unreadable,
    /// It is a copy of another site's retry, which came here because a policy federates this
    /// library's exchanges. It was not run, since that site has the message too.
    Federated,
    /// From the broker: a consumer nacked it.
    Rejected,
    /// From the broker: its time to live ran out.
    Expired,
    /// From the broker: it was pushed out of a full queue.
    MaxLength,
    /// From the broker: it was delivered too often.
    DeliveryLimit,
    /// The message doesn't say, or says something that this version doesn't know.
    Unknown,
}

impl Reason {
    const NAMES: [(Self, &'static str); 13] = [
        (Self::Exhausted, "exhausted"),
        (Self::Permanent, "permanent"),
        (Self::Undecodable, "undecodable"),
        (Self::Unrouted, "unrouted"),
        (Self::Crash, "crash"),
        (Self::TooOld, "too_old"),
        (Self::Unmovable, "unmovable"),
        (Self::Unreadable, "unreadable"),
        (Self::Federated, "federated"),
        (Self::Rejected, "rejected"),
        (Self::Expired, "expired"),
        (Self::MaxLength, "maxlen"),
        (Self::DeliveryLimit, "delivery_limit"),
    ];

    /// The word in the `dlx-retry-reason` and `x-death` headers.
    pub fn as_str(self) -> &'static str {
        let entry = Self::NAMES.iter().find(|(reason, _)| *reason == self);
        entry.map_or("unknown", |(_, name)| name)
    }

    pub(crate) fn named(name: &str) -> Self {
        let entry = Self::NAMES.iter().find(|(_, known)| *known == name);
        entry.map_or(Self::Unknown, |(reason, _)| *reason)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// What an [`on_parked`](crate::Consumer::on_parked) hook is told.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cause {
    /// Why the message was parked.
    pub reason: Reason,
    /// The last error and its sources, on one line of at most 4 KiB.
    pub error: String,
    /// The label from [`Failure::kind`](crate::Failure::kind), or `panic` or `timeout`.
    pub kind: Option<&'static str>,
    /// How many attempts failed.
    pub attempts: u32,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.reason, self.error)
    }
}
