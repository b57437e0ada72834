//! Pieces of the topology that go missing or fill up.

use crate::prelude::*;

#[tokio::test]
async fn a_deleted_queue_that_a_move_needs_is_made_again_at_once() {
    for missing in ["parked", "retry.1.20ms"] {
        let (scene, calls) = (Scene::new().await, Calls::default());
        let consumer = calls.failing(Queue::new(&scene.queue).classic(), quick());
        let worker = Running::ready(
            scene
                .worker()
                .repair_interval(Duration::from_secs(3600))
                .consume(consumer),
        )
        .await;
        scene.delete_queue(&scene.name(missing)).await;
        let mut unparked = scene.publish_many("bad", 10).await;
        scene.logged("repaired").await;

        // A copy in flight beside one that is returned is sent again, so there may be duplicates.
        while !unparked.is_empty() {
            let parked = scene.parked().await;
            assert_eq!(note(&parked, "attempts"), "4");
            unparked.retain(|body| body.as_bytes() != parked.data);
        }
        worker.stop().await;
        let repairs = scene.logs("repaired");
        assert!(
            repairs.len() == 1 && repairs[0].contains(&scene.name(missing)),
            "{repairs:?}"
        );
    }
}

#[tokio::test]
async fn retries_survive_the_deletion_of_any_exchange_or_holding_queue() {
    let check = |missing: &'static str| async move {
        let (scene, calls) = (Scene::new().await, Calls::default());
        let definitions = Topology::new(&scene.queue, &quick())
            .unwrap()
            .definitions("/");
        let name = definitions
            .split('"')
            .find(|name| name.starts_with(&scene.name(missing)))
            .unwrap();
        let worker = Running::ready(
            scene
                .worker()
                .repair_interval(ms(1500))
                .consume(calls.failing(&scene.queue, quick())),
        )
        .await;
        let name = if missing == "retry" {
            scene.name(missing)
        } else {
            name.into()
        };
        match missing {
            "retry.1" => scene.delete_queue(&name).await,
            _ => scene
                .channel
                .exchange_delete(name.as_str().into(), Default::default())
                .await
                .unwrap(),
        }
        scene.publish("bad").await;

        scene.parked().await;
        // The pointer is declared on every repair, so it can come back before it is missed.
        if missing != "retry" && (scene.has_ladder() || !["steps", "first"].contains(&missing)) {
            scene.logged(&format!("missing=[\"{name}\"]")).await;
        }
        scene.finish(worker).await;
        assert_eq!(calls.attempts(), [1, 2, 3, 4], "{missing}");
        assert!(
            calls.gaps().iter().all(|gap| *gap >= ms(18)),
            "{missing}: {:?}",
            calls.gaps()
        );
    };
    futures_util::future::join_all(
        [
            "dlx", "retry", "return", "move", "steps", "first", "retry.1",
        ]
        .map(check),
    )
    .await;
}

#[apply(on_both_hosts)]
async fn a_full_parking_lot_is_waited_for_while_good_messages_flow(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let worker = scene
        .start_in(host, calls.failing(&scene.queue, quick().retries(0)))
        .await;
    let parking_lot = scene.name("parked");
    scene
        .set_policy(&parking_lot, json!({ "max-length": 1 }))
        .await;
    let fill = || async {
        (!scene
            .try_publish_to("", &parking_lot, b"filler", BasicProperties::default())
            .await)
            .then_some(())
    };
    until("a full parking lot", fill).await;
    let fillers = scene.depth(&parking_lot).await;

    scene.publish("bad").await;
    scene.logged("may be full").await;
    scene.publish_many("good", 100).await;
    calls.reach(101).await;
    scene
        .manage(
            "DELETE",
            &format!("policies/%2f/{parking_lot}"),
            json!(null),
        )
        .await;
    for _ in 0..fillers {
        assert_eq!(scene.parked().await.data, b"filler");
    }
    assert_eq!(note(&scene.parked().await, "error"), "declined");
    scene.finish(worker).await;
    assert_eq!((calls.count(), scene.logs("may be full").len()), (101, 1));
}

#[tokio::test]
async fn a_deleted_work_queue_is_made_again_with_its_bindings() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let queue = Queue::new(&scene.queue).bind(Exchange::fanout(scene.name("events")), "");
    let worker = scene.start(calls.failing(queue, quick())).await;
    scene.delete_queue(&scene.queue).await;
    scene.logged("answers again").await;

    scene
        .publish_to(
            &scene.name("events"),
            "",
            b"bad",
            BasicProperties::default(),
        )
        .await;
    scene.parked().await;
    scene.finish(worker).await;
    assert_eq!(calls.attempts(), [1, 2, 3, 4]);
}

#[tokio::test]
async fn an_existing_queue_that_is_deleted_is_waited_for() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    scene.declare(&scene.queue, table([])).await;
    let worker = scene
        .start(calls.failing(Queue::existing(&scene.queue), quick()))
        .await;
    scene.delete_queue(&scene.queue).await;
    scene.logged("cancelled the consumer").await;
    assert_eq!(worker.health.consumers()[0].1, Status::Reconnecting);

    scene.declare(&scene.queue, table([])).await;
    scene.publish("bad").await;
    scene.parked().await;
    scene.finish(worker).await;
    assert_eq!(calls.attempts(), [1, 2, 3, 4]);
}

#[tokio::test]
async fn a_work_queue_that_someone_else_makes_again_turns_to_moves() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let proxy = Proxy::to(scene.broker.port()).await;
    let worker =
        Running::ready(Worker::new(proxy.url()).consume(calls.failing(&scene.queue, quick())))
            .await;
    proxy.refuse(true);
    proxy.cut();
    scene.delete_queue(&scene.queue).await;
    scene.declare(&scene.queue, table([])).await;
    scene.publish("bad").await;
    proxy.refuse(false);

    scene.parked().await;
    scene.finish(worker).await;
    assert_eq!(calls.attempts(), [1, 2, 3, 4]);
}

#[tokio::test]
async fn an_exchange_that_may_not_be_made_again_does_not_hold_up_other_repairs() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let events = format!("events-{}", scene.queue);
    scene.declare_exchange(&events, ExchangeKind::Topic).await;
    let own = format!(r"^{}(\..*)?$", scene.queue);
    let url = scene.account(&scene.queue, "pw", [&own, &own, ".*"]).await;
    let queue = Queue::new(&scene.queue).bind(Exchange::topic(&events), "#");
    let worker = Running::ready(Worker::new(url).consume(calls.failing(queue, quick()))).await;
    let path = format!("exchanges/%2f/{events}");
    scene.manage("DELETE", &path, json!(null)).await;
    scene.delete_queue(&scene.name("parked")).await;

    scene.publish("bad").await;
    scene.reach_depth(&scene.name("parked"), 1).await;
    worker.stop().await;
}

#[tokio::test]
async fn periodic_repairs_do_not_repeat_a_refused_declaration() {
    let scene = Scene::new().await;
    scene.declare(&scene.queue, table([])).await;
    let consumer = Calls::default().failing(&scene.queue, quick());
    let worker = Running::ready(scene.worker().repair_interval(ms(100)).consume(consumer)).await;
    for repairs in 1..=2 {
        scene.delete_queue(&scene.name("retry.1.20ms")).await;
        until_true("a repair", || scene.logs("repaired").len() == repairs).await;
    }
    scene.finish(worker).await;
    let from_lapin = scene
        .logs("inequivalent")
        .into_iter()
        .filter(|line| line.contains("lapin"));
    assert_eq!(from_lapin.count(), 1);
}
