//! Pausing while what the handler depends on is down.

use crate::prelude::*;

#[tokio::test(flavor = "multi_thread")]
async fn ten_thousand_messages_outlast_an_outage_longer_than_the_schedule() {
    let (scene, calls, handled) = (Scene::new().await, Calls::default(), Calls::default());
    let down = Arc::new(AtomicBool::new(true));
    let (database_down, noted) = (down.clone(), handled.clone());
    let consumer = calls.consumer(&scene.queue, policy("50ms, 100ms, 200ms"), move |message| {
        let down = database_down.load(SeqCst);
        if !down {
            noted.note(&message);
        }
        async move {
            ensure!(!down, "the database is down");
            Ok(())
        }
    });
    let worker = scene
        .start(consumer.pause_on_outage(5).concurrency(64))
        .await;
    let bodies = scene.publish_many("order", 10_000).await;

    scene.logged("paused").await;
    // Two rounds of probes, which take several times the whole schedule.
    calls.reach(calls.count() + 10).await;
    assert_eq!(
        (worker.health.consumers()[0].1, worker.health.is_ready()),
        (Status::Paused, false)
    );
    let idle = || async {
        scene
            .inspect(&scene.queue)
            .await
            .filter(|queue| (queue.message_count(), queue.consumer_count()) == (9_999, 1))
    };
    until("all but the next try to be back in the queue", idle).await;
    assert!(
        calls.count() < 200,
        "{} calls during the outage",
        calls.count()
    );

    down.store(false, SeqCst);
    handled.reach(10_000).await;
    scene.finish(worker).await;
    assert!(sorted(handled.bodies()) == sorted(bodies));
}

#[tokio::test]
async fn one_bad_message_never_pauses_the_consumer() {
    let scene = Scene::new().await;
    let consumer = Calls::default()
        .failing(&scene.queue, quick().retries(6))
        .pause_on_outage(2);
    let report = TestWorker::start(scene.broker.url(), consumer)
        .await
        .unwrap()
        .send("bad")
        .await
        .unwrap();
    assert_eq!(
        (report.outcome, report.attempts),
        (Outcome::Parked(Reason::Exhausted), 7)
    );
    assert_eq!(scene.logs("paused").len(), 0);
}

#[tokio::test]
async fn bad_messages_at_the_head_do_not_keep_it_paused() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let consumer = calls
        .failing(&scene.queue, policy("1h"))
        .concurrency(1)
        .pause_on_outage(2);
    let worker = scene.start(consumer).await;
    scene.publish_many("bad", 3).await;
    scene.logged("paused").await;
    scene.publish("good").await;
    scene.logged("a message succeeded").await;
    worker.stop().await;
    assert_eq!(calls.of("good").count(), 1);
}

#[tokio::test]
async fn a_bad_message_left_alone_after_an_outage_spends_its_retries() {
    let scene = Scene::new().await;
    let consumer = Calls::default().consumer(
        &scene.queue,
        policy("10s").retries(2),
        |message| async move {
            ensure!(message.body() == "first", "declined");
            Err(Failure::retry_after(Duration::from_secs(7200), "much later").into())
        },
    );
    let worker = TestWorker::start(scene.broker.url(), consumer.pause_on_outage(2))
        .await
        .unwrap();
    scene.publish("first").await;
    scene.logged("much later").await;

    assert_eq!(
        worker.send("bad").await.unwrap().outcome,
        Outcome::Parked(Reason::Exhausted)
    );
    scene.logged("the queue is empty").await;
}

#[tokio::test]
async fn a_queue_with_a_single_active_consumer_resumes_too() {
    let (scene, calls, down) = (
        Scene::new().await,
        Calls::default(),
        Arc::new(AtomicBool::new(true)),
    );
    let queue = Queue::new(&scene.queue).argument("x-single-active-consumer", true);
    let database_down = down.clone();
    let consumer = calls.consumer(queue, quick(), move |_| {
        let down = database_down.load(SeqCst);
        async move {
            ensure!(!down, "the database is down");
            Ok(())
        }
    });
    let worker = scene
        .start(consumer.concurrency(1).pause_on_outage(2))
        .await;
    scene.publish_many("order", 5).await;
    scene.logged("paused").await;
    calls.reach(calls.count() + 2).await;

    let failed = calls.count();
    down.store(false, SeqCst);
    calls.reach(failed + 5).await;
    worker.stop().await;
    assert_eq!(
        (
            scene.depth(&scene.name("parked")).await,
            scene.logs("paused").len()
        ),
        (0, 1)
    );
}

#[tokio::test]
async fn probing_while_moves_are_stuck_uses_up_no_delivery_limit() {
    let (scene, calls, handled) = (Scene::new().await, Calls::default(), Calls::default());
    // With no dead-letter exchange, the broker deletes a message at this limit.
    scene
        .declare(
            &scene.queue,
            table([
                ("x-queue-type", text("quorum")),
                ("x-delivery-limit", 5.into()),
            ]),
        )
        .await;
    let bodies = scene.publish_many("order", 10).await;
    let down = Arc::new(AtomicBool::new(true));
    let (database_down, noted) = (down.clone(), handled.clone());
    let consumer = calls.consumer(Queue::existing(&scene.queue), quick(), move |message| {
        let down = database_down.load(SeqCst);
        if !down {
            noted.note(&message);
        }
        async move {
            ensure!(!down, "the database is down");
            Ok(())
        }
    });
    let _worker = TestWorker::start_at_speed(
        scene.broker.url(),
        consumer.concurrency(1).pause_on_outage(2),
        100,
    )
    .await
    .unwrap();
    scene.logged("paused").await;
    // The work queue takes no more copies, as if it were full or the broker had an alarm.
    scene
        .set_policy(
            &scene.queue,
            json!({ "max-length": 1, "overflow": "reject-publish" }),
        )
        .await;
    scene.logged("may be full").await;
    calls.reach(calls.count() + 8).await;

    down.store(false, SeqCst);
    until_true("every message", || {
        bodies.iter().all(|body| handled.of(body).count() > 0)
    })
    .await;
}

#[tokio::test]
async fn a_pause_never_lets_the_broker_delete_the_queue_as_unused() {
    let scene = Scene::new().await;
    let run = async |suffix: &str, auto_delete, arguments| {
        let queue = scene.name(suffix);
        let options = lapin::options::QueueDeclareOptions {
            durable: true,
            auto_delete,
            ..Default::default()
        };
        let (calls, handled) = (Calls::default(), Calls::default());
        let down = Arc::new(AtomicBool::new(true));
        let (database_down, noted) = (down.clone(), handled.clone());
        let consumer = calls.consumer(Queue::existing(&queue), quick(), move |message| {
            let down = database_down.load(SeqCst);
            if !down {
                noted.note(&message);
            }
            async move {
                ensure!(!down, "the database is down");
                Ok(())
            }
        });
        // The first start declares the rest, which may take longer than the expiry.
        scene.declare(&queue, table([])).await;
        let first = Calls::default().failing(Queue::existing(&queue), quick());
        scene.start(first).await.stop().await;
        scene.delete_queue(&queue).await;
        let name = queue.as_str().into();
        let declared = scene.channel.queue_declare(name, options, arguments);
        declared.await.unwrap();
        let worker = scene.start(consumer.pause_on_outage(3)).await;
        for number in 0..100 {
            let body = format!("order {number}");
            let plain = BasicProperties::default();
            scene.publish_to("", &queue, body.as_bytes(), plain).await;
        }

        // The tries come further and further apart, until a gap is longer than the expiry.
        until_true("a long gap between tries", || {
            calls.gaps().iter().any(|gap| *gap > ms(3500))
        })
        .await;
        assert_eq!(worker.health.consumers()[0].1, Status::Paused);
        down.store(false, SeqCst);
        handled.reach(100).await;
        assert_eq!(
            std::collections::BTreeSet::from_iter(handled.bodies()).len(),
            100
        );
        assert!(scene.inspect(&queue).await.is_some());
        worker.stop().await;
    };
    let expiring = |kind| table([("x-queue-type", text(kind)), ("x-expires", 3000.into())]);
    tokio::join!(
        run("auto", true, table([])),
        run("classic", false, expiring("classic")),
        run("quorum", false, expiring("quorum")),
    );
}
