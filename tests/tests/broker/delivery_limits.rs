//! Crashes and restarts on queues that delete a message at their delivery limit.
#![cfg(unix)]

use crate::fleet::Fleet;
use crate::prelude::*;

/// Takes the bodies out of every queue that the messages can be in, once no process holds any.
async fn all_that_is_left(scene: &Scene) -> Vec<String> {
    let mut bodies = Vec::new();
    for queue in [
        scene.queue.clone(),
        scene.name("wait.aside"),
        scene.name("suspects"),
        scene.name("parked"),
    ] {
        let released = || async {
            let found = scene.inspect(&queue).await;
            found.filter(|found| found.consumer_count() == 0)
        };
        for _ in 0..until("the last process to go", released)
            .await
            .message_count()
        {
            bodies.push(String::from_utf8(scene.take(&queue).await.data).unwrap());
        }
    }
    bodies
}

async fn restarts_lose_nothing(kind: &'static str, limit: i32) {
    const RESTARTS: usize = 20;
    let scene = Scene::new().await;
    let _ = scene
        .adopted("quorum", [("x-delivery-limit", limit.into())])
        .await;
    let fleet = Fleet::new(&scene, kind).await;
    let mut bodies = scene.publish_many("now, waiting", 10).await;
    for restart in 0..RESTARTS {
        bodies.push(format!("now {restart}"));
        scene.publish(&bodies[bodies.len() - 1]).await;
        let ended = within("a crash", fleet.spawn().wait()).await.unwrap();
        assert_eq!(ended.code(), None);
        // As a restart takes a moment, in which the broker notices.
        let released = || async {
            let found = scene.inspect(&scene.queue).await;
            found.filter(|found| found.consumer_count() == 0)
        };
        until("the broker to notice", released).await;
    }
    assert_eq!(sorted(all_that_is_left(&scene).await), sorted(bodies));
}

#[tokio::test]
async fn a_worker_that_keeps_crashing_neither_loses_nor_doubles_a_message() {
    tokio::join!(
        restarts_lose_nothing("existing", 5),
        restarts_lose_nothing("existing", 1)
    );
}

#[tokio::test]
async fn nor_does_the_layer() {
    tokio::join!(
        restarts_lose_nothing("layer", 5),
        restarts_lose_nothing("layer", 1)
    );
}

#[tokio::test]
async fn a_culprit_is_parked_although_a_policy_limits_the_suspects_queue() {
    let scene = Scene::new().await;
    let fleet = Fleet::new(&scene, "quorum").await;
    let limit = json!({ "delivery-limit": 1 });
    scene.set_policy(&scene.name("suspects"), limit).await;
    scene.publish("abort").await;
    let parked = tokio::select! {
        parked = scene.parked() => parked,
        () = fleet.keep_one_running() => unreachable!(),
    };
    assert_eq!(note(&parked, "reason"), "crash");
}

#[tokio::test]
async fn no_handler_runs_beside_a_message_that_nears_its_limit_and_cannot_be_moved() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let queue = scene
        .adopted("quorum", [("x-delivery-limit", 2.into())])
        .await;
    scene.publish("good, and interrupted").await;
    for _ in 0..2 {
        let get = || async {
            let got = scene
                .channel
                .basic_get(scene.queue.as_str().into(), Default::default());
            got.await.unwrap()
        };
        let requeue = lapin::options::BasicRejectOptions { requeue: true };
        until("the message", get)
            .await
            .reject(requeue)
            .await
            .unwrap();
    }
    scene.reach_depth(&scene.queue, 1).await;
    scene.publish("good").await;
    let proxy = Proxy::to(scene.broker.port()).await;

    // The first address is for consuming, and the next ones are for publishing.
    let (asked, direct, cut_off) = (
        AtomicUsize::new(0),
        scene.broker.url().to_owned(),
        proxy.url(),
    );
    proxy.refuse(true);
    let worker = Worker::connect_with(move || {
        let first = asked.fetch_add(1, SeqCst) == 0;
        std::future::ready(anyhow::Ok(if first { &direct } else { &cut_off }.clone()))
    });
    let worker = Running::ready(worker.consume(calls.failing(queue, quick()))).await;
    until_true("the stall", || !worker.health.stalls().is_empty()).await;
    let cause = worker.health.stalls()[0].to_string();
    assert!(cause.contains("delete a redelivered message"), "{cause}");
    assert_eq!(calls.count(), 0);

    proxy.refuse(false);
    calls.reach(2).await;
    within("readiness", worker.health.ready()).await;
    scene.finish(worker).await;
}
