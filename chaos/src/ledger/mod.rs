//! The record of every message, kept outside the workers. It does no I/O and reads no clock.

mod report;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::ticket::{Script, Ticket, delay_of};
use crate::{RETRIES, Shape};

const ATTEMPTS: u32 = RETRIES + 1;
/// Faults repeat attempts, but a message that is run more often than this is going round for ever.
const MOST_CALLS: u32 = ATTEMPTS * 10;

/// What a handler reports.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Entry {
    Began {
        number: u32,
        attempt: u32,
        nacked: bool,
    },
    /// It was sent with a delay, and has begun before that was over.
    Early { number: u32 },
    Succeeded {
        number: u32,
        /// The workers' pipes are not read in step, so the order of their lines says nothing.
        at: SystemTime,
    },
}

#[derive(Default)]
pub(crate) struct Ledger {
    shape: Shape,
    accounts: Vec<Account>,
    calls: u64,
    nacked_calls: u64,
    parked_copies: u64,
    closed: u32,
    /// Whatever went wrong that is not about one message.
    complaints: Vec<String>,
}

#[derive(Debug)]
struct Account {
    script: Script,
    confirmed: bool,
    calls: u32,
    attempts: BTreeSet<u32>,
    successes: u32,
    first_success: Option<SystemTime>,
    /// How many calls would show that it goes round for ever.
    most_calls: u32,
    /// The reason on each parked copy.
    parked: Vec<String>,
    /// It was still in a queue when the run ended.
    left_over: bool,
    was_early: bool,
}

#[derive(Clone)]
pub(crate) struct SharedLedger(Arc<Mutex<Ledger>>);

impl SharedLedger {
    pub(crate) fn new(shape: Shape) -> Self {
        Self(Arc::new(Mutex::new(Ledger {
            shape,
            ..Ledger::default()
        })))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().expect("the ledger doesn't panic")
    }
}

impl Ledger {
    /// Opens the account of the next message, before it is published.
    pub(crate) fn issue(&mut self, script: impl FnOnce(u32) -> Script) -> Ticket {
        let number = self.issued();
        let script = script(number);
        self.accounts.push(Account {
            script,
            confirmed: false,
            calls: 0,
            attempts: BTreeSet::new(),
            successes: 0,
            first_success: None,
            // Each attempt of a batch is a call for each time that it is halved.
            most_calls: MOST_CALLS * (1 + self.shape.batch.map_or(0, usize::ilog2)),
            parked: Vec::new(),
            left_over: false,
            was_early: false,
        });
        Ticket {
            number,
            script,
            due: None,
        }
    }

    pub(crate) fn issued(&self) -> u32 {
        self.accounts.len() as u32
    }

    pub(crate) fn confirm(&mut self, numbers: Range<u32>) {
        for number in numbers {
            self.update(number, |account| account.confirmed = true);
        }
    }

    pub(crate) fn record(&mut self, entry: Entry) {
        match entry {
            Entry::Began {
                number,
                attempt,
                nacked,
            } => {
                self.calls += 1;
                let closes = |it: &Account| {
                    it.script.last_attempt() == attempt && !it.attempts.contains(&attempt)
                };
                self.closed += u32::from(self.accounts.get(number as usize).is_some_and(closes));
                self.nacked_calls += u64::from(nacked);
                self.update(number, |account| {
                    account.calls += 1;
                    account.attempts.insert(attempt);
                });
            }
            Entry::Early { number } => self.update(number, |account| account.was_early = true),
            Entry::Succeeded { number, at } => self.update(number, |account| {
                account.successes += 1;
                account.first_success = Some(account.first_success.unwrap_or(at).min(at));
            }),
        }
    }

    pub(crate) fn parked(&mut self, number: u32, reason: String) {
        self.parked_copies += 1;
        self.update(number, |account| account.parked.push(reason));
    }

    pub(crate) fn left_over(&mut self, number: u32) {
        self.update(number, |account| account.left_over = true);
    }

    pub(crate) fn complain(&mut self, complaint: String) {
        self.complaints.push(complaint);
    }

    /// Grows with every handler call and every parked copy.
    pub(crate) fn activity(&self) -> u64 {
        self.calls + self.parked_copies
    }

    /// Roughly how many messages the handlers are done with, for pacing.
    pub(crate) fn closed(&self) -> u32 {
        self.closed
    }

    /// How many messages are owed an outcome and have none yet.
    pub(crate) fn open(&self) -> usize {
        self.accounts
            .iter()
            .filter(|account| account.is_open())
            .count()
    }

    /// For each key whose first successes are out of order: a message that was overtaken, and by
    /// which. One with a delay or no confirm may have reached the queue late, so it is left out.
    fn overtaken(&self) -> BTreeMap<u32, (u32, u32)> {
        let (mut latest, mut overtaken) = (BTreeMap::new(), BTreeMap::new());
        let is_in_line =
            |(number, it): &(u32, &Account)| it.confirmed && delay_of(*number).is_none();
        for (number, account) in (0..).zip(&self.accounts).filter(is_in_line) {
            if let Some((key, at)) = self.shape.key_of(number).zip(account.first_success)
                && let Some((earlier, earlier_at)) = latest.insert(key, (number, at))
                && at < earlier_at
            {
                overtaken.insert(key, (earlier, number));
            }
        }
        overtaken
    }

    pub(crate) fn has_endless(&self) -> bool {
        self.accounts.iter().any(Account::is_endless)
    }

    fn update(&mut self, number: u32, change: impl FnOnce(&mut Account)) {
        match self.accounts.get_mut(number as usize) {
            Some(account) => change(account),
            None => self.complain(format!("message {number} turned up, but was never sent")),
        }
    }
}

impl Account {
    /// A message whose confirm never came is owed nothing, unless it has shown that it arrived.
    fn is_open(&self) -> bool {
        let arrived = self.confirmed || self.calls > 0 || self.left_over;
        arrived && self.successes == 0 && self.parked.is_empty()
    }

    fn is_endless(&self) -> bool {
        self.calls > self.most_calls || self.attempts.last() > Some(&ATTEMPTS)
    }

    fn is_good(&self) -> bool {
        matches!(self.script, Script::SucceedAfter(_))
    }

    /// Whether a bad message was parked with the wrong reason, or a message skipped an attempt.
    fn is_mistreated(&self) -> bool {
        let skipped =
            (1..=self.script.last_attempt()).any(|attempt| !self.attempts.contains(&attempt));
        let reason = match self.script {
            Script::SucceedAfter(_) => return self.successes > 0 && skipped,
            Script::Fail | Script::Panic => "exhausted",
            Script::Abort => "crash",
        };
        self.parked.iter().any(|given| given != reason || skipped)
    }

    /// A message that ends the process is run again by design, to be sure of it.
    fn repeated_attempts(&self) -> u32 {
        match self.script {
            Script::Abort => 0,
            _ => self.calls - self.attempts.len() as u32,
        }
    }
}
