//! What another consumer of the queue rejects, as during a rollout.

use lapin::options::BasicRejectOptions;

use crate::prelude::*;

/// As the old consumer does.
async fn reject_one(scene: &Scene) {
    scene.publish("unwanted").await;
    let get = || async {
        let got = scene
            .channel
            .basic_get(scene.queue.as_str().into(), Default::default());
        got.await.unwrap()
    };
    let got = until("the message", get).await;
    got.reject(BasicRejectOptions { requeue: false })
        .await
        .unwrap();
}

async fn assert_parked_as_rejected(scene: &Scene) {
    let death = Death::all(&scene.parked().await.properties).remove(0);
    assert_eq!((death.reason, death.count), (Reason::Rejected, 1));
    for queue in [scene.queue.clone(), scene.name("parked")] {
        assert_eq!(scene.depth(&queue).await, 0, "{queue}");
    }
}

/// A queue that was there first, with the policy that the docs advise.
async fn adopt(scene: &Scene, queue_type: &str) {
    let policy = json!({ "dead-letter-exchange": scene.name("dlx") });
    scene.set_policy(&scene.queue, policy).await;
    scene
        .declare(&scene.queue, table([("x-queue-type", text(queue_type))]))
        .await;
}

async fn run_once(host: Host, scene: &Scene, queue: Queue) {
    let calls = Calls::default();
    let started = host.start(scene.broker.url(), queue, quick(), &calls);
    started.await.unwrap().stop().await;
}

/// Before 3.13.3 there is no ladder.
fn ladder_or_lot(scene: &Scene) -> [&'static str; 1] {
    [if scene.has_ladder() {
        "retry"
    } else {
        "parked"
    }]
}

#[tokio::test]
async fn without_a_ladder_a_rejected_message_is_parked_once() {
    type Describe = fn(&str) -> Queue;
    let kinds: [(Option<&str>, Describe); 5] = [
        (Some("classic"), |name| Queue::existing(name)),
        (Some("quorum"), |name| Queue::existing(name)),
        (Some("quorum"), |name| Queue::new(name)),
        (None, |name| Queue::new(name).classic()),
        (None, |name| Queue::new(name).overflow(Overflow::DropHead)),
    ];
    Host::each(async |host| {
        for (adopted, describe) in kinds {
            let scene = Scene::new().await;
            if let Some(queue_type) = adopted {
                adopt(&scene, queue_type).await;
            }
            run_once(host, &scene, describe(&scene.queue)).await;
            reject_one(&scene).await;
            assert_parked_as_rejected(&scene).await;
        }
    })
    .await;
}

#[tokio::test]
async fn an_exchange_of_the_users_named_like_the_ladder_is_no_ladder() {
    for adopted in [true, false] {
        let scene = Scene::new().await;
        scene
            .declare_exchange(&scene.name("retry"), ExchangeKind::Direct)
            .await;
        let mut queue = Queue::new(&scene.queue);
        if adopted {
            adopt(&scene, "classic").await;
            queue = Queue::existing(&scene.queue);
        }
        run_once(Host::Worker, &scene, queue).await;
        reject_one(&scene).await;
        assert_parked_as_rejected(&scene).await;
    }
}

#[tokio::test]
async fn imported_definitions_park_a_rejected_message() {
    let scene = Scene::new().await;
    adopt(&scene, "classic").await;
    scene
        .import(Topology::new(Queue::existing(&scene.queue), &quick()).unwrap())
        .await;
    reject_one(&scene).await;
    assert_parked_as_rejected(&scene).await;
}

#[tokio::test]
async fn a_rejected_message_follows_park_to() {
    let scene = Scene::new().await;
    adopt(&scene, "quorum").await;
    run_once(Host::Worker, &scene, Queue::existing(&scene.queue)).await;
    let queue = Queue::existing(&scene.queue).park_to(Exchange::fanout(scene.name("dead")));
    run_once(Host::Worker, &scene, queue.clone()).await;
    let shared = scene.listener("shared", &scene.name("dead"), "").await;
    reject_one(&scene).await;

    let worker = scene.start(Calls::default().failing(queue, quick())).await;
    assert_eq!(note(&scene.take(&shared).await, "reason"), "rejected");
    scene.finish(worker).await;
}

#[tokio::test]
async fn workers_with_and_without_the_ladder_do_not_park_each_others_retries() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let start = |queue, policy| {
        let worker = scene.worker().repair_interval(ms(100));
        Running::ready(worker.consume(calls.failing(queue, policy)))
    };
    let with_ladder = scene.start(calls.failing(&scene.queue, quick())).await;
    let adopting = start(Queue::existing(&scene.queue), policy("30ms").retries(3)).await;
    let differing = start(Queue::new(&scene.queue).max_length(999), quick()).await;
    assert_eq!(scene.routes_for("rejected").await, ladder_or_lot(&scene));

    scene.delete_queue(&scene.name("retry.1.30ms")).await;
    scene.logged("repaired").await;
    scene.publish_many("bad", 12).await;
    for _ in 0..12 {
        assert_eq!(note(&scene.parked().await, "attempts"), "4");
    }
    assert_eq!(scene.routes_for("rejected").await, ladder_or_lot(&scene));
    tokio::join!(adopting.stop(), differing.stop());
    scene.finish(with_ladder).await;
}

#[tokio::test]
async fn the_route_follows_a_migration_to_the_ladder_and_back() {
    Host::each(async |host| {
        let scene = Scene::new().await;
        adopt(&scene, "classic").await;
        run_once(host, &scene, Queue::existing(&scene.queue)).await;

        scene.delete_queue(&scene.queue).await;
        run_once(host, &scene, Queue::new(&scene.queue)).await;
        assert_eq!(scene.routes_for("rejected").await, ladder_or_lot(&scene));

        scene.delete_queue(&scene.queue).await;
        run_once(host, &scene, Queue::new(&scene.queue).classic()).await;
        assert_eq!(scene.routes_for("rejected").await, ["parked"]);
    })
    .await;
}

#[tokio::test]
async fn a_repair_restores_the_route_and_looks_for_a_ladder_only_then() {
    let scene = Scene::new().await;
    adopt(&scene, "classic").await;
    let consumer = Calls::default().failing(Queue::existing(&scene.queue), quick());
    let worker = Running::ready(scene.worker().repair_interval(ms(20)).consume(consumer)).await;
    scene.delete_queue(&scene.name("parked")).await;
    scene.logged("repaired").await;
    scene.await_route("rejected", "parked").await;
    worker.stop().await;

    let looks = scene.logs(&format!("no exchange '{}'", scene.name("retry")));
    assert!(looks.len() <= 2, "{looks:#?}");
}
