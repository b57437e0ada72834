//! Whether a queue that we read beside the work queue is still ours alone.
//!
//! Another service may have a queue called `Q.forward` or `Q.suspects`, and may begin to use it
//! after we have declared it. Then we leave it to them, and send to the parking lot instead.

use std::time::Duration;

use tokio::time::Instant;
use tracing::warn;

use super::ManagedQueue;
use crate::format::topology::SideQueue;
use crate::support::lock;

/// A quorum queue also counts a worker as a consumer while it passes one message on.
const STANDING: Duration = Duration::from_secs(3);
/// The longest that a queue is left to a consumer that has gone, and may be restarting.
const LONGEST_ABSENCE: Duration = Duration::from_secs(600);

/// Something seen of a queue that bears on whose it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sign {
    OtherArguments,
    /// One that didn't come through our exchanges.
    ForeignMessage,
    ConsumerAtStart,
    Counts {
        ready: u32,
        consumers: u32,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Owner {
    #[default]
    Us,
    /// Still ours, though it has had a consumer at every look since then.
    Doubtful(Instant),
    /// That is no proof, so it is ours again once the consumer has been gone as long as it stayed.
    Consumer {
        first: Instant,
        last: Instant,
    },
    Other,
}

impl Owner {
    fn after(self, sign: Sign, now: Instant) -> Self {
        let consumer = |first| Self::Consumer { first, last: now };
        let (ready, consumers) = match sign {
            _ if self == Self::Other => return self,
            Sign::OtherArguments | Sign::ForeignMessage => return Self::Other,
            Sign::ConsumerAtStart => return consumer(now),
            Sign::Counts { ready, consumers } => (ready, consumers),
        };
        match self {
            Self::Consumer { first, .. } if consumers > 0 => consumer(first),
            Self::Consumer { first, last } if now - last < LONGEST_ABSENCE.min(last - first) => {
                self
            }
            // A ready message tells more than a count, by the way that it came.
            _ if consumers == 0 || ready > 0 => Self::Us,
            Self::Doubtful(first) if now - first >= STANDING => consumer(first),
            Self::Doubtful(_) => self,
            _ => Self::Doubtful(now),
        }
    }

    fn is_us(self) -> bool {
        matches!(self, Self::Us | Self::Doubtful(_))
    }

    fn is_worth_a_warning(self) -> bool {
        match self {
            Self::Consumer { first, last } => last - first >= STANDING,
            owner => owner == Self::Other,
        }
    }
}

#[derive(Default)]
pub(super) struct Ownership {
    owner: Owner,
    warned: bool,
}

impl ManagedQueue {
    /// Whether we may take messages from it, and send ours there.
    pub(crate) fn owns(&self, side: SideQueue) -> bool {
        self.owner(side).is_us()
    }

    /// Whether it has proved to be someone else's, so that there is no use in looking again.
    pub(crate) fn has_given_up(&self, side: SideQueue) -> bool {
        self.owner(side) == Owner::Other
    }

    /// Takes a sign into account, and has the bindings changed if it changes whose the queue is.
    pub(crate) fn note_sign(&self, side: SideQueue, sign: Sign) {
        let mut state = lock(&self.state);
        let Ownership { owner, warned } = state.ownership.entry(side).or_default();
        let was_ours = owner.is_us();
        *owner = owner.after(sign, Instant::now());
        if owner.is_us() != was_ours {
            self.request_repair();
        }
        if owner.is_worth_a_warning() && !std::mem::replace(warned, true) {
            let evidence = match sign {
                Sign::OtherArguments => "it exists with other arguments",
                Sign::ForeignMessage => "it holds a message that we didn't send there",
                Sign::ConsumerAtStart | Sign::Counts { .. } => "it has a standing consumer",
            };
            let outcome = if self.group.options.declares {
                "what we would send there goes to the parking lot"
            } else {
                "this worker may not change the bindings, so ours are still sent there"
            };
            warn!(
                queue = self.name(),
                name = self.topology.names.side(side),
                evidence,
                "a queue with one of our names seems to be someone else's, and is left alone; \
                 {outcome}. Rename that queue or the work queue"
            );
        }
    }

    fn owner(&self, side: SideQueue) -> Owner {
        let state = lock(&self.state);
        let known = state.ownership.get(&side);
        known.map_or(Owner::Us, |ownership| ownership.owner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether it is ours after each look, a second apart, with these counts of consumers.
    fn looks(mut owner: Owner, ready: u32, consumers: &str) -> String {
        let start = Instant::now();
        let looks = consumers.chars().zip(0..).map(|(consumers, second)| {
            let consumers = consumers.to_digit(10).unwrap();
            let now = start + Duration::from_secs(second);
            owner = owner.after(Sign::Counts { ready, consumers }, now);
            if owner.is_us() { 'y' } else { 'n' }
        });
        looks.collect()
    }

    #[test]
    fn other_workers_that_pass_messages_on_are_no_standing_consumer() {
        assert_eq!(looks(Owner::Us, 0, "1110222011"), "yyyyyyyyyy");
        assert_eq!(looks(Owner::Us, 500, "1111111111"), "yyyyyyyyyy");
    }

    #[test]
    fn a_standing_consumer_has_the_queue_until_it_has_been_gone_as_long_as_it_stayed() {
        assert_eq!(looks(Owner::Us, 0, "1111100000"), "yyynnnnnyy");
        assert_eq!(looks(Owner::Us, 0, "1111001000"), "yyynnnnnnn");
    }

    #[test]
    fn a_foreign_message_settles_it_for_good() {
        let owner = Owner::Us.after(Sign::ForeignMessage, Instant::now());
        assert_eq!(looks(owner, 0, "0000"), "nnnn");
    }
}
