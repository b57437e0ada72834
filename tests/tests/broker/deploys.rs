//! Changing the delays or the retries is just a deploy.

use crate::prelude::*;

#[apply(on_both_hosts)]
async fn old_and_new_schedules_run_together_and_then_the_new_one_applies(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let old = scene
        .start_in(
            host,
            calls.failing(&scene.queue, policy("300ms, 400ms").retries(8)),
        )
        .await;
    let bodies = scene.publish_many("bad", 50).await;
    calls.reach(100).await;
    let new = scene
        .start_in(host, calls.failing(&scene.queue, policy("30ms").retries(2)))
        .await;

    scene.reach_depth(&scene.name("parked"), 50).await;
    old.stop().await;
    for body in &bodies {
        let attempts = calls.of(body).attempts();
        assert!(
            (3..=9).contains(&attempts.len())
                && attempts.iter().copied().eq(1..=attempts.len() as u32),
            "{attempts:?}"
        );
        scene.parked().await;
    }
    scene.publish("later").await;
    scene.parked().await;
    scene.finish(new).await;
    let waited_in = calls
        .of("later")
        .messages()
        .into_iter()
        .skip(1)
        .map(|message| message.deaths().remove(0).queue);
    assert_eq!(
        Vec::from_iter(waited_in),
        vec![scene.name("retry.1.30ms"); 2]
    );
}

#[apply(on_both_hosts)]
async fn a_message_that_returns_to_fewer_retries_is_parked_unrun(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let old = scene
        .start_in(host, calls.failing(&scene.queue, policy("10ms, 2s")))
        .await;
    scene.publish("bad").await;
    calls.reach(2).await;
    old.stop().await;
    let new = scene
        .start_in(host, calls.failing(&scene.queue, policy("10ms")))
        .await;

    let parked = scene.parked().await;
    scene.finish(new).await;
    assert_eq!(
        (calls.count(), note(&parked, "attempts").as_str()),
        (2, "2")
    );
    assert_eq!(
        note(&parked, "error"),
        "it came back with its retries already spent"
    );
}

#[tokio::test]
async fn a_reconnect_does_not_bring_an_old_schedule_back() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let proxy = Proxy::to(scene.broker.port()).await;
    let old =
        Running::ready(Worker::new(proxy.url()).consume(calls.failing(&scene.queue, policy("1h"))))
            .await;
    let new = scene.start(calls.failing(&scene.queue, policy("2h"))).await;
    proxy.cut();
    scene.logged("answers again").await;
    old.stop().await;

    scene.publish("bad").await;
    scene.reach_depth(&scene.name("retry.1.2h"), 1).await;
    scene.finish(new).await;
}

#[apply(on_both_hosts_with_threads)]
async fn swapping_the_schedule_under_load_loses_and_doubles_nothing(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let consumer = |backoff| {
        calls.consumer(
            &scene.queue,
            policy(backoff).retries(8),
            |message| async move {
                ensure!(message.attempt().is_last(), "not yet");
                Ok(())
            },
        )
    };
    let worker = scene.start_in(host, consumer("20ms")).await;
    let bodies = scene.publish_many("order", 200).await;
    for backoff in ["10ms, 30ms", "20ms", "15ms, 25ms, 35ms"].repeat(4) {
        scene.start_in(host, consumer(backoff)).await.stop().await;
    }

    calls.reach(200 * 9).await;
    scene.finish(worker).await;
    for body in bodies {
        assert_eq!(calls.of(&body).attempts(), Vec::from_iter(1..=9), "{body}");
    }
}

#[apply(on_both_hosts)]
async fn workers_with_different_schedules_can_start_at_the_same_moment(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let starts = ["10ms", "20ms", "30ms", "10ms"].map(|backoff| {
        scene.start_in(
            host,
            calls.failing(&scene.queue, policy(backoff).retries(3)),
        )
    });
    let _workers = futures_util::future::join_all(starts).await;
    scene.publish("bad").await;
    scene.parked().await;
    assert_eq!(calls.attempts(), [1, 2, 3, 4]);
}

#[tokio::test]
async fn a_worker_takes_over_from_a_schedule_whose_exchanges_are_gone() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let old = Running::ready(
        scene
            .worker()
            .repair_interval(ms(100))
            .consume(calls.failing(&scene.queue, quick())),
    )
    .await;
    scene
        .start(calls.failing(&scene.queue, policy("1h")))
        .await
        .stop()
        .await;
    let definitions = Topology::new(&scene.queue, &policy("1h"))
        .unwrap()
        .definitions("/");
    let steps = definitions
        .split('"')
        .find(|name| name.starts_with(&scene.name("steps")))
        .unwrap();
    scene
        .channel
        .exchange_delete(steps.into(), Default::default())
        .await
        .unwrap();

    scene.publish("bad").await;
    scene.parked().await;
    scene.finish(old).await;
    assert_eq!(calls.attempts(), [1, 2, 3, 4]);
}
