//! Queues, exchanges and bindings that are missing, or left over.

use std::collections::BTreeMap;

use dlx_retry::{Backoff, Policy, Role, Topology};

use super::Level::{Danger, Note, Warning};
use super::{Finding, ours, shell};
use crate::management::{Binding, Snapshot};

const REDECLARE: &str =
    "restart a worker, which declares it, or import the output of `dlx plan --json`";

pub(super) fn audit(snapshot: &Snapshot, work: &str, expected: Option<&Topology>) -> Vec<Finding> {
    let mut findings = base(snapshot, work);
    let mut current = Vec::new();
    match ladder(snapshot, work) {
        Ok(steps) if steps.is_empty() => findings.extend(rejected(snapshot, work)),
        Ok(steps) => current.extend(steps),
        Err(finding) => findings.push(finding),
    }
    for queue in expected.map(Snapshot::planned).unwrap_or_default().queues {
        if Role::of(work, &queue.name).and_then(Role::delay).is_some() {
            if snapshot.queue(&queue.name).is_none() {
                findings.push(missing("holding queue", &queue.name));
            }
            current.push(queue.name);
        }
    }
    // With no ladder and no --backoff, nothing says which schedule is in force.
    if !current.is_empty() {
        findings.extend(drained(snapshot, work, &current));
    }
    findings
}

fn missing(what: &str, name: &str) -> Finding {
    Danger.finding(name, format!("the {what} is missing"), REDECLARE)
}

fn unbound(source: &str, destination: &str) -> Finding {
    Danger.finding(
        source,
        format!("its binding to {destination} is missing"),
        REDECLARE,
    )
}

/// What every work queue has, whatever its schedule.
fn base(snapshot: &Snapshot, work: &str) -> Vec<Finding> {
    let [parked, suspects, forward, moves, returns, dead_letters] =
        ["parked", "suspects", "forward", "move", "return", "dlx"]
            .map(|suffix| format!("{work}.{suffix}"));
    let mut findings = Vec::new();
    let suspects = Some(suspects.as_str()).filter(|_| !ours::parks_suspects(snapshot, work));
    let [aside, returns_aside] = ["wait.aside", "return.aside"].map(|it| format!("{work}.{it}"));
    let sets_aside = ours::queues(snapshot, work).iter().any(|(_, queue)| {
        let exchange = queue.argument("dead-letter-exchange");
        exchange.is_some_and(|exchange| *exchange == returns_aside)
    });
    let queues = [work, &parked].into_iter().chain(suspects);
    for queue in queues.chain(sets_aside.then_some(aside.as_str())) {
        if snapshot.queue(queue).is_none() {
            findings.push(missing("queue", queue));
        }
    }
    let exchanges = [&moves, &returns, &dead_letters].into_iter();
    for exchange in exchanges.chain(sets_aside.then_some(&returns_aside)) {
        if snapshot.exchange(exchange).is_none() {
            findings.push(missing("exchange", exchange));
        }
    }

    let mut require = |source: &str, queue: &str, test: &dyn Fn(&Binding) -> bool| {
        let both_exist = snapshot.exchange(source).is_some() && snapshot.queue(queue).is_some();
        if both_exist && !snapshot.bindings_from(source).any(test) {
            findings.push(unbound(source, queue));
        }
    };
    require(&returns, work, &|binding| binding.destination == work);
    require(&returns_aside, &aside, &|binding| {
        binding.destination == aside
    });
    for (role, queue) in ours::queues(snapshot, work) {
        if role != Role::Forward {
            require(&moves, &queue.name, &|binding| {
                binding.destination == queue.name && binding.routing_key == queue.name
            });
        }
    }
    let reasons = ["expired", "maxlen", "delivery_limit"].into_iter();
    for reason in reasons.filter(|_| ours::dead_letter_exchange(snapshot, work)) {
        require(&dead_letters, &parked, &|binding| {
            let bound_for = binding.arguments.get("x-last-death-reason");
            [&parked, &forward].contains(&&binding.destination)
                && bound_for.is_none_or(|bound_for| bound_for == reason)
        });
    }
    findings.dedup_by(|one, other| one.subject == other.subject && one.problem == other.problem);
    findings
}

/// The holding queues of the schedule in force, or none if retries are moves.
fn ladder(snapshot: &Snapshot, work: &str) -> Result<Vec<String>, Finding> {
    let (pointer, dead_letters) = (format!("{work}.retry"), format!("{work}.dlx"));
    let prefix = format!("{work}.steps.");
    let is_ours = |name: &&str| name.strip_prefix(&prefix).is_some_and(ours::is_fingerprint);
    let Some(exchange) = snapshot.exchange(&pointer) else {
        let mut names = snapshot
            .exchanges
            .iter()
            .map(|exchange| exchange.name.as_str());
        return match names.find(is_ours) {
            Some(_) => Err(missing("exchange", &pointer)),
            None => Ok(Vec::new()),
        };
    };
    let Some(steps) = exchange.alternate().filter(is_ours) else {
        return Ok(Vec::new());
    };
    let mut from_dead_letters = snapshot.bindings_from(&dead_letters);
    if snapshot.exchange(&dead_letters).is_some()
        && !from_dead_letters.any(|binding| binding.destination == pointer)
    {
        // A worker that retries by move parks what is rejected, and leaves the ladder unused.
        if parks_rejected(snapshot, work) || !ours::dead_letter_exchange(snapshot, work) {
            return Ok(Vec::new());
        }
        return Err(unbound(&dead_letters, &pointer));
    }
    let first = format!("{work}.first.{}", &steps[prefix.len()..]);
    if let Some(name) = [steps, &first]
        .into_iter()
        .find(|name| snapshot.exchange(name).is_none())
    {
        return Err(missing("exchange", name));
    }

    // The exchange's name is a hash of the delays, so a plan for too few of them names another.
    let bound: BTreeMap<_, _> = snapshot
        .bindings_from(steps)
        .filter_map(|binding| Some((Role::of(work, &binding.destination)?, &binding.destination)))
        .collect();
    let policy =
        Policy::default().backoff(Backoff::new(bound.keys().filter_map(|role| role.delay())));
    let plan = Topology::new(work, &policy)
        .as_ref()
        .map(Snapshot::planned)
        .unwrap_or_default();
    if plan.exchange(steps).is_none() {
        let problem = "a holding queue of the schedule in force is missing, or not bound to it";
        return Err(Danger.finding(steps, problem, REDECLARE));
    }
    for wanted in plan.bindings_from(steps).chain(plan.bindings_from(&first)) {
        if !snapshot.bindings_from(&wanted.source).any(|binding| {
            binding.destination == wanted.destination && binding.routing_key == wanted.routing_key
        }) {
            return Err(unbound(&wanted.source, &wanted.destination));
        }
    }
    Ok(bound.into_values().cloned().collect())
}

/// Where there is no ladder to take what is rejected.
fn rejected(snapshot: &Snapshot, work: &str) -> Option<Finding> {
    let exchange = snapshot.exchange(&format!("{work}.dlx"))?;
    let loops = ours::dead_letter_exchange(snapshot, work) && !parks_rejected(snapshot, work);
    let problem = "it has no binding for rejected messages, so one that another consumer rejects \
                   comes straight back, for ever";
    loops.then(|| Warning.finding(&exchange.name, problem, REDECLARE))
}

fn parks_rejected(snapshot: &Snapshot, work: &str) -> bool {
    snapshot
        .bindings_from(&format!("{work}.dlx"))
        .any(|binding| {
            let role = Role::of(work, &binding.destination);
            let reason = binding.arguments.get("x-last-death-reason");
            matches!(role, Some(Role::ParkingLot | Role::Forward))
                && reason.is_none_or(|reason| reason == "rejected")
        })
}

fn drained(snapshot: &Snapshot, work: &str, current: &[String]) -> Vec<Finding> {
    let old = ours::queues(snapshot, work)
        .into_iter()
        .filter(|(role, queue)| {
            matches!(role, Role::Step(..))
                && !current
                    .iter()
                    .any(|name| name == queue.name.trim_end_matches(".aside"))
                && queue.messages == Some(0)
                && queue.held() == Some(0)
        });
    old.map(|(_, queue)| {
        Note.finding(
            &queue.name,
            "it belongs to an old schedule, and has drained",
            format!(
                "once no worker has the old delays: rabbitmqctl delete_queue --vhost={} -- {}",
                shell::quote(&snapshot.vhost),
                shell::quote(&queue.name)
            ),
        )
    })
    .collect()
}
