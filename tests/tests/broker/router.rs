//! Several kinds of message on one queue.

use metrics_exporter_prometheus::PrometheusBuilder;
use tower::limit::{ConcurrencyLimitLayer, RateLimitLayer};

use crate::prelude::*;

/// Records its calls, and fails unless the body starts with `good`.
fn route(calls: &Calls, policy: Policy) -> Route {
    let calls = calls.clone();
    Route::new(policy, move |message: Message| {
        calls.note(&message);
        dlx_retry_tests::calls::fail_unless_good(message)
    })
}

fn bound(scene: &Scene) -> Queue {
    Queue::new(&scene.queue).bind(Exchange::topic(scene.name("events")), "#")
}

async fn send(scene: &Scene, key: &str, body: &str) {
    let (exchange, properties) = (scene.name("events"), BasicProperties::default());
    (scene.publish_to(&exchange, key, body.as_bytes(), properties)).await;
}

#[apply(on_both_hosts)]
async fn each_route_keeps_its_retries_and_its_exact_delays(host: Host) {
    let (scene, [created, paid]) = (Scene::new().await, [(); 2].map(|()| Calls::default()));
    let delays = Arc::new(std::sync::Mutex::new(Vec::new()));
    let seen = delays.clone();
    let consumer = Router::new()
        .route("order.created", route(&created, policy("100ms,300ms")))
        .route(
            "order.*.paid",
            route(&paid, policy("100ms,777ms,300ms")).named("paid"),
        )
        .on(bound(&scene))
        .on_outcome(move |message, outcome, _| {
            if let (Outcome::Retrying(delay), "b") = (outcome, body(message).as_str()) {
                seen.lock().unwrap().push(delay);
            }
        });
    let running = scene.start_in(host, consumer).await;
    send(&scene, "order.created", "a").await;
    let first = scene.parked().await;
    send(&scene, "order.eu.paid", "b").await;
    let second = scene.parked().await;

    let notes = |parked| ["route", "attempts"].map(|name| note(parked, name));
    assert_eq!(notes(&first), ["order.created", "3"]);
    assert_eq!(notes(&second), ["order.*.paid", "4"]);
    assert_eq!(note(&second, "handler"), "paid");
    assert_eq!(*delays.lock().unwrap(), [100, 777, 300].map(ms));
    for (gap, delay) in paid.gaps().into_iter().zip([100, 777, 300]) {
        assert_waited(gap, ms(delay));
    }
    assert_eq!(scene.depth(&scene.name("wait.777ms")).await, 0);
    // The step that it shares with the ladder is a nack.
    let was_nacked = |it: &Death| it.reason == Reason::Rejected;
    assert_eq!(
        paid.messages()[1].deaths().iter().any(was_nacked),
        scene.has_ladder()
    );
    assert_eq!((created.count(), paid.count()), (3, 4));
    scene.finish(running).await;
}

#[apply(on_both_hosts)]
async fn a_stranger_is_parked_and_the_metrics_name_the_route(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let recorder = PrometheusBuilder::new().build_recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let router = Router::new().route("order.#", route(&calls, quick().retries(0)));
    let running = scene.start_in(host, router.on(bound(&scene))).await;
    send(&scene, "order", "good").await;
    send(&scene, "order.paid", "bad").await;
    scene.parked().await;
    send(&scene, "invoice.sent", "good stranger").await;

    let parked = scene.parked().await;
    assert_eq!(parked.data, b"good stranger");
    assert_eq!(
        [note(&parked, "reason"), note(&parked, "error")],
        ["unrouted", "no route matches its routing key, invoice.sent"]
    );
    scene.finish(running).await;
    assert_eq!(calls.count(), 2);
    let page = recorder.handle().render().replace(&scene.queue, "q");
    for line in [
        r#"dlx_retry_handled_total{queue="q",route="order.#"} 1"#,
        r#"dlx_retry_parked_total{queue="q",route="order.#",reason="exhausted",kind="none"} 1"#,
        r#"dlx_retry_parked_total{queue="q",reason="unrouted",kind="none"} 1"#,
    ] {
        assert!(
            page.lines().any(|it| it == line),
            "{line} is not in\n{page}"
        );
    }
}

#[apply(on_both_hosts)]
async fn a_route_that_is_not_ready_holds_up_no_other_and_uses_no_timeout(host: Host) {
    let (scene, [slow, other]) = (Scene::new().await, [(); 2].map(|()| Calls::default()));
    let noted = slow.clone();
    // Together they take twice the timeout.
    let one_at_a_time = Route::new(quick().timeout(ms(2000)), move |message: Message| {
        noted.note(&message);
        async {
            tokio::time::sleep(ms(400)).await;
            anyhow::Ok(())
        }
    });
    let consumer = Router::new()
        .route("slow", one_at_a_time.layer(ConcurrencyLimitLayer::new(1)))
        .fallback(route(&other, quick()))
        .on(bound(&scene));
    let running = scene.start_in(host, consumer).await;
    for number in 0..10 {
        send(&scene, "slow", &number.to_string()).await;
    }
    send(&scene, "other", "good").await;
    other.reach(1).await;
    assert!(slow.count() < 10);
    slow.reach(10).await;
    scene.finish(running).await;
    assert_eq!(slow.attempts(), [1; 10]);
}

#[tokio::test]
async fn a_shutdown_starts_nothing_that_waits_for_a_routes_layer() {
    let (scene, [limited, other]) = (Scene::new().await, [(); 2].map(|()| Calls::default()));
    let rarely = RateLimitLayer::new(1, Duration::from_secs(20));
    let router = Router::new().route("limited", route(&limited, quick()).layer(rarely));
    let running = scene
        .start(router.fallback(route(&other, quick())).on(bound(&scene)))
        .await;
    for key in ["limited", "limited", "limited", "other"] {
        send(&scene, key, "good").await;
    }
    other.reach(1).await;
    running.stop().await;
    assert_eq!(limited.count(), 1);
    scene.reach_depth(&scene.queue, 2).await;
}

#[tokio::test]
async fn a_key_takes_the_route_whose_pattern_the_broker_would_match() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let keys = ["", "a", "a.", ".", "a.b", "a..b", "a.c.b", "a.b.a.b", "b"];
    for (number, pattern) in ["*", "a.#", "a.*", "#.b", "a.*.b", "*.*", "#.a.#"]
        .into_iter()
        .enumerate()
    {
        let exchange = scene.name(&format!("topic{number}"));
        scene.declare_exchange(&exchange, ExchangeKind::Topic).await;
        let listener = scene
            .listener(&number.to_string(), &exchange, pattern)
            .await;
        let mut wanted = Vec::new();
        for key in keys {
            (scene.publish_to(&exchange, key, key.as_bytes(), Default::default())).await;
            let router = Router::new().route(pattern, route(&calls, quick()));
            let message = testing::MessageBuilder::new("good").route("events", key);
            let report = testing::simulate(router.on("q"), message).await.unwrap();
            wanted.extend((report.outcome == Outcome::Handled).then_some(key));
        }
        assert_eq!(
            scene.depth(&listener).await as usize,
            wanted.len(),
            "{pattern}: {wanted:?}"
        );
        for key in wanted {
            assert_eq!(
                scene.take(&listener).await.data,
                key.as_bytes(),
                "{pattern}"
            );
        }
    }
}
