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
        format!(r"^{}(\.suspects)?$", scene.queue),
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
    let topology = if scene.has_ladder() {
        topology
    } else {
        topology.before_3_13_3()
    };
    scene
        .manage(
            "POST",
            "definitions",
            serde_json::from_str(&topology.definitions("/")).unwrap(),
        )
        .await;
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
