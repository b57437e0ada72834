use dlx_retry::{Policy, Queue, Topology};
use serde_json::{Value, json};

use super::Level::{Danger, Note, Warning};
use super::{Level, audit, target};
use crate::management::{self, Layer, Snapshot};

fn declared(queue: impl Into<Queue>, backoff: &str) -> Snapshot {
    let policy = Policy::default().backoff(backoff.parse().unwrap());
    let mut snapshot = Snapshot::planned(&Topology::new(queue, &policy).unwrap());
    for queue in &mut snapshot.queues {
        (queue.messages, queue.messages_dlx) = (Some(0), Some(0));
    }
    snapshot
}

fn gravest(snapshot: &Snapshot) -> Option<Level> {
    audit(snapshot, "q", None)
        .findings
        .first()
        .map(|finding| finding.level)
}

fn policy(pattern: &str, priority: i32, definition: Value) -> management::Policy {
    let name = format!("{pattern} at {priority}");
    let policy = json!({
        "name": name, "pattern": pattern, "priority": priority, "definition": definition,
    });
    serde_json::from_value(policy).unwrap()
}

fn adopted(kind: &str, arguments: Value) -> Snapshot {
    let mut snapshot = declared(Queue::existing("q"), "1s");
    snapshot.queues.push(management::Queue {
        name: "q".into(),
        kind: kind.into(),
        durable: true,
        arguments,
        ..Default::default()
    });
    snapshot
}

/// Sets the shields, as `--fix` does.
fn fix(snapshot: &mut Snapshot) {
    for shield in audit(snapshot, "q", None).shields {
        let new = shield.policy;
        let policies = &mut snapshot.policies;
        policies.retain(|old| (old.layer, &old.name) != (new.layer, &new.name));
        policies.push(new);
    }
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
    for (name, definition, expected) in [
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
        ("q.parked", json!({"consumer-timeout": 1000}), Some(Warning)),
        ("q.parked", json!({"delayed-retry-type": "all"}), None),
        (
            "q.parked",
            json!({"delayed-retry-type": "all", "delayed-retry-min": 1}),
            Some(Danger),
        ),
        // The broker gives a quorum queue no policy that has a classic queue's key.
        (
            "q.parked",
            json!({"message-ttl": 1, "ha-mode": "all"}),
            None,
        ),
        (
            "q.move",
            json!({"federation-upstream-set": "all"}),
            Some(Danger),
        ),
        ("q.return", json!({"federation-upstream-set": "all"}), None),
        ("q.wait.*", json!({"expires": 1}), Some(Danger)),
    ] {
        let mut snapshot = declared("q", "1s");
        snapshot.policies = vec![policy(&format!("^{name}$"), 0, definition.clone())];
        assert_eq!(gravest(&snapshot), expected, "{name} {definition}");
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
        let snapshot = adopted(kind, arguments.clone());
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

#[test]
fn only_the_highest_policy_counts_and_in_a_tie_each_does() {
    for (priority, expected) in [(1, Some(Danger)), (2, Some(Danger)), (3, None)] {
        let mut snapshot = declared("q", "1s");
        snapshot.policies = vec![
            policy("", priority, json!({"target-group-size": 3})),
            policy(r"^(?!amq\.)", 2, json!({"expires": 1})),
        ];
        assert_eq!(gravest(&snapshot), expected, "{priority}");
    }
}

#[test]
fn for_a_pattern_that_only_the_broker_can_run_its_report_decides() {
    let mut snapshot = declared("q", "1s");
    snapshot.policies = vec![policy("(*UTF8)parked", 0, json!({"expires": 1}))];
    assert_eq!(gravest(&snapshot), Some(Warning));
    let lot = snapshot.queues.iter_mut().find(|it| it.name == "q.parked");
    lot.unwrap().applied_policy = Some(Some(snapshot.policies[0].name.clone()));
    assert_eq!(gravest(&snapshot), Some(Danger));
}

#[test]
fn a_shield_counts_only_where_the_broker_has_applied_it() {
    let limited = json!({"x-queue-type": "quorum", "x-delivery-limit": 5});
    let mut snapshot = adopted("quorum", limited);
    fix(&mut snapshot);
    let shield = snapshot.policies[0].clone();
    let mut found_with = |applied: Option<Option<&str>>| {
        let work = snapshot.queues.iter_mut().find(|it| it.name == "q");
        work.unwrap().applied_policy = applied.map(|name| name.map(String::from));
        let shields = audit(&snapshot, "q", None).shields.into_iter();
        let priorities: Vec<_> = shields.map(|it| it.policy.priority).collect();
        (gravest(&snapshot) == Some(Danger), priorities)
    };
    assert_eq!(found_with(None), (false, vec![]));
    assert_eq!(found_with(Some(Some(&shield.name))), (false, vec![]));
    assert_eq!(found_with(Some(None)), (true, vec![shield.priority + 1.0]));
}

#[test]
fn one_fix_is_enough_after_a_tie() {
    let mut snapshot = adopted("quorum", json!({}));
    snapshot.policies = vec![
        policy("^q$", 0, json!({"message-ttl": 5})),
        policy("^(q)$", 0, json!({"max-length": 5})),
    ];
    fix(&mut snapshot);
    assert!(audit(&snapshot, "q", None).shields.is_empty());
}

#[test]
fn names_that_are_someone_elses_are_neither_faults_nor_shielded() {
    let mut snapshot = adopted("classic", json!({"x-message-ttl": 5}));
    let theirs = [
        "q.forward",
        "q.suspects",
        "q.wait.5s",
        "q.wait.90s",
        "q.eu",
        "q.eu.parked",
        "qq.parked",
    ];
    snapshot.queues.retain(|it| it.name != "q.suspects");
    let binding = snapshot
        .bindings
        .iter_mut()
        .find(|it| it.destination == "q.suspects");
    binding.unwrap().destination = "q.parked".into();
    snapshot.queues.extend(theirs.map(|name| management::Queue {
        name: name.into(),
        ..Default::default()
    }));
    let exchange = snapshot.exchanges.iter_mut().find(|it| it.name == "q.dlx");
    exchange.unwrap().kind = "direct".into();
    snapshot.bindings.retain(|it| it.source != "q.dlx");
    snapshot.policies = vec![policy(
        "",
        0,
        json!({"expires": 1, "federation-upstream": "b"}),
    )];
    fix(&mut snapshot);

    assert_eq!(gravest(&snapshot), Some(Warning), "it is a classic queue");
    for shield in &snapshot.policies[1..] {
        let pattern = super::pattern::Pattern::new(&shield.pattern);
        for name in theirs.into_iter().chain(["q.dlx"]) {
            assert_eq!(pattern.matches(name), Some(false), "{shield:?} {name}");
        }
    }
}

#[test]
fn one_fix_mends_any_two_policies_and_keeps_their_harmless_keys() {
    let patterns = ["", "^q$", "parked", r"\.1s$", r"\.wait\."];
    let definitions = [
        json!({"target-group-size": 3}),
        json!({"message-ttl": 5, "expires": 5, "target-group-size": 5}),
        json!({"max-length": 5, "overflow": "drop-head"}),
        json!({"delivery-limit": 5, "consumer-timeout": 5}),
    ];
    let choices = patterns.map(|it| definitions.clone().map(|definition| (it, definition)));
    let choices = choices.as_flattened();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..60 {
        let mut snapshot = match random.u8(..3) {
            0 => declared("q", "1s,1m"),
            1 => adopted("quorum", json!({})),
            _ => adopted("classic", json!({})),
        };
        for priority in random.choose_multiple(0..4, 2) {
            let (pattern, definition) = random.choice(choices).unwrap();
            let layer = random.choice(Layer::BOTH).unwrap();
            let policy = policy(pattern, priority, definition.clone());
            snapshot
                .policies
                .push(management::Policy { layer, ..policy });
        }
        let sizes = |snapshot: &Snapshot| -> Vec<_> {
            let targets = target::all(snapshot, "q").into_iter();
            let existing = targets.filter(|it| it.queue().is_some());
            existing
                .map(|it| it.by_policy("target-group-size").cloned())
                .collect()
        };
        let before = sizes(&snapshot);
        fix(&mut snapshot);

        let after = audit(&snapshot, "q", None);
        let is_mended = after.shields.is_empty() && gravest(&snapshot) != Some(Danger);
        assert!(is_mended, "{:#?} {after:#?}", snapshot.policies);
        assert_eq!(sizes(&snapshot), before, "{:#?}", snapshot.policies);
    }
}
