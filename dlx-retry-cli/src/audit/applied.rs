//! Whether the broker has applied the policies that are due on each queue and exchange.
//!
//! After a change, it reads the vhost's policies and then applies them. Of two changes at once, the
//! one that read first can apply last. The other is then listed but has no effect, until the next
//! change. That goes for a new policy, an edit and a deletion alike.

use super::Level::{Danger, Warning};
use super::target::Target;
use super::{Finding, harm, shield};
use crate::management::{Layer, Policy};

const REMEDY: &str = "have the broker apply its policies again, which --fix or a change to any \
                      policy of the vhost does";

/// The user policy that the broker has applied to a target, where that is not the one due.
#[derive(Clone)]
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

pub(super) fn audit(target: &Target) -> Vec<Finding> {
    let findings = wrong_policy(target).into_iter();
    findings.chain(leftover_keys(target)).collect()
}

/// Whether a finding may only show that the broker's report is behind the list of policies.
pub(super) fn may_be_late(target: &Target) -> bool {
    has_deleted_policy(target) || !leftover_keys(target).is_empty()
}

/// The listed policy that the broker has applied in place of the one due.
fn substitute<'a>(target: &Target<'a>) -> Option<&'a Policy> {
    let applied = target.mismatch.as_ref()?.applied?;
    let mut policies = target.policies.iter().copied();
    policies.find(|policy| policy.layer == Layer::User && policy.name == applied)
}

/// Or one whose pattern no longer matches. Either way, what it used to set is not listed.
fn has_deleted_policy(target: &Target) -> bool {
    target.mismatch.iter().any(|it| it.applied.is_some()) && substitute(target).is_none()
}

fn wrong_policy(target: &Target) -> Option<Finding> {
    let Mismatch { applied, due, .. } = target.mismatch.as_ref()?;
    let harms = substitute(target).map(|policy| harm::all(target, policy));
    let is_harmed = harms.iter().flatten().any(|(.., harm)| harm.0 == Danger);
    let level = match is_harmed || has_deleted_policy(target) {
        true => Danger,
        false => Warning,
    };
    let named = |name: Option<&str>| name.map_or("none".into(), |name| format!("'{name}'"));
    let problem = format!(
        "its policy should be {}, but the broker has applied {}; two changes of policy at once can \
         cause that",
        named(due.map(|policy| policy.name.as_str())),
        named(*applied),
    );
    Some(level.finding(&target.name, problem, REMEDY))
}

/// Harmful keys that the broker reports, though they are in none of the policies in force.
fn leftover_keys(target: &Target) -> Vec<Finding> {
    let reported = target.queue().map(|it| &it.effective_policy_definition);
    let mut definition = (reported.and_then(|it| it.as_object()).cloned()).unwrap_or_default();
    let in_force = Layer::BOTH.into_iter().flat_map(|it| target.in_force(it));
    for policy in in_force.chain(substitute(target)) {
        definition.retain(|key, value| policy.definition.get(key) != Some(value));
    }
    let leftover = Policy {
        definition,
        ..Policy::default()
    };
    let harms = harm::all(target, &leftover).into_iter();
    let findings = harms.map(|(key, value, (level, effect))| {
        let problem = format!(
            "no policy in force sets {key} to {value}, but the broker's last report says that it \
             still applies that, so {effect}"
        );
        level.finding(&target.name, problem, REMEDY)
    });
    findings.collect()
}
