//! Infers the length of the broker's consumer timeout from two signs that agree.

use std::time::{Duration, Instant};

/// Something that suggests a consumer timeout of about `held`. Each kind has other causes too.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sign {
    pub(super) kind: SignKind,
    pub(super) arrived: Instant,
    pub(super) held: Duration,
    pub(super) seen: Instant,
    /// If not, `held` may be too short. It can then back up another sign, but gives no length.
    pub(super) is_reliable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SignKind {
    Cancelled,
    Redelivered,
}

impl Sign {
    /// Gives the broker's timeout if this sign and the last are independent, and agree.
    pub(super) fn confirm(self, last: &mut Option<Self>) -> Option<Duration> {
        let earlier = last.replace(self)?;
        // Deliveries that are taken back together count once.
        let together = earlier.kind == self.kind && self.arrived < earlier.seen;
        let keeps_earlier = match (earlier.is_reliable, self.is_reliable) {
            (true, false) => true,
            (false, true) => false,
            _ => together,
        };
        if keeps_earlier {
            *last = Some(earlier);
        }
        let agree = earlier.held.max(self.held) <= earlier.held.min(self.held) * 2;
        let reliable = [earlier, self].into_iter().filter(|sign| sign.is_reliable);
        let shortest = reliable.map(|sign| sign.held).min();
        shortest.filter(|_| agree && !together)
    }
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
                is_reliable: true,
            };
            Some(sign.confirm(&mut last)?.as_secs())
        })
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
