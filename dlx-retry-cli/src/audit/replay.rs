//! Whether a work queue keeps the messages that wait in it, as a replay at full speed needs.

use std::time::Duration;

use serde_json::Value;

use super::target::{self, Target};
use crate::management::{Layer, Snapshot};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Waiting {
    /// No argument or policy removes a message that waits.
    Safe,
    /// A policy does what the arguments seem to rule out.
    Unsafe,
    /// It adds nothing to what the arguments say.
    Undecided,
}

/// What may remove even a message that is alone in the work queue.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    pub(crate) ttl: Option<Duration>,
    /// Zero if the queue has no room for any message.
    pub(crate) bytes: Option<u64>,
}

pub(crate) fn limits(snapshot: &Snapshot, work: &str) -> Limits {
    let targets = target::all(snapshot, work);
    let target = targets.iter().find(|target| target.is_work_queue());
    let least = |key| target?.numbers(key).min().map(i64::unsigned_abs);
    let no_room = least("max-length").filter(|length| *length == 0);
    Limits {
        ttl: least("message-ttl").map(Duration::from_millis),
        bytes: no_room.or(least("max-length-bytes")),
    }
}

pub(crate) fn waiting(snapshot: &Snapshot, work: &str) -> Waiting {
    let targets = target::all(snapshot, work);
    let target = targets.iter().find(|target| target.is_work_queue());
    let Some((target, queue)) = target.and_then(|it| Some((it, it.queue()?))) else {
        return Waiting::Undecided;
    };
    let has = |key| target.numbers(key).next().is_some();
    let pushes_out = target.has_length_limit() && !refuses_when_full(target, &queue.kind);
    let has_policy = |key| target.by_policy(key).is_some();
    let is_plain = ["classic", "quorum"].contains(&queue.kind.as_str()) && !queue.auto_delete;
    let drops = pushes_out || has("message-ttl") || has("expires");
    if has_policy("expires") || (pushes_out && has_policy("overflow")) {
        Waiting::Unsafe
    } else if is_plain && !drops && target.untried.is_empty() {
        Waiting::Safe
    } else {
        Waiting::Undecided
    }
}

fn refuses_when_full(target: &Target, kind: &str) -> bool {
    let by_argument = target.argument("overflow");
    let by_policy = target.by_policy("overflow");
    // A quorum queue lets the policy win.
    let overflow = match kind {
        "quorum" => by_policy.or(by_argument),
        _ => by_argument.or(by_policy),
    };
    // Of policies with one priority, the broker may pick one that sets only the limit.
    let tied = Layer::BOTH.map(|layer| target.in_force(layer).len() > 1);
    overflow.and_then(Value::as_str) == Some("reject-publish") && !tied.contains(&true)
}
