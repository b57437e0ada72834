//! Policies, which act on our queues although every declare succeeds.

use dlx_retry::Role;
use serde_json::Value;

use super::Level::{Danger, Warning};
use super::{Finding, Level};
use crate::management::{Queue, Snapshot, family};

const LENGTH_LIMITS: [&str; 2] = ["max-length", "max-length-bytes"];

pub(super) fn audit(snapshot: &Snapshot, work: &str) -> Vec<Finding> {
    let mut findings = Vec::from_iter(alternate_for_moves(snapshot, work));
    for (role, queue) in family(&snapshot.queues, work) {
        if !queue.policy_is_known() {
            findings.push(Danger.finding(
                &queue.name,
                "the broker doesn't report its policy, so it could not be checked",
                "see that the queue is running, and that the broker collects statistics",
            ));
        }
        for (key, value) in queue
            .effective_policy_definition
            .as_object()
            .into_iter()
            .flatten()
        {
            if let Some((level, effect)) = effect(role, queue, key, value) {
                let problem = format!("a policy sets {key} to {value}, so {effect}");
                findings.push(level.finding(&queue.name, problem, remedy(queue, key)));
            }
        }
    }
    findings
}

/// Of two numbers the broker takes the lower. Of two dead-letter settings it takes the argument.
fn effect(role: Role, queue: &Queue, key: &str, value: &Value) -> Option<(Level, &'static str)> {
    let ours = queue.argument(key);
    let lowers = match (value.as_i64(), ours.and_then(Value::as_i64)) {
        (Some(theirs), Some(ours)) => (0..ours).contains(&theirs),
        _ => true,
    };
    let at_least_once = queue
        .argument("dead-letter-strategy")
        .is_some_and(|it| it == "at-least-once");
    let limited = LENGTH_LIMITS.iter().any(|key| queue.setting(key).is_some());
    let drops_head = queue
        .by_policy("overflow")
        .is_some_and(|it| it == "drop-head");
    let (work, holding) = (role == Role::Work, role.delay().is_some());
    Some(match key {
        "expires" => (
            Danger,
            "the queue is deleted, with its messages, when it is unused",
        ),
        "overflow" if at_least_once && value != "reject-publish" => (
            Danger,
            "dead-lettering is at most once, and a broker crash can lose retries",
        ),
        "overflow" if !work && drops_head && limited => {
            (Danger, "its oldest messages are dropped when it is full")
        }
        "message-ttl" if holding && lowers => (Danger, "its delay is cut short"),
        "message-ttl" if !work && !holding => (Danger, "its messages are dropped at that age"),
        "delivery-limit" if !work && !holding && lowers => (
            Danger,
            "a message is dropped once it has been looked at that often",
        ),
        "delivery-limit" if work && ours.is_some() && lowers => (
            Danger,
            "the broker parks messages early, without their error",
        ),
        "max-length" | "max-length-bytes" if !work && !drops_head => {
            (Warning, "messages for it have to wait when it is full")
        }
        "dead-letter-routing-key" if work && at_least_once && ours.is_none() => (
            Warning,
            "a nacked message is sent to the first delay, whatever its step",
        ),
        "consumer-timeout" if ours.is_some() && lowers => (
            Warning,
            "a handler that runs longer loses its channel, and runs again",
        ),
        _ => return None,
    })
}

fn remedy(queue: &Queue, key: &str) -> String {
    let named = [
        ("policy", &queue.policy),
        ("operator policy", &queue.operator_policy),
    ];
    let named = named.into_iter().filter_map(|(kind, name)| {
        let name = name.as_ref().filter(|name| !name.is_empty())?;
        Some(format!("the {kind} '{name}'"))
    });
    let named = named.collect::<Vec<_>>().join(" or ");
    format!("remove {key} from {named}, or narrow its pattern to leave this queue out")
}

/// A copy that an alternate exchange takes is confirmed, though it never reached its queue.
fn alternate_for_moves(snapshot: &Snapshot, work: &str) -> Option<Finding> {
    let exchange = snapshot.exchange(&format!("{work}.move"))?;
    let name = exchange.policy.as_ref().filter(|name| !name.is_empty())?;
    let mut policies = snapshot.policies.iter().flatten();
    let (level, gives) = match policies.find(|policy| policy.name == *name) {
        Some(policy) => policy
            .definition
            .get("alternate-exchange")
            .map(|_| (Danger, "gives"))?,
        None => (Warning, "cannot be read by this account, and may give"),
    };
    Some(level.finding(
        &exchange.name,
        format!(
            "the policy '{name}' {gives} it an alternate exchange, so a copy for a missing queue \
             goes astray unnoticed"
        ),
        format!("narrow the pattern of '{name}' to leave this exchange out"),
    ))
}
