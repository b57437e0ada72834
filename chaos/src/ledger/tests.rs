use super::report::Report;
use super::*;
use crate::RetryPath;

/// A ledger with one confirmed message, number 0, that has been run on these attempts.
fn after(script: Script, attempts: impl IntoIterator<Item = u32>) -> Ledger {
    let mut ledger = Ledger::default();
    ledger.issue(|_| script);
    ledger.confirm(0..1);
    for attempt in attempts {
        ledger.record(Entry::Began {
            number: 0,
            attempt,
            nacked: false,
        });
    }
    ledger
}

impl Ledger {
    fn succeeded(mut self) -> Self {
        self.record(Entry::Succeeded {
            number: 0,
            at: SystemTime::UNIX_EPOCH,
        });
        self
    }

    fn parked_as(mut self, reason: &str) -> Self {
        self.parked(0, reason.into());
        self
    }

    fn judged(&self) -> Report {
        self.report(RetryPath::Move, 1)
    }
}

#[test]
fn each_script_passes_with_its_proper_outcome() {
    for ledger in [
        after(Script::SucceedAfter(0), [1]).succeeded(),
        after(Script::SucceedAfter(3), 1..=4).succeeded(),
        after(Script::Fail, 1..=4).parked_as("exhausted"),
        after(Script::Panic, 1..=4).parked_as("exhausted"),
        after(Script::Abort, [1; 5]).parked_as("crash"),
    ] {
        let report = ledger.report(RetryPath::Move, 0);
        assert!(report.passed(), "{report}");
        assert_eq!((report.handled + report.parked, ledger.open()), (1, 0));
    }
}

#[test]
fn a_message_that_ran_before_its_delay_was_over_fails_the_run() {
    let mut ledger = after(Script::SucceedAfter(0), [1]).succeeded();
    ledger.record(Entry::Early { number: 0 });
    let report = ledger.judged();
    assert_eq!((report.early, report.passed()), (1, false));
}

#[test]
fn a_message_with_no_outcome_is_lost() {
    for ledger in [
        after(Script::SucceedAfter(0), []),
        after(Script::SucceedAfter(0), [1]),
        after(Script::Fail, 1..=4),
    ] {
        let report = ledger.judged();
        assert_eq!(
            (report.lost, report.stranded, report.passed()),
            (1, 0, false)
        );
    }
}

#[test]
fn a_message_found_in_a_queue_is_stranded_not_lost() {
    let mut ledger = after(Script::Fail, [1]);
    ledger.left_over(0);
    let report = ledger.judged();
    assert_eq!(
        (report.lost, report.stranded, report.passed()),
        (0, 1, false)
    );
}

#[test]
fn an_unconfirmed_message_is_owed_an_outcome_only_once_it_is_seen() {
    let mut ledger = Ledger::default();
    ledger.issue(|_| Script::Fail);
    let report = ledger.judged();
    assert_eq!(
        (report.confirmed, report.unconfirmed, report.passed()),
        (0, 1, true)
    );

    ledger.record(Entry::Began {
        number: 0,
        attempt: 1,
        nacked: false,
    });
    assert_eq!(ledger.judged().lost, 1);
}

#[test]
fn a_good_message_may_not_be_parked_even_if_a_copy_succeeded() {
    let report = after(Script::SucceedAfter(0), [1])
        .succeeded()
        .parked_as("crash")
        .judged();
    assert_eq!((report.good_parked, report.passed()), (1, false));
}

#[test]
fn retries_must_end_whatever_the_attempt_number_says() {
    let endless = |attempts: Vec<u32>| after(Script::Fail, attempts).judged().endless;
    assert_eq!(endless(vec![1, 2, 3, 4]), 0);
    assert_eq!(endless(vec![1, 2, 3, 4, 5]), 1);
    assert_eq!(endless(vec![1; 40]), 0);
    assert_eq!(endless(vec![1; 41]), 1);
}

#[test]
fn a_skipped_attempt_or_a_wrong_reason_fails() {
    for ledger in [
        after(Script::SucceedAfter(2), [1, 3]).succeeded(),
        after(Script::Fail, 1..=3).parked_as("exhausted"),
        after(Script::Fail, 1..=4).parked_as("crash"),
        after(Script::Abort, [1]).parked_as("delivery_limit"),
        after(Script::Abort, []).parked_as("crash"),
    ] {
        let report = ledger.judged();
        assert_eq!((report.mistreated, report.passed()), (1, false));
    }
}

#[test]
fn duplicates_are_counted_and_fail_only_a_run_without_faults() {
    let good = after(Script::SucceedAfter(1), [1, 1, 2, 2, 2])
        .succeeded()
        .succeeded();
    let bad = after(Script::Fail, 1..=4)
        .parked_as("exhausted")
        .parked_as("exhausted");
    for (ledger, duplicates) in [(good, (3, 1, 0)), (bad, (0, 0, 1))] {
        let report = ledger.judged();
        assert_eq!(
            (
                report.repeated_attempts,
                report.extra_successes,
                report.extra_parked
            ),
            duplicates
        );
        assert!(report.passed());
        assert!(!ledger.report(RetryPath::Move, 0).passed());
    }
}

#[test]
fn the_run_must_take_the_path_that_it_claims() {
    let mut ledger = after(Script::SucceedAfter(1), [1]);
    assert!(
        !after(Script::SucceedAfter(0), [1])
            .succeeded()
            .report(RetryPath::Nack, 1)
            .passed()
    );
    ledger.record(Entry::Began {
        number: 0,
        attempt: 2,
        nacked: true,
    });
    let ledger = ledger.succeeded();
    assert!(ledger.report(RetryPath::Nack, 1).passed());
    assert!(!ledger.report(RetryPath::Move, 1).passed());
}

#[test]
fn a_message_that_was_never_sent_fails_the_run() {
    let mut ledger = Ledger::default();
    ledger.parked(7, "crash".into());
    assert!(!ledger.judged().passed());
}

#[test]
fn only_first_successes_of_one_key_have_to_be_in_order() {
    // Messages 0 to 2 have one key, and message 3 another.
    let keys_out_of_order = |successes: &[u32]| {
        let mut ledger = Ledger::default();
        ledger.shape.keys = Some(2);
        for _ in 0..4 {
            ledger.issue(|_| Script::SucceedAfter(0));
        }
        ledger.confirm(0..4);
        for (second, &number) in (0..).zip(successes) {
            let at = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(second);
            ledger.record(Entry::Succeeded { number, at });
        }
        ledger.judged().keys_out_of_order
    };
    assert_eq!(keys_out_of_order(&[3, 0, 1, 0, 2, 1]), 0);
    assert_eq!(keys_out_of_order(&[0, 2, 1, 2, 3]), 1);
}
