//! Retries end, come on time, and show the publisher's message.

use crate::prelude::*;

#[dead_letter(retries = 3, backoff = "200ms, 600ms, 1s")]
async fn charge(message: Message, State(calls): State<Calls>) -> anyhow::Result<()> {
    calls.note(&message);
    Err(anyhow::anyhow!("card declined").context("charging"))
}

#[apply(on_both_hosts)]
async fn a_failing_message_climbs_the_ladder_and_is_parked_with_its_error(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let worker = scene
        .start_in(host, charge::on(&scene.queue).state(calls.clone()))
        .await;
    scene.publish("order 7").await;

    let parked = scene.parked().await;
    scene.finish(worker).await;
    assert_eq!(calls.attempts(), [1, 2, 3, 4]);
    for (gap, delay) in calls.gaps().into_iter().zip([200, 600, 1000]) {
        assert_waited(gap, ms(delay));
    }
    let messages = calls.messages();
    assert_eq!(
        Vec::from_iter(messages.iter().map(|message| message.attempt().is_last())),
        [false, false, false, true]
    );
    for (message, holding) in
        messages[1..]
            .iter()
            .zip(["retry.1.200ms", "retry.2.600ms", "retry.3.1s"])
    {
        assert_eq!(message.deaths()[0].queue, scene.name(holding));
    }
    let nacks = messages[3]
        .deaths()
        .into_iter()
        .find(|death| death.reason == Reason::Rejected);
    assert_eq!(
        nacks.map(|death| death.count),
        scene.has_ladder().then_some(3)
    );
    assert_eq!(
        scene
            .logs(if scene.has_ladder() {
                "retries go by nack"
            } else {
                "before 3.13.3"
            })
            .len(),
        1
    );

    assert_eq!(parked.data, b"order 7");
    let notes = [
        "reason",
        "error",
        "attempts",
        "handler",
        "queue",
        "original-exchange",
        "original-routing-key",
    ];
    assert_eq!(
        notes.map(|name| note(&parked, name)),
        [
            "exhausted",
            "charging: card declined",
            "4",
            "broker::counting::charge",
            &scene.queue,
            "",
            &scene.queue
        ]
    );
    assert!(note(&parked, "first-failure") < note(&parked, "last-failure"));
    assert!(!note(&parked, "host").is_empty());
}

#[apply(on_both_hosts)]
async fn any_number_of_retries_gives_one_call_more(host: Host) {
    for retries in [5, 0, 30, 60] {
        let (scene, calls) = (Scene::new().await, Calls::default());
        let worker = scene
            .start_in(
                host,
                calls.failing(&scene.queue, policy("5ms").retries(retries)),
            )
            .await;
        scene.publish("bad").await;
        assert_eq!(
            note(&scene.parked().await, "attempts"),
            (retries + 1).to_string()
        );
        scene.finish(worker).await;
        assert_eq!(calls.attempts(), Vec::from_iter(1..=retries + 1));
    }
}

#[apply(on_both_hosts)]
async fn a_bare_empty_message_is_counted_across_workers_and_a_restart(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let consumer = || calls.failing(&scene.queue, policy("300ms").retries(3));
    let (first, second) = (
        scene.start_in(host, consumer()).await,
        scene.start_in(host, consumer()).await,
    );
    scene.publish("").await;
    calls.reach(2).await;
    first.stop().await;
    let first = scene.start_in(host, consumer()).await;

    assert_eq!(scene.parked().await.data, b"");
    first.stop().await;
    scene.finish(second).await;
    assert_eq!(calls.attempts(), [1, 2, 3, 4]);
    assert!(
        calls
            .messages()
            .iter()
            .all(|message| *message.properties() == BasicProperties::default())
    );
}

fn death(queue: &str, count: AMQPValue) -> AMQPValue {
    let entry = table([
        ("queue", text(queue)),
        ("reason", text("rejected")),
        ("count", count),
        ("time", AMQPValue::Timestamp(1_700_000_000)),
        ("exchange", text("events")),
        ("routing-keys", array([text("order.paid")])),
    ]);
    array([entry.into()])
}

#[apply(on_both_hosts)]
async fn deaths_from_another_queue_cost_no_retries_and_stay_visible(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let worker = scene
        .start_in(host, calls.failing(&scene.queue, quick()))
        .await;
    scene
        .publish_with(
            "bad",
            with_headers([("x-death", death("elsewhere", 9i64.into()))]),
        )
        .await;

    assert!(raw_header(&scene.parked().await, "dlx-retry-original-x-death").is_some());
    scene.finish(worker).await;
    assert_eq!(calls.attempts(), [1, 2, 3, 4]);
    for message in calls.messages() {
        let seen = Death::all(message.properties());
        assert_eq!(
            (seen.len(), seen[0].queue.as_str(), seen[0].count),
            (1, "elsewhere", 9)
        );
        assert_eq!(message.routing_key(), scene.queue);
    }
}

#[apply(on_both_hosts)]
async fn a_message_moved_back_by_hand_gets_every_retry_again(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let worker = scene
        .start_in(host, calls.failing(&scene.queue, quick()))
        .await;
    scene
        .publish_with(
            "bad",
            with_headers([("x-death", death(&scene.queue, 3i64.into()))]),
        )
        .await;
    let parked = scene.parked().await;
    scene.publish_with("bad", parked.properties).await;

    assert_eq!(note(&scene.parked().await, "attempts"), "4");
    scene.finish(worker).await;
    assert_eq!(calls.attempts(), [1, 2, 3, 4, 1, 2, 3, 4]);
    assert!(
        calls
            .messages()
            .iter()
            .all(|message| message.routing_key() == "order.paid")
    );
}

#[apply(on_both_hosts)]
async fn garbage_in_the_counting_headers_still_ends_in_the_parking_lot(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let worker = scene
        .start_in(host, calls.failing(&scene.queue, quick()))
        .await;
    let values = [
        text("three"),
        AMQPValue::Void,
        AMQPValue::ShortShortUInt(1),
        AMQPValue::ShortInt(2),
        AMQPValue::LongInt(-1_000_000),
        AMQPValue::LongLongInt(i64::MIN),
        AMQPValue::LongLongInt(i64::MAX),
        AMQPValue::Double(1.5),
    ];
    let mut bodies = Vec::new();
    for value in values {
        let mut headers = Vec::from_iter(
            [
                "dlx-retry-attempts",
                "dlx-retry-interruptions",
                "dlx-retry-first-failure",
                "x-delivery-count",
            ]
            .map(|name| (name, value.clone())),
        );
        // 3.13 takes a publisher's count as its own, and then fails to deliver one that isn't an integer.
        let integer = !matches!(
            value,
            AMQPValue::LongString(_) | AMQPValue::Void | AMQPValue::Double(_)
        );
        if integer || !scene.broker.version().starts_with("3.13.") {
            headers.push(("x-death", death(&scene.queue, value.clone())));
        }
        // Straight to the queue, and through our own exchange, where the headers are believed.
        for exchange in [String::new(), scene.name("move")] {
            for header in &headers {
                bodies.push(format!("bad {}", bodies.len()));
                scene
                    .publish_to(
                        &exchange,
                        &scene.queue,
                        bodies.last().unwrap().as_bytes(),
                        with_headers([header.clone()]),
                    )
                    .await;
            }
        }
    }
    bodies.push("bad x-death".into());
    scene
        .publish_with("bad x-death", with_headers([("x-death", text("none"))]))
        .await;

    scene
        .reach_depth(&scene.name("parked"), bodies.len() as u32)
        .await;
    worker.stop().await;
    for body in bodies {
        assert!(
            calls.of(&body).count() <= 5,
            "{body}: {:?}",
            calls.of(&body).attempts()
        );
    }
}

#[apply(on_both_hosts)]
async fn a_neighbour_on_the_same_exchange_gets_exactly_one_copy(host: Host) {
    let scene = Scene::new().await;
    for queue in both_paths(&scene) {
        let exchange = format!("{}.events", queue.name());
        let queue = queue.bind(Exchange::fanout(&exchange), "");
        let worker = scene
            .start_in(host, Calls::default().failing(queue.clone(), quick()))
            .await;
        let neighbour = scene.listener(&exchange, &exchange, "").await;
        scene
            .publish_to(&exchange, "key", b"bad", BasicProperties::default())
            .await;
        scene.take(&parking_lot(&queue)).await;
        worker.stop().await;
        assert_eq!(scene.depth(&neighbour).await, 1);
    }
}

#[apply(on_both_hosts)]
async fn every_attempt_and_the_parked_copy_have_the_publishers_properties(host: Host) {
    let headers = table([
        ("binary", AMQPValue::LongString(vec![0xff, 0, 0xfe].into())),
        ("bytes", AMQPValue::ByteArray(vec![0, 1, 2].into())),
        (
            "nested",
            table([("list", array([true.into(), AMQPValue::Void, 1.5f64.into()]))]).into(),
        ),
    ]);
    let full = BasicProperties::default()
        .with_content_type("application/x-order".into())
        .with_content_encoding("identity".into())
        .with_headers(headers.clone())
        .with_delivery_mode(2)
        .with_priority(9)
        .with_correlation_id("corr-é".into())
        .with_reply_to("replies".into())
        .with_message_id("id-1".into())
        .with_timestamp(1_700_000_000)
        .with_type("order".into())
        .with_app_id("shop".into())
        .with_cluster_id("east".into());
    let live = full
        .clone()
        .with_expiration("600000".into())
        .with_user_id("guest".into());
    let scene = Scene::new().await;
    for queue in both_paths(&scene) {
        let (exchange, calls) = (format!("{}.events", queue.name()), Calls::default());
        let queue = queue.bind(Exchange::topic(&exchange), "order.*");
        let worker = scene
            .start_in(host, calls.failing(queue.clone(), quick()))
            .await;
        for (sent, kept) in [
            (&live, &full),
            (&BasicProperties::default(), &BasicProperties::default()),
        ] {
            let before = calls.count();
            scene
                .publish_to(&exchange, "order.paid", &[0, 159, 146, 150], sent.clone())
                .await;
            let parked = scene.take(&parking_lot(&queue)).await;
            assert_eq!(calls.count() - before, 4);
            for message in &calls.messages()[before..] {
                assert_eq!(
                    (message.exchange(), message.routing_key()),
                    (exchange.as_str(), "order.paid")
                );
                assert_eq!(
                    (message.properties(), &message.body()[..]),
                    (sent, &[0, 159, 146, 150][..])
                );
            }
            assert_eq!(parked.data, [0, 159, 146, 150]);
            assert_eq!(
                [
                    note(&parked, "original-exchange"),
                    note(&parked, "original-routing-key")
                ],
                [&exchange, "order.paid"]
            );
            for (name, value) in kept.headers().iter().flatten() {
                assert_eq!(raw_header(&parked, name.as_str()), Some(value));
            }
            assert_eq!(
                parked.properties.with_headers(headers.clone()),
                kept.clone().with_headers(headers.clone())
            );
        }
        worker.stop().await;
    }
}

#[apply(on_both_hosts)]
async fn a_short_delay_is_not_stuck_behind_a_long_one(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let _worker = scene
        .start_in(host, calls.failing(&scene.queue, policy("200ms, 1m")))
        .await;
    scene.publish("first").await;
    scene.reach_depth(&scene.name("retry.2.1m"), 1).await;
    scene.publish("second").await;
    calls.reach(4).await;
    assert_waited(calls.of("second").gaps()[0], ms(200));
}

#[apply(on_both_hosts)]
async fn a_routing_key_that_looks_like_a_step_starts_at_the_first(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let queue = Queue::new(&scene.queue).bind(Exchange::fanout(scene.name("events")), "");
    let _worker = scene
        .start_in(host, calls.failing(queue, policy("20ms, 1h")))
        .await;
    scene
        .publish_to(
            &scene.name("events"),
            "dlx-retry.step.2",
            b"bad",
            BasicProperties::default(),
        )
        .await;
    scene.reach_depth(&scene.name("retry.2.1h"), 1).await;
    assert_eq!(calls.attempts(), [1, 2]);
}
