//! Whether the broker has applied the user policy that is due on each queue and exchange.
//!
//! After a change, it reads the vhost's policies and then applies them. Of two changes at once, the
//! one that read first can apply last. The other is then listed but has no effect, until the next
//! change.

use super::Level::{Danger, Warning};
use super::target::Target;
use super::{Finding, harm, shield};
use crate::management::{Layer, Policy};

/// What the broker has applied to a target, where that is not what is due.
pub(super) struct Mismatch<'a> {
    applied: Option<&'a str>,
    due: Option<&'a Policy>,
    /// Shields that match the target, but do nothing for it.
    pub(super) idle_shields: Vec<&'a Policy>,
}

/// Notes a mismatch, and takes idle shields off the target, so that they are set again.
pub(super) fn compare(target: &mut Target) {
    let Some(applied) = target.object.applied_policy() else {
        return;
    };
    let is_applied = |policy: &Policy| Some(policy.name.as_str()) == applied;
    let due = target.in_force(Layer::User).first().copied();
    if due.map_or(applied.is_none(), is_applied) {
        return;
    }
    let idle_shields;
    (idle_shields, target.policies) = target.policies.iter().partition(|policy| {
        policy.layer == Layer::User && shield::is_one(policy) && !is_applied(policy)
    });
    target.mismatch = Some(Mismatch {
        applied,
        due,
        idle_shields,
    });
}

pub(super) fn finding(target: &Target) -> Option<Finding> {
    let Mismatch { applied, due, .. } = target.mismatch.as_ref()?;
    let harms = target.policies.iter().any(|policy| {
        (policy.layer, Some(policy.name.as_str())) == (Layer::User, *applied)
            && (harm::all(target, policy).iter()).any(|(.., (level, _))| *level == Danger)
    });
    let named = |name: Option<&str>| name.map_or("none".into(), |name| format!("'{name}'"));
    let level = if harms { Danger } else { Warning };
    Some(level.finding(
        &target.name,
        format!(
            "its policy should be {}, but the broker has applied {}; two changes of policy at \
             once can cause that",
            named(due.map(|policy| policy.name.as_str())),
            named(*applied),
        ),
        "change any policy of the vhost, after which the broker applies them all again",
    ))
}
