use dlx_retry::{Policy, Queue, Topology};
use serde_json::{Value, json};

use super::Level::{Danger, Note, Warning};
use super::{Level, audit};
use crate::management::{self, Snapshot};

fn declared(queue: impl Into<Queue>, backoff: &str) -> Snapshot {
    let policy = Policy::default().backoff(backoff.parse().unwrap());
    let definitions = Topology::new(queue, &policy).unwrap().definitions("/");
    let mut snapshot: Snapshot = serde_json::from_str(&definitions).unwrap();
    for queue in &mut snapshot.queues {
        queue.kind = queue.arguments["x-queue-type"].as_str().unwrap().into();
        queue.effective_policy_definition = json!({});
        (queue.messages, queue.messages_dlx) = (Some(0), Some(0));
    }
    snapshot
}

fn gravest(snapshot: &Snapshot) -> Option<Level> {
    audit(snapshot, "q", None)
        .first()
        .map(|finding| finding.level)
}

#[test]
fn the_loss_of_any_one_piece_is_a_danger() {
    let whole = || declared("q", "1s,1s,5m");
    assert_eq!(gravest(&whole()), None);
    for index in 0..whole().bindings.len() {
        let mut snapshot = whole();
        let removed = snapshot.bindings.remove(index);
        assert_eq!(gravest(&snapshot), Some(Danger), "{removed:?}");
    }
    for index in 0..whole().exchanges.len() {
        let mut snapshot = whole();
        let removed = snapshot.exchanges.remove(index);
        assert_eq!(gravest(&snapshot), Some(Danger), "{removed:?}");
    }
    for index in 0..whole().queues.len() {
        let mut snapshot = whole();
        let removed = snapshot.queues.remove(index);
        snapshot
            .bindings
            .retain(|binding| binding.destination != removed.name);
        assert_eq!(gravest(&snapshot), Some(Danger), "{removed:?}");
    }
}

#[test]
fn a_policy_counts_only_where_it_takes_effect() {
    for (name, policy, expected) in [
        ("q", json!({"expires": 1}), Some(Danger)),
        ("q", json!({"delivery-limit": 20}), Some(Danger)),
        ("q", json!({"delivery-limit": 100}), None),
        ("q", json!({"message-ttl": 5, "max-length": 5}), None),
        ("q", json!({"dead-letter-exchange": "other"}), None),
        ("q.retry.1.1s", json!({"message-ttl": 999}), Some(Danger)),
        ("q.retry.1.1s", json!({"message-ttl": 1000}), None),
        (
            "q.retry.1.1s",
            json!({"overflow": "drop-head"}),
            Some(Danger),
        ),
        ("q.retry.1.1s", json!({"overflow": "reject-publish"}), None),
        ("q.parked", json!({"message-ttl": 1}), Some(Danger)),
        ("q.parked", json!({"delivery-limit": 1000}), Some(Danger)),
        ("q.parked", json!({"max-length": 5}), Some(Warning)),
        (
            "q.parked",
            json!({"max-length": 5, "overflow": "drop-head"}),
            Some(Danger),
        ),
        ("q.parked", Value::Null, Some(Danger)),
    ] {
        let mut snapshot = declared("q", "1s");
        let queue = snapshot.queues.iter_mut().find(|queue| queue.name == name);
        queue.unwrap().effective_policy_definition = policy.clone();
        assert_eq!(gravest(&snapshot), expected, "{name} {policy}");
    }
}

#[test]
fn someone_elses_work_queue_is_a_danger_if_it_is_set_to_drop_messages() {
    for (kind, arguments, expected) in [
        ("classic", json!({}), Some(Warning)),
        ("classic", json!({"x-message-ttl": 5}), Some(Danger)),
        ("classic", json!({"x-max-length": 5}), Some(Danger)),
        (
            "classic",
            json!({"x-max-length": 5, "x-overflow": "reject-publish"}),
            Some(Warning),
        ),
        (
            "classic",
            json!({"x-expires": 5, "x-dead-letter-exchange": "q.dlx"}),
            Some(Danger),
        ),
        (
            "classic",
            json!({"x-message-ttl": 5, "x-dead-letter-exchange": "gone"}),
            Some(Danger),
        ),
        (
            "classic",
            json!({"x-message-ttl": 5, "x-dead-letter-exchange": "q.dlx"}),
            Some(Warning),
        ),
        ("classic", json!({"x-dead-letter-exchange": "q.dlx"}), None),
        ("quorum", json!({"x-delivery-limit": 5}), Some(Danger)),
    ] {
        let mut snapshot = declared(Queue::existing("q"), "1s");
        snapshot.queues.push(management::Queue {
            name: "q".into(),
            kind: kind.into(),
            durable: true,
            arguments: arguments.clone(),
            effective_policy_definition: json!({}),
            ..Default::default()
        });
        assert_eq!(gravest(&snapshot), expected, "{kind} {arguments}");
    }
}

#[test]
fn an_old_holding_queue_is_noted_only_once_nothing_is_in_it() {
    for (ready, held, expected) in [(0, 0, Some(Note)), (1, 0, None), (0, 1, None)] {
        let (mut snapshot, old) = (declared("q", "1s"), declared("q", "2s"));
        let is_old = |name: &str| name == "q.retry.1.2s";
        let mut queue = old
            .queues
            .into_iter()
            .find(|queue| is_old(&queue.name))
            .unwrap();
        (queue.messages, queue.messages_dlx) = (Some(ready), Some(held));
        snapshot.queues.push(queue);
        snapshot.bindings.extend(
            old.bindings
                .into_iter()
                .filter(|binding| is_old(&binding.destination)),
        );
        assert_eq!(gravest(&snapshot), expected);
    }
}
