//! From a snapshot of a vhost to what could lose or stall a work queue's messages. It does no I/O.

mod applied;
mod feature_flags;
mod harm;
mod ours;
mod pattern;
mod pieces;
mod policies;
mod replay;
mod shell;
mod shield;
mod target;
#[cfg(test)]
mod tests;
mod work_queue;

use dlx_retry::Topology;
use serde::Serialize;

pub(crate) use self::replay::{Limits, Waiting, limits, waiting};
pub(crate) use self::shield::Shield;
use crate::management::Snapshot;

#[derive(Debug)]
pub(crate) struct Audit {
    /// The gravest first.
    pub(crate) findings: Vec<Finding>,
    /// The policies to set, which mend every finding that a policy can.
    pub(crate) shields: Vec<Shield>,
}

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

/// Without `expected`, the schedule is taken from the ladder.
pub(crate) fn audit(snapshot: &Snapshot, work: &str, expected: Option<&Topology>) -> Audit {
    let targets = target::all(snapshot, work);
    let mut findings = policies::audit(&targets);
    findings.extend(targets.iter().filter_map(applied::finding));
    let mut work_queue_keys = Default::default();
    if let Some(target) = targets.iter().find(|target| target.is_work_queue()) {
        let found = work_queue::audit(snapshot, target);
        findings.extend(found.0);
        work_queue_keys = found.1;
    }
    findings.extend(pieces::audit(snapshot, work, expected));
    findings.extend(feature_flags::audit(snapshot, work));
    findings.sort_by_key(|finding| finding.level);
    Audit {
        findings,
        shields: shield::needed(snapshot, work, &targets, &work_queue_keys),
    }
}
