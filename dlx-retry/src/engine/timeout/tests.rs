use std::time::{SystemTime, UNIX_EPOCH};

use super::*;
use crate::format::record::{Delivery, History};

const fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// A delivery of a message that the broker has taken back `acquired_count` times.
fn delivery(
    body: &'static str,
    failures: u32,
    failed_at: Option<SystemTime>,
    acquired_count: u32,
) -> Received {
    let delivered = Delivery {
        body: body.into(),
        ..Delivery::default()
    };
    let history = History {
        failures,
        first_failure: failed_at,
        acquired_count,
        ..History::default()
    };
    Received::new(0, delivered, history)
}

/// In each round `first` is held for ten seconds, and `next` comes as it is settled. Gives the
/// limits in seconds after that: for the same message, and for another.
fn limits(rounds: u32, [first, next]: [Received; 2], through_a_loop: bool) -> [u64; 2] {
    let (mut timeout, mut now) = (AttemptTimeout::new(seconds(60)), Instant::now());
    for _ in 0..rounds {
        timeout.note_unready(now);
        let arrived = now;
        timeout.note_slow(&first, arrived, through_a_loop);
        now += seconds(10);
        timeout.note_settled(&first, arrived, now, false);
        timeout.note_redelivery(&next, now);
    }
    let other = delivery("other", 0, None, 0);
    [first, other].map(|message| timeout.limit_for(&message, now).as_secs())
}

fn redelivered(failures: u32) -> [Received; 2] {
    [0, 1].map(|count| delivery("slow", failures, None, count))
}

#[test]
fn two_reliable_returns_lower_the_timeout_of_every_message() {
    let fresh = || redelivered(0);
    assert_eq!(limits(1, fresh(), false), [60, 60]);
    assert_eq!(limits(2, fresh(), false), [8, 8]);
}

#[test]
fn a_message_that_may_have_duplicates_lowers_only_its_own_timeout() {
    let copy = || redelivered(2);
    assert_eq!(limits(2, copy(), false), [60, 60]);
    assert_eq!(limits(3, copy(), false), [8, 60]);
}

#[test]
fn a_message_that_may_have_waited_in_the_loop_lowers_only_its_own_timeout() {
    assert_eq!(limits(2, redelivered(0), true), [60, 60]);
    assert_eq!(limits(3, redelivered(0), true), [8, 60]);
}

#[test]
fn a_return_that_may_have_waited_backs_up_a_reliable_one_but_gives_no_length() {
    let (mut timeout, mut now) = (AttemptTimeout::new(seconds(60)), Instant::now());
    let [first, next] = redelivered(0);
    for held in [10, 6] {
        let arrived = now;
        timeout.note_slow(&first, arrived, true);
        now += seconds(held);
        timeout.note_settled(&first, arrived, now, false);
        timeout.note_redelivery(&next, now);
    }
    assert_eq!(timeout.limit(now), seconds(8));
}

#[test]
fn a_duplicate_is_not_taken_for_a_redelivery() {
    let same_count = [1, 1].map(|count| delivery("slow", 0, None, count));
    assert_eq!(limits(5, same_count, false), [60, 60]);
    let failed_at = |at| Some(UNIX_EPOCH + seconds(at));
    let two_retries = [0, 1].map(|count| delivery("slow", 1, failed_at(count.into()), count));
    assert_eq!(limits(5, two_retries, false), [60, 60]);
}

#[test]
fn a_delivery_as_old_as_the_brokers_timeout_counts_as_taken_back() {
    let (mut timeout, mut now) = (AttemptTimeout::new(seconds(60)), Instant::now());
    let (message, arrived) = (delivery("", 0, None, 0), now);
    now += seconds(20);
    assert!(!timeout.was_taken_back(&message, arrived, now));
    timeout.fit_within(seconds(20), now);
    let taken_back = |age| timeout.was_taken_back(&message, now - seconds(age), now);
    assert_eq!([taken_back(16), taken_back(20)], [false, true]);
}
