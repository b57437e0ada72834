//! The handler decides.

use std::io;

use crate::prelude::*;

async fn start(scene: &Scene, consumer: Consumer) -> TestWorker {
    TestWorker::start(scene.broker.url(), consumer)
        .await
        .unwrap()
}

#[tokio::test]
async fn a_permanent_failure_parks_at_once_with_its_kind() {
    let scene = Scene::new().await;
    let consumer = Calls::default().consumer(&scene.queue, quick(), |_| async {
        Err(
            anyhow::Error::from(Failure::permanent("card stolen").kind("fraud"))
                .context("charging"),
        )
    });
    let report = start(&scene, consumer).await.send("order").await.unwrap();
    assert_eq!(
        (report.outcome, report.attempts),
        (Outcome::Parked(Reason::Permanent), 1)
    );
    let parked = scene.parked().await;
    assert_eq!(
        [note(&parked, "kind"), note(&parked, "error")],
        ["fraud", "charging: card stolen"]
    );
}

#[apply(on_both_hosts)]
async fn a_chosen_delay_is_whole_uses_a_retry_and_waits_behind_no_other(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let consumer = calls.consumer(&scene.queue, policy("10ms, 20ms"), |message| async move {
        ensure!(message.attempt().number() == 1, "on the schedule again");
        Err(Failure::retry_after(ms(body(&message).parse()?), "429").into())
    });
    let _worker = scene.start_in(host, consumer).await;
    scene.publish("3600000").await;
    scene.reach_depth(&scene.name("wait.55m"), 1).await;
    scene.publish("1100").await;

    assert_eq!(note(&scene.parked().await, "attempts"), "3");
    let calls = calls.of("1100");
    assert_waited(calls.gaps()[0], ms(1100));
    let waited_in = calls
        .messages()
        .into_iter()
        .skip(1)
        .map(|message| message.deaths().remove(0).queue);
    assert_eq!(
        Vec::from_iter(waited_in),
        [scene.name("wait.1s200ms"), scene.name("retry.2.20ms")]
    );
}

#[apply(on_both_hosts)]
async fn a_thousand_chosen_or_jittered_delays_need_few_queues(host: Host) {
    for (jitter, expected) in [
        (0.25, "retry.1.1h wait.1h11m40s wait.1h5m"),
        (
            0.0,
            "retry.1.1h wait.1h18m20s wait.1h33m20s wait.1h5m wait.55m",
        ),
    ] {
        let (scene, calls) = (Scene::new().await, Calls::default());
        let consumer = calls.consumer(
            &scene.queue,
            policy("1h").jitter(jitter),
            move |message| async move {
                ensure!(jitter == 0.0, "declined");
                let number: u64 = body(&message)["order ".len()..].parse()?;
                Err(Failure::retry_after(Duration::from_secs(3600 + 2 * number), "429").into())
            },
        );
        let worker = scene.start_in(host, consumer.concurrency(200)).await;
        scene.publish_many("order", 1000).await;
        calls.reach(1000).await;
        scene.finish(worker).await;

        let holding = sorted(
            scene
                .queues()
                .await
                .into_iter()
                .filter(|name| name.contains(".wait.") || name.contains(".retry."))
                .collect(),
        );
        assert_eq!(
            holding,
            Vec::from_iter(expected.split(' ').map(|suffix| scene.name(suffix)))
        );
        until("all to be held, in every queue", || async {
            let depths =
                futures_util::future::join_all(holding.iter().map(|queue| scene.depth(queue)))
                    .await;
            (depths.iter().sum::<u32>() == 1000 && !depths.contains(&0)).then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn postponing_costs_no_attempt_until_the_message_is_too_old() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let seen = calls.clone();
    let consumer = |policy| {
        let seen = seen.clone();
        calls.consumer(&scene.queue, policy, move |message| {
            let ready = seen.of("soon").count() == 5 && message.body() == "soon";
            async move {
                if ready {
                    Ok(())
                } else {
                    Err(Failure::postpone(ms(100), "not paid yet").into())
                }
            }
        })
    };
    let report = start(&scene, consumer(quick().retries(0)))
        .await
        .send("soon")
        .await
        .unwrap();
    assert_eq!(
        (report.outcome, calls.of("soon").attempts()),
        (Outcome::Handled, vec![1; 5])
    );

    let report = start(&scene, consumer(quick().max_age(ms(1000))))
        .await
        .send("never")
        .await
        .unwrap();
    assert_eq!(
        (report.outcome, report.attempts),
        (Outcome::Parked(Reason::TooOld), 1)
    );
    // The age is taken when an attempt ends, which on a busy machine is well after its call.
    let mut ages = Vec::new();
    let mut lot = ParkingLot::open(scene.broker.url(), &scene.queue)
        .await
        .unwrap();
    let note_age = |parked: parking_lot::Parked| {
        ages.push(
            parked
                .parked_at
                .unwrap()
                .duration_since(parked.first_failure.unwrap()),
        );
        std::ops::ControlFlow::Continue(())
    };
    lot.scan(note_age).await.unwrap();
    lot.close().await;
    assert!(matches!(ages[..], [Ok(age)] if age >= ms(1000)), "{ages:?}");
    assert_eq!(note(&scene.parked().await, "error"), "not paid yet");
}

#[apply(on_both_hosts)]
async fn a_discarded_message_is_logged_and_gone(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let worker = scene
        .start_in(
            host,
            calls.consumer(&scene.queue, quick(), |_| async {
                Err(Failure::discard("a test order").into())
            }),
        )
        .await;
    scene.publish("order").await;
    scene.logged("a test order").await;
    scene.finish(worker).await;
    assert_eq!(
        (
            calls.count(),
            scene.depth(&scene.name("retry.1.20ms")).await
        ),
        (1, 0)
    );
}

#[tokio::test]
async fn a_classifier_decides_on_foreign_errors_before_quick_retries_do() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let consumer = calls
        .consumer(&scene.queue, policy("20ms"), |message| async move {
            let kind = if message.body() == "missing" {
                io::ErrorKind::NotFound
            } else {
                io::ErrorKind::TimedOut
            };
            Err(io::Error::from(kind))?
        })
        .layer(QuickRetryLayer::new(2, ms(1)))
        .classify(|error: &io::Error| {
            (error.kind() == io::ErrorKind::NotFound)
                .then(|| Failure::permanent("gone").kind("file"))
        });
    let worker = TestWorker::start(scene.broker.url(), consumer)
        .await
        .unwrap();

    assert_eq!(
        worker.send("missing").await.unwrap().outcome,
        Outcome::Parked(Reason::Permanent)
    );
    let parked = scene.parked().await;
    assert_eq!(
        [note(&parked, "kind"), note(&parked, "error")],
        ["file", "entity not found"]
    );
    assert_eq!(calls.of("missing").attempts(), [1]);
    assert_eq!(
        worker.send("slow").await.unwrap().outcome,
        Outcome::Parked(Reason::Exhausted)
    );
    assert_eq!(calls.of("slow").attempts(), [1, 1, 1, 2, 2, 2]);
}

#[tokio::test]
async fn a_quick_retry_that_succeeds_never_reaches_the_broker() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let seen = calls.clone();
    let consumer = calls.consumer(&scene.queue, policy("1h"), move |_| {
        std::future::ready(if seen.count() < 3 {
            Err(anyhow::anyhow!("busy"))
        } else {
            Ok(())
        })
    });
    let worker = TestWorker::start_at_speed(
        scene.broker.url(),
        consumer.layer(QuickRetryLayer::new(2, ms(1))),
        1,
    )
    .await
    .unwrap();
    let report = worker.send("order").await.unwrap();
    assert_eq!(
        (report.outcome, report.errors.len(), calls.attempts()),
        (Outcome::Handled, 0, vec![1, 1, 1])
    );
}

#[dead_letter(retries = 0, timeout = "100ms")]
async fn misbehave(Json(how): Json<String>) -> anyhow::Result<()> {
    match how.as_str() {
        "panic" => panic!("boom"),
        "hang" => std::future::pending().await,
        _ => bail!("declined"),
    }
}

#[apply(on_both_hosts)]
async fn the_parked_hook_sees_every_cause_and_its_failure_loses_nothing(host: Host) {
    let scene = Scene::new().await;
    let (told, mut heard) = tokio::sync::mpsc::unbounded_channel();
    let consumer = misbehave::on(&scene.queue).on_parked(move |message, cause| {
        told.send((body(&message), cause.clone())).unwrap();
        async move {
            assert!(cause.kind != Some("panic"), "the hook panics too");
            Err("the pager is down")
        }
    });
    let worker = scene.start_in(host, consumer).await;
    for (sent, reason, kind, error) in [
        (r#""fail""#, Reason::Exhausted, None, "declined"),
        (
            r#""panic""#,
            Reason::Exhausted,
            Some("panic"),
            "panicked: boom",
        ),
        (
            r#""hang""#,
            Reason::Exhausted,
            Some("timeout"),
            "timed out after 100ms",
        ),
        (
            "{",
            Reason::Undecodable,
            None,
            "invalid type: map, expected a string at line 1 column 0",
        ),
    ] {
        scene.publish(sent).await;
        let (body, cause) = within("the hook", heard.recv()).await.unwrap();
        assert_eq!(
            (
                body.as_str(),
                cause.reason,
                cause.kind,
                cause.error.as_str(),
                cause.attempts
            ),
            (sent, reason, kind, error, 1)
        );
        assert_eq!(scene.parked().await.data, sent.as_bytes());
    }
    scene.finish(worker).await;
    assert_eq!(scene.logs("hook failed").len(), 4);
}

#[apply(on_both_hosts)]
async fn the_backoff_crate_gives_the_delays(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let source = backoff::ExponentialBackoffBuilder::new()
        .with_initial_interval(ms(100))
        .with_multiplier(2.0)
        .with_randomization_factor(0.1)
        .with_max_elapsed_time(Some(ms(700)))
        .build();
    let worker = scene
        .start_in(
            host,
            calls.failing(&scene.queue, Policy::from_backoff(source).unwrap()),
        )
        .await;
    scene.publish("bad").await;
    scene.parked().await;
    scene.finish(worker).await;
    assert_eq!(calls.count(), 4);
    for (gap, delay) in calls.gaps().into_iter().zip([100, 200, 400]) {
        assert_waited(gap, ms(delay));
    }
}
