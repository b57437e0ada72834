//! An `expires` policy on the queues that have no consumer.

use crate::prelude::*;

const EXPIRES: u64 = 4000;

/// Puts the policy on everything beside the work queue.
async fn expire(scene: &Scene, mut definition: serde_json::Value) {
    definition["expires"] = EXPIRES.into();
    let pattern = format!(r"^{}\.", scene.queue);
    let policy = json!({ "pattern": pattern, "apply-to": "queues", "definition": definition });
    let path = format!("policies/%2f/{}", scene.queue);
    scene.manage("PUT", &path, policy).await;
}

/// Waits until a queue that is made now, and that nobody uses, has expired. It does so twice,
/// because each queue looks at its lease on a timer of its own.
async fn outlast_the_lease(scene: &Scene) {
    for suffix in ["unused", "unused.too"] {
        let unused = scene.name(suffix);
        let quorum = table([("x-queue-type", text("quorum"))]);
        scene.declare(&unused, quorum).await;
        until("an unused queue expires", || async {
            scene.inspect(&unused).await.is_none().then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn parked_and_waiting_messages_outlast_an_expiry_and_are_never_touched() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    // Any message that was taken and put back would be deleted, or retried at once.
    expire(&scene, json!({ "delivery-limit": 0 })).await;
    let handler = {
        let calls = calls.clone();
        move |message: Message| {
            calls.note(&message);
            std::future::ready(Err::<(), _>(match &message.body()[..] {
                b"waits" => Failure::retry("later"),
                b"chooses" => Failure::retry_after(Duration::from_secs(1000), "much later"),
                _ => Failure::permanent("never"),
            }))
        }
    };
    let consumer = Consumer::new(&scene.queue, policy("1h"), handler);
    let worker = Running::ready(scene.worker().repair_interval(ms(250)).consume(consumer)).await;
    for body in ["first", "waits", "chooses"] {
        scene.publish(body).await;
    }
    scene.reach_depth(&scene.name("parked"), 1).await;
    scene.publish("second").await;
    scene.reach_depth(&scene.name("parked"), 2).await;

    outlast_the_lease(&scene).await;
    for waiting in ["retry.1.1h", "wait.16m40s"] {
        assert_eq!(scene.depth(&scene.name(waiting)).await, 1);
    }
    worker.stop().await;
    assert_eq!(calls.count(), 4);
    assert_eq!(scene.logs("repaired"), [""; 0]);
    for body in ["first", "second"] {
        let parked = scene.parked().await;
        assert_eq!(
            (&parked.data[..], parked.redelivered),
            (body.as_bytes(), false)
        );
    }
}

#[tokio::test]
async fn an_idle_consumer_in_a_large_worker_keeps_what_another_process_has_parked() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let start = async |queues: &[String]| {
        let consumers = (queues.iter()).map(|queue| calls.failing(queue.as_str(), policy("1h")));
        let worker = scene.worker().repair_interval(ms(1000));
        Running::ready(consumers.fold(worker, Worker::consume)).await
    };
    // Names that the policy doesn't match. Making their queues can take longer than the lease.
    let mut queues = Vec::from_iter((0..14).map(|number| format!("{}-{number}", scene.queue)));
    start(&queues).await.stop().await;
    expire(&scene, json!({})).await;
    queues.push(scene.queue.clone());
    let worker = start(&queues).await;

    // By now the consumer is idle, and has seen that its parking lot is empty.
    outlast_the_lease(&scene).await;
    let parked = scene.name("parked");
    (scene.publish_to("", &parked, b"theirs", Default::default())).await;
    outlast_the_lease(&scene).await;
    assert_eq!(scene.depth(&parked).await, 1);
    assert_eq!(scene.logs("repaired"), [""; 0]);
    worker.stop().await;
}

#[tokio::test]
async fn empty_queues_outlast_an_expiry_under_a_worker_that_never_declares_them() {
    let scene = Scene::new().await;
    expire(&scene, json!({})).await;
    let queue = Queue::new(&scene.queue).park_to(Exchange::existing("amq.fanout"));
    let declared = DeadLetterLayer::declare(scene.broker.url(), queue.clone(), policy("1h"));
    drop(declared.await.unwrap());
    let worker = scene.worker().without_declaring().repair_interval(ms(250));
    let worker = worker.consume(Calls::default().failing(queue, policy("1h")));
    let worker = Running::ready(worker).await;

    outlast_the_lease(&scene).await;
    for queue in ["retry.1.1h", "suspects", "forward", "parked"] {
        assert!(scene.inspect(&scene.name(queue)).await.is_some(), "{queue}");
    }
    scene.finish(worker).await;
}
