//! Tells our queues and exchanges from someone else's that happen to have one of our names.

use dlx_retry::Role;

use crate::management::{Exchange, Queue, Snapshot, family};

/// The delivery limit of every queue beside the work queue. A limit this high is never reached.
pub(super) const NO_LIMIT: i64 = i32::MAX as i64;

/// The work queue and the queues beside it, in order.
pub(super) fn queues<'a>(snapshot: &'a Snapshot, work: &str) -> Vec<(Role, &'a Queue)> {
    let returns = ["return", "return.aside"].map(|suffix| format!("{work}.{suffix}"));
    let mut queues = family(&snapshot.queues, work);
    queues.retain(|(role, queue)| match role {
        // A worker uses these, whoever declared them.
        Role::Work | Role::ParkingLot => true,
        Role::Suspects if parks_suspects(snapshot, work) => false,
        Role::Step(..) | Role::Wait(_) => queue
            .argument("dead-letter-exchange")
            .is_some_and(|exchange| returns.iter().any(|name| exchange == name)),
        _ => queue
            .argument("delivery-limit")
            .is_some_and(|limit| *limit == NO_LIMIT),
    });
    queues
}

/// Whether a worker has found `WORK.suspects` to be someone else's, and so parks its suspects.
pub(super) fn parks_suspects(snapshot: &Snapshot, work: &str) -> bool {
    let moves = format!("{work}.move");
    snapshot.bindings_from(&moves).any(|binding| {
        Role::of(work, &binding.routing_key) == Some(Role::Suspects)
            && Role::of(work, &binding.destination) == Some(Role::ParkingLot)
    })
}

/// All but the one that points at the schedule, on which no policy has any effect.
pub(super) fn exchanges<'a>(snapshot: &'a Snapshot, work: &str) -> Vec<&'a Exchange> {
    let is_ours = |exchange: &&Exchange| {
        let suffix = exchange.name.strip_prefix(work).unwrap_or_default();
        match suffix.split('.').collect::<Vec<_>>()[..] {
            ["", "move"] => true,
            ["", "return"] | ["", "return", "aside"] => exchange.internal,
            ["", "dlx"] => dead_letter_exchange(snapshot, work),
            ["", "steps" | "first", rest] => is_fingerprint(rest),
            _ => false,
        }
    };
    snapshot.exchanges.iter().filter(is_ours).collect()
}

/// Whether `WORK.dlx` is ours, or will be once a worker declares it.
pub(super) fn dead_letter_exchange(snapshot: &Snapshot, work: &str) -> bool {
    let exchange = snapshot.exchange(&format!("{work}.dlx"));
    exchange.is_none_or(|exchange| {
        exchange.kind == "headers" && exchange.alternate() == Some(&format!("{work}.return"))
    })
}

/// The end of the names of a schedule's exchanges.
pub(super) fn is_fingerprint(text: &str) -> bool {
    text.len() == 8 && text.bytes().all(|byte| b"0123456789abcdef".contains(&byte))
}
