//! Messages that kill the process, with real processes.
#![cfg(unix)]

use futures_util::future::join_all;
use tokio::process::Command;

use crate::fleet::Fleet;
use crate::prelude::*;

async fn only_the_culprit_is_parked(kind: &'static str, workers: usize) {
    park_the_culprit(&Scene::new().await, kind, workers).await;
}

/// Gives the bodies that were published, and the journal.
async fn park_the_culprit(
    scene: &Scene,
    kind: &'static str,
    workers: usize,
) -> (Vec<String>, Vec<String>) {
    let fleet = Fleet::new(scene, kind).await;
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
    (good, fleet.journal())
}

#[tokio::test]
async fn with_order_on_someone_elses_queue_which_no_crash_disturbs() {
    let limit = [("x-delivery-limit", 2.into())];
    for (kind, arguments) in [("quorum", &limit[..]), ("classic", &[])] {
        let scene = Scene::new().await;
        let _ = scene.adopted(kind, arguments.iter().cloned()).await;
        let (good, journal) = park_the_culprit(&scene, "ordered", 3).await;
        let first_success = |body| {
            journal
                .iter()
                .position(|it| *it == format!("handled {body}"))
        };
        for key in '0'..='9' {
            let of_key = good.iter().filter(|body| body.ends_with(key));
            assert!(of_key.map(first_success).is_sorted(), "{kind}: key {key}");
        }
    }
}

#[tokio::test]
async fn with_batches() {
    only_the_culprit_is_parked("batch", 1).await;
}

#[tokio::test]
async fn with_a_single_active_consumer_among_three_workers() {
    let scene = Scene::new().await;
    let single = [("x-single-active-consumer", true.into())];
    let _ = scene.adopted("quorum", single).await;
    park_the_culprit(&scene, "existing", 3).await;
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

#[apply(on_both_hosts)]
async fn a_suspect_is_first_tried_beside_ordinary_work(host: Host) {
    let (scene, calls, gate) = (
        Scene::new().await,
        Calls::default(),
        Arc::new(Semaphore::new(0)),
    );
    let held = gate.clone();
    let worker = scene.start_in(
        host,
        calls.consumer(&scene.queue, quick(), move |message| {
            let held = held.clone();
            async move {
                if message.body() == "long" {
                    let _ = held.acquire().await;
                }
                Ok(())
            }
        }),
    );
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

    until_true("the suspect's turn", || calls.of("suspect").count() == 1).await;
    gate.close();
    scene.finish(worker).await;
}

/// A process with a consumer for the scene's queue, and another for this one.
async fn other_queue(scene: &Scene) -> Scene {
    let mut other = Scene::new().await;
    other.queue = format!("{}-other", scene.queue);
    let consumer = Calls::default().failing(&other.queue, policy("50ms"));
    other.start(consumer).await.stop().await;
    other
}

impl Fleet<'_> {
    async fn sees(&self, line: &str, times: usize) {
        let seen = || self.journal().iter().filter(|it| *it == line).count();
        until_true(&format!("{line:?} {times} times"), || seen() >= times).await;
    }
}

#[tokio::test]
async fn after_two_kills_other_queues_go_on_beside_a_suspect_that_never_ends() {
    let scene = Scene::new().await;
    let (fleet, other) = (
        Fleet::new(&scene, "two-queues").await,
        other_queue(&scene).await,
    );
    scene.publish("slow").await;
    for start in 1..=2 {
        let mut process = fleet.spawn();
        fleet.sees("began slow", start).await;
        process.kill().await.unwrap();
    }
    let _process = fleet.spawn();
    fleet.sees("began slow", 3).await;
    for queue in [&other, &scene] {
        queue.publish(&queue.queue).await;
        fleet.sees(&format!("handled {}", queue.queue), 1).await;
    }
}

#[tokio::test]
async fn a_suspect_that_waits_for_a_long_job_holds_back_only_that_jobs_consumer() {
    let scene = Scene::new().await;
    let (fleet, other) = (
        Fleet::new(&scene, "two-queues").await,
        other_queue(&scene).await,
    );
    let _process = fleet.spawn();
    scene.publish("slow").await;
    fleet.sees("began slow", 1).await;
    let interrupted = with_headers([("dlx-retry-interruptions", 1.into())]);
    let (moves, suspects) = (other.name("move"), other.name("suspects"));
    (other.publish_to(&moves, &suspects, b"abort", interrupted)).await;

    // Until a message for the slow consumer is held back while twenty of the other's are handled.
    let held_back = async {
        for round in 0.. {
            scene.publish(&format!("beside {round}")).await;
            for body in (0..20).map(|number| format!("quick {round} {number}")) {
                other.publish(&body).await;
                fleet.sees(&format!("handled {body}"), 1).await;
            }
            if !fleet.journal().contains(&format!("began beside {round}")) {
                return round;
            }
        }
        unreachable!()
    };
    let round = within("the slow consumer to be held back", held_back).await;
    // Not for ever, though its job never ends.
    fleet.sees(&format!("handled beside {round}"), 1).await;
    assert!(!fleet.journal().contains(&"began abort".into()));
}

#[tokio::test]
async fn messages_that_abort_get_no_job_of_another_worker_or_layer_parked() {
    let run = async |kind| {
        let scene = Scene::new().await;
        let (fleet, other) = (Fleet::new(&scene, kind).await, other_queue(&scene).await);
        let jobs = other.publish_many("job", 3).await;
        let culprits = scene.publish_many("abort", 3).await;
        let mut parked = std::collections::BTreeSet::new();
        let settled = async {
            for crashes in 1..=12 {
                let began = || {
                    fleet
                        .journal()
                        .into_iter()
                        .filter(|it| it.starts_with("began abort"))
                };
                until_true("a crash", || began().count() >= crashes).await;
            }
            while parked.len() < culprits.len() {
                parked.insert(String::from_utf8(scene.parked().await.data).unwrap());
            }
            for job in &jobs {
                fleet.sees(&format!("handled {job}"), 1).await;
            }
        };
        tokio::select! {
            () = settled => {}
            () = fleet.keep_one_running() => unreachable!(),
        }
        assert_eq!(Vec::from_iter(parked), culprits);
        assert_eq!(other.depth(&other.name("parked")).await, 0, "{kind}");
    };
    tokio::join!(run("two-workers"), run("two-services"));
}

#[apply(on_both_hosts)]
async fn a_run_of_faults_while_a_suspect_is_being_moved_does_not_park_it(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let consumer = || calls.failing(&scene.queue, quick());
    scene.start(consumer()).await.stop().await;
    let (moves, suspects) = (scene.name("move"), scene.name("suspects"));
    (scene.publish_to(&moves, &suspects, b"good", Default::default())).await;
    for _ in 0..5 {
        scene.interrupt(&suspects, 1).await;
    }
    let running = scene.start_in(host, consumer()).await;
    calls.reach(1).await;
    scene.finish(running).await;
}
