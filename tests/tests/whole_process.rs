//! What holds up every handler in the process, and so cannot run beside the other tests.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use dlx_retry::Worker;
use dlx_retry_tests::calls::Calls;
use dlx_retry_tests::proxy::Proxy;
use dlx_retry_tests::scene::{Running, Scene, quick};
use dlx_retry_tests::wait::{until, until_true, within};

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

    // Any other worker's handler could crash the process just as well.
    let other = Scene::new().await;
    let others = other.start(calls.failing(&other.queue, quick())).await;
    other.publish("good").await;
    until_true("the other's stall", || !others.health.stalls().is_empty()).await;
    assert_eq!(calls.count(), 0);

    proxy.refuse(false);
    calls.reach(3).await;
    other.finish(others).await;
    within("readiness", worker.health.ready()).await;
    scene.finish(worker).await;
}
