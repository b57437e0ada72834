use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::schedule::step_key;
use crate::{Backoff, seeded};

const NOW: SystemTime = SystemTime::UNIX_EPOCH;
const OURS: Abilities = Abilities {
    ladder: true,
    counts_deliveries: true,
};

fn with_case<T>(
    history: &History,
    key: &str,
    policy: &Policy,
    abilities: Abilities,
    on_trial: bool,
    decide: impl FnOnce(Case<'_>) -> T,
) -> T {
    decide(Case {
        history,
        routing_key: key,
        on_trial,
        policy,
        schedule: &Schedule::new(policy),
        abilities,
    })
}

#[test]
fn what_an_interrupted_message_does_next() {
    let theirs = Abilities::default();
    let (back, suspects, crash) = (
        Destination::WorkQueue,
        Destination::Suspects,
        Destination::ParkingLot(Reason::Crash),
    );
    for (abilities, on_trial, delivery_count, noted_interruptions, pardoned, expected) in [
        (OURS, false, 1, 0, false, None),
        (OURS, false, 2, 0, false, Some((suspects, 0))),
        (OURS, false, 1, 0, true, None),
        (OURS, false, 2, 0, true, Some((back, 0))),
        (theirs, false, 0, 0, false, Some((back, 1))),
        (theirs, false, 0, 1, false, Some((suspects, 0))),
        (theirs, false, 0, 1, true, None),
        (theirs, false, 1, 1, true, Some((back, 1))),
        (OURS, true, 1, 0, false, Some((suspects, 1))),
        (OURS, true, 1, 1, false, Some((suspects, 2))),
        (OURS, true, 1, 2, false, Some((crash, 0))),
        (OURS, true, 3, 0, false, Some((crash, 0))),
        (OURS, true, 3, 0, true, Some((back, 0))),
    ] {
        let history = History {
            redelivered: true,
            delivery_count,
            noted_interruptions,
            ..History::default()
        };
        let plan = with_case(
            &history,
            "q",
            &Policy::default(),
            abilities,
            on_trial,
            |case| case.triage(pardoned),
        );
        assert_eq!(
            plan.map(|plan| (plan.to, plan.interruptions)),
            expected,
            "{history:?}, pardoned: {pardoned}"
        );
    }
}

#[test]
fn a_delay_past_the_limit_parks_and_never_comes_early() {
    let judge = |case: Case<'_>| case.judge(Wish::RetryAfter(Duration::MAX), NOW, 0);
    let verdict = with_case(
        &History::default(),
        "q",
        &Policy::default(),
        OURS,
        false,
        judge,
    );
    assert!(matches!(
        verdict,
        Verdict::Move(Move {
            to: Destination::ParkingLot(Reason::TooOld),
            ..
        })
    ));
}

fn any_policy() -> impl Strategy<Value = Policy> {
    (
        prop::collection::vec(1..100_000u64, 1..5),
        0..70u32,
        select(vec![0.0, 0.0, 0.25]),
    )
        .prop_map(|(delays, retries, jitter)| {
            Policy::default()
                .backoff(Backoff::new(delays.into_iter().map(Duration::from_millis)))
                .retries(retries)
                .jitter(jitter)
        })
}

fn any_wish() -> impl Strategy<Value = Wish> {
    let delay = || (0..200_000u64).prop_map(Duration::from_millis);
    prop_oneof![
        select(vec![
            Wish::Retry,
            Wish::Permanent,
            Wish::Undecodable,
            Wish::Discard
        ]),
        delay().prop_map(Wish::RetryAfter),
        delay().prop_map(Wish::Postpone),
    ]
}

proptest! {
    #![proptest_config(seeded())]

    /// Plays the broker, for a message that always fails.
    #[test]
    fn retries_end_on_time_whatever_mix_of_nacks_and_moves_they_take(
        policy in any_policy(), ladder in prop::collection::vec(prop::bool::weighted(0.9), 70), roll: usize
    ) {
        let schedule = Schedule::new(&policy);
        let (mut history, mut key) = (History::default(), "order.paid".to_owned());
        for (attempt, ladder) in (1..).zip(ladder) {
            let abilities = Abilities { ladder, counts_deliveries: true };
            let (triage, verdict) = with_case(&history, &key, &policy, abilities, false, |case| {
                (case.triage(false), case.judge(Wish::Retry, NOW, roll))
            });
            prop_assert_eq!(triage, None);
            let holding = match verdict {
                Verdict::Nack(holding) => {
                    prop_assert_eq!(holding.step, Some(schedule.step_reached_by(&key)));
                    let trips = history.trips + 1;
                    history = History { failures: history.failures + 1, trips, delivery_count: trips, redelivered: true, ..history };
                    prop_assert!(trips <= DELIVERY_LIMIT / 2);
                    holding
                }
                Verdict::Move(Move { to: Destination::Holding(holding), failures, .. }) => {
                    history = History { failures, ..History::default() };
                    holding
                }
                ended => {
                    let parked = matches!(ended, Verdict::Move(Move { to: Destination::ParkingLot(Reason::Exhausted), .. }));
                    prop_assert!(parked && attempt == policy.retry_limit() + 1);
                    return Ok(());
                }
            };
            let delays = policy.backoff.delays();
            let asked = delays[(attempt as usize).min(delays.len()) - 1];
            prop_assert!(holding.delay == asked || (policy.jitter > 0.0 && holding.delay > asked));
            key = holding.step.map_or("dlx-retry.wait".into(), |step| step_key(step + 1));
        }
        prop_assert!(false, "it was never parked");
    }

    #[test]
    fn nothing_is_dropped_or_nacked_unsafely_or_retried_early(
        policy in any_policy(), wish in any_wish(), failures in select(vec![0, 1, 2, 30, u32::MAX]), step in 0..6usize,
        (ladder, on_trial, needs_rewrite) in any::<(bool, bool, bool)>(), roll: usize
    ) {
        let history = History { failures, needs_rewrite, ..History::default() };
        let abilities = Abilities { ladder, counts_deliveries: ladder };
        let verdict = with_case(&history, &step_key(step), &policy, abilities, on_trial, |case| case.judge(wish, NOW, roll));
        prop_assert_eq!(verdict == Verdict::Ack, wish == Wish::Discard);
        let (nack, moved) = match verdict {
            Verdict::Ack => (None, None),
            Verdict::Nack(holding) => (Some(holding), None),
            Verdict::Move(plan) => {
                let cost = u32::from(!matches!(wish, Wish::Postpone(_)));
                prop_assert_eq!(plan.failures, failures.saturating_add(cost));
                let Destination::Holding(holding) = plan.to else {
                    prop_assert!(plan.if_stuck == IfStuck::Wait || (ladder && !on_trial && !needs_rewrite));
                    return Ok(());
                };
                (if let IfStuck::Nack(step) = plan.if_stuck { Some(step) } else { None }, Some(holding))
            }
        };
        prop_assert!(nack.is_none() || (ladder && !on_trial && !needs_rewrite));
        if let Wish::RetryAfter(asked) | Wish::Postpone(asked) = wish {
            prop_assert!(nack.into_iter().chain(moved).all(|holding| holding.delay >= asked));
        }
    }
}
