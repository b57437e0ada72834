//! Accounts and permissions.

use dlx_retry_tests::logs;

use crate::prelude::*;

const PASSWORD: &str = "correct-horse";

#[tokio::test]
async fn a_wrong_password_vhost_or_permission_is_named_and_no_password_is_shown() {
    let scene = Scene::new().await;
    let url = scene
        .account(&scene.queue, PASSWORD, ["", ".*", ".*"])
        .await;
    for (url, kind, cause) in [
        (
            url.replace(PASSWORD, "correct-horse-2"),
            ErrorKind::Credentials,
            "Login was refused",
        ),
        (url.replace("%2f", "nowhere"), ErrorKind::Vhost, "nowhere"),
        (url.clone(), ErrorKind::Permission, "without_declaring"),
    ] {
        let worker = Worker::new(&url).consume(Calls::default().failing(&scene.queue, quick()));
        let worker_shown = format!("{worker:?}");
        let from_layer = DeadLetterLayer::declare(&url, &scene.queue, quick())
            .await
            .unwrap_err();
        for error in [refusal(worker).await, from_layer] {
            let shown = format!("{error} {error:?} {worker_shown}");
            assert_eq!(
                (error.kind(), error.queue()),
                (kind, Some(scene.queue.as_str())),
                "{shown}"
            );
            assert!(
                shown.contains(cause) && !shown.contains(PASSWORD),
                "{shown}"
            );
        }
    }
    assert_eq!(logs::containing(&[PASSWORD]), Vec::<String>::new());
}

#[tokio::test]
async fn permissions_on_the_queues_own_names_are_enough() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let own = format!(r"^{}(\..*)?$", scene.queue);
    let url = scene
        .account(&scene.queue, PASSWORD, [&own; 3].map(String::as_str))
        .await;
    let worker =
        Running::ready(Worker::new(url).consume(calls.failing(&scene.queue, quick()))).await;
    scene.publish("bad").await;
    scene.parked().await;
    scene.finish(worker).await;
    assert_eq!(calls.attempts(), [1, 2, 3, 4]);
}

#[tokio::test]
async fn an_account_that_may_not_declare_works_on_imported_definitions() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let (write, read) = (
        format!(r"^{}\.move$", scene.queue),
        format!(r"^{}(\..*)?$", scene.queue),
    );
    let worker = |url: String| {
        let consumer = calls.consumer(&scene.queue, quick(), |message| async move {
            ensure!(message.attempt().number() > 1, "declined");
            Err(Failure::retry_after(ms(150), "429").into())
        });
        Worker::new(url).without_declaring().consume(consumer)
    };
    let account = |write, read| scene.account(&scene.queue, PASSWORD, ["", write, read]);

    let error = refusal(worker(account(&write, &read).await)).await;
    assert!(
        error.kind() == ErrorKind::NotFound && error.to_string().contains("Topology::definitions"),
        "{error}"
    );

    let topology = Topology::new(&scene.queue, &quick())
        .unwrap()
        .chosen_delays(ms(150));
    scene.import(topology).await;
    for (write, read, named) in [
        ("", read.as_str(), scene.name("move")),
        (write.as_str(), "", scene.queue.clone()),
    ] {
        let error = refusal(worker(account(write, read).await)).await;
        assert!(
            error.kind() == ErrorKind::Permission
                && error.to_string().contains(&format!("'{named}' in vhost")),
            "{error}"
        );
    }

    let running = Running::ready(worker(account(&write, &read).await)).await;
    scene.publish("bad").await;
    scene.parked().await;
    scene.finish(running).await;
    assert_eq!(calls.attempts(), [1, 2, 3, 4]);

    // The definitions are just what a worker would have declared.
    scene
        .start(calls.failing(&scene.queue, quick()))
        .await
        .stop()
        .await;
    assert_eq!(
        scene.logs("retries go by nack").len(),
        usize::from(scene.has_ladder())
    );
    assert_eq!(scene.logs("other arguments").len(), 0);
}

#[tokio::test]
async fn a_publisher_that_may_only_write_delays_messages_in_imported_holding_queues() {
    let scene = Scene::new().await;
    let topology = Topology::new(&scene.queue, &quick()).unwrap();
    scene.import(topology.chosen_delays(ms(200))).await;
    let write = format!(r"^{}\.move$", scene.queue);
    let url = scene
        .account(&scene.queue, PASSWORD, ["", &write, ""])
        .await;
    let publisher = Publisher::connect(url).await.unwrap();
    (publisher.send_after(ms(200), &scene.queue, "", "7").await).unwrap();
    scene.reach_depth(&scene.queue, 1).await;
    let failure = (publisher.send_after(ms(1000), &scene.queue, "", "7").await).unwrap_err();
    assert!(
        failure.to_string().contains("Topology::chosen_delays"),
        "{failure}"
    );
    assert!(!failure.may_have_arrived());
}

/// For a worker that declares nothing, with read permission on the work queue and these suffixes.
async fn restricted_account(scene: &Scene, suffixes: &str) -> String {
    scene
        .import(Topology::new(&scene.queue, &quick()).unwrap())
        .await;
    let write = format!(r"^{}\.move$", scene.queue);
    let read = format!("^{}({suffixes})?$", scene.queue);
    scene
        .account(&scene.queue, PASSWORD, ["", &write, &read])
        .await
}

#[tokio::test]
async fn an_account_that_may_not_declare_is_told_which_piece_is_missing() {
    for missing in ["parked", "retry.1.20ms", "return"] {
        let scene = Scene::new().await;
        let url = restricted_account(&scene, r"\..*").await;
        let kind = if missing == "return" {
            "exchanges"
        } else {
            "queues"
        };
        let missing = scene.name(missing);
        scene
            .manage("DELETE", &format!("{kind}/%2f/{missing}"), json!(null))
            .await;

        let worker = Worker::new(&url).without_declaring();
        let worker = worker.consume(Calls::default().failing(&scene.queue, quick()));
        let layer = DeadLetterLayer::without_declaring(&url, &scene.queue, quick());
        for error in [refusal(worker).await, layer.await.unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::NotFound, "{error}");
            assert!(error.to_string().contains(&missing), "{error}");
        }
    }
}

#[tokio::test]
async fn what_an_account_may_not_look_at_is_asked_for_and_reported_once() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let url = restricted_account(&scene, r"\.suspects|\.forward").await;
    let worker = Worker::new(url).without_declaring().repair_interval(ms(20));
    let worker = Running::ready(worker.consume(calls.failing(&scene.queue, quick()))).await;
    scene.publish("bad").await;
    scene.parked().await;
    // To be sure that a periodic check has run.
    scene.delete_queue(&scene.name("suspects")).await;
    scene.logged("cannot repair").await;

    // Before 4.2.6, a look needs no permission. Later, the holding queue, the parking lot and
    // `Q.return` are hidden.
    let hides = scene.broker_is_at_least([4, 2, 6]);
    // Before 4.0, lapin also logs that it may not renew the lease of those two queues.
    let leases = if scene.broker_is_at_least([4, 0, 0]) {
        0
    } else {
        2
    };
    let expected = if hides { 3 } else { leases };
    let refused = || {
        scene
            .logs("ACCESS_REFUSED")
            .into_iter()
            .filter(|line| line.contains("lapin"))
    };
    until_true("every refusal", || refused().count() >= expected).await;
    if !hides {
        scene.logged("`expires` policy").await;
    }
    worker.stop().await;

    let refusals = Vec::from_iter(refused());
    assert_eq!(refusals.len(), expected, "{refusals:#?}");
    assert_eq!(scene.logs("may not look").len(), usize::from(hides));
    assert_eq!(scene.logs("`expires` policy").len(), usize::from(!hides));
}

#[tokio::test]
async fn a_piece_that_stays_missing_is_asked_for_less_and_less_often() {
    let scene = Scene::new().await;
    let url = restricted_account(&scene, r"\..*").await;
    let consumer = Calls::default().failing(&scene.queue, quick());
    let worker = Running::ready(Worker::new(url).without_declaring().consume(consumer)).await;
    let began = std::time::Instant::now();
    scene.delete_queue(&scene.name("suspects")).await;

    // The poll and the repair each ask once a second at first, and so would reach this in four.
    until_true("seven refusals", || scene.refusals().len() >= 7).await;
    assert!(
        began.elapsed() >= Duration::from_secs(6),
        "{:#?}",
        scene.refusals()
    );
    assert_eq!(scene.logs("cannot repair").len(), 1);
    worker.stop().await;
}

#[tokio::test]
async fn rotated_credentials_are_used_for_the_next_connection() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let proxy = Proxy::to(scene.broker.port()).await;
    let through_proxy = |url: String| {
        url.replace(
            &format!(":{}/", scene.broker.port()),
            &format!(":{}/", proxy.port()),
        )
    };
    let (vault, secret) = tokio::sync::watch::channel(Ok(through_proxy(
        scene.account(&scene.queue, "first", [".*"; 3]).await,
    )));
    let worker = Worker::connect_with(move || std::future::ready(secret.borrow().clone()));
    let worker = Running::ready(worker.consume(calls.failing(&scene.queue, quick()))).await;

    let rotated = through_proxy(scene.account(&scene.queue, "second", [".*"; 3]).await);
    vault.send(Err("the vault is sealed")).unwrap();
    proxy.cut();
    scene.logged("the vault is sealed").await;
    vault.send(Ok(rotated)).unwrap();
    scene.publish("bad").await;
    scene.parked().await;
    scene.finish(worker).await;
}
