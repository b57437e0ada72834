//! Our timeout, and the broker's.

use crate::prelude::*;

#[tokio::test]
async fn a_handler_that_never_returns_is_a_failed_attempt() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let consumer = calls.consumer(
        &scene.queue,
        quick().timeout(ms(50)),
        |message| async move {
            if message.body() == "hang" {
                std::future::pending::<()>().await;
            }
            Ok(())
        },
    );
    let worker = scene.start(consumer.concurrency(1)).await;
    scene.publish("hang").await;
    scene.publish("good").await;
    assert_eq!(note(&scene.parked().await, "kind"), "timeout");
    scene.finish(worker).await;
    assert_eq!((calls.of("hang").count(), calls.of("good").count()), (4, 1));
}

#[tokio::test]
async fn a_cancelled_job_has_stopped_before_its_retry_starts() {
    let (scene, running) = (Scene::new().await, Arc::new(AtomicUsize::new(0)));
    let counted = running.clone();
    let consumer = Consumer::new(
        &scene.queue,
        policy("1ms").timeout(ms(50)),
        move |cancellation: Cancellation| {
            let running = counted.clone();
            async move {
                ensure!(running.fetch_add(1, SeqCst) == 0, "two at once");
                cancellation.cancelled().await;
                tokio::time::sleep(ms(200)).await;
                running.fetch_sub(1, SeqCst);
                // Too late: the attempt has timed out.
                Ok(())
            }
        },
    );
    let report = TestWorker::start(scene.broker.url(), consumer)
        .await
        .unwrap()
        .send("job")
        .await
        .unwrap();
    assert_eq!(
        (report.errors, running.load(SeqCst)),
        (vec!["timed out after 50ms".to_owned(); 2], 0)
    );
}

#[tokio::test]
async fn the_brokers_consumer_timeout_is_lifted_where_it_can_be_and_otherwise_fails_the_attempt() {
    let broker = Broker::builder()
        .config("consumer_timeout = 1500")
        .start()
        .await
        .unwrap();
    let scene = Scene::on(broker).await;
    let run = |queue: Queue, lifted: bool| {
        let scene = &scene;
        async move {
            let consumer = Calls::default().consumer(
                queue.clone(),
                policy("20ms").timeout(Duration::from_secs(7200)),
                |_| async {
                    tokio::time::sleep(ms(4000)).await;
                    Ok(())
                },
            );
            let worker = TestWorker::start(scene.broker.url(), consumer)
                .await
                .unwrap();
            let warnings = dlx_retry_tests::logs::containing(&[
                queue.name(),
                "needs a longer consumer timeout",
            ]);
            assert_eq!(warnings.len(), usize::from(!lifted));
            let report = worker.send("long job").await.unwrap();
            if lifted {
                assert_eq!((report.outcome, report.attempts), (Outcome::Handled, 1));
            } else {
                assert_eq!(report.outcome, Outcome::Parked(Reason::Exhausted));
                assert_eq!(report.errors, ["timed out after 1s200ms"; 2]);
            }
        }
    };
    let [quorum, classic] = both_paths(&scene);
    tokio::join!(
        run(quorum, scene.broker_is_at_least([3, 12, 0])),
        run(classic, false)
    );
}
