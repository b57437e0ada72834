//! Names of ours that someone else has, or takes later.

use futures_util::StreamExt;

use crate::prelude::*;

fn forwarding(scene: &Scene) -> Queue {
    Queue::new(&scene.queue).park_to(Exchange::fanout(scene.name("dead")))
}

async fn start(host: Host, scene: &Scene, queue: Queue) -> Result<Hosted, Error> {
    host.start(scene.broker.url(), queue, quick(), &Calls::default())
        .await
}

async fn publish_theirs(scene: &Scene, suffix: &str) {
    for body in [b"1", b"2", b"3"] {
        scene
            .publish_to("", &scene.name(suffix), body, BasicProperties::default())
            .await;
    }
}

async fn assert_theirs_are_left(scene: &Scene, suffix: &str) {
    scene.reach_depth(&scene.name(suffix), 3).await;
    for body in [b"1", b"2", b"3"] {
        assert_eq!(scene.take(&scene.name(suffix)).await.data, body);
    }
}

/// With no consumer, so that it expires.
async fn assert_dead_letters_are_parked(scene: &Scene) {
    let brief = BasicProperties::default().with_expiration("1".into());
    scene.publish_with("late", brief).await;
    assert_eq!(scene.parked().await.data, b"late");
    assert_eq!(scene.depth(&scene.name("parked")).await, 0);
}

#[tokio::test]
async fn a_forward_queue_that_was_someone_elses_first_is_never_read() {
    Host::each(async |host| {
        let scene = Scene::new().await;
        scene.declare(&scene.name("forward"), table([])).await;
        publish_theirs(&scene, "forward").await;
        start(host, &scene, forwarding(&scene))
            .await
            .unwrap()
            .stop()
            .await;

        assert_dead_letters_are_parked(&scene).await;
        assert_theirs_are_left(&scene, "forward").await;
        assert_eq!(scene.logs("someone else's").len(), 1);
    })
    .await;
}

#[tokio::test]
async fn a_forward_queue_that_gets_someone_elses_messages_is_left_to_them() {
    Host::each(async |host| {
        let scene = Scene::new().await;
        let running = start(host, &scene, forwarding(&scene)).await.unwrap();
        let shared = scene.listener("shared", &scene.name("dead"), "").await;
        publish_theirs(&scene, "forward").await;
        scene.await_route("expired", "parked").await;
        running.stop().await;

        assert_dead_letters_are_parked(&scene).await;
        assert_theirs_are_left(&scene, "forward").await;
        assert_eq!(scene.depth(&shared).await, 0);
        assert_eq!(scene.logs("someone else's").len(), 1);
    })
    .await;
}

#[tokio::test]
async fn a_forward_queue_with_a_standing_consumer_is_left_to_it_over_a_restart() {
    Host::each(async |host| {
        let (scene, theirs) = (Scene::new().await, Calls::default());
        let running = start(host, &scene, forwarding(&scene)).await.unwrap();
        let other_service = scene
            .start(theirs.failing(scene.name("forward"), quick()))
            .await;
        scene.await_route("expired", "parked").await;
        running.stop().await;
        assert_eq!(scene.logs("someone else's").len(), 1);

        start(host, &scene, forwarding(&scene))
            .await
            .unwrap()
            .stop()
            .await;
        assert_dead_letters_are_parked(&scene).await;
        other_service.stop().await;
        assert_eq!(theirs.count(), 0);
    })
    .await;
}

#[tokio::test]
async fn a_forward_queue_is_used_again_once_a_passing_consumer_has_gone() {
    let scene = Scene::new().await;
    let running = start(Host::Worker, &scene, forwarding(&scene))
        .await
        .unwrap();
    let forward = scene.name("forward").into();
    let subscribed = scene
        .channel
        .basic_consume(forward, "".into(), Default::default(), table([]));
    let mut deliveries = subscribed.await.unwrap();
    scene.await_route("expired", "parked").await;
    scene
        .channel
        .basic_cancel(deliveries.tag(), Default::default())
        .await
        .unwrap();
    assert!(deliveries.next().await.is_none());
    scene.await_route("expired", "forward").await;
    running.stop().await;
}

#[tokio::test]
async fn someone_elses_messages_in_the_suspects_queue_are_not_run() {
    Host::each(async |host| {
        let (scene, calls) = (Scene::new().await, Calls::default());
        let running = host.start(scene.broker.url(), &scene.queue, quick(), &calls);
        let running = running.await.unwrap();
        publish_theirs(&scene, "suspects").await;
        let suspects = scene.name("suspects");
        let routes = || scene.routes("move", |binding| binding["routing_key"] == suspects);
        until("suspects to be parked", || async {
            (routes().await == ["parked"]).then_some(())
        })
        .await;
        running.stop().await;
        assert_theirs_are_left(&scene, "suspects").await;
        assert_eq!((calls.count(), scene.logs("someone else's").len()), (0, 1));

        start(host, &scene, Queue::new(&scene.queue))
            .await
            .unwrap()
            .stop()
            .await;
        assert_eq!(routes().await, ["suspects"]);
    })
    .await;
}

#[tokio::test]
async fn a_name_that_we_cannot_do_without_stops_the_start_and_leaves_nothing_behind() {
    Host::each(async |host| {
        for suffix in [
            "dlx",
            "return",
            "move",
            "retry.1.20ms",
            "parked",
            "suspects",
        ] {
            let scene = Scene::new().await;
            let theirs = scene.name(suffix);
            match suffix {
                "dlx" | "return" => scene.declare_exchange(&theirs, ExchangeKind::Direct).await,
                "move" => scene.declare_exchange(&theirs, ExchangeKind::Topic).await,
                _ => scene.declare(&theirs, table([])).await,
            }
            let error = start(host, &scene, Queue::new(&scene.queue))
                .await
                .unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Conflict, "{error}");
            assert!(error.to_string().contains(&theirs), "{error}");
            assert_eq!(
                [scene.queues().await, scene.exchanges().await].concat(),
                [theirs]
            );
        }
    })
    .await;
}

#[tokio::test]
async fn a_refused_start_deletes_nothing_that_an_earlier_one_made() {
    let scene = Scene::new().await;
    start(Host::Worker, &scene, Queue::new(&scene.queue))
        .await
        .unwrap()
        .stop()
        .await;
    // Without these two, nothing is bound to `Q.return` or `Q.dlx`.
    scene.delete_queue(&scene.queue).await;
    scene.delete_queue(&scene.name("parked")).await;
    scene.declare(&scene.name("parked"), table([])).await;
    let before = (scene.queues().await, scene.exchanges().await);

    let error = start(Host::Worker, &scene, Queue::new(&scene.queue))
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Conflict);
    assert_eq!((scene.queues().await, scene.exchanges().await), before);
}

#[tokio::test]
async fn an_ordinary_start_and_restart_provoke_no_refusal() {
    Host::each(async |host| {
        for classic in [false, true] {
            let scene = Scene::new().await;
            let queue = forwarding(&scene).bind(Exchange::topic(scene.name("events")), "a.*");
            let queue = if classic { queue.classic() } else { queue };
            for _ in 0..2 {
                start(host, &scene, queue.clone())
                    .await
                    .unwrap()
                    .stop()
                    .await;
            }
            assert_eq!(scene.refusals(), Vec::<String>::new());
        }
    })
    .await;
}
