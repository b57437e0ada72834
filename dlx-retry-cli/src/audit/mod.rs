//! From a snapshot of a vhost to what could lose or stall a work queue's messages. It does no I/O.

mod pieces;
mod policies;
#[cfg(test)]
mod tests;
mod work_queue;

use dlx_retry::Topology;
use serde::Serialize;

use crate::management::Snapshot;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Level {
    /// Messages can be lost, or retries don't work.
    Danger,
    /// A loss needs a fault as well, or messages are only late.
    Warning,
    Note,
}

#[derive(Debug, Serialize)]
pub(crate) struct Finding {
    pub(crate) level: Level,
    /// The queue or exchange.
    pub(crate) subject: String,
    pub(crate) problem: String,
    pub(crate) remedy: String,
}

impl Level {
    fn finding(
        self,
        subject: &str,
        problem: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Finding {
        Finding {
            level: self,
            subject: subject.into(),
            problem: problem.into(),
            remedy: remedy.into(),
        }
    }
}

/// The gravest findings first. Without `expected`, the schedule is taken from the ladder.
pub(crate) fn audit(snapshot: &Snapshot, work: &str, expected: Option<&Topology>) -> Vec<Finding> {
    let mut findings = policies::audit(snapshot, work);
    findings.extend(work_queue::audit(snapshot, work));
    findings.extend(pieces::audit(snapshot, work, expected));
    findings.sort_by_key(|finding| finding.level);
    findings
}
