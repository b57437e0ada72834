//! The record of every message, kept outside the workers. It does no I/O and reads no clock.

mod report;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};

use crate::RETRIES;
use crate::ticket::{Script, Ticket};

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
    Succeeded {
        number: u32,
    },
}

#[derive(Default)]
pub(crate) struct Ledger {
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
    /// The reason on each parked copy.
    parked: Vec<String>,
    /// It was still in a queue when the run ended.
    left_over: bool,
}

#[derive(Clone, Default)]
pub(crate) struct SharedLedger(Arc<Mutex<Ledger>>);

impl SharedLedger {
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
            parked: Vec::new(),
            left_over: false,
        });
        Ticket { number, script }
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
                let script = self
                    .accounts
                    .get(number as usize)
                    .map(|account| account.script);
                self.closed +=
                    u32::from(script.is_some_and(|script| script.last_attempt() == attempt));
                self.nacked_calls += u64::from(nacked);
                self.update(number, |account| {
                    account.calls += 1;
                    account.attempts.insert(attempt);
                });
            }
            Entry::Succeeded { number } => self.update(number, |account| account.successes += 1),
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

    /// Roughly how many messages the handlers are done with, for pacing: a repeat counts again.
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
        self.calls > MOST_CALLS || self.attempts.last() > Some(&ATTEMPTS)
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
