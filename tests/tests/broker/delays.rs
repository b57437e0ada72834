//! `send_after`, and delays that take more than one holding queue. The simulation has the long ones.

use std::time::Instant;

use crate::prelude::*;

/// 1.8 seconds and 100 ms. Rounded up, it would be 2.2 seconds.
const DELAY: Duration = Duration::from_millis(1900);

async fn connect(scene: &Scene) -> Publisher {
    Publisher::connect(scene.broker.url()).await.unwrap()
}

#[apply(on_both_hosts)]
async fn a_delayed_message_is_a_first_attempt_with_its_own_key_and_properties(host: Host) {
    for kind in ["ours", "quorum", "classic"] {
        let (scene, calls) = (Scene::new().await, Calls::default());
        let (queue, suffix) = match kind {
            "ours" => (Queue::new(&scene.queue), ""),
            kind => (scene.adopted(kind, []).await, ".aside"),
        };
        let running = scene
            .start_in(host, calls.failing(queue, quick().retries(1)))
            .await;
        let neighbour = scene.listener("neighbour", "", "").await;
        // On a holding queue's message, the first would end the delay and the second route it.
        let properties = with_headers([("CC", array([text(&neighbour)]))])
            .with_expiration("50".into())
            .with_delivery_mode(2);
        let message = Outgoing {
            body: "bad".into(),
            properties: properties.clone(),
        };
        let (publisher, began) = (connect(&scene).await, Instant::now());
        (publisher
            .send_after(DELAY, &scene.queue, "order.remind", message)
            .await)
            .unwrap();

        calls.reach(1).await;
        assert_waited(began.elapsed(), DELAY);
        let parked = scene.parked().await;
        assert_eq!(note(&parked, "original-routing-key"), "order.remind");
        assert_eq!(raw_header(&parked, "dlx-retry-remaining"), None);
        scene.finish(running).await;
        assert_eq!(calls.attempts(), [1, 2]);
        for message in calls.messages() {
            assert_eq!(
                (message.exchange(), message.routing_key()),
                ("", "order.remind")
            );
            assert_eq!(*message.properties(), properties);
        }
        for queue in ["1s800ms", "100ms"].map(|delay| scene.name(&format!("wait.{delay}{suffix}")))
        {
            assert_eq!(scene.depth(&queue).await, 0);
        }
        assert_eq!(scene.depth(&neighbour).await, 0);
    }
}

#[tokio::test]
async fn what_a_delayed_message_stores_is_format_2() {
    let scene = Scene::new().await;
    scene
        .start(Calls::default().failing(&scene.queue, quick()))
        .await
        .stop()
        .await;
    let (publisher, delay) = (connect(&scene).await, Duration::from_secs(600));
    (publisher
        .send_after(delay, &scene.queue, "order.remind", "7")
        .await)
        .unwrap();
    let stored = scene.take(&scene.name("wait.9m20s")).await;
    let headers = stored.properties.headers().iter().flatten();
    let ours = headers.filter_map(|(name, _)| name.as_str().strip_prefix("dlx-retry-"));
    assert_eq!(
        Vec::from_iter(ours.map(|name| format!("{name}: {}", note(&stored, name)))),
        [
            "attempts: 0",
            "original-exchange: ",
            "original-routing-key: order.remind",
            &format!("queue: {}", scene.queue),
            "remaining: 40000",
        ]
    );
    assert_eq!(
        raw_header(&stored, "dlx-retry-remaining"),
        Some(&40_000i64.into())
    );
}

#[apply(on_both_hosts)]
async fn a_chosen_delay_is_one_outcome_and_one_call_however_many_waits_it_takes(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let (seen, outcomes) = (calls.clone(), Arc::new(std::sync::Mutex::new(Vec::new())));
    let consumer = calls.consumer(&scene.queue, quick(), move |_| {
        std::future::ready(match seen.count() {
            1 => Err(Failure::postpone(DELAY, "not yet").into()),
            2 => Err(Failure::retry_after(DELAY, "declined").into()),
            _ => Ok(()),
        })
    });
    let noted = outcomes.clone();
    let consumer = consumer.on_outcome(move |_, outcome, _| noted.lock().unwrap().push(outcome));
    let running = scene.start_in(host, consumer).await;
    scene.publish("order").await;
    calls.reach(3).await;
    scene.finish(running).await;
    assert_eq!(calls.attempts(), [1, 1, 2]);
    calls
        .gaps()
        .into_iter()
        .for_each(|gap| assert_waited(gap, DELAY));
    use Outcome::*;
    let expected = [
        Postponed(DELAY),
        Requeued,
        Retrying(DELAY),
        Requeued,
        Handled,
    ];
    assert_eq!(*outcomes.lock().unwrap(), expected);
}

/// On RabbitMQ 4, a message expires only once it is first in its queue, by priority.
#[tokio::test]
async fn a_later_message_with_a_higher_priority_holds_up_no_other() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let running = scene.start(calls.failing(&scene.queue, quick())).await;
    let publisher = connect(&scene).await;
    let send = async |body: &'static str, priority| {
        let mut message = Outgoing::from(body);
        message.properties = message.properties.with_priority(priority);
        (publisher
            .send_after(ms(1500), &scene.queue, "", message)
            .await)
            .unwrap();
    };
    send("good, and first", 1).await;
    send("good, and urgent", 9).await;
    calls.reach(2).await;
    scene.finish(running).await;
    assert_eq!(calls.bodies(), ["good, and first", "good, and urgent"]);
    let priorities = calls
        .messages()
        .into_iter()
        .map(|it| *it.properties().priority());
    assert_eq!(Vec::from_iter(priorities), [Some(1), Some(9)]);
}

#[tokio::test]
async fn the_broker_checks_the_user_id_of_a_delayed_message() {
    let scene = Scene::new().await;
    scene
        .start(Calls::default().failing(&scene.queue, quick()))
        .await
        .stop()
        .await;
    let mut message = Outgoing::from("7");
    message.properties = message.properties.with_user_id("someone else".into());
    let publisher = connect(&scene).await;
    let failure = (publisher.send_after(DELAY, &scene.queue, "", message).await).unwrap_err();
    assert!(failure.to_string().contains("user_id"), "{failure}");
}

#[tokio::test]
async fn a_publishers_own_remaining_header_delays_nothing() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let running = scene.start(calls.failing(&scene.queue, quick())).await;
    let properties = with_headers([("dlx-retry-remaining", 3_600_000.into())]);
    scene.publish_with("bad", properties.clone()).await;
    scene.parked().await;
    scene.finish(running).await;
    assert_eq!(calls.attempts(), [1, 2, 3, 4]);
    assert_eq!(*calls.messages()[3].properties(), properties);
}

#[apply(on_both_hosts)]
async fn a_delayed_message_holds_back_no_key_and_then_waits_its_turn_in_its_own(host: Host) {
    for adopts in [false, true] {
        let (scene, calls) = (Scene::new().await, Calls::default());
        let queue = match adopts {
            true => scene.adopted("quorum", []).await,
            false => Queue::new(&scene.queue),
        };
        let consumer = calls.failing(queue, policy("4s")).ordered_by(|_| ());
        let running = scene.start_in(host, consumer).await;
        let publisher = connect(&scene).await;
        (publisher.send_after(DELAY, &scene.queue, "", "good").await).unwrap();
        scene.publish("bad").await;
        calls.reach(3).await;
        scene.parked().await;
        scene.finish(running).await;
        assert_eq!(calls.bodies(), ["bad", "bad", "good"]);
    }
}

#[apply(on_both_hosts)]
async fn someone_elses_length_limit_drops_no_delayed_message_of_an_ordered_consumer(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let queue = scene.adopted("classic", [("x-max-length", 3.into())]).await;
    let consumer = || (calls.failing(queue.clone(), quick())).ordered_by(|it| it.body().clone());
    scene.start_in(host, consumer()).await.stop().await;
    let publisher = connect(&scene).await;
    let bodies = Vec::from_iter((0..40).map(|number| format!("good {number:02}")));
    for body in &bodies {
        (publisher
            .send_after(DELAY, &scene.queue, "", body.clone())
            .await)
            .unwrap();
    }
    // The first wait ends while no worker runs, and the second for all of them at once.
    scene.reach_depth(&scene.name("wait.aside"), 40).await;
    let running = scene
        .start_in(host, consumer().concurrency(1).prefetch(2))
        .await;
    calls.reach(40).await;
    scene.finish(running).await;
    let mut handled = calls.bodies();
    handled.sort();
    assert_eq!(handled, bodies);
}

#[apply(on_both_hosts)]
async fn a_delayed_message_passes_none_of_its_key_in_someone_elses_backlog(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let (queue, gate) = (
        scene.adopted("quorum", []).await,
        Arc::new(Semaphore::new(0)),
    );
    let opened = gate.clone();
    let consumer = calls.consumer(queue, quick(), move |_| {
        let opened = opened.clone();
        async move {
            opened.acquire().await?.forget();
            Ok(())
        }
    });
    let consumer = consumer.ordered_by(|_| ()).concurrency(2).prefetch(2);
    let running = scene.start_in(host, consumer).await;
    let mut bodies = scene.publish_many("earlier", 20).await;
    let (publisher, aside) = (connect(&scene).await, scene.name("wait.aside"));
    for _ in 0..3 {
        (publisher
            .send_after(ms(100), &scene.queue, "", "later")
            .await)
            .unwrap();
        bodies.push("later".into());
    }
    // The worker holds a prefetch of them.
    scene.reach_depth(&scene.name("wait.100ms.aside"), 0).await;
    until("the aside queue is read", || async {
        let found = scene.inspect(&aside).await;
        found.filter(|it| (it.consumer_count(), it.message_count()) == (1, 1))
    })
    .await;
    gate.add_permits(23);
    calls.reach(23).await;
    scene.finish(running).await;
    assert_eq!(calls.bodies(), bodies);
}

/// The work queue is then empty, and its last messages wait in the client.
#[apply(on_both_hosts)]
async fn a_delayed_message_passes_none_of_its_key_that_was_prefetched(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let consumer = calls.consumer(scene.adopted("quorum", []).await, quick(), |_| async {
        tokio::time::sleep(ms(10)).await;
        Ok(())
    });
    let consumer = consumer.ordered_by(|it| it.body().clone()).concurrency(1);
    let (running, publisher) = (scene.start_in(host, consumer).await, connect(&scene).await);
    for round in 1..=5 {
        let last = scene.publish_many("key", 60).await.remove(59);
        let sent = publisher.send_after(ms(100), &scene.queue, "delayed", last.clone());
        sent.await.unwrap();
        calls.reach(round * 61).await;
        let latest = calls.messages().into_iter().rfind(|it| *it.body() == last);
        assert_eq!(latest.unwrap().routing_key(), "delayed");
    }
    scene.finish(running).await;
}

#[apply(on_both_hosts)]
async fn an_ordered_consumer_goes_on_when_its_aside_queue_is_deleted(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let queue = scene.adopted("quorum", []).await;
    let consumer = calls.failing(queue, quick()).ordered_by(|_| ());
    let (running, aside) = (
        scene.start_in(host, consumer).await,
        scene.name("wait.aside"),
    );
    let is_read = || async { (scene.inspect(&aside).await).filter(|it| it.consumer_count() == 1) };
    until("the aside queue is read", is_read).await;
    scene.delete_queue(&aside).await;
    scene.publish("good, and now").await;
    calls.reach(1).await;
    until("the aside queue is read again", is_read).await;
    let publisher = connect(&scene).await;
    (publisher
        .send_after(DELAY, &scene.queue, "", "good, and later")
        .await)
        .unwrap();
    calls.reach(2).await;
    scene.finish(running).await;
}

#[tokio::test]
async fn a_mistake_is_refused_and_makes_no_queue() {
    let scene = Scene::new().await;
    let publisher = connect(&scene).await;
    let refusal = async |delay, queue: &str, key: &str, message: Outgoing| {
        let failure = publisher
            .send_after(delay, queue, key, message)
            .await
            .unwrap_err();
        assert!(!failure.may_have_arrived());
        failure.to_string()
    };
    for queue in [scene.queue.clone(), scene.name(&"é".repeat(95))] {
        let unknown = refusal(DELAY, &queue, "", "7".into()).await;
        assert!(unknown.contains("start its worker first"), "{unknown}");
    }
    assert!(scene.inspect(&scene.name("wait.1s800ms")).await.is_none());

    scene
        .start(Calls::default().failing(&scene.queue, quick()))
        .await
        .stop()
        .await;
    let large = Outgoing {
        body: "7".into(),
        properties: with_headers([("note", text(&"x".repeat(200_000)))]),
    };
    for (delay, key, message, cause) in [
        (
            Duration::from_secs(30 * 86_400 + 1),
            "",
            "7".into(),
            "at most 30 days",
        ),
        (DELAY, &"k".repeat(256), "7".into(), "at most 255 bytes"),
        (DELAY, "", large, "the headers are over"),
    ] {
        let refusal = refusal(delay, &scene.queue, key, message).await;
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[tokio::test]
async fn a_holding_queue_that_has_been_deleted_is_made_again() {
    let scene = Scene::new().await;
    scene
        .start(Calls::default().failing(&scene.queue, quick()))
        .await
        .stop()
        .await;
    let (publisher, holding) = (connect(&scene).await, scene.name("wait.1m40s"));
    for _ in 0..2 {
        let sent = publisher.send_after(Duration::from_secs(100), &scene.queue, "", "7");
        sent.await.unwrap();
        scene.reach_depth(&holding, 1).await;
        scene.delete_queue(&holding).await;
    }
}

#[tokio::test]
async fn an_expires_policy_deletes_no_queue_that_a_running_publisher_has_a_message_in() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let worker = scene.worker().repair_interval(ms(250));
    let publisher = worker.publisher();
    let running = Running::ready(worker.consume(calls.failing(&scene.queue, quick()))).await;
    let holding = scene.name("wait.10s");
    let send = || publisher.send_after(Duration::from_secs(10), &scene.queue, "", "good");
    send().await.unwrap();
    scene.set_policy(&holding, json!({"expires": 4000})).await;
    send().await.unwrap();
    calls.reach(2).await;
    scene.finish(running).await;
}
