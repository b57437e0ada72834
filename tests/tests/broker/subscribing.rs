//! A consumer's tag and arguments, and a queue's single active consumer.

use crate::prelude::*;

#[tokio::test]
async fn the_consumer_with_the_higher_priority_gets_the_messages() {
    let (scene, [low, high]) = (Scene::new().await, [(); 2].map(|()| Calls::default()));
    let queue = Queue::new(&scene.queue).classic();
    let spare = scene.start(low.failing(queue.clone(), quick())).await;
    let preferred = high.failing(queue, quick()).tag("billing-eu");
    let preferred = scene.start(preferred.argument("x-priority", 10)).await;
    scene.publish_many("good", 10).await;
    high.reach(10).await;
    assert_eq!(low.count(), 0);

    let has_the_tag = || async {
        let consumers = scene.manage("GET", "consumers", json!(null)).await;
        let is_ours = |it: &serde_json::Value| {
            it["queue"]["name"] == *scene.queue && it["consumer_tag"] == "billing-eu"
        };
        consumers.as_array()?.iter().any(is_ours).then_some(())
    };
    until("the tag", has_the_tag).await;
    preferred.stop().await;
    scene.finish(spare).await;
}

#[apply(on_both_hosts)]
async fn a_standby_runs_no_suspect_even_if_the_active_worker_has_had_no_delivery(host: Host) {
    let (scene, [active, standby]) = (Scene::new().await, [(); 2].map(|()| Calls::default()));
    let queue = Queue::new(&scene.queue).argument("x-single-active-consumer", true);
    let first = scene
        .start_in(host, active.failing(queue.clone(), quick()))
        .await;
    let second = scene.start_in(host, standby.failing(queue, quick())).await;
    let (exchange, suspects) = (scene.name("move"), scene.name("suspects"));
    for number in 0..6 {
        let body = format!("good {number}");
        let properties = with_headers([("dlx-retry-attempts", 0.into())]);
        (scene.publish_to(&exchange, &suspects, body.as_bytes(), properties)).await;
        // Then the standby, which started later, is the next to look.
        until_true("the suspect", || active.count() + standby.count() > number).await;
    }
    assert_eq!(standby.count(), 0);
    second.stop().await;
    scene.finish(first).await;
}
