//! Delays as people type them.

use std::time::Duration;

use dlx_retry_syntax::limits::{MAX_DELAY, MAX_DELAYS, check_delays};
use dlx_retry_syntax::{format_duration, parse_backoff, parse_duration, parse_jitter};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn millis(text: &str) -> Vec<u128> {
    let parsed = parse_backoff(text).unwrap_or_else(|mistake| panic!("{text}: {mistake}"));
    parsed.delays.iter().map(Duration::as_millis).collect()
}

#[test]
fn every_usual_spelling_gives_the_same_delays() {
    for text in [
        "5s,30s,5m",
        "5s, 30s, 5m",
        " 5 s , 30 s , 5 m , ",
        "5S;30S;5MIN",
        "5 seconds, 0.5 min, 5 Minutes\r\n",
        "5_000ms,\u{a0}30\u{a0}sec,\t4m 60s",
    ] {
        assert_eq!(millis(text), [5_000, 30_000, 300_000], "{text}");
    }
    assert_eq!(
        millis("500ms, 1m30s, 2 min, 1.5s, 1.1s, .25h, 1d, 30d"),
        [
            500,
            90_000,
            120_000,
            1_500,
            1_100,
            900_000,
            86_400_000,
            2_592_000_000
        ]
    );
}

#[test]
fn an_exponential_grows_to_its_longest_delay() {
    assert_eq!(
        millis("exponential(1s, 2x, 5s)"),
        [1_000, 2_000, 4_000, 5_000]
    );
    assert_eq!(millis("Exponential (100ms,1.5,225ms)"), [100, 150, 225]);
    assert_eq!(millis("exponential(1s, x3, 1s)"), [1_000]);
}

#[test]
fn a_mistake_says_how_to_mend_it() {
    let too_many = vec!["1s"; MAX_DELAYS + 1].join(",");
    for (text, advice) in [
        ("5", "needs a unit"),
        ("1,5s", "needs a unit"),
        ("1m30", "needs a unit"),
        ("5M", "minutes or months"),
        ("5 fortnights", "use ms, s, m, h or d"),
        ("5s 30s", "put commas between delays"),
        ("1.2.3s", "two decimal points"),
        ("-5s", "a number and a unit"),
        ("0s", "cannot be zero"),
        ("0.5ms", "whole milliseconds"),
        ("31d", "at most \"30d\""),
        ("99999999999999999999999999d", "at most \"30d\""),
        ("", "has no delay"),
        ("5s,,5s", "a comma has no delay"),
        (&too_many, "more than 32 delays"),
        ("linear(1s)", "not a known formula"),
        (
            "exponential(1s, 2x)",
            "the first delay, the factor and the longest",
        ),
        ("exponential(1s, 1x, 5s)", "factor above 1"),
        ("exponential(5m, 2x, 1s)", "shorter than the first"),
        ("exponential(1ms, 1.1x, 1d)", "raise the factor"),
    ] {
        let mistake = parse_backoff(text).expect_err(text).to_string();
        assert!(mistake.contains(advice), "{text}: {mistake}");
    }
}

#[test]
fn jitter_is_a_share_or_a_percentage() {
    assert_eq!(parse_jitter("25 %"), Ok(0.25));
    assert_eq!(parse_jitter("0.25"), Ok(0.25));
    for text in ["25", "-1%", "NaN", "5s", ""] {
        assert!(parse_jitter(text).is_err(), "{text}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(2_000)
    })]

    #[test]
    fn what_we_write_reads_back(millis in 1..=MAX_DELAY.as_millis() as u64) {
        let duration = Duration::from_millis(millis);
        prop_assert_eq!(parse_duration(&format_duration(duration)), Ok(duration));
    }

    #[test]
    fn any_text_is_within_the_limits_or_refused_in_printable_words(
        text in r"(exponential\()?([0-9._]{0,25} ?(ms|s|m|M|h|d|x|é|\x1b)?[, ;]?){0,5}\)?|\PC{0,20}"
    ) {
        match parse_backoff(&text) {
            Ok(parsed) => prop_assert_eq!(check_delays(&parsed.delays), Ok(())),
            Err(mistake) => prop_assert!(!mistake.to_string().contains(char::is_control)),
        }
    }
}
