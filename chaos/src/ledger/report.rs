//! The ledger's totals and its verdict.

use std::fmt;

use super::{Account, Ledger};
use crate::RetryPath;

/// How many accounts of each kind of failure are printed in full.
const EXAMPLES: usize = 5;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Report {
    pub(super) confirmed: u64,
    pub(super) unconfirmed: u64,
    pub(super) handled: u64,
    pub(super) parked: u64,
    pub(super) calls: u64,
    pub(super) nacked_calls: u64,

    pub(super) lost: u64,
    pub(super) stranded: u64,
    pub(super) good_parked: u64,
    pub(super) endless: u64,
    pub(super) mistreated: u64,
    pub(super) early: u64,
    pub(super) keys_out_of_order: u64,

    pub(super) repeated_attempts: u64,
    pub(super) extra_successes: u64,
    pub(super) extra_parked: u64,

    /// Each reason for which the run fails.
    pub(super) failures: Vec<String>,
}

impl Ledger {
    pub(crate) fn report(&self, path: RetryPath, faults: u32) -> Report {
        let sum = |of: fn(&Account) -> u32| self.accounts.iter().map(of).map(u64::from).sum();
        let mut failures = self.complaints.clone();
        let overtaken = self.overtaken();
        let describe =
            |(earlier, later): &_| format!("out of order: message {later} overtook {earlier}");
        failures.extend(overtaken.values().take(EXAMPLES).map(describe));
        let mut failing = |what: &str, is: fn(&Account) -> bool| {
            let found = || {
                self.accounts
                    .iter()
                    .enumerate()
                    .filter(|(_, account)| is(account))
            };
            let describe = |(number, account)| format!("{what}: message {number}, {account:?}");
            failures.extend(found().take(EXAMPLES).map(describe));
            found().count() as u64
        };
        let mut report = Report {
            confirmed: sum(|a| a.confirmed.into()),
            unconfirmed: sum(|a| (!a.confirmed).into()),
            handled: sum(|a| a.successes.min(1)),
            parked: sum(|a| (!a.parked.is_empty()).into()),
            calls: self.calls,
            nacked_calls: self.nacked_calls,
            lost: failing("lost", |a| a.is_open() && !a.left_over),
            stranded: failing("stranded", |a| a.is_open() && a.left_over),
            good_parked: failing("good, but parked", |a| a.is_good() && !a.parked.is_empty()),
            endless: failing("retried without end", Account::is_endless),
            mistreated: failing("wrong attempts or reason", Account::is_mistreated),
            early: failing("before its delay was over", |a| a.was_early),
            keys_out_of_order: overtaken.len() as u64,
            // A batch that fails is called again by design.
            repeated_attempts: match self.shape.batch {
                Some(_) => 0,
                None => sum(Account::repeated_attempts),
            },
            extra_successes: sum(|a| a.successes.saturating_sub(1)),
            extra_parked: sum(|a| a.parked.len().saturating_sub(1) as u32),
            failures,
        };
        if faults == 0
            && report.repeated_attempts + report.extra_successes + report.extra_parked > 0
        {
            report.failures.push("duplicates without a fault".into());
        }
        if (self.nacked_calls > 0) != (path == RetryPath::Nack && self.shape.keys.is_none()) {
            report
                .failures
                .push(format!("the retries did not take the {path:?} path"));
        }
        report
    }
}

impl Report {
    pub(crate) fn passed(&self) -> bool {
        self.failures.is_empty()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = [
            ("messages confirmed", self.confirmed),
            ("messages sent but not confirmed", self.unconfirmed),
            ("messages handled", self.handled),
            ("messages parked", self.parked),
            ("handler calls", self.calls),
            ("handler calls after a nack", self.nacked_calls),
            ("lost", self.lost),
            ("stranded in a queue", self.stranded),
            ("good messages parked", self.good_parked),
            ("retried without end", self.endless),
            ("wrong attempts or reason", self.mistreated),
            ("delayed messages that ran early", self.early),
            ("keys out of order", self.keys_out_of_order),
            ("duplicate attempts", self.repeated_attempts),
            ("duplicate successes", self.extra_successes),
            ("duplicate parked copies", self.extra_parked),
        ];
        for (label, count) in rows {
            writeln!(f, "{label:<32}{count:>9}")?;
        }
        for failure in &self.failures {
            writeln!(f, "{failure}")?;
        }
        f.write_str(if self.passed() { "PASSED" } else { "FAILED" })
    }
}
