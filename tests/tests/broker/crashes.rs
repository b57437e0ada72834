//! Messages that kill the process, with real processes.
#![cfg(unix)]

use futures_util::future::join_all;
use tokio::process::Command;

use crate::fleet::Fleet;
use crate::prelude::*;

async fn only_the_culprit_is_parked(kind: &'static str, workers: usize) {
    let scene = Scene::new().await;
    let fleet = Fleet::new(&scene, kind).await;
    let mut good = scene.publish_many("before", 40).await;
    scene.publish("abort").await;
    good.extend(scene.publish_many("after", 160).await);

    let settled = async {
        let parked = scene.parked().await;
        until_true("every good message", || {
            let journal = fleet.journal();
            good.iter()
                .all(|body| journal.contains(&format!("handled {body}")))
        })
        .await;
        parked
    };
    let parked = tokio::select! {
        parked = settled => parked,
        _ = join_all((0..workers).map(|_| fleet.keep_one_running())) => unreachable!(),
    };
    assert_eq!(
        (&parked.data[..], note(&parked, "reason").as_str()),
        (&b"abort"[..], "crash")
    );
    // A crash in the middle of a move can double a message, the culprit too.
    while scene.depth(&scene.name("parked")).await > 0 {
        assert_eq!(scene.parked().await.data, b"abort");
    }
}

#[tokio::test]
async fn with_one_worker_on_a_quorum_queue() {
    only_the_culprit_is_parked("quorum", 1).await;
}

#[tokio::test]
async fn with_five_workers_on_a_quorum_queue() {
    only_the_culprit_is_parked("quorum", 5).await;
}

#[tokio::test]
async fn with_one_worker_on_a_classic_queue() {
    only_the_culprit_is_parked("classic", 1).await;
}

#[tokio::test]
async fn with_five_workers_on_a_classic_queue() {
    only_the_culprit_is_parked("classic", 5).await;
}

#[tokio::test]
async fn with_one_worker_on_someone_elses_quorum_queue() {
    only_the_culprit_is_parked("existing", 1).await;
}

#[tokio::test]
async fn a_message_that_crashes_after_nacked_retries_is_caught_too() {
    let scene = Scene::new().await;
    let fleet = Fleet::new(&scene, "quorum").await;
    let calls = Calls::default();
    let failing = scene
        .start(calls.failing(&scene.queue, policy("10ms, 2s")))
        .await;
    scene.publish("abort").await;
    calls.reach(2).await;
    failing.stop().await;

    let parked = tokio::select! {
        parked = scene.parked() => parked,
        () = fleet.keep_one_running() => unreachable!(),
    };
    assert_eq!(
        [note(&parked, "reason"), note(&parked, "attempts")],
        ["crash", "2"]
    );
}

#[tokio::test]
async fn sigterm_drains_and_a_second_signal_cuts_the_grace_short() {
    let scene = Scene::new().await;
    let fleet = Fleet::new(&scene, "quorum").await;
    let mut worker = fleet.spawn();
    let id = worker.id().unwrap().to_string();
    let signal = async |name| {
        assert!(
            Command::new("sh")
                .args(["-c", "kill -s $0 $1", name, &id])
                .status()
                .await
                .unwrap()
                .success()
        )
    };
    scene.publish("slow").await;
    until_true("the handler", || fleet.journal() == ["began slow"]).await;

    signal("TERM").await;
    until_true("the shutdown", || {
        fleet.journal() == ["began slow", "told to stop"]
    })
    .await;
    assert!(worker.try_wait().unwrap().is_none());
    signal("INT").await;
    assert!(
        tokio::time::timeout(Duration::from_secs(15), worker.wait())
            .await
            .unwrap()
            .unwrap()
            .success()
    );
    scene.reach_depth(&scene.queue, 1).await;
}

#[tokio::test]
async fn a_suspect_whose_move_is_stuck_does_not_keep_the_worker_to_itself() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let proxy = Proxy::to(scene.broker.port()).await;
    let worker =
        Running::ready(Worker::new(proxy.url()).consume(calls.failing(&scene.queue, quick())))
            .await;
    proxy.refuse(true);
    scene
        .publish_to(
            &scene.name("move"),
            &scene.name("suspects"),
            b"bad",
            BasicProperties::default(),
        )
        .await;
    scene.logged("a move is waiting").await;

    scene.publish("good").await;
    calls.reach(2).await;
    proxy.refuse(false);
    scene.parked().await;
    scene.finish(worker).await;
}

#[tokio::test]
async fn a_suspect_waits_for_a_long_job_without_idling_the_worker() {
    let (scene, calls, gate) = (
        Scene::new().await,
        Calls::default(),
        Arc::new(Semaphore::new(0)),
    );
    let held = gate.clone();
    let worker = scene.start(calls.consumer(&scene.queue, quick(), move |message| {
        let held = held.clone();
        async move {
            if message.body() == "long" {
                let _ = held.acquire().await;
            }
            Ok(())
        }
    }));
    let worker = worker.await;
    scene.publish("long").await;
    calls.reach(1).await;
    scene
        .publish_to(
            &scene.name("move"),
            &scene.name("suspects"),
            b"suspect",
            BasicProperties::default(),
        )
        .await;

    // Work goes on until it is held back for the suspect, and then goes on again.
    while calls.gaps().iter().all(|gap| *gap < ms(1500)) {
        let count = calls.count();
        scene.publish("other").await;
        calls.reach(count + 1).await;
    }
    assert_eq!(calls.of("suspect").count(), 0);
    gate.close();
    until_true("the suspect's turn", || calls.of("suspect").count() == 1).await;
    scene.finish(worker).await;
}
