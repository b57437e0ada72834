//! Shutting down drains, and costs no message an attempt.

use crate::prelude::*;

#[apply(on_both_hosts)]
async fn running_handlers_finish_and_waiting_deliveries_go_back(host: Host) {
    let scene = Scene::new().await;
    let (calls, gate) = (Calls::default(), Arc::new(Semaphore::new(0)));
    let held = gate.clone();
    let consumer = calls.consumer(&scene.queue, quick(), move |_| {
        let held = held.clone();
        async move { Ok(held.acquire().await.map(drop)?) }
    });
    let worker = scene
        .start_in(host, consumer.concurrency(2).prefetch(10))
        .await;
    scene.publish_many("order", 10).await;
    calls.reach(2).await;
    scene.reach_depth(&scene.queue, 0).await;

    let health = worker.health.clone();
    let stopping = tokio::spawn(worker.stop());
    scene.reach_depth(&scene.queue, 8).await;
    assert!(health.is_live() && !health.is_ready() && !stopping.is_finished());
    gate.add_permits(2);
    stopping.await.unwrap();
    assert_eq!((calls.count(), scene.depth(&scene.queue).await), (2, 8));
    assert_eq!(
        (health.is_live(), health.consumers()[0].1),
        (false, Status::Stopped)
    );
}

#[tokio::test]
async fn a_job_that_outlasts_many_deploys_is_never_charged_or_suspected() {
    let scene = Scene::new().await;
    for queue in both_paths(&scene) {
        let calls = Calls::default();
        for deploy in 1..=7 {
            let consumer = calls.consumer(queue.clone(), quick(), |_| std::future::pending());
            let worker =
                Running::ready(scene.worker().shutdown_grace(ms(20)).consume(consumer)).await;
            if deploy == 1 {
                scene
                    .publish_to("", queue.name(), b"slow", BasicProperties::default())
                    .await;
            }
            calls.reach(deploy).await;
            worker.stop().await;
        }
        assert_eq!(calls.attempts(), [1; 7]);
        scene.reach_depth(queue.name(), 1).await;
    }
    assert_eq!(scene.logs("run alone").len(), 0);
}

#[tokio::test]
async fn a_handler_that_stops_on_cancellation_is_not_charged() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let consumer = calls.consumer(&scene.queue, quick().retries(0), |message| async move {
        message.extract::<Cancellation>().unwrap().cancelled().await;
        bail!("stopped early")
    });
    let worker = Running::ready(
        scene
            .worker()
            .shutdown_grace(Duration::MAX)
            .consume(consumer),
    )
    .await;
    scene.publish("slow").await;
    calls.reach(1).await;
    worker.stop().await;
    scene.reach_depth(&scene.queue, 1).await;
    assert_eq!(scene.depth(&scene.name("parked")).await, 0);
}

#[apply(on_both_hosts_with_threads)]
async fn rolling_restarts_under_load_handle_every_message_once(host: Host) {
    let scene = Scene::new().await;
    for queue in both_paths(&scene) {
        let calls = Calls::default();
        let consumer = || {
            let handler = |_| async {
                tokio::time::sleep(ms(20)).await;
                Ok(())
            };
            calls
                .consumer(queue.clone(), quick(), handler)
                .concurrency(4)
                .prefetch(20)
        };
        let mut old = scene.start_in(host, consumer()).await;
        let mut bodies = Vec::new();
        for restart in 0..25 {
            for number in 0..30 {
                bodies.push(format!("{restart} {number}"));
            }
            let new = scene.start_in(host, consumer()).await;
            let sends = bodies[restart * 30..].iter().map(|body| {
                scene.publish_to(
                    "",
                    queue.name(),
                    body.as_bytes(),
                    BasicProperties::default(),
                )
            });
            futures_util::future::join_all(sends).await;
            std::mem::replace(&mut old, new).stop().await;
        }
        calls.reach(bodies.len()).await;
        old.stop().await;
        assert_eq!(sorted(calls.bodies()), sorted(bodies));
        assert_eq!(
            [
                scene.depth(queue.name()).await,
                scene.depth(&parking_lot(&queue)).await
            ],
            [0, 0]
        );
    }
    assert_eq!(scene.logs("run alone").len(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_burst_of_acks_just_before_the_end_is_not_dropped() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    // The later a message, the sooner it finishes, so that each ack is a frame of its own.
    let consumer = calls.consumer(&scene.queue, quick(), |message| async move {
        message.extract::<Cancellation>().unwrap().cancelled().await;
        let number: u64 = body(&message)["order ".len()..].parse()?;
        tokio::time::sleep(ms(100 - number / 10)).await;
        Ok(())
    });
    let worker = scene.start(consumer.concurrency(1000)).await;
    scene.publish_many("order", 1000).await;
    calls.reach(1000).await;
    worker.stop().await;

    let released = || async {
        scene
            .inspect(&scene.queue)
            .await
            .filter(|queue| queue.consumer_count() == 0)
    };
    assert_eq!(
        until("the consumer to go", released).await.message_count(),
        0
    );
}

#[tokio::test]
async fn what_is_handed_back_pushes_nothing_out_of_someone_elses_full_queue() {
    for kind in ["classic", "quorum"] {
        let (scene, calls) = (Scene::new().await, Calls::default());
        let queue = scene.adopted(kind, [("x-max-length", 5.into())]).await;
        let stuck = calls.consumer(queue.clone(), quick(), |_| std::future::pending());
        let stuck = stuck.concurrency(4).prefetch(12);
        let worker = Running::ready(scene.worker().shutdown_grace(ms(20)).consume(stuck)).await;
        let mut bodies = scene.publish_many("good, held", 12).await;
        calls.reach(4).await;
        scene.reach_depth(&scene.queue, 0).await;
        bodies.extend(scene.publish_many("good, ready", 5).await);
        worker.stop().await;

        let handled = Calls::default();
        let next = scene.start(handled.failing(queue, quick())).await;
        handled.reach(bodies.len()).await;
        scene.finish(next).await;
        assert_eq!(sorted(handled.bodies()), sorted(bodies));
        assert!(handled.attempts().iter().all(|attempt| *attempt == 1));
    }
}

#[tokio::test]
async fn what_is_on_its_way_at_a_shutdown_does_not_count_against_a_delivery_limit() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    // With no dead-letter exchange, the broker deletes a message that it has to take back.
    let limit = [("x-delivery-limit", 0.into())];
    let queue = scene.adopted("quorum", limit).await;
    let consumer = |millis| {
        calls.consumer(queue.clone(), quick(), move |_| async move {
            tokio::time::sleep(ms(millis)).await;
            Ok(())
        })
    };
    let mut bodies = Vec::new();
    for restart in 0..8 {
        bodies.extend(scene.publish_many(&format!("order {restart}"), 200).await);
        let worker = scene.start(consumer(1 + restart)).await;
        calls.reach(calls.count() + 50).await;
        worker.stop().await;
    }
    let last = scene.start(consumer(0)).await;
    calls.reach(bodies.len()).await;
    scene.finish(last).await;
    assert_eq!(sorted(calls.bodies()), sorted(bodies));
}
