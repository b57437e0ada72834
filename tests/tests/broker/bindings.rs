//! Bindings to exchanges that were there first, and bindings with arguments.

use crate::prelude::*;

type Describe = fn(String) -> Exchange;

async fn scene_with(kind: &str) -> Scene {
    let scene = Scene::new().await;
    scene
        .declare_exchange(&scene.name("events"), ExchangeKind::Custom(kind.into()))
        .await;
    scene
}

#[tokio::test]
async fn a_binding_that_cannot_mean_what_it_says_is_refused_with_the_type() {
    let cases: [(&str, Describe, &str); 6] = [
        ("direct", Exchange::topic, "order.*"),
        ("direct", Exchange::existing, "order.#"),
        ("headers", Exchange::topic, "order.paid"),
        ("headers", Exchange::existing, "paid"),
        ("fanout", Exchange::direct, "paid"),
        ("topic", Exchange::fanout, ""),
    ];
    Host::each(async |host| {
        for (kind, describe, key) in cases {
            let (scene, calls) = (scene_with(kind).await, Calls::default());
            let queue = Queue::new(&scene.queue).bind(describe(scene.name("events")), key);
            let error = host
                .start(scene.broker.url(), queue, quick(), &calls)
                .await
                .unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Conflict, "{error}");
            assert!(
                error.to_string().contains(&format!("is a {kind} exchange")),
                "{error}"
            );
            let left = [scene.queues().await, scene.exchanges().await].concat();
            assert_eq!(left, [scene.name("events")]);
        }
    })
    .await;
}

#[apply(on_both_hosts)]
async fn a_binding_that_means_the_same_on_the_type_that_exists_is_made(host: Host) {
    let cases: [(&str, Describe, &str); 4] = [
        ("direct", Exchange::topic, "order.paid"),
        ("fanout", Exchange::topic, "#"),
        ("fanout", Exchange::existing, "order.paid"),
        ("topic", Exchange::existing, "order.*"),
    ];
    for (kind, describe, key) in cases {
        let (scene, calls) = (scene_with(kind).await, Calls::default());
        let events = scene.name("events");
        let queue = Queue::new(&scene.queue).bind(describe(events.clone()), key);
        let worker = scene.start_in(host, calls.failing(queue, quick())).await;
        scene
            .publish_to(&events, "order.paid", b"good", BasicProperties::default())
            .await;
        calls.reach(1).await;
        scene.finish(worker).await;
        assert_eq!(scene.refusals().len(), usize::from(kind != "topic"));
    }
}

#[tokio::test]
async fn the_type_is_learnt_although_the_broker_cuts_its_refusal_short() {
    let scene = Scene::new().await;
    let events = scene.name(&"e".repeat(200));
    scene.declare_exchange(&events, ExchangeKind::Headers).await;
    let queue = Queue::new(&scene.queue).bind(Exchange::topic(events), "order.*");
    let error = refusal(
        scene
            .worker()
            .consume(Calls::default().failing(queue, quick())),
    )
    .await;
    assert!(
        error.to_string().contains("is a headers exchange"),
        "{error}"
    );
}

#[tokio::test]
async fn an_account_that_may_not_learn_the_type_still_binds() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let events = format!("events-{}", scene.queue);
    scene.declare_exchange(&events, ExchangeKind::Topic).await;
    let own = format!(r"^{}(\..*)?$", scene.queue);
    let url = scene
        .account(
            &scene.queue,
            "pw",
            [&own, &own, &format!("{own}|^{events}$")],
        )
        .await;
    for exchange in [Exchange::existing(&events), Exchange::topic(&events)] {
        let queue = Queue::new(&scene.queue).bind(exchange, "order.*");
        Host::Worker
            .start(&url, queue, quick(), &calls)
            .await
            .unwrap()
            .stop()
            .await;
    }
    scene
        .publish_to(&events, "order.paid", b"", BasicProperties::default())
        .await;
    scene.reach_depth(&scene.queue, 1).await;
}

#[tokio::test]
async fn a_headers_exchange_routes_by_the_bindings_arguments_declared_or_imported() {
    Host::each(async |host| {
        for imported in [false, true] {
            let (scene, calls) = (Scene::new().await, Calls::default());
            let events = scene.name("events");
            let wanted = [("format", text("pdf")), ("pages", 3.into())];
            let queue = Queue::new(&scene.queue).bind_with(Exchange::headers(&events), "", wanted);
            if imported {
                scene.import(Topology::new(queue, &quick()).unwrap()).await;
            } else {
                host.start(scene.broker.url(), queue, quick(), &calls)
                    .await
                    .unwrap()
                    .stop()
                    .await;
            }
            for format in ["png", "pdf"] {
                let headers = with_headers([("format", text(format)), ("pages", 3.into())]);
                scene
                    .publish_to(&events, "any", format.as_bytes(), headers)
                    .await;
            }
            assert_eq!(scene.take(&scene.queue).await.data, b"pdf");
            assert_eq!(scene.depth(&scene.queue).await, 0);
        }
    })
    .await;
}
