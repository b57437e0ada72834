//! The layer in a lapin loop of the user's own.

use futures_util::{FutureExt, StreamExt};
use lapin::message::Delivery;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, service_fn};

use crate::prelude::*;

async fn declare(scene: &Scene, policy: Policy) -> DeadLetterLayer {
    DeadLetterLayer::declare(scene.broker.url(), &scene.queue, policy)
        .await
        .unwrap()
}

async fn subscribe(scene: &Scene) -> lapin::Consumer {
    let queue = scene.queue.as_str().into();
    scene
        .channel
        .basic_consume(queue, "".into(), Default::default(), table([]))
        .await
        .unwrap()
}

async fn next(deliveries: &mut lapin::Consumer) -> Delivery {
    within("a delivery", deliveries.next())
        .await
        .unwrap()
        .unwrap()
}

async fn outcomes(
    mut service: DeadLetter,
    deliveries: &mut lapin::Consumer,
    count: usize,
) -> Vec<Outcome> {
    let mut calls = Vec::new();
    for _ in 0..count {
        let delivery = next(deliveries).await;
        calls.push(service.ready().await.unwrap().call(delivery));
    }
    futures_util::future::try_join_all(calls).await.unwrap()
}

#[tokio::test]
async fn a_tower_timeout_inside_the_layer_is_a_failed_attempt() {
    let scene = Scene::new().await;
    let service = ServiceBuilder::new()
        .layer(declare(&scene, policy("20ms, 40ms")).await)
        .timeout(ms(50))
        .service_fn(|_: Message| std::future::pending::<Result<(), BoxError>>());
    scene.publish("slow").await;

    let expected = [
        Outcome::Retrying(ms(20)),
        Outcome::Retrying(ms(40)),
        Outcome::Parked(Reason::Exhausted),
    ];
    assert_eq!(
        outcomes(service, &mut subscribe(&scene).await, 3).await,
        expected
    );
    assert_eq!(note(&scene.parked().await, "error"), "request timed out");
}

#[tokio::test]
async fn it_is_not_ready_while_the_inner_service_is_at_its_concurrency_limit() {
    let scene = Scene::new().await;
    let (calls, gate) = (Calls::default(), Arc::new(Semaphore::new(0)));
    let (noted, held) = (calls.clone(), gate.clone());
    let mut service = ServiceBuilder::new()
        .layer(declare(&scene, quick()).await)
        .concurrency_limit(2)
        .service_fn(move |message: Message| {
            noted.note(&message);
            held.clone()
                .acquire_owned()
                .map(|permit| permit.map(|permit| permit.forget()))
        });
    scene.publish_many("good", 3).await;
    let mut deliveries = subscribe(&scene).await;

    let first = service
        .ready()
        .await
        .unwrap()
        .call(next(&mut deliveries).await);
    let second = service
        .ready()
        .await
        .unwrap()
        .call(next(&mut deliveries).await);
    calls.reach(2).await;
    assert!(
        tokio::time::timeout(ms(200), service.ready())
            .await
            .is_err()
    );
    gate.add_permits(3);
    let third = within("readiness", service.ready())
        .await
        .unwrap()
        .call(next(&mut deliveries).await);
    assert_eq!(
        tokio::try_join!(first, second, third),
        Ok((Outcome::Handled, Outcome::Handled, Outcome::Handled))
    );
}

#[tokio::test]
async fn it_stacks_with_a_rate_limit_and_buffers_on_either_side() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let noted = calls.clone();
    let service = ServiceBuilder::new()
        .buffer(4)
        .layer(declare(&scene, quick()).await)
        .buffer(4)
        .rate_limit(2, ms(200))
        .service_fn(move |message: Message| {
            noted.note(&message);
            std::future::ready(if message.attempt().number() == 1 {
                Err("not yet")
            } else {
                Ok(())
            })
        });
    scene.publish_many("order", 3).await;

    let began = std::time::Instant::now();
    let deliveries = subscribe(&scene).await.take(6).map(Result::unwrap);
    let outcomes = within(
        "six outcomes",
        service
            .call_all(deliveries)
            .map(Result::unwrap)
            .collect::<Vec<_>>(),
    )
    .await;
    assert_eq!(
        outcomes
            .iter()
            .filter(|outcome| **outcome == Outcome::Handled)
            .count(),
        3
    );
    assert_eq!(sorted(calls.attempts()), [1, 1, 1, 2, 2, 2]);
    assert!(began.elapsed() >= ms(200));
}

#[tokio::test]
async fn a_panic_in_call_or_in_the_future_is_a_failed_attempt() {
    let scene = Scene::new().await;
    let service = ServiceBuilder::new()
        .layer(declare(&scene, policy("20ms")).await)
        .service_fn(|message: Message| {
            assert!(message.attempt().number() > 1, "in call");
            async move {
                assert!(!message.attempt().is_last(), "in the future");
                anyhow::Ok(())
            }
        });
    scene.publish("bad").await;

    assert_eq!(
        outcomes(service, &mut subscribe(&scene).await, 2).await,
        [
            Outcome::Retrying(ms(20)),
            Outcome::Parked(Reason::Exhausted)
        ]
    );
    let parked = scene.parked().await;
    assert_eq!(
        [note(&parked, "kind"), note(&parked, "error")],
        ["panic", "panicked: in the future"]
    );
}

#[tokio::test]
async fn a_dropped_response_still_settles_its_delivery() {
    let scene = Scene::new().await;
    let handler = HandlerService::new(|_: Json<u32>| async { anyhow::Ok(()) });
    let mut service = ServiceBuilder::new()
        .layer(declare(&scene, quick()).await)
        .service(handler);
    scene.publish("not a number").await;
    let mut deliveries = subscribe(&scene).await;

    drop(
        service
            .ready()
            .await
            .unwrap()
            .call(next(&mut deliveries).await),
    );
    drop(service);
    assert_eq!(note(&scene.parked().await, "reason"), "undecodable");
}

#[tokio::test]
async fn a_queue_made_again_with_no_dead_letter_exchange_is_never_nacked() {
    let scene = Scene::new().await;
    let service = ServiceBuilder::new()
        .layer(declare(&scene, policy("1h")).await)
        .service(service_fn(|_: Message| async { Err::<(), _>("declined") }));
    scene.delete_queue(&scene.queue).await;
    scene.declare(&scene.queue, table([])).await;
    scene.publish("bad").await;

    outcomes(service, &mut subscribe(&scene).await, 1).await;
    scene.reach_depth(&scene.name("retry.1.1h"), 1).await;
}

#[tokio::test]
async fn a_delivery_whose_channel_has_closed_is_abandoned_and_not_copied() {
    let scene = Scene::new().await;
    let (calls, layer) = (Calls::default(), declare(&scene, quick().retries(0)).await);
    let noted = calls.clone();
    let service = ServiceBuilder::new()
        .layer(layer)
        .service(HandlerService::new(
            move |message: Message, stop: Cancellation| {
                noted.note(&message);
                async move {
                    stop.cancelled().await;
                    Err("stopped")
                }
            },
        ));
    scene.publish("slow").await;
    let mut deliveries = subscribe(&scene).await;

    let outcome = tokio::spawn(service.oneshot(next(&mut deliveries).await));
    calls.reach(1).await;
    scene.channel.close(200, "gone".into()).await.unwrap();
    assert_eq!(
        within("the outcome", outcome).await.unwrap(),
        Ok(Outcome::Abandoned)
    );
    scene.reach_depth(&scene.queue, 1).await;
    assert_eq!(scene.depth(&scene.name("parked")).await, 0);
}

#[tokio::test]
async fn it_runs_suspects_while_the_users_loop_is_idle() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let noted = calls.clone();
    let mut service = ServiceBuilder::new()
        .layer(declare(&scene, quick()).await)
        .service_fn(move |message: Message| {
            noted.note(&message);
            std::future::ready(anyhow::Ok(()))
        });
    scene.publish("interrupted").await;
    let mut deliveries = subscribe(&scene).await;
    for _ in 0..2 {
        next(&mut deliveries)
            .await
            .reject(lapin::options::BasicRejectOptions { requeue: true })
            .await
            .unwrap();
    }

    assert_eq!(
        service
            .ready()
            .await
            .unwrap()
            .call(next(&mut deliveries).await)
            .await,
        Ok(Outcome::Requeued)
    );
    service.ready().await.unwrap();
    calls.reach(1).await;
    assert_eq!(
        (calls.attempts(), calls.messages()[0].routing_key()),
        (vec![1], scene.queue.as_str())
    );
}

fn handler_with_state() -> HandlerService {
    HandlerService::new(|message: Message, State(calls): State<Calls>| async move {
        calls.note(&message);
        anyhow::Ok(())
    })
}

#[tokio::test]
async fn a_handler_gets_the_layers_state_and_without_it_costs_no_message_anything() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let layer = declare(&scene, quick().retries(0)).await;
    let mut lacking = ServiceBuilder::new()
        .layer(&layer)
        .service(handler_with_state());
    scene.publish("good").await;
    let mut deliveries = subscribe(&scene).await;

    let delivery = next(&mut deliveries).await;
    let error = lacking
        .ready()
        .await
        .unwrap()
        .call(delivery)
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
    assert!(error.to_string().contains("`.state()`"), "{error}");
    assert_eq!(lacking.ready().await.unwrap_err(), error);

    let whole = ServiceBuilder::new()
        .layer(layer.state(calls.clone()))
        .service(handler_with_state());
    assert_eq!(
        outcomes(whole, &mut deliveries, 1).await,
        [Outcome::Handled]
    );
    assert_eq!(calls.attempts(), [1]);
}

#[tokio::test]
async fn a_drain_hands_back_what_outlasts_its_grace_and_what_comes_later() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let consumer = calls.consumer(&scene.queue, quick(), |_| std::future::pending());
    let mut service = consumer.into_service(scene.broker.url()).await.unwrap();
    scene.publish_many("slow", 2).await;
    let mut deliveries = subscribe(&scene).await;
    let [first, second] = [next(&mut deliveries).await, next(&mut deliveries).await];
    let cancelled = (scene.channel).basic_cancel(deliveries.tag(), Default::default());
    cancelled.await.unwrap();

    let running = service.ready().await.unwrap().call(first);
    calls.reach(1).await;
    within("the drain", service.drain_within(ms(50))).await;
    assert_eq!(service.health().consumers()[0].1, Status::Draining);
    let late = service.ready().await.unwrap().call(second);
    assert_eq!(
        tokio::try_join!(running, late),
        Ok((Outcome::Requeued, Outcome::Requeued))
    );
    scene.reach_depth(&scene.queue, 2).await;
    assert_eq!(calls.count(), 1);
}
