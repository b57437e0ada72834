//! Memory and disk alarms, which block every connection that publishes.

use dlx_retry_tests::calls::fail_unless_good;

use crate::prelude::*;

const ALARMS: [([&str; 2], [&str; 2]); 2] = [
    (
        ["set_vm_memory_high_watermark", "0"],
        ["set_vm_memory_high_watermark", "0.6"],
    ),
    (
        ["set_disk_free_limit", "1000000GB"],
        ["set_disk_free_limit", "50MB"],
    ),
];

#[tokio::test]
async fn good_messages_flow_during_an_alarm_and_the_bad_one_is_parked_after_it() {
    let mut scene = Scene::on(Broker::start().await.unwrap()).await;
    for ((raise, clear), queue) in ALARMS.into_iter().zip(both_paths(&scene)) {
        scene.queue = queue.name().into();
        let calls = Calls::default();
        let consumer = || calls.failing(queue.clone(), quick().retries(0));
        scene.start(consumer()).await.stop().await;
        scene.publish("bad").await;
        scene.publish_many("good", 200).await;
        scene.broker.ctl(&raise).await.unwrap();

        let worker = scene.start(consumer()).await;
        calls.reach(201).await;
        scene.logged("memory or disk alarm").await;
        tokio::time::timeout(Duration::from_secs(15), worker.stop())
            .await
            .unwrap();
        scene.reach_depth(&scene.queue, 1).await;

        let worker = scene.start(consumer()).await;
        calls.reach(202).await;
        scene.broker.ctl(&clear).await.unwrap();
        assert_eq!(note(&scene.parked().await, "error"), "declined");
        worker.stop().await;
        assert_eq!(
            calls
                .bodies()
                .iter()
                .filter(|body| body.starts_with("good"))
                .count(),
            200
        );
    }

    let has_ladder = scene.has_ladder();
    // More messages to park than the prefetch has room for: where a nack is safe, they step aside.
    for host in Host::BOTH.into_iter().filter(|_| has_ladder) {
        scene.queue = scene.name(&format!("crowded{host:?}"));
        let (calls, url) = (Calls::default(), scene.broker.url());
        let (queue, policy) = (Queue::new(&scene.queue), policy("1s").retries(0));
        let start = || {
            host.run(
                url,
                queue.clone(),
                policy.clone(),
                8,
                &calls,
                fail_unless_good,
            )
        };
        start().await.stop().await;
        scene.publish_many("bad", 40).await;
        scene.publish("good").await;
        scene.broker.ctl(&ALARMS[0].0).await.unwrap();
        let _running = start().await;
        calls.reach(41).await;
        scene.broker.ctl(&ALARMS[0].1).await.unwrap();
        let mut parked = std::collections::BTreeSet::new();
        while parked.len() < 40 {
            parked.insert(scene.parked().await.data);
        }
        assert_eq!(calls.count(), 41);
    }
}
