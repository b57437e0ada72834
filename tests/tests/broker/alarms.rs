//! Memory and disk alarms, which block every connection that publishes.

use dlx_retry_tests::calls::fail_unless_good;
use futures_util::future::join_all;
use tower::{Service, ServiceExt};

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

#[tokio::test]
async fn a_drain_ends_though_an_alarm_blocks_the_users_own_connection() {
    let (scene, calls) = (
        Scene::on(Broker::start().await.unwrap()).await,
        Calls::default(),
    );
    let consumer = calls.consumer(&scene.queue, quick(), |_| std::future::pending());
    let mut service = consumer.into_service(scene.broker.url()).await.unwrap();
    scene.publish("slow").await;
    let connection = lapin::Connection::connect(scene.broker.url(), Default::default());
    let connection = connection.await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    let get = || async {
        channel
            .basic_get(scene.queue.as_str().into(), Default::default())
            .await
            .unwrap()
    };
    let delivery = until("the message", get).await.delivery;
    let call = service.ready().await.unwrap().call(delivery);
    calls.reach(1).await;

    scene.broker.ctl(&ALARMS[1].0).await.unwrap();
    let blocked = || async {
        let (options, properties) = Default::default();
        let sent = channel.basic_publish("".into(), "nowhere".into(), options, b"", properties);
        let _ = tokio::time::timeout(ms(100), sent).await;
        connection.status().blocked().then_some(())
    };
    until("the connection to be blocked", blocked).await;
    within("the drain", service.drain_within(ms(0))).await;
    assert_eq!(call.await, Ok(Outcome::Abandoned));
}

#[tokio::test]
async fn a_publishers_failures_name_the_alarm_whether_they_were_sent_or_refused() {
    let scene = Scene::on(Broker::start().await.unwrap()).await;
    let out = scene.listener("out", "", "").await;
    let publisher = Publisher::connect(scene.broker.url()).await.unwrap();
    let publisher = publisher.timeout(Duration::from_secs(8));
    publisher.send("", &out, "first").await.unwrap();
    scene.broker.ctl(&ALARMS[1].0).await.unwrap();
    let body = Bytes::from(vec![0; 1 << 20]);
    let calls = join_all((0..70).map(|_| publisher.send("", &out, body.clone()))).await;
    let failures = Vec::from_iter(calls.into_iter().filter_map(Result::err));
    assert!(failures.iter().any(|it| it.to_string().contains("64 MiB")));
    for failure in failures {
        let kind = failure.broker_error().map(Error::kind);
        assert_eq!(kind, Some(ErrorKind::Blocked), "{failure}");
    }
}
