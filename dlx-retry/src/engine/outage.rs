//! Tells an outage from bad messages, and plans the tries that find out when it is over.
//!
//! In an outage, different messages fail in a row. So does a run of bad messages, and only a
//! success shows the difference. The tries are therefore spread over the backlog, and a message
//! that fails again after many others have succeeded is known to be bad.

use std::collections::HashMap;
use std::time::{Duration, Instant, SystemTime};

use crate::format::record::{Arrival, Received};

/// The most messages that one round of tries is spread over.
const REACH: usize = 1000;
/// A round passes over no more after this long, so that slow moves don't keep its tries waiting.
const PASSING_TIME: Duration = Duration::from_secs(5);
/// Messages that went to other workers are never seen again, so the list is dropped when it is full.
const REMEMBERED: usize = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub(crate) struct OutageSettings {
    /// This many failures in a row are an outage, and this many successes are its absence.
    pub(crate) threshold: usize,
    /// Before the first round of tries. It doubles for each further one, up to the longest.
    pub(crate) first_wait: Duration,
    pub(crate) longest_wait: Duration,
}

/// Whose fault a failure is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Blame {
    /// It uses a retry.
    Message,
    Outage,
    /// The message may be bad, but nothing else succeeds either. It waits at least this long, for free.
    Unknown(Duration),
}

/// What a delivery does when it has its turn during a pause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Probe {
    /// It goes to the back unrun, to get at the messages behind it.
    PassOver,
    /// It runs, and a failure uses a retry only if it is charged.
    Try { charged: bool },
}

pub(crate) struct Outage {
    pub(crate) settings: OutageSettings,
    /// The fingerprints of the messages that have failed since the last success.
    streak: Vec<u64>,
    is_paused: bool,
    round: Option<Round>,
    rounds_since_success: u32,
    /// The backlog at the last round of this pause.
    last_backlog: usize,
    /// The last message that had a turn in this pause, and how many it had had just before.
    last_probed: Option<((u64, SystemTime), usize)>,
    /// All successes so far, which serves as a clock.
    successes: u64,
    /// Those since a message last failed that had not been seen before.
    unbroken_successes: usize,
    /// `successes` when there had last been `threshold` unbroken ones.
    last_healthy: u64,
    /// By fingerprint: the messages that have failed or been passed over.
    seen: HashMap<u64, Seen>,
}

#[derive(Clone, Copy, Default)]
struct Seen {
    /// `successes` at the time.
    at: u64,
    is_bad: bool,
    free_waits: u32,
}

/// Some tries, spread evenly from the first message to the last of `length`.
struct Round {
    length: usize,
    tries: usize,
    position: usize,
    tried: usize,
    is_waiting_for_result: bool,
    began: Instant,
    /// If at most one message is in sight: how many may be out of sight.
    unseen_beside_one: Option<usize>,
}

impl OutageSettings {
    pub(crate) fn new(threshold: usize) -> Self {
        Self {
            threshold,
            first_wait: Duration::from_secs(1),
            longest_wait: Duration::from_secs(30),
        }
    }

    fn wait(&self, doublings: u32) -> Duration {
        (self.first_wait * (1 << doublings.min(16))).min(self.longest_wait)
    }
}

impl Outage {
    pub(super) fn new(settings: OutageSettings) -> Self {
        Self {
            settings,
            streak: Vec::new(),
            is_paused: false,
            round: None,
            rounds_since_success: 0,
            last_backlog: 0,
            last_probed: None,
            successes: 0,
            unbroken_successes: 0,
            last_healthy: 0,
            seen: HashMap::new(),
        }
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// The streak stays, so that unless a success comes first, the next failure pauses again.
    pub(crate) fn resume(&mut self) {
        (self.is_paused, self.round) = (false, None);
        (self.last_backlog, self.last_probed) = (0, None);
    }

    pub(crate) fn wait_before_round(&self) -> Duration {
        self.settings.wait(self.rounds_since_success)
    }

    pub(crate) fn begin_round(&mut self, in_sight: usize, unseen: usize, now: Instant) {
        let backlog = in_sight + unseen;
        // Passing over costs a move for each message, so it is done only if there are new ones.
        let has_new = backlog > std::mem::replace(&mut self.last_backlog, backlog);
        let tries = backlog.clamp(1, self.settings.threshold);
        let is_deep = has_new || backlog > REACH;
        self.rounds_since_success = self.rounds_since_success.saturating_add(1);
        self.round = Some(Round {
            length: tries.max(if is_deep { backlog.min(REACH) } else { 0 }),
            tries,
            position: 0,
            tried: 0,
            is_waiting_for_result: false,
            began: now,
            unseen_beside_one: (in_sight <= 1).then_some(unseen),
        });
    }

    /// While a round lasts: how many messages it has taken, and whether it is waiting for another.
    pub(crate) fn round_progress(&self) -> Option<(usize, bool)> {
        let round = self.round.as_ref()?;
        Some((round.position, !round.is_waiting_for_result))
    }

    /// Whether the next delivery may have its turn.
    pub(super) fn admits_one(&self) -> bool {
        !self.is_paused || self.round_progress().is_some_and(|(_, wants)| wants)
    }

    /// `None` unless it is paused.
    pub(super) fn begin_probe(&mut self, message: &Received, now: Instant) -> Option<Probe> {
        let round = self.round.as_mut()?;
        if round.length > round.tries && now > round.began + PASSING_TIME {
            // The next round goes on from here.
            (round.length, self.last_backlog) = (round.tries, 0);
        }
        // Messages with the same body differ in when they first failed.
        let identity = (message.history.first_failure).map(|at| (message.fingerprint(), at));
        let repeats = match self.last_probed {
            Some((last, repeats)) if Some(last) == identity => repeats + 1,
            _ => 0,
        };
        self.last_probed = identity.map(|identity| (identity, repeats));
        let next_try = round.tried * (round.length - 1) / (round.tries - 1).max(1);
        round.is_waiting_for_result = true;
        round.position += 1;
        if round.position <= next_try {
            let earlier = self.earlier(message).unwrap_or_default();
            self.remember(message, earlier);
            return Some(Probe::PassOver);
        }
        round.tried += 1;
        // One message that keeps failing by itself is a bad message, and spends its retries.
        let charged = (round.unseen_beside_one).is_some_and(|unseen| repeats > unseen);
        Some(Probe::Try { charged })
    }

    /// For when moves are stuck, so that nothing can be passed over.
    pub(super) fn try_every_message(&mut self) {
        if let Some(round) = &mut self.round {
            round.length = round.tries;
        }
    }

    pub(super) fn probe_ended(&mut self, probe: Probe, succeeded: bool) {
        if succeeded && probe != Probe::PassOver {
            return self.resume();
        }
        self.round.take_if(|round| {
            round.is_waiting_for_result = false;
            round.tried == round.tries
        });
    }

    pub(super) fn succeeded(&mut self, message: &Received) {
        self.streak.clear();
        self.rounds_since_success = 0;
        self.successes += 1;
        self.unbroken_successes += 1;
        if self.unbroken_successes >= self.settings.threshold {
            self.last_healthy = self.successes;
        }
        if self.earlier(message).is_some() {
            self.seen.remove(&message.fingerprint());
        }
    }

    /// `is_last` says that using a retry would park it.
    pub(super) fn failed(
        &mut self,
        message: &Received,
        is_last: bool,
        probe: Option<Probe>,
    ) -> Blame {
        let (threshold, fingerprint) = (self.settings.threshold, message.fingerprint());
        // Messages with the same body look alike, but each has only one first attempt.
        let another = message.history.failures == 0 || !self.streak.contains(&fingerprint);
        if another && self.streak.len() < threshold {
            self.streak.push(fingerprint);
        }
        let earlier = self.earlier(message);
        if earlier.is_none() {
            self.unbroken_successes = 0;
        }
        let mut seen = earlier.unwrap_or_default();
        let was_bad = seen.is_bad;
        seen.is_bad |= earlier.is_some() && self.last_healthy >= seen.at + threshold as u64;
        // The earlier failures were in another process, which may have paused for an outage since.
        let is_inherited = message.history.failures > 0 && earlier.is_none() && self.successes == 0;
        let blame = match probe {
            Some(Probe::Try { charged: true }) => Blame::Message,
            _ if self.is_paused => Blame::Outage,
            _ if self.streak.len() < threshold => match is_inherited && is_last {
                true => Blame::Unknown(self.settings.first_wait),
                false => Blame::Message,
            },
            _ if !seen.is_bad => {
                self.is_paused = true;
                Blame::Outage
            }
            // An outage may have begun since those successes, so once is too little to park it.
            _ if self.successes > seen.at && (was_bad || !is_last) => Blame::Message,
            _ => Blame::Unknown(self.settings.wait(seen.free_waits)),
        };
        seen.free_waits = match blame {
            Blame::Unknown(_) => seen.free_waits.saturating_add(1),
            _ => 0,
        };
        self.remember(message, seen);
        blame
    }

    fn earlier(&self, message: &Received) -> Option<Seen> {
        let may_be_known = message.history.arrival != Arrival::Fresh && !self.seen.is_empty();
        let seen = may_be_known.then(|| self.seen.get(&message.fingerprint()));
        seen.flatten().copied()
    }

    fn remember(&mut self, message: &Received, seen: Seen) {
        if self.seen.len() >= REMEMBERED {
            self.seen = HashMap::new();
        }
        let at = self.successes;
        self.seen.insert(message.fingerprint(), Seen { at, ..seen });
    }
}
