//! Pausing while what the handler depends on is down.

use std::collections::BTreeSet;

use crate::prelude::*;

/// What the handlers depend on. It starts out down.
#[derive(Clone, Default)]
struct Database {
    up: Arc<AtomicBool>,
    calls: Calls,
    handled: Calls,
}

impl Database {
    fn consumer(&self, queue: impl Into<Queue>, policy: Policy) -> Consumer {
        let Self { up, handled, .. } = self.clone();
        self.calls.consumer(queue, policy, move |message| {
            let up = up.load(SeqCst);
            if up {
                handled.note(&message);
            }
            async move {
                ensure!(up, "the database is down");
                Ok(())
            }
        })
    }

    async fn recover_and_handle(&self, bodies: &[String]) {
        self.up.store(true, SeqCst);
        until_true("every message", || {
            let handled = BTreeSet::from_iter(self.handled.bodies());
            bodies.iter().all(|body| handled.contains(body))
        })
        .await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_thousand_messages_outlast_an_outage_longer_than_the_schedule() {
    let (scene, database) = (Scene::new().await, Database::default());
    let Database { calls, handled, .. } = &database;
    let consumer = database.consumer(&scene.queue, policy("50ms, 100ms, 200ms"));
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

    database.up.store(true, SeqCst);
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

#[apply(on_both_hosts)]
async fn bad_messages_at_the_head_do_not_keep_it_paused(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let consumer = calls
        .failing(&scene.queue, policy("1h"))
        .concurrency(1)
        .pause_on_outage(2);
    let worker = scene.start_in(host, consumer).await;
    scene.publish_many("bad", 3).await;
    scene.logged("paused").await;
    scene.publish("good").await;
    scene.logged("a message succeeded").await;
    worker.stop().await;
    assert_eq!(calls.of("good").count(), 1);
}

#[apply(on_both_hosts)]
async fn a_run_of_bad_messages_hides_no_good_one_and_is_parked_while_those_succeed(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let consumer = || {
        calls
            .failing(&scene.queue, policy("1s").retries(2))
            .pause_on_outage(10)
    };
    scene.start_in(host, consumer()).await.stop().await;
    let bad = scene.publish_many("bad", 200).await;
    scene.publish_many("good", 200).await;
    let worker = scene.start_in(host, consumer()).await;

    let is_good = |body: &String| body.starts_with("good");
    let good_calls = || calls.bodies().into_iter().filter(is_good).count();
    until_true("every good message", || good_calls() == 200).await;
    // The failures before the pause, what was running then, and one round of tries.
    let bad_calls_before = calls.bodies().iter().position(is_good).unwrap();
    assert!(bad_calls_before <= 10 + 16 + 10, "{bad_calls_before}");

    until("every bad message to be parked", || async {
        scene.publish("good").await;
        (scene.depth(&scene.name("parked")).await == 200).then_some(())
    })
    .await;
    worker.stop().await;
    let mut parked = Vec::new();
    for _ in &bad {
        parked.push(String::from_utf8(scene.parked().await.data).unwrap());
    }
    assert_eq!(sorted(parked), sorted(bad));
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

#[apply(on_both_hosts)]
async fn a_queue_with_a_single_active_consumer_resumes_too(host: Host) {
    let (scene, database) = (Scene::new().await, Database::default());
    let queue = Queue::new(&scene.queue).argument("x-single-active-consumer", true);
    let (consumer, calls) = (database.consumer(queue, quick()), &database.calls);
    let worker = scene
        .start_in(host, consumer.concurrency(1).pause_on_outage(2))
        .await;
    scene.publish_many("order", 5).await;
    scene.logged("paused").await;
    calls.reach(calls.count() + 2).await;

    let failed = calls.count();
    database.up.store(true, SeqCst);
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
    let (scene, database) = (Scene::new().await, Database::default());
    // With no dead-letter exchange, the broker deletes a message at this limit.
    let limit = [("x-delivery-limit", 1.into())];
    let queue = scene.adopted("quorum", limit).await;
    let bodies = scene.publish_many("order", 10).await;
    let consumer = database.consumer(queue, quick());
    let consumer = consumer.concurrency(1).pause_on_outage(2);
    let worker = TestWorker::start_at_speed(scene.broker.url(), consumer, 100);
    let _worker = worker.await.unwrap();
    scene.logged("paused").await;
    // No queue of ours takes more copies, as if the broker had an alarm.
    let limit_ours_to = async |length: u32| {
        let limits = json!({ "max-length": length, "delivery-limit": 1 });
        let ours = json!({ "pattern": format!("^{}\\.", scene.queue), "definition": limits });
        let path = format!("policies/%2f/{}", scene.queue);
        scene.manage("PUT", &path, ours).await;
    };
    limit_ours_to(0).await;
    scene.logged("may be full").await;
    database.calls.reach(database.calls.count() + 4).await;

    // If the limit were removed, RabbitMQ 3 would go on refusing what the holding queue offers.
    limit_ours_to(1000).await;
    database.recover_and_handle(&bodies).await;
}

#[tokio::test]
async fn a_pause_ends_with_the_outage_though_an_alarm_holds_up_every_move() {
    let scene = Scene::on(Broker::start().await.unwrap()).await;
    let (up, handled) = (Arc::new(AtomicBool::new(false)), Calls::default());
    let (calls, shared) = (Calls::default(), (up.clone(), handled.clone()));
    let consumer = || {
        let shared = shared.clone();
        let consumer = calls.consumer(&scene.queue, policy("1s").retries(9), move |message| {
            let (up, handled) = shared.clone();
            async move {
                ensure!(up.load(SeqCst), "the database is down");
                // Long enough for the moves that wait to be tried again meanwhile.
                tokio::time::sleep(ms(1200)).await;
                handled.note(&message);
                Ok(())
            }
        });
        consumer.pause_on_outage(2)
    };
    scene.start(consumer()).await.stop().await;
    let bodies = scene.publish_many("order", 40).await;
    // A requeue could bring these to a delivery limit, so only a move will do.
    scene.interrupt(&scene.queue, 40).await;
    let limit_to = async |limit| scene.broker.ctl(&["set_disk_free_limit", limit]).await;
    limit_to("1000000GB").await.unwrap();

    let worker = Running::spawn(scene.worker().consume(consumer()));
    scene.logged("paused").await;
    calls.reach(calls.count() + 1).await;
    up.store(true, SeqCst);
    handled.reach(10).await;

    limit_to("50MB").await.unwrap();
    until_true("every message", || {
        bodies.iter().all(|body| handled.of(body).count() > 0)
    })
    .await;
    worker.stop().await;
}

#[apply(on_both_hosts)]
async fn a_backlog_that_is_set_aside_outlasts_a_ttl_that_a_policy_gives_the_aside_queue(
    host: Host,
) {
    let (scene, database) = (Scene::new().await, Database::default());
    let queue = scene.adopted("classic", []).await;
    let ttl = json!({ "message-ttl": 500 });
    scene.set_policy(&scene.name("wait.aside"), ttl).await;
    let bodies = scene.publish_many("order", 100).await;
    let consumer = database.consumer(queue, policy("1s").retries(5));
    let worker = scene.start_in(host, consumer.pause_on_outage(3)).await;
    until_true("a gap between tries that is longer than the TTL", || {
        database.calls.gaps().iter().any(|gap| *gap > ms(1500))
    })
    .await;
    database.recover_and_handle(&bodies).await;
    worker.stop().await;
    assert_eq!(database.handled.count(), bodies.len());
}

#[tokio::test]
async fn messages_that_are_only_moved_do_not_use_up_the_tries_of_a_pause() {
    let tries_reach_the_handler = async |adopted: bool| {
        let (scene, database) = (Scene::new().await, Database::default());
        let (queue, backlog) = match adopted {
            true => (scene.adopted("classic", []).await, scene.name("wait.aside")),
            false => (Queue::new(&scene.queue), scene.queue.clone()),
        };
        let consumer = database.consumer(queue, policy("1s").retries(5));
        let worker = scene.start(consumer.pause_on_outage(3)).await;
        let bodies = scene.publish_many("order", 200).await;
        scene.logged("paused").await;
        scene.reach_depth(&backlog, 199).await;

        // A message that was interrupted twice goes to the suspects queue without being run.
        for _ in 0..2 {
            scene.interrupt(&backlog, 40).await;
        }
        database.calls.reach(database.calls.count() + 3).await;
        database.recover_and_handle(&bodies).await;
        scene.finish(worker).await;
    };
    tokio::join!(
        tries_reach_the_handler(true),
        tries_reach_the_handler(false)
    );
}

/// Starts a consumer that pauses, on someone else's queue, and feeds it until it has been paused
/// for longer than any expiry in these tests.
async fn outlasts_a_long_pause(auto_delete: bool, arguments: lapin::types::FieldTable) {
    let (scene, database) = (Scene::new().await, Database::default());
    let options = lapin::options::QueueDeclareOptions {
        durable: true,
        auto_delete,
        ..Default::default()
    };
    let name = || scene.queue.as_str().into();
    let declared = scene.channel.queue_declare(name(), options, arguments);
    declared.await.unwrap();
    // The worker may take longer to start than the queue takes to expire.
    let (options, arguments) = Default::default();
    let subscribed = scene
        .channel
        .basic_consume(name(), "".into(), options, arguments);
    let keeps_it_in_use = subscribed.await.unwrap();
    let consumer = database.consumer(Queue::existing(&scene.queue), policy("1s").retries(5));
    let worker = scene.start(consumer.pause_on_outage(3)).await;
    let cancelled = scene
        .channel
        .basic_cancel(keeps_it_in_use.tag(), Default::default());
    cancelled.await.unwrap();
    let mut bodies = Vec::new();
    for batch in 0..10 {
        bodies.extend(scene.publish_many(&format!("order {batch}"), 10).await);
        scene.reach_depth(&scene.queue, 0).await;
    }

    // The tries come further and further apart.
    until_true("a long gap between tries", || {
        database.calls.gaps().iter().any(|gap| *gap > ms(3500))
    })
    .await;
    assert_eq!(worker.health.consumers()[0].1, Status::Paused);
    database.recover_and_handle(&bodies).await;
    assert!(within("readiness", worker.health.ready()).await);
    assert!(scene.inspect(&scene.queue).await.is_some());
    worker.stop().await;
    assert_eq!(database.handled.count(), bodies.len());
}

#[tokio::test]
async fn a_pause_never_lets_the_broker_delete_the_queue_as_unused() {
    let expiring = |kind| table([("x-queue-type", text(kind)), ("x-expires", 3000.into())]);
    tokio::join!(
        outlasts_a_long_pause(true, table([])),
        outlasts_a_long_pause(false, expiring("classic")),
        outlasts_a_long_pause(false, expiring("quorum")),
    );
}

#[tokio::test]
async fn a_pause_loses_nothing_to_the_queues_ttl_or_length_limit() {
    let with = |kind, name, value: i32| table([("x-queue-type", text(kind)), (name, value.into())]);
    tokio::join!(
        outlasts_a_long_pause(false, with("classic", "x-message-ttl", 3000)),
        outlasts_a_long_pause(false, with("classic", "x-max-length", 30)),
        outlasts_a_long_pause(false, with("quorum", "x-max-length", 30)),
    );
}

#[tokio::test]
async fn a_queue_of_ours_that_a_policy_expires_outlasts_a_pause_too() {
    let (scene, database) = (Scene::new().await, Database::default());
    let consumer = database.consumer(&scene.queue, policy("1s").retries(5));
    let worker = scene.start(consumer.pause_on_outage(3)).await;
    let expires = json!({ "expires": 1000 });
    scene.set_policy(&scene.queue, expires).await;
    let bodies = scene.publish_many("order", 50).await;
    // A quorum queue looks at its lease every five seconds.
    until_true("a long gap between tries", || {
        database.calls.gaps().iter().any(|gap| *gap > ms(7000))
    })
    .await;
    assert_eq!(scene.logs("repaired").len(), 0);
    scene
        .reach_depth(&scene.queue, bodies.len() as u32 - 1)
        .await;
    worker.stop().await;
}

#[apply(on_both_hosts)]
async fn the_next_worker_handles_what_a_pause_set_aside(host: Host) {
    let (scene, database) = (Scene::new().await, Database::default());
    let queue = scene.adopted("classic", []).await;
    let consumer = || {
        database
            .consumer(queue.clone(), policy("1s").retries(5))
            .pause_on_outage(3)
    };
    let paused = scene.start_in(host, consumer()).await;
    let bodies = scene.publish_many("order", 200).await;
    scene.reach_depth(&scene.name("wait.aside"), 199).await;
    paused.stop().await;
    assert_eq!(scene.depth(&scene.queue).await, 0);

    database.up.store(true, SeqCst);
    let next = scene.start_in(host, consumer()).await;
    database.recover_and_handle(&bodies).await;
    scene.finish(next).await;
    assert_eq!(sorted(database.handled.bodies()), sorted(bodies));
    let routes = database.handled.messages();
    assert!(
        routes
            .iter()
            .all(|message| message.routing_key() == scene.queue)
    );
}
