//! A queue that is there already is used as it is.

use lapin::options::QueueDeclareOptions;

use crate::prelude::*;

#[apply(on_both_hosts)]
async fn an_existing_queue_keeps_its_messages_and_arguments(host: Host) {
    let quorum = ("x-queue-type", text("quorum"));
    let kinds = [
        vec![],
        vec![quorum.clone()],
        vec![quorum, ("x-dead-letter-exchange", text("theirs"))],
    ];
    for (arguments, declared) in kinds
        .into_iter()
        .flat_map(|kind| [(kind.clone(), true), (kind, false)])
    {
        let (scene, calls) = (Scene::new().await, Calls::default());
        scene.declare(&scene.queue, table(arguments.clone())).await;
        scene.publish("good").await;
        scene.publish("bad").await;
        let queue = if declared {
            Queue::new(&scene.queue).max_length(100)
        } else {
            Queue::existing(&scene.queue)
        };
        let worker = scene.start_in(host, calls.failing(queue, quick())).await;

        assert_eq!(scene.parked().await.data, b"bad");
        scene.finish(worker).await;
        assert_eq!(
            (calls.of("good").attempts(), calls.of("bad").attempts()),
            (vec![1], vec![1, 2, 3, 4])
        );
        assert_eq!(scene.logs("retries go by move").len(), 1);
        assert_eq!(
            scene.logs(r#"settings=["x-max-length"]"#).len(),
            usize::from(declared)
        );
        // This fails if the arguments have changed.
        scene.declare(&scene.queue, table(arguments)).await;
    }
}

#[apply(on_both_hosts)]
async fn exchanges_of_the_users_own_with_our_names_are_left_alone(host: Host) {
    for name in ["dlx", "retry"] {
        let (scene, calls) = (Scene::new().await, Calls::default());
        scene
            .declare_exchange(&scene.name(name), ExchangeKind::Fanout)
            .await;
        if name == "dlx" {
            // A queue that we made would dead-letter to it, so that is refused.
            scene.declare(&scene.queue, table([])).await;
        }
        let theirs = scene.listener("theirs", &scene.name(name), "").await;
        let worker = scene
            .start_in(host, calls.failing(&scene.queue, quick()))
            .await;
        scene.publish("bad").await;

        scene.parked().await;
        scene.finish(worker).await;
        assert_eq!(calls.attempts(), [1, 2, 3, 4]);
        scene
            .publish_to(
                &scene.name(name),
                "",
                b"still bound",
                BasicProperties::default(),
            )
            .await;
        assert_eq!(scene.depth(&theirs).await, 1);
    }
}

#[tokio::test]
async fn a_parking_lot_that_could_drop_messages_is_refused() {
    let scene = Scene::new().await;
    scene
        .declare(
            &scene.name("parked"),
            table([("x-message-ttl", 1000.into())]),
        )
        .await;
    let error = refusal(
        scene
            .worker()
            .consume(Calls::default().failing(&scene.queue, quick())),
    )
    .await;
    assert_eq!(error.kind(), ErrorKind::Conflict);
    assert!(error.to_string().contains(&scene.name("parked")), "{error}");
}

#[tokio::test]
async fn a_missing_existing_queue_is_an_error_and_creates_nothing() {
    let scene = Scene::new().await;
    let error = refusal(
        scene
            .worker()
            .consume(Calls::default().failing(Queue::existing(&scene.queue), quick())),
    )
    .await;
    assert_eq!(
        (error.kind(), error.queue()),
        (ErrorKind::NotFound, Some(scene.queue.as_str()))
    );
    assert_eq!(scene.queues().await, Vec::<String>::new());
}

#[tokio::test]
async fn exclusive_and_auto_delete_queues_are_refused() {
    for (durable, exclusive, auto_delete) in [
        (true, false, true),
        (false, false, true),
        (false, true, false),
    ] {
        let scene = Scene::new().await;
        let options = QueueDeclareOptions {
            durable,
            exclusive,
            auto_delete,
            ..Default::default()
        };
        let declared = scene
            .channel
            .queue_declare(scene.queue.as_str().into(), options, table([]))
            .await;
        if !durable && !exclusive && scene.broker_is_at_least([4, 3, 0]) {
            // By default, the broker itself no longer allows such a queue.
            let error = declared.unwrap_err().to_string();
            assert!(error.contains("transient_nonexcl_queues"), "{error}");
            continue;
        }
        declared.unwrap();
        let error = refusal(
            scene
                .worker()
                .consume(Calls::default().failing(&scene.queue, quick())),
        )
        .await;
        assert!(
            error.to_string().contains("exclusive or auto-delete"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn unusual_names_work_and_impossible_ones_are_explained() {
    let mut scene = Scene::new().await;
    let base = scene.queue.clone();
    // With the longer ones, the broker's refusal of the second schedule overflows its frame.
    for name in [
        format!("{base}. a b.#*"),
        format!("{base}é"),
        format!("{base}заказы/注文"),
        format!("{base}{}", "注".repeat(68)),
    ] {
        scene.queue = name;
        scene
            .start(Calls::default().failing(&scene.queue, policy("1h")))
            .await
            .stop()
            .await;
        let worker = scene
            .start(Calls::default().failing(&scene.queue, quick()))
            .await;
        scene.publish("bad").await;
        assert_eq!(note(&scene.parked().await, "attempts"), "4");
        scene.finish(worker).await;
    }
    scene.queue = format!("{base}{}", "я".repeat(100));
    scene.declare(&scene.queue, table([])).await;
    let worker = Running::ready(
        scene
            .worker()
            .repair_interval(ms(100))
            .consume(Calls::default().failing(&scene.queue, policy("500ms"))),
    )
    .await;
    scene.publish("bad").await;
    scene.parked().await;
    scene.finish(worker).await;
    assert_eq!(scene.logs("will keep trying").len(), 0);

    for (name, cause) in [
        ("q".repeat(250), "the limit is 220"),
        (String::new(), "is empty"),
    ] {
        let error = refusal(
            scene
                .worker()
                .consume(Calls::default().failing(name, quick())),
        )
        .await;
        assert!(error.to_string().contains(cause), "{error}");
    }
}
