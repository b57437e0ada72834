//! Routers, batches and order in `simulate`, and the mistakes that keep them from starting.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use dlx_retry::lapin::BasicProperties;
use dlx_retry::lapin::types::{AMQPValue, FieldTable};
use dlx_retry::testing::{MessageBuilder, simulate};
use dlx_retry::{
    Attempt, Batch, Consumer, ErrorKind, Json, Message, Outcome, Outgoing, Policy, Publisher,
    Reason, Route, Router, State, dead_letter,
};

#[dead_letter(backoff = "5s,30s")]
async fn created() -> Result<()> {
    bail!("created")
}

#[dead_letter(backoff = "7s", retries = 3)]
async fn paid() -> Result<()> {
    bail!("paid")
}

#[dead_letter(retries = 0, timeout = "10ms")]
async fn hangs() -> Result<()> {
    std::future::pending().await
}

#[dead_letter(batch = 100, linger = "5m", backoff = "1h,1d")]
async fn insert(rows: Batch<Json<u32>>, State(limit): State<u32>) -> Result<()> {
    ensure!(rows.iter().all(|row| row.0 <= limit), "too large");
    Ok(())
}

fn with(properties: BasicProperties) -> Outgoing {
    Outgoing {
        body: "7".into(),
        properties,
    }
}

fn with_header(value: AMQPValue) -> Outgoing {
    let mut headers = FieldTable::default();
    headers.insert("kind".into(), value);
    with(BasicProperties::default().with_headers(headers))
}

async fn first_error(router: Router, message: impl Into<MessageBuilder>) -> Option<String> {
    let report = simulate(router.on("q"), message).await.unwrap();
    let error = report.errors.into_iter().next();
    assert_eq!(
        error.is_none(),
        report.outcome == Outcome::Parked(Reason::Unrouted)
    );
    error
}

#[tokio::test]
async fn each_route_has_its_own_delays_and_timeout_with_or_without_order() {
    for is_ordered in [false, true] {
        for (key, delays, error) in [
            ("order.created", &[5, 30][..], "created"),
            ("order.eu.paid", &[7, 7, 7], "paid"),
            ("rows", &[3600, 86_400], "too large"),
            ("other", &[], "timed out after 10ms"),
        ] {
            let mut consumer = Router::new()
                .route("order.created", created::route())
                .route("order.*.paid", paid::route())
                .route("rows", insert::route())
                .fallback(hangs::route())
                .on("q")
                .state(5u32);
            if is_ordered {
                consumer = consumer.ordered_by(|message| message.body().clone());
            }
            let message = MessageBuilder::new("7").route("events", key);
            let report = simulate(consumer, message).await.unwrap();
            assert_eq!(report.outcome, Outcome::Parked(Reason::Exhausted));
            assert_eq!(report.errors, vec![error; delays.len() + 1]);
            assert!(
                report
                    .delays
                    .iter()
                    .map(Duration::as_secs)
                    .eq(delays.iter().copied())
            );
        }
    }
}

#[tokio::test]
async fn a_type_or_a_header_chooses_the_route_however_it_is_encoded() {
    let by_type = || {
        Router::by_type()
            .route("Paid", paid::route())
            .route("#", created::route())
    };
    let typed = with(BasicProperties::default().with_type("Paid".into()));
    assert_eq!(first_error(by_type(), typed).await.unwrap(), "paid");
    assert_eq!(first_error(by_type(), "no type").await, None);

    let by_header = || Router::by_header("kind").route("2", paid::route());
    for two in [
        AMQPValue::LongString("2".into()),
        AMQPValue::ByteArray(b"2".as_slice().into()),
        AMQPValue::ShortShortInt(2),
        AMQPValue::LongLongInt(2),
    ] {
        assert_eq!(
            first_error(by_header(), with_header(two)).await.unwrap(),
            "paid"
        );
    }
    assert_eq!(
        first_error(by_header(), with_header(AMQPValue::Void)).await,
        None
    );
}

#[tokio::test]
async fn an_extractor_in_the_body_of_a_handler_parks_through_anyhow() {
    let handler = |message: Message| async move {
        let Json(number): Json<u32> = message.extract()?;
        bail!("{number} decoded") as Result<()>
    };
    let report = simulate(Consumer::new("q", Policy::default(), handler), "x").await;
    assert_eq!(
        report.unwrap().outcome,
        Outcome::Parked(Reason::Undecodable)
    );
}

#[tokio::test]
async fn a_message_on_which_the_key_function_panics_is_parked() {
    let consumer = created::on("q").ordered_by(|message| message.body()[9]);
    let report = simulate(consumer, "short").await.unwrap();
    assert_eq!(
        (report.outcome, report.errors.len()),
        (Outcome::Parked(Reason::Undecodable), 0)
    );
}

#[tokio::test]
async fn a_batch_handler_can_be_called_with_a_vec() {
    assert!(
        insert(vec![Json(1), Json(6)].into(), State(5))
            .await
            .is_err()
    );
    assert!(insert(vec![Json(1)].into(), State(5)).await.is_ok());
}

#[tokio::test]
async fn what_cannot_work_is_refused_with_the_reason() {
    let (usual, router) = (Policy::default, Router::new);
    let mixes = |_: Batch<String>, _: Attempt| async { anyhow::Ok(()) };
    let two = |_: Batch<String>, _: Batch<Message>| async { anyhow::Ok(()) };
    let unannounced = |it: Message| async move { it.extract::<Batch<String>>().map(drop) };
    let replies = |_: Batch<String>, it: Publisher| async move { it.reply("done").await };
    let shadowed = router()
        .route("order.#", paid::route())
        .route("order.*", created::route());
    for (consumer, words) in [
        (router().on("q"), "the router has no route"),
        (
            shadowed.on("q"),
            "the route 'order.*' can never match, since 'order.#' comes first",
        ),
        (
            router().route("order*", paid::route()).on("q"),
            "a wildcard is a whole word",
        ),
        (
            router().route("rows", insert::route()).on("q"),
            "route 'rows': the handler takes `State<u32>`",
        ),
        (
            router()
                .fallback(paid::route().policy(usual().crashes(0)))
                .on("q"),
            "route 'fallback': `crashes`",
        ),
        (
            insert::on("q").state(1u32).prefetch(99),
            "a batch of 100 can never fill",
        ),
        (
            paid::on("q").policy(usual().batch(10)),
            "for a handler that takes a `Batch<T>`",
        ),
        (
            paid::on("q").ordered_by(|_| ()).pause_on_outage(5),
            "which `ordered_by` forbids",
        ),
        (Route::new(usual(), two).on("q"), "beside a `Batch`"),
        (Route::new(usual(), mixes).on("q"), "beside a `Batch`"),
        (
            Consumer::new("q", usual(), unannounced),
            "is given single messages",
        ),
        (
            Consumer::new("q", usual(), replies),
            "no one caller to reply to",
        ),
        (
            paid::on("q").tag("x".repeat(256)),
            "the tag is 256 bytes long",
        ),
    ] {
        let error = simulate(consumer, "7").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
        assert!(error.to_string().contains(words), "{error}");
    }
    let in_a_loop = paid::on("q").tag("mine").into_service("amqp://127.0.0.1:1");
    assert!(
        in_a_loop
            .await
            .unwrap_err()
            .to_string()
            .contains("pass them to `basic_consume`")
    );
}
