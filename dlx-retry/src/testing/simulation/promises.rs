//! Checks a run against the five promises of `docs/guarantees.md`.

use super::network::Fault;
use super::scenario::{NEIGHBOUR, PARKED, ROUTE, Scenario, properties};
use super::script::{CHOSEN_DELAY, Script};
use super::story::{Entry, Story};
use crate::format::headers::{self, as_count};
use crate::format::record::{History, Received};
use crate::format::topology::Names;

pub(super) fn check(scenario: &Scenario, story: &Story) -> Result<(), String> {
    let mut others =
        (story.queues.iter()).filter(|(name, _)| ![PARKED, NEIGHBOUR].contains(&name.as_str()));
    if let Some((name, _)) = others.find(|(_, (ready, unacked))| ready.len() + unacked > 0) {
        return Err(format!("2. Retries end: messages are still in {name}"));
    }
    let had = |wanted: &dyn Fn(&Entry) -> bool| !story.times(wanted).is_empty();
    // A pause holds its next try, order holds what waits, and a fault can keep a move waiting.
    let may_hold = scenario.has_outage()
        || scenario.keys.is_some()
        || had(&|entry| matches!(entry, Entry::Fault(_)));
    if !may_hold && had(&|entry| *entry == Entry::HeldWhileWaiting) {
        return Err("5. The broker does the waiting: a delivery was held instead".into());
    }
    for number in 0..scenario.scripts.len() {
        let checked = check_message(scenario, story, number);
        checked.map_err(|broken| format!("{broken}: message {number}"))?;
    }
    scenario
        .keys
        .map_or(Ok(()), |keys| check_order(scenario, story, keys))
}

/// No message begins until the one before it with its key has succeeded, or had its last attempt.
fn check_order(scenario: &Scenario, story: &Story, keys: usize) -> Result<(), String> {
    let first =
        |wanted: &dyn Fn(&Entry) -> bool| story.entries.iter().position(|(_, it)| wanted(it));
    for later in keys..scenario.scripts.len() {
        let earlier = later - keys;
        let is_parked = !story.copies(PARKED, earlier).is_empty();
        let last_attempt = match scenario.scripts[earlier] {
            Script::Permanent | Script::Abort => 1,
            _ => scenario.retries + 1,
        };
        let ended = first(&|entry| {
            *entry == Entry::Done(earlier)
                || (is_parked && *entry == Entry::Began(earlier, last_attempt))
        });
        let began = first(&|entry| matches!(entry, Entry::Began(it, _) if *it == later));
        if ended.is_none() || began < ended {
            return Err(format!("Order by key: message {later} overtook {earlier}"));
        }
    }
    Ok(())
}

fn check_message(scenario: &Scenario, story: &Story, number: usize) -> Result<(), &'static str> {
    let ensure = |holds: bool, otherwise| holds.then_some(()).ok_or(otherwise);
    let (script, last) = (scenario.scripts[number], scenario.retries + 1);
    let times = |wanted: Entry| story.times(|entry| *entry == wanted);
    let (done, parked) = (
        times(Entry::Done(number)).len(),
        story.copies(PARKED, number),
    );
    ensure(done + parked.len() > 0, "1. Nothing is lost")?;

    let calls = story.times(|entry| matches!(entry, Entry::Began(it, _) if *it == number));
    let allowed =
        story.times(|entry| matches!(entry, Entry::Began(it, n) if *it == number && *n <= last));
    ensure(calls == allowed, "2. Retries end: an attempt too many")?;
    // A delay inside a handler can make it time out, which uses a retry.
    let was_delayed = !story
        .times(|entry| *entry == Entry::Fault(Fault::Delay))
        .is_empty();
    let (attempts, reason) = match script {
        Script::Fail(failures) | Script::FailWithChosenDelay(failures) if failures < last => {
            (failures + 1, None)
        }
        Script::Discard | Script::FailInTheOutage => (1, None),
        Script::Permanent => (1, Some("permanent")),
        Script::Abort => (1, Some("crash")),
        _ => (last, Some("exhausted")),
    };
    let names = Names::new(super::scenario::WORK).unwrap();
    for copy in &parked {
        let noted = headers::text(&copy.properties, headers::REASON);
        let spent = headers::get(&copy.properties, headers::ATTEMPTS).and_then(as_count);
        let ran_each = (1..=last).all(|n| !times(Entry::Began(number, n)).is_empty());
        if noted == Some("exhausted") {
            // In an alarm it may go round the ladder unrun, which the broker counts too.
            let had_alarm = !times(Entry::Fault(Fault::Alarm)).is_empty();
            let is_counted = spent == Some(last) || (had_alarm && spent > Some(last));
            ensure(is_counted && ran_each, "2. Retries end: but too soon")?;
        }
        let excused = noted == Some("exhausted")
            && (was_delayed || scenario.has_outage() || reason.is_some());
        ensure(
            noted == reason || excused,
            "3. Nobody else is affected: wrongly parked",
        )?;
        let read = Received::new(0, (*copy).clone(), History::read(&names, copy.envelope()));
        let is_whole = read.route() == ROUTE && *read.properties() == properties(number);
        ensure(is_whole, "4. The message stays the publisher's: parked")?;
    }
    let in_neighbour = story.copies(NEIGHBOUR, number).len();
    ensure(
        in_neighbour == 1,
        "3. Nobody else is affected: a copy reached another queue",
    )?;
    ensure(
        times(Entry::Altered(number)).is_empty(),
        "4. The message stays the publisher's",
    )?;

    let delays = scenario.delays(number);
    for attempt in 1..last {
        let delay = match script {
            Script::FailWithChosenDelay(_) if !was_delayed => CHOSEN_DELAY,
            Script::FailWithChosenDelay(_) => delays[0],
            _ => delays[(attempt as usize).min(delays.len()) - 1],
        };
        let [began, again] = [attempt, attempt + 1].map(|n| times(Entry::Began(number, n)));
        if let Some(again) = again.first() {
            let waited = began.first().is_some_and(|began| *again >= *began + delay);
            ensure(waited, "5. The broker does the waiting: a retry came early")?;
        }
    }

    let only_deploys =
        story.times(|it| matches!(it, Entry::Fault(fault) if *fault != Fault::Deploy));
    if only_deploys.is_empty() {
        ensure(
            done + parked.len() == 1,
            "Without faults there are no duplicates",
        )?;
        let is_split = scenario.batch.is_some();
        let as_scripted = calls.len() == attempts as usize || scenario.has_outage() || is_split;
        let is_charged = !times(Entry::Began(number, attempts + 1)).is_empty();
        ensure(
            !is_charged || scenario.has_outage(),
            "3. Nobody else is affected: it lost a retry",
        )?;
        ensure(as_scripted, "Without faults no attempt is repeated")?;
    }
    Ok(())
}
