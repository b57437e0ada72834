use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::format::schedule::step_key;
use crate::model::Backoff;
use crate::support::seeded;

const NOW: SystemTime = SystemTime::UNIX_EPOCH;
const OURS: QueueCapabilities = QueueCapabilities {
    ladder: true,
    counts_deliveries: true,
};

fn with_case<T>(
    history: &History,
    key: &str,
    policy: &Policy,
    capabilities: QueueCapabilities,
    is_suspect: bool,
    decide: impl FnOnce(DeliveryFacts<'_>) -> T,
) -> T {
    decide(DeliveryFacts {
        history,
        routing_key: key,
        is_suspect,
        isolated: false,
        policy,
        has_route: true,
        schedule: &Schedule::new(policy),
        capabilities,
    })
}

#[test]
fn what_an_interrupted_message_does_next() {
    let theirs = QueueCapabilities::default();
    let (back, suspects, crash) = (
        Destination::WorkQueue,
        Destination::Suspects,
        Destination::ParkingLot(Reason::Crash),
    );
    for (capabilities, is_suspect, delivery_count, noted_interruptions, survived, expected) in [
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
        (OURS, true, 0, 0, false, None),
        (OURS, true, 0, 1, false, Some((suspects, 1))),
        (OURS, true, 1, 2, false, Some((suspects, 3))),
        (OURS, true, 1, 3, false, Some((crash, 0))),
        (OURS, true, 8, 1, false, Some((suspects, 2))),
        (OURS, true, 11, 0, false, Some((crash, 0))),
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
            capabilities,
            is_suspect,
            |case| case.triage(survived),
        );
        assert_eq!(
            plan.map(|plan| (plan.to, plan.interruptions)),
            expected,
            "{history:?}, survived: {survived}"
        );
    }
}

#[test]
fn a_delay_past_the_limit_parks_and_never_comes_early() {
    let judge =
        |case: DeliveryFacts<'_>| case.judge(Disposition::RetryAfter(Duration::MAX), NOW, 0);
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

fn any_disposition() -> impl Strategy<Value = Disposition> {
    let delay = || (0..200_000u64).prop_map(Duration::from_millis);
    prop_oneof![
        select(vec![
            Disposition::Retry,
            Disposition::Permanent,
            Disposition::Undecodable,
            Disposition::Discard
        ]),
        delay().prop_map(Disposition::RetryAfter),
        delay().prop_map(Disposition::Postpone),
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
            let capabilities = QueueCapabilities { ladder, counts_deliveries: true };
            let (triage, verdict) = with_case(&history, &key, &policy, capabilities, false, |case| {
                (case.triage(false), case.judge(Disposition::Retry, NOW, roll))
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
        policy in any_policy(), disposition in any_disposition(), failures in select(vec![0, 1, 2, 30, u32::MAX]), step in 0..6usize,
        (ladder, is_suspect, needs_rewrite) in any::<(bool, bool, bool)>(), roll: usize
    ) {
        let history = History { failures, needs_rewrite, ..History::default() };
        let capabilities = QueueCapabilities { ladder, counts_deliveries: ladder };
        let verdict = with_case(&history, &step_key(step), &policy, capabilities, is_suspect, |case| case.judge(disposition, NOW, roll));
        prop_assert_eq!(verdict == Verdict::Ack, disposition == Disposition::Discard);
        let (nack, moved) = match verdict {
            Verdict::Ack => (None, None),
            Verdict::Nack(holding) => (Some(holding.delay), None),
            Verdict::Move(plan) => {
                let cost = u32::from(!matches!(disposition, Disposition::Postpone(_)));
                prop_assert_eq!(plan.failures, failures.saturating_add(cost));
                let Destination::Holding(holding) = plan.to else {
                    prop_assert!(plan.if_stuck == IfStuck::Wait || (ladder && !is_suspect && !needs_rewrite));
                    return Ok(());
                };
                (if let IfStuck::Nack(step) = plan.if_stuck { Some(step.delay) } else { None }, Some(plan.delay_by(holding)))
            }
        };
        prop_assert!(nack.is_none() || (ladder && !is_suspect && !needs_rewrite));
        if let Disposition::RetryAfter(asked) | Disposition::Postpone(asked) = disposition {
            prop_assert!(nack.into_iter().chain(moved).all(|waited| waited >= asked));
        }
    }
}
