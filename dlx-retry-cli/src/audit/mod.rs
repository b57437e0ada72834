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

use dlx_retry::{Role, Topology};
use serde::Serialize;

pub(crate) use self::replay::{Waiting, limits, waiting};
pub(crate) use self::shield::Shield;
use self::target::{Object, Target};
use crate::management::Snapshot;

#[derive(Debug, Default)]
pub(crate) struct Audit {
    /// The gravest first.
    pub(crate) findings: Vec<Finding>,
    /// The policies to set, which mend every finding that a policy can.
    pub(crate) shields: Vec<Shield>,
    /// Whether the broker applies something other than its policies call for.
    pub(crate) is_out_of_step: bool,
    /// Whether that may be no more than a report that is a few seconds old.
    pub(crate) may_be_late: bool,
    /// Whether messages may have been parked under a `message-ttl`, now or before a shield.
    pub(crate) may_have_deadlines: bool,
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
    let out_of_step: Vec<_> = targets.iter().flat_map(applied::audit).collect();
    let is_out_of_step = !out_of_step.is_empty();
    findings.extend(out_of_step);
    let mut work_queue_keys = Default::default();
    if let Some(target) = targets.iter().find(|target| target.is_work_queue()) {
        let found = work_queue::audit(snapshot, target);
        findings.extend(found.0);
        work_queue_keys = found.1;
        if !work_queue_keys.is_empty() {
            // The shield ends a tie, and so may make room for more.
            work_queue_keys.extend(work_queue::audit(snapshot, &target.without_ties()).1);
        }
    }
    findings.extend(pieces::audit(snapshot, work, expected));
    findings.extend(feature_flags::audit(snapshot, work));
    findings.sort_by_key(|finding| finding.level);
    Audit {
        findings,
        shields: shield::needed(snapshot, work, &targets, &work_queue_keys),
        is_out_of_step,
        may_be_late: targets.iter().any(applied::may_be_late),
        may_have_deadlines: targets.iter().any(may_have_deadlines),
    }
}

fn may_have_deadlines(target: &Target) -> bool {
    let mut definitions = target.policies.iter().map(|policy| &policy.definition);
    matches!(target.object, Object::Queue(Role::ParkingLot, _))
        && (definitions.any(|it| it.contains_key("message-ttl")) || applied::may_be_late(target))
}
