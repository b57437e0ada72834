//! Connections that drop, stall or never come up.

use crate::prelude::*;

#[tokio::test]
async fn twenty_five_drops_with_messages_prefetched_park_nothing() {
    let check = async |kind| {
        let scene = Scene::new().await;
        let queue = match kind {
            "classic" => Queue::new(&scene.queue).classic(),
            "quorum" => Queue::new(&scene.queue),
            _ => {
                // On 4.x it deletes a message at its 21st delivery.
                scene
                    .declare(&scene.queue, table([("x-queue-type", text("quorum"))]))
                    .await;
                Queue::existing(&scene.queue)
            }
        };
        let (calls, gate) = (Calls::default(), Arc::new(Semaphore::new(0)));
        let held = gate.clone();
        let consumer = calls.consumer(queue, quick(), move |_| {
            let held = held.clone();
            async move { Ok(held.acquire().await.map(drop)?) }
        });
        let proxy = Proxy::to(scene.broker.port()).await;
        let worker = Running::ready(
            Worker::new(proxy.url()).consume(consumer.concurrency(1).prefetch(1000)),
        )
        .await;
        let bodies = scene.publish_many("order", 10).await;
        for drops in 1..=25 {
            // This is parked unrun, which shows that the messages ahead of it have been delivered.
            let spent = with_headers([("dlx-retry-attempts", 99.into())]);
            let marker = format!("marker {drops}");
            scene
                .publish_to(&scene.name("move"), &scene.queue, marker.as_bytes(), spent)
                .await;
            loop {
                let parked = scene.parked().await.data;
                assert!(parked.starts_with(b"marker"), "{kind}");
                if parked == marker.as_bytes() {
                    break;
                }
            }
            let opened = proxy.connections();
            proxy.cut();
            until_true("a reconnect", || {
                proxy.connections() > opened && worker.health.is_ready()
            })
            .await;
        }
        gate.add_permits(1);
        until_true(&format!("every message on the {kind} queue"), || {
            bodies.iter().all(|body| calls.of(body).count() > 0)
        })
        .await;
        scene.reach_depth(&scene.queue, 0).await;
        worker.stop().await;
        while scene.depth(&scene.name("parked")).await > 0 {
            assert!(scene.parked().await.data.starts_with(b"marker"), "{kind}");
        }
        assert!(calls.attempts().iter().all(|attempt| *attempt == 1));
    };
    futures_util::future::join_all(["quorum", "classic", "existing"].map(check)).await;
}

#[tokio::test]
async fn one_drop_makes_no_message_run_alone_on_another_worker() {
    let scene = Scene::new().await;
    for queue in both_paths(&scene) {
        let (first, second, proxy) = (
            Calls::default(),
            Calls::default(),
            Proxy::to(scene.broker.port()).await,
        );
        let stuck = first.consumer(queue.clone(), quick(), |_| std::future::pending());
        let _stuck = Running::ready(
            Worker::new(proxy.url())
                .shutdown_grace(ms(0))
                .consume(stuck),
        )
        .await;
        for _ in 0..8 {
            scene
                .publish_to("", queue.name(), b"order", BasicProperties::default())
                .await;
        }
        first.reach(8).await;
        // These return only once all eight run together.
        let together = Arc::new(tokio::sync::Barrier::new(8));
        let worker = scene.start(second.consumer(queue.clone(), quick(), move |_| {
            let together = together.clone();
            async move {
                together.wait().await;
                Ok(())
            }
        }));
        let worker = worker.await;
        proxy.refuse(true);
        proxy.cut();
        second.reach(8).await;
        worker.stop().await;
        assert_eq!(
            (second.attempts(), scene.depth(queue.name()).await),
            (vec![1; 8], 0)
        );
    }
}

#[tokio::test]
async fn the_result_of_a_handler_that_lost_its_channel_is_dropped() {
    for first_result in [Ok(()), Err("declined")] {
        let (scene, calls) = (Scene::new().await, Calls::default());
        let (seen, proxy) = (calls.clone(), Proxy::to(scene.broker.port()).await);
        let consumer = calls.consumer(&scene.queue, quick().retries(0), move |message| {
            let seen = seen.clone();
            async move {
                if seen.count() > 1 {
                    return std::future::pending().await;
                }
                message.extract::<Cancellation>().unwrap().cancelled().await;
                // By now the new channel has given the same tag to the same message.
                seen.reach(2).await;
                seen.note(&message);
                first_result.map_err(anyhow::Error::msg)
            }
        });
        let worker = Running::ready(
            Worker::new(proxy.url())
                .shutdown_grace(ms(200))
                .consume(consumer),
        )
        .await;
        scene.publish("order").await;
        calls.reach(1).await;
        proxy.cut();

        calls.reach(3).await;
        worker.stop().await;
        scene.reach_depth(&scene.queue, 1).await;
        assert_eq!(scene.depth(&scene.name("parked")).await, 0);
    }
}

#[tokio::test]
async fn a_worker_waits_for_the_broker_without_spinning_and_says_so_once() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let proxy = Proxy::to(scene.broker.port()).await;
    proxy.refuse(true);
    let began = std::time::Instant::now();
    let worker =
        Running::spawn(Worker::new(proxy.url()).consume(calls.failing(&scene.queue, quick())));
    until_true("five tries", || proxy.connections() >= 5).await;
    assert!(began.elapsed() >= ms(700));
    assert!(worker.health.is_live() && !worker.health.is_ready());

    proxy.refuse(false);
    assert!(within("readiness", worker.health.ready()).await);
    scene.publish("good").await;
    calls.reach(1).await;
    scene.finish(worker).await;
    assert_eq!(scene.logs("will keep trying").len(), 1);
}

#[tokio::test]
async fn a_worker_that_never_reached_the_broker_stops_when_told() {
    let scene = Scene::new().await;
    let proxy = Proxy::to(scene.broker.port()).await;
    proxy.refuse(true);
    let worker = Running::spawn(
        Worker::new(proxy.url()).consume(Calls::default().failing(&scene.queue, quick())),
    );
    scene.logged("will keep trying").await;
    worker.stop().await;
}

#[tokio::test]
async fn a_silent_network_is_noticed() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let proxy = Proxy::to(scene.broker.port()).await;
    let url = format!("{}?heartbeat=2", proxy.url());
    let worker =
        Running::ready(Worker::new(url).consume(calls.failing(&scene.queue, quick()))).await;
    proxy.stall();
    scene.publish("good").await;
    calls.reach(1).await;
    scene.finish(worker).await;
}

#[tokio::test]
async fn a_shutdown_does_not_hang_on_a_silent_network() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let proxy = Proxy::to(scene.broker.port()).await;
    let consumer = calls.consumer(Queue::new(&scene.queue).classic(), quick(), |_| {
        std::future::pending()
    });
    let worker = Running::ready(
        Worker::new(proxy.url())
            .shutdown_grace(ms(0))
            .consume(consumer),
    )
    .await;
    scene.publish("slow").await;
    calls.reach(1).await;
    proxy.stall();
    proxy.refuse(true);
    tokio::time::timeout(Duration::from_secs(15), worker.stop())
        .await
        .unwrap();
    proxy.cut();
    scene.reach_depth(&scene.queue, 1).await;
}

#[tokio::test]
async fn a_worker_fails_over_to_the_next_address() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let nodes = [
        Proxy::to(scene.broker.port()).await,
        Proxy::to(scene.broker.port()).await,
        Proxy::to(scene.broker.port()).await,
    ];
    nodes[0].refuse(true);
    let urls = nodes.each_ref().map(Proxy::url);
    let worker =
        Running::ready(Worker::new(urls).consume(calls.failing(&scene.queue, quick()))).await;
    nodes[1].refuse(true);
    nodes[1].cut();
    scene.logged("answers again").await;

    scene.publish("bad").await;
    scene.parked().await;
    scene.finish(worker).await;
    assert_eq!(calls.attempts(), [1, 2, 3, 4]);
}

#[tokio::test]
async fn connections_are_named_in_the_management_api() {
    let scene = Scene::new().await;
    let worker = scene
        .worker()
        .name("billing")
        .consume(Calls::default().failing(&scene.queue, quick()));
    let _worker = Running::ready(worker).await;
    scene.publish("bad").await;
    for job in ["consume", "publish"] {
        let name = format!("billing {} ({job})", scene.queue);
        let listed = || async {
            scene
                .manage("GET", "connections", json!(null))
                .await
                .to_string()
                .contains(&name)
                .then_some(())
        };
        until(&name, listed).await;
    }
}
