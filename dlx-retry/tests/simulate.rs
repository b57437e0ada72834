//! Testing a handler with no broker and no feature.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{bail, ensure};
use dlx_retry::testing::{MessageBuilder, simulate};
use dlx_retry::{
    Attempt, Consumer, ErrorKind, Exchange, Failure, Json, Message, Outcome, Policy, Publisher,
    Queue, Reason, State, dead_letter,
};

const HOUR: Duration = Duration::from_secs(3600);

#[dead_letter(retries = 3, backoff = "5s,30s,5m")]
async fn charge(
    Json(succeeds_on): Json<u32>,
    message: Message,
    attempt: Attempt,
    State(bank): State<&'static str>,
    publisher: Publisher,
) -> anyhow::Result<()> {
    ensure!(attempt.number() == succeeds_on, "{bank} declined");
    Ok(publisher
        .send("receipts", message.routing_key(), "paid")
        .await?)
}

#[tokio::test]
async fn a_message_is_retried_on_schedule_and_what_it_publishes_is_kept() {
    let queue = Queue::existing("orders").bind(Exchange::existing("events"), "order.*");
    let report = simulate(charge::on(queue).state("a"), "3").await.unwrap();
    assert_eq!((report.outcome, report.attempts), (Outcome::Handled, 3));
    assert_eq!(report.errors, ["a declined"; 2]);
    assert_eq!(report.delays, [5, 30].map(Duration::from_secs));
    let [published] = &report.published[..] else {
        panic!("{report:?}");
    };
    assert_eq!(
        (&*published.exchange, &*published.routing_key),
        ("receipts", "orders")
    );
}

#[tokio::test]
async fn a_builder_gives_the_route_the_attempt_and_a_state() {
    let message = MessageBuilder::new("4").route("events", "order.paid");
    let report = simulate(charge::on("orders"), message.attempt(3, 3).state("b")).await;
    let report = report.unwrap();
    assert_eq!(
        (report.attempts, &report.errors[..]),
        (4, &["b declined".into()][..])
    );
    assert_eq!(report.delays, [Duration::from_secs(300)]);
    assert_eq!(report.published[0].routing_key, "order.paid");
}

#[tokio::test]
async fn classifiers_and_hooks_take_part() {
    let parked = Arc::new(AtomicUsize::new(0));
    let counted = parked.clone();
    let consumer = Consumer::new("q", Policy::default(), || async { Err(std::fmt::Error) })
        .classify(|_: &std::fmt::Error| Some(Failure::permanent("never")))
        .on_parked(move |_, _| {
            counted.fetch_add(1, SeqCst);
            async { anyhow::Ok(()) }
        });
    let report = simulate(consumer, "").await.unwrap();
    assert_eq!(
        (report.outcome, parked.load(SeqCst)),
        (Outcome::Parked(Reason::Permanent), 1)
    );
}

#[tokio::test]
async fn a_message_that_is_postponed_for_ever_grows_too_old() {
    let wait = || async { Err(Failure::postpone(HOUR, "not yet")) };
    let report = simulate(Consumer::new("q", Policy::default(), wait), "")
        .await
        .unwrap();
    assert_eq!(
        (report.outcome, report.attempts),
        (Outcome::Parked(Reason::TooOld), 1)
    );
    let waited: Duration = report.delays.iter().sum();
    assert!((HOUR * 24..HOUR * 26).contains(&waited), "{waited:?}");
}

#[tokio::test(start_paused = true)]
async fn on_a_paused_clock_timeouts_take_no_time_either() {
    let hang = || async {
        tokio::time::sleep(HOUR).await;
        bail!("too late")
    };
    let report = simulate(Consumer::new("q", Policy::default(), hang), "")
        .await
        .unwrap();
    assert_eq!(report.errors, ["timed out after 25m"; 4]);
}

#[tokio::test]
async fn what_would_stop_a_worker_is_an_error() {
    let error = simulate(charge::on("orders"), "1").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert!(error.to_string().contains("`.state()`"), "{error}");
}

#[test]
fn a_failure_says_what_it_asks_for() {
    let read = |it: Failure| {
        let flags = [
            it.is_retry(),
            it.is_permanent(),
            it.is_postpone(),
            it.is_discard(),
        ];
        (flags.iter().position(|flag| *flag), it.delay(), it.label())
    };
    assert_eq!(
        read(Failure::retry("").kind("db")),
        (Some(0), None, Some("db"))
    );
    assert_eq!(
        read(Failure::retry_after(HOUR, "")),
        (Some(0), Some(HOUR), None)
    );
    assert_eq!(read(Failure::permanent("")), (Some(1), None, None));
    assert_eq!(
        read(Failure::postpone(HOUR, "")),
        (Some(2), Some(HOUR), None)
    );
    assert_eq!(read(Failure::discard("")), (Some(3), None, None));
    assert!(Failure::find(&std::fmt::Error).is_none());
}
