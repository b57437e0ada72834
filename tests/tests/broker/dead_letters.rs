//! What the broker dead-letters by itself, and where parked messages go.

use lapin::message::Delivery;

use crate::prelude::*;

/// Declares the queue, and leaves it with no consumer.
async fn declare(scene: &Scene, queue: Queue) {
    scene
        .start(Calls::default().failing(queue, quick()))
        .await
        .stop()
        .await;
}

fn latest_death(delivery: &Delivery) -> (String, Reason) {
    let death = Death::all(&delivery.properties).remove(0);
    (death.queue, death.reason)
}

#[tokio::test]
async fn a_message_that_expires_in_the_work_queue_is_parked_with_that_reason() {
    let scene = Scene::new().await;
    for queue in both_paths(&scene) {
        declare(&scene, queue.clone().ttl(ms(300))).await;
        let own = BasicProperties::default().with_expiration("10".into());
        for (properties, expiration) in [
            (own, Some("10".to_owned())),
            (BasicProperties::default(), None),
        ] {
            scene
                .publish_to("", queue.name(), b"late", properties)
                .await;
            let parked = scene.take(&parking_lot(&queue)).await;
            let death = Death::all(&parked.properties).remove(0);
            assert_eq!(
                (death.queue.as_str(), death.reason, death.count),
                (queue.name(), Reason::Expired, 1)
            );
            assert_eq!(
                (death.exchange.as_str(), &death.routing_keys[0][..]),
                ("", queue.name())
            );
            assert_eq!(death.original_expiration, expiration);
            assert!(death.time.unwrap().elapsed().unwrap() < Duration::from_secs(120));
        }
    }
}

/// Fails one message, and stops consuming before its retry returns.
async fn leave_a_retry_waiting(scene: &Scene, queue: Queue, exchange: &str, key: &str) {
    let calls = Calls::default();
    let gate = Arc::new(Semaphore::new(0));
    let held = gate.clone();
    let worker = scene
        .start(calls.consumer(queue, policy("50ms"), move |_| {
            let held = held.clone();
            async move {
                let _ = held.acquire().await;
                bail!("declined")
            }
        }))
        .await;
    scene
        .publish_to(exchange, key, b"bad", BasicProperties::default())
        .await;
    calls.reach(1).await;
    let health = worker.health.clone();
    let stopping = tokio::spawn(worker.stop());
    until_true("the shutdown", || {
        health.consumers()[0].1 == Status::Draining
    })
    .await;
    gate.close();
    stopping.await.unwrap();
}

#[tokio::test]
async fn a_retry_that_expires_in_the_work_queue_is_parked_too() {
    let scene = Scene::new().await;
    leave_a_retry_waiting(
        &scene,
        Queue::new(&scene.queue).ttl(ms(1500)),
        "",
        &scene.queue,
    )
    .await;
    assert_eq!(
        latest_death(&scene.parked().await),
        (scene.queue.clone(), Reason::Expired)
    );
}

#[tokio::test]
async fn a_message_pushed_out_of_a_full_queue_is_parked() {
    let scene = Scene::new().await;
    let limits = [
        (
            Queue::new(scene.name("count"))
                .max_length(2)
                .overflow(Overflow::DropHead),
            "0",
        ),
        (
            Queue::new(scene.name("bytes"))
                .max_length_bytes(2)
                .overflow(Overflow::DropHead)
                .classic(),
            "0",
        ),
        (
            Queue::new(scene.name("refusing"))
                .max_length(2)
                .overflow(Overflow::RejectPublishDlx)
                .classic(),
            "2",
        ),
    ];
    for (queue, displaced) in limits {
        declare(&scene, queue.clone()).await;
        for body in ["0", "1", "2"] {
            scene
                .try_publish_to(
                    "",
                    queue.name(),
                    body.as_bytes(),
                    BasicProperties::default(),
                )
                .await;
        }
        let parked = scene.take(&parking_lot(&queue)).await;
        assert_eq!(
            latest_death(&parked),
            (queue.name().into(), Reason::MaxLength)
        );
        assert_eq!(parked.data, displaced.as_bytes());
    }
}

#[tokio::test]
async fn a_full_queue_refuses_the_publisher_by_default() {
    let scene = Scene::new().await;
    declare(&scene, Queue::new(&scene.queue).max_length(2)).await;
    let mut taken = 0;
    // A quorum queue may overshoot by a few.
    while scene
        .try_publish_to("", &scene.queue, b"x", BasicProperties::default())
        .await
    {
        taken += 1;
        assert!(taken < 10);
    }
    assert_eq!(
        (
            scene.depth(&scene.queue).await,
            scene.depth(&scene.name("parked")).await
        ),
        (taken, 0)
    );
}

#[tokio::test]
async fn a_message_over_the_delivery_limit_is_parked() {
    let scene = Scene::new().await;
    declare(&scene, Queue::new(&scene.queue)).await;
    scene.publish("unlucky").await;
    let parked = until("the limit", || async {
        if let Some(got) = scene
            .channel
            .basic_get(scene.queue.as_str().into(), Default::default())
            .await
            .unwrap()
        {
            got.reject(lapin::options::BasicRejectOptions { requeue: true })
                .await
                .unwrap();
        }
        scene
            .channel
            .basic_get(scene.name("parked").into(), Default::default())
            .await
            .unwrap()
    });
    assert_eq!(
        latest_death(&parked.await.delivery),
        (scene.queue.clone(), Reason::DeliveryLimit)
    );
}

#[apply(on_both_hosts)]
async fn parked_messages_go_to_the_chosen_exchange_with_the_original_key_or_the_chosen_one(
    host: Host,
) {
    for chosen in [None, Some("dead.orders")] {
        let scene = Scene::new().await;
        let (events, dead) = (scene.name("events"), Exchange::direct(scene.name("dead")));
        let queue = Queue::new(&scene.queue)
            .bind(Exchange::topic(&events), "#")
            .ttl(ms(1500));
        let queue = match chosen {
            Some(key) => queue.park_to_key(dead, key),
            None => queue.park_to(dead),
        };
        leave_a_retry_waiting(&scene, queue.clone(), &events, "order.paid").await;
        let key = chosen.unwrap_or("order.paid");
        let shared = scene.listener("shared", &scene.name("dead"), key).await;
        scene.reach_depth(&scene.name("forward"), 1).await;

        let worker = scene
            .start_in(host, Calls::default().failing(queue, quick()))
            .await;
        let expired = scene.take(&shared).await;
        scene
            .publish_to(&events, "order.paid", b"bad", BasicProperties::default())
            .await;
        let failed = scene.take(&shared).await;
        for (parked, reason) in [(expired, "expired"), (failed, "exhausted")] {
            assert_eq!(parked.routing_key.as_str(), key);
            assert_eq!(
                [
                    note(&parked, "reason"),
                    note(&parked, "original-routing-key")
                ],
                [reason, "order.paid"]
            );
        }
        scene.finish(worker).await;
    }
}

#[apply(on_both_hosts)]
async fn what_the_chosen_exchange_does_not_route_goes_to_the_parking_lot(host: Host) {
    let scene = Scene::new().await;
    let (events, dead) = (scene.name("events"), scene.name("dead"));
    let queue = Queue::new(&scene.queue)
        .bind(Exchange::topic(&events), "#")
        .park_to(Exchange::direct(&dead));
    let worker = scene
        .start_in(
            host,
            Calls::default()
                .failing(queue, quick().retries(0))
                .concurrency(64),
        )
        .await;
    let shared = scene.listener("shared", &dead, "known").await;
    // Mixed in flight, where lapin would credit a return to the wrong publish.
    let publish = |key: &'static str| {
        scene.publish_to(&events, key, key.as_bytes(), BasicProperties::default())
    };
    futures_util::future::join_all(["known", "unknown"].repeat(100).into_iter().map(publish)).await;

    scene.reach_depth(&scene.name("parked"), 100).await;
    scene.reach_depth(&shared, 100).await;
    for _ in 0..100 {
        assert_eq!(scene.parked().await.data, b"unknown");
    }
    scene.finish(worker).await;
    assert_eq!(scene.depth(&shared).await, 100);
}

#[apply(on_both_hosts)]
async fn parking_to_the_exchange_that_feeds_the_queue_does_not_loop(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let events = scene.name("events");
    scene.declare_exchange(&events, ExchangeKind::Fanout).await;
    let name = scene.listener("orders", &events, "").await;
    let queue = Queue::existing(&name).park_to(Exchange::existing(&events));
    let worker = scene
        .start_in(host, calls.failing(queue.clone(), quick()))
        .await;
    scene
        .publish_to(&events, "key", b"bad", BasicProperties::default())
        .await;
    scene.take(&parking_lot(&queue)).await;
    worker.stop().await;
    assert_eq!(calls.count(), 4);
}

#[tokio::test]
async fn a_repair_removes_the_binding_that_a_worker_on_an_older_broker_left() {
    let scene = Scene::new().await;
    let consumer = Calls::default().failing(
        Queue::new(&scene.queue).park_to(Exchange::fanout(scene.name("dead"))),
        quick(),
    );
    let _worker = Running::ready(scene.worker().repair_interval(ms(100)).consume(consumer)).await;
    let (parking_lot, exchange) = (scene.name("parked"), scene.name("dlx"));
    let everything = table([("x-match", text("all"))]);
    let bound = scene.channel.queue_bind(
        parking_lot.as_str().into(),
        exchange.as_str().into(),
        "".into(),
        Default::default(),
        everything,
    );
    bound.await.unwrap();

    let path = format!("bindings/%2f/e/{exchange}/q/{parking_lot}");
    until("the binding to go", || async {
        (scene.manage("GET", &path, json!(null)).await == json!([])).then_some(())
    })
    .await;
}
