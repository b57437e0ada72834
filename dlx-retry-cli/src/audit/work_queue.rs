//! The ways in which the broker drops messages from a work queue by itself.

use serde_json::Value;

use super::Finding;
use super::Level::{Danger, Warning};
use crate::management::{Queue, Snapshot};

pub(super) fn audit(snapshot: &Snapshot, work: &str) -> Vec<Finding> {
    let Some(queue) = snapshot.queue(work) else {
        return Vec::new();
    };
    let lifetimes = [
        (
            !queue.durable,
            "it is not durable, so a broker restart deletes it",
        ),
        (
            queue.auto_delete || queue.exclusive,
            "it is deleted when its consumers leave",
        ),
        (
            queue.argument("expires").is_some(),
            "it has x-expires, so it is deleted when unused",
        ),
    ];
    let remedy = "move its messages to a durable queue that never expires";
    let mut findings: Vec<_> = lifetimes
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, problem)| Danger.finding(work, format!("{problem}, with its messages"), remedy))
        .collect();
    findings.extend(dead_letters(snapshot, queue));
    if let Some(held) = queue.held().filter(|held| *held > 0) {
        findings.push(Warning.finding(
            work,
            format!("dead letters that their next queue has yet to confirm: {held}"),
            "if that lasts, look for a missing or full queue; the broker tries every 3 minutes",
        ));
    }
    findings
}

fn dead_letters(snapshot: &Snapshot, queue: &Queue) -> Option<Finding> {
    let work = &queue.name;
    let text = |key| queue.setting(key).and_then(Value::as_str);
    let quorum = queue.kind == "quorum";
    // Unlike a classic queue, a quorum queue lets the policy win.
    let overflow = queue
        .by_policy("overflow")
        .filter(|_| quorum)
        .and_then(Value::as_str);
    let overflow = overflow.or(text("overflow")).unwrap_or("drop-head");
    let limited = queue
        .setting("max-length")
        .or(queue.setting("max-length-bytes"));
    let causes = [
        (
            queue.setting("message-ttl").is_some(),
            "outlive its message-ttl",
        ),
        (
            limited.is_some() && overflow == "drop-head",
            "are pushed out when it is full",
        ),
        (
            quorum
                && queue
                    .setting("delivery-limit")
                    .is_some_and(|limit| limit != -1),
            "reach its delivery-limit",
        ),
    ];
    let causes = causes.iter().filter(|(applies, _)| *applies);
    let causes = causes
        .map(|(_, cause)| *cause)
        .collect::<Vec<_>>()
        .join(" or ");

    let ours = format!("{work}.dlx");
    let leads_somewhere = |name: &str| {
        let alternate = snapshot
            .exchange(name)
            .and_then(|exchange| exchange.alternate());
        let by_name =
            text("dead-letter-routing-key").is_some_and(|key| snapshot.queue(key).is_some());
        match name {
            "" => by_name,
            _ => alternate.is_some() || snapshot.bindings_from(name).next().is_some(),
        }
    };
    let (lack, remedy) = match text("dead-letter-exchange") {
        None => (
            "it has no dead-letter exchange".into(),
            format!("give it a policy that sets dead-letter-exchange to {ours}, which parks them"),
        ),
        Some(name) if name != ours && !leads_somewhere(name) => (
            format!("its dead-letter exchange '{name}' is missing, or leads to no queue"),
            format!("bind a queue to '{name}', or dead-letter to {ours}"),
        ),
        Some(_) => {
            let certain = quorum
                && text("dead-letter-strategy") == Some("at-least-once")
                && overflow == "reject-publish";
            return (!certain && !causes.is_empty()).then(|| {
                Warning.finding(
                    work,
                    format!("it dead-letters at most once, so a broker crash can lose messages that {causes}"),
                    "use a quorum queue with dead-letter-strategy at-least-once and overflow reject-publish",
                )
            });
        }
    };
    Some(match causes.as_str() {
        "" => Warning.finding(
            work,
            format!(
                "{lack}, so the broker drops a message whose own expiration passes{}",
                if quorum {
                    ", or from RabbitMQ 4.0 one that is redelivered 20 times"
                } else {
                    ""
                }
            ),
            remedy,
        ),
        _ => Danger.finding(
            work,
            format!("{lack}, so the broker drops messages that {causes}"),
            remedy,
        ),
    })
}
