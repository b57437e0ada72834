//! Feature flags, which stay off after an upgrade until someone enables them.

use super::Finding;
use super::Level::{Danger, Warning};
use crate::management::{Queue, Snapshot};

/// It enables `message_containers` too.
const ENABLE: &str = "rabbitmqctl enable_feature_flag message_containers_deaths_v2";

pub(super) fn audit(snapshot: &Snapshot, work: &str) -> Vec<Finding> {
    let exchange = format!("{work}.dlx");
    let sorts_by = |header| {
        let mut bindings = snapshot.bindings_from(&exchange);
        bindings.any(|binding| binding.arguments.get(header).is_some())
    };
    if !sorts_by("x-last-death-reason") {
        return Vec::new();
    }
    let is_off = |name: &str| {
        let mut flags = snapshot.feature_flags.iter();
        flags.any(|flag| flag.name == name && flag.state != "enabled")
    };
    let mut findings = Vec::new();
    if is_off("message_containers") {
        let problem = "the feature flag message_containers is off, so it cannot tell why a message \
                       died, and one that expires in the work queue is held for ever, never parked";
        findings.push(Danger.finding(&exchange, problem, ENABLE));
    } else if is_off("message_containers_deaths_v2") {
        let problem = "the feature flag message_containers_deaths_v2 is off, so the broker keeps \
                       a message's deaths in no order, and may take its retries for a loop";
        findings.push(Warning.finding(&exchange, problem, ENABLE));
    }

    // A message keeps the form that it was published in, whatever is enabled later.
    let holds_any = snapshot.queue(work).and_then(Queue::held) > Some(0);
    if holds_any && snapshot.is_before((4, 0)) && !sorts_by("x-first-death-reason") {
        findings.push(Warning.finding(
            work,
            "if the dead letters that it holds were published while message_containers was off, \
             enabling that flag does not release them",
            format!(
                "until they are parked, bind {work}.parked to {exchange} with the arguments \
                 x-match=all-with-x, x-first-death-queue={work} and x-first-death-reason=expired"
            ),
        ));
    }
    findings
}
