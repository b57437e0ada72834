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
