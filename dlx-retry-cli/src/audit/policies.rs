//! Policies, which act on our queues and exchanges although every declare succeeds.

use super::Level::Warning;
use super::target::Target;
use super::{Finding, harm};
use crate::management::{Layer, Policy};

pub(super) fn audit(targets: &[Target]) -> Vec<Finding> {
    let (mut findings, mut named) = (Vec::new(), Vec::new());
    for target in targets {
        for policy in Layer::BOTH.into_iter().flat_map(|it| target.in_force(it)) {
            for (key, value, (level, effect)) in harm::all(target, policy) {
                // What is declared later is named only where nothing shows the same harm now.
                let harm = (policy, key, effect);
                if target.later.is_some() && named.contains(&harm) {
                    continue;
                }
                named.push(harm);
                findings.push(level.finding(
                    &subject(target),
                    format!("a policy sets {key} to {value}, so {effect}"),
                    format!("remove {key} from {policy}, or outrank it as below, which --fix does"),
                ));
            }
        }
    }
    findings.extend(untried(targets));
    findings
}

fn subject(target: &Target) -> String {
    match target.name.rsplit_once('.') {
        Some((start, _)) if target.later.is_some() => format!("{start}.*"),
        _ => target.name.clone(),
    }
}

/// The policies that would do harm if their patterns, which could not be tried, matched.
fn untried(targets: &[Target]) -> Vec<Finding> {
    let mut suspected: Vec<(&Target, &Policy)> = Vec::new();
    for target in targets {
        for policy in &target.untried {
            let in_force = target.in_force(policy.layer);
            let outranked = in_force.iter().any(|it| it.priority > policy.priority);
            let known = suspected.iter().any(|(_, it)| it == policy);
            if !outranked && !known && !harm::all(target, policy).is_empty() {
                suspected.push((target, policy));
            }
        }
    }
    let findings = suspected.into_iter().map(|(target, policy)| {
        Warning.finding(
            &subject(target),
            format!(
                "{policy} would harm it, and only the broker can run its pattern; the broker \
                 doesn't report that it applies, but its reports can be late"
            ),
            "check again in a few seconds, or write the pattern in a more common syntax",
        )
    });
    findings.collect()
}
