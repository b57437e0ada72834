//! Consumers, concurrency and settings.

use std::task::{Context, Poll};

use tower::limit::RateLimitLayer;
use tower::timeout::TimeoutLayer;
use tower::{BoxError, Service};

use crate::prelude::*;

#[tokio::test]
async fn each_consumer_keeps_to_its_concurrency_and_prefetch() {
    let scene = Scene::new().await;
    let (calls, others, gate) = (
        Calls::default(),
        Calls::default(),
        Arc::new(Semaphore::new(0)),
    );
    let held = gate.clone();
    let slow = calls.consumer(&scene.queue, quick(), move |_| {
        let held = held.clone();
        async move { Ok(held.acquire().await.map(|permit| permit.forget())?) }
    });
    let worker = scene
        .worker()
        .consume(slow.concurrency(3).prefetch(5))
        .consume(others.failing(scene.name("other"), quick()));
    let worker = Running::ready(worker).await;
    let bodies = scene.publish_many("order", 20).await;

    scene.reach_depth(&scene.queue, 15).await;
    scene
        .publish_to(
            "",
            &scene.name("other"),
            b"good",
            BasicProperties::default(),
        )
        .await;
    others.reach(1).await;
    calls.reach(3).await;
    assert_eq!(calls.count(), 3);
    gate.add_permits(20);
    calls.reach(20).await;
    scene.finish(worker).await;
    assert_eq!(sorted(calls.bodies()), sorted(bodies));
}

#[apply(on_both_hosts_with_threads)]
async fn one_handler_at_a_time_keeps_the_queues_order(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let worker = scene
        .start_in(
            host,
            calls
                .failing(&scene.queue, quick())
                .concurrency(1)
                .prefetch(300),
        )
        .await;
    let bodies = scene.publish_many("good", 1000).await;
    calls.reach(1000).await;
    scene.finish(worker).await;
    assert_eq!(calls.bodies(), bodies);
}

#[apply(on_both_hosts_with_threads)]
async fn handlers_start_in_the_order_of_delivery_however_many_run_at_once(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let consumer = || calls.failing(&scene.queue, quick());
    scene.start_in(host, consumer()).await.stop().await;
    let bodies = scene.publish_many("good", 1000).await;
    let worker = scene.start_in(host, consumer()).await;
    calls.reach(1000).await;
    scene.finish(worker).await;
    assert_eq!(calls.bodies(), bodies);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_handler_holds_back_no_ack_and_is_covered_by_none() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let consumer = calls.consumer(&scene.queue, policy("1h"), |message| async move {
        if message.body() == "slow" {
            std::future::pending::<()>().await;
        }
        ensure!(!body(&message).ends_with('7'), "declined");
        Ok(())
    });
    let worker = Running::ready(scene.worker().shutdown_grace(ms(0)).consume(consumer)).await;
    scene.publish("slow").await;
    scene.publish_many("order", 500).await;

    calls.reach(501).await;
    scene.reach_depth(&scene.name("retry.1.1h"), 50).await;
    worker.stop().await;
    assert_eq!(scene.take(&scene.queue).await.data, b"slow");
    assert_eq!((calls.count(), scene.depth(&scene.queue).await), (501, 0));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_handler_that_blocks_its_thread_holds_back_no_other() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    scene
        .start(calls.failing(&scene.queue, quick()))
        .await
        .stop()
        .await;
    scene.publish_many("order", 4_100).await;

    // Every 200th call blocks until several prefetch windows have gone by.
    let (started, stalled) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let stalls = stalled.clone();
    let consumer = calls.consumer(&scene.queue, quick(), move |_| {
        let (started, stalls) = (started.clone(), stalls.clone());
        async move {
            let (number, began) = (started.fetch_add(1, SeqCst), std::time::Instant::now());
            while number % 200 == 0
                && started.load(SeqCst) < number + 64
                && stalls.load(SeqCst) == 0
            {
                std::thread::sleep(ms(1));
                stalls.fetch_add(usize::from(began.elapsed() > ms(10_000)), SeqCst);
            }
            Ok(())
        }
    });
    let worker = scene.start(consumer).await;
    calls.reach(4_100).await;
    scene.finish(worker).await;
    assert_eq!(stalled.load(SeqCst), 0);
}

#[dead_letter(retries = 1, backoff = "20ms")]
async fn collect(
    Json(number): Json<u32>,
    raw: Bytes,
    text: String,
    attempt: Attempt,
    State(sum): State<Arc<AtomicUsize>>,
) -> Result<(), Failure> {
    // Only the bytes keep a byte order mark.
    let sent = if number == 2 { "\u{feff} 2\r\n" } else { "40" };
    assert_eq!((&raw[..], attempt.number()), (sent.as_bytes(), 1));
    assert_eq!(text, sent.trim_start_matches('\u{feff}'));
    sum.fetch_add(number as usize, SeqCst);
    Ok(())
}

#[tokio::test]
async fn extractors_decode_and_a_body_that_does_not_is_parked_at_once() {
    let scene = Scene::new().await;
    let sum = Arc::new(AtomicUsize::new(0));
    let worker = TestWorker::start(
        scene.broker.url(),
        collect::on(&scene.queue).state(sum.clone()),
    )
    .await
    .unwrap();
    for body in ["40", "\u{feff} 2\r\n"] {
        assert_eq!(worker.send(body).await.unwrap().outcome, Outcome::Handled);
    }
    assert_eq!(sum.load(SeqCst), 42);

    let report = worker.send(r#""4111-1111""#).await.unwrap();
    assert_eq!(
        (report.outcome, report.attempts),
        (Outcome::Parked(Reason::Undecodable), 1)
    );
    assert!(note(&scene.parked().await, "error").contains(r#"invalid type: string "4111-1111""#));
    assert_eq!(scene.logs("4111-1111").len(), 0);
}

#[tokio::test]
async fn a_mistake_in_the_settings_is_named_before_connecting() {
    let worker = || Worker::new("amqp://127.0.0.1:1");
    let consumer = || Calls::default().failing("orders", quick());
    let policy = |policy| worker().consume(consumer().policy(policy));
    for (worker, cause) in [
        (worker(), "no consumer"),
        (
            worker().consume(collect::on("orders")),
            "pass a value of that type to `.state()`",
        ),
        (
            worker().consume(consumer().concurrency(0)),
            "`concurrency` is from 1",
        ),
        (
            worker().consume(consumer().prefetch(70_000)),
            "`prefetch` is from 1",
        ),
        (
            worker().consume(consumer().pause_on_outage(1)),
            "one failure is no outage",
        ),
        (
            worker().consume(consumer()).consume(consumer()),
            "two consumers",
        ),
        (policy(quick().backoff(Backoff::new([]))), "no delay"),
        (
            policy(quick().backoff(Backoff::new(std::iter::repeat(Duration::MAX)))),
            "more than 32",
        ),
        (policy(quick().jitter(f64::NAN)), "`jitter`"),
        (policy(quick().timeout(Duration::MAX)), "at most \"1d\""),
        (
            Worker::new("localhost:5672").consume(consumer()),
            "must start with amqp://",
        ),
    ] {
        let error = refusal(worker).await;
        assert!(
            error.kind() == ErrorKind::Invalid && error.to_string().contains(cause),
            "{error}"
        );
    }
}

#[apply(on_both_hosts)]
async fn layers_that_are_not_clone_wrap_the_handler(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let consumer = calls.consumer(&scene.queue, quick(), |_| std::future::pending());
    let consumer = consumer
        .layer(TimeoutLayer::new(ms(10)))
        .layer(RateLimitLayer::new(1, ms(300)));
    let worker = scene.start_in(host, consumer).await;
    scene.publish("slow").await;

    assert_eq!(note(&scene.parked().await, "error"), "request timed out");
    scene.finish(worker).await;
    assert!(
        calls.gaps().iter().sum::<Duration>() >= ms(600),
        "{:?}",
        calls.gaps()
    );
}

struct NeverReady;

impl Service<Message> for NeverReady {
    type Response = ();
    type Error = BoxError;
    type Future = std::future::Ready<Result<(), BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Err("the pool is closed".into()))
    }

    fn call(&mut self, _: Message) -> Self::Future {
        unreachable!("it was never ready")
    }
}

#[tokio::test]
async fn a_broken_service_stops_the_worker_and_costs_no_message_anything() {
    let scene = Scene::new().await;
    let consumer = || Calls::default().failing(&scene.queue, quick());
    scene.start(consumer()).await.stop().await;
    scene.publish_many("good", 5).await;

    let error = refusal(
        scene
            .worker()
            .consume(consumer().layer(tower::layer::layer_fn(|_| NeverReady))),
    )
    .await;
    assert!(
        error.kind() == ErrorKind::Service && error.to_string().contains("the pool is closed"),
        "{error}"
    );
    let source = std::error::Error::source(&error).map(ToString::to_string);
    assert_eq!(source.as_deref(), Some("the pool is closed"));
    scene.reach_depth(&scene.queue, 5).await;
}

#[tokio::test]
async fn a_refusal_has_lapins_error_as_its_source() {
    let scene = Scene::new().await;
    let consumer = Calls::default().failing(Queue::existing(&scene.queue), quick());
    let error = consumer.into_service(scene.broker.url()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert!(
        std::error::Error::source(&error)
            .unwrap()
            .is::<lapin::Error>()
    );
}

#[dead_letter(retries = 3, backoff = "5s,30s,5m")]
async fn recover(recovers_on: Json<u32>, attempt: Attempt) -> anyhow::Result<()> {
    ensure!(
        attempt.number() == *recovers_on,
        "attempt {}",
        attempt.number()
    );
    Ok(())
}

#[tokio::test]
async fn a_test_worker_runs_a_five_minute_schedule_in_moments() {
    let scene = Scene::new().await;
    let worker = TestWorker::start(scene.broker.url(), recover::on(&scene.queue))
        .await
        .unwrap();
    let (recovered, parked) = tokio::try_join!(worker.send("3"), worker.send("9")).unwrap();
    assert_eq!(
        (recovered.outcome, recovered.attempts),
        (Outcome::Handled, 3)
    );
    assert_eq!(parked.outcome, Outcome::Parked(Reason::Exhausted));
    assert_eq!(
        parked.errors,
        ["attempt 1", "attempt 2", "attempt 3", "attempt 4"]
    );
    assert!(scene.inspect(&scene.name("retry.3.896ms")).await.is_some());
}
