//! Our timeout, and the broker's.

use futures_util::StreamExt;
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::prelude::*;

#[apply(on_both_hosts)]
async fn a_handler_that_never_returns_is_a_failed_attempt(host: Host) {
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
    let worker = scene.start_in(host, consumer.concurrency(1)).await;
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
            // RabbitMQ 4.3 has no consumer timeout on classic queues.
            if lifted || scene.broker_is_at_least([4, 3, 0]) {
                assert_eq!((report.outcome, report.attempts), (Outcome::Handled, 1));
            } else {
                assert_eq!(report.outcome, Outcome::Parked(Reason::Exhausted));
                // The run that the broker took back is stopped too, and isn't counted.
                assert_eq!(report.errors, ["timed out after 1s200ms"; 3]);
                let parked = scene.take(&parking_lot(&queue)).await;
                assert_eq!(note(&parked, "attempts"), "2");
            }
        }
    };
    let [quorum, classic] = both_paths(&scene);
    tokio::join!(
        run(quorum, scene.broker_is_at_least([3, 12, 0])),
        run(classic, false)
    );
}

/// Before 3.12 the timeout is one setting for the whole broker, which the test above covers.
#[tokio::test]
async fn attempts_that_outlast_a_consumer_timeout_policy_count_and_end() {
    let shared = Scene::new().await;
    if !shared.broker_is_at_least([3, 12, 0]) {
        let definition = r#"{"consumer-timeout": 1500}"#;
        let refused = ["set_policy", &shared.queue, "^$", definition];
        assert!(shared.broker.ctl(&refused).await.is_err());
        return;
    }
    let run = async |host: Host, job: Duration, adopted: bool| {
        let (scene, calls) = (Scene::new().await, Calls::default());
        let queue = match adopted {
            true => scene.adopted("quorum", []).await,
            false => Queue::new(&scene.queue),
        };
        let timeout = json!({ "consumer-timeout": 1500 });
        scene.set_policy(&scene.queue, timeout).await;
        let handler = move |message: Message| async move {
            if body(&message).starts_with("slow") {
                tokio::time::sleep(job).await;
            }
            Ok(())
        };
        let running = host
            .run(
                scene.broker.url(),
                queue,
                policy("20ms"),
                4,
                &calls,
                handler,
            )
            .await;
        let slow = scene.publish_many("slow", 4).await;
        let good = scene.publish_many("good", 50).await;

        let mut parked = std::collections::BTreeSet::new();
        while parked.len() < slow.len() {
            // RabbitMQ 4.3.5 sometimes forgets to set its timer, until the queue next has traffic.
            let traffic = async {
                loop {
                    tokio::time::sleep(ms(250)).await;
                    scene.publish("tick").await;
                }
            };
            let message = tokio::select! {
                message = scene.parked() => message,
                never = traffic => never,
            };
            let why = ["reason", "kind", "attempts"].map(|name| note(&message, name));
            assert_eq!(why, ["exhausted", "timeout", "2"]);
            // A copy that is still on its way when the broker's timeout fires doubles the message.
            parked.insert(String::from_utf8(message.data).unwrap());
        }
        assert_eq!(Vec::from_iter(parked), slow);
        until_true("every good message", || {
            good.iter().all(|body| calls.of(body).count() > 0)
        })
        .await;
        assert_eq!(scene.logs("no queue").len(), 0);
        running.stop().await;
    };
    let hang = Duration::from_secs(3600);
    // Before 4.3 the broker names its timeout to the channel's owner alone, who is not the layer.
    let second = match shared.broker_is_at_least([4, 3, 0]) {
        true => Host::Layer,
        false => Host::Worker,
    };
    tokio::join!(
        run(Host::Worker, hang, true),
        run(
            Host::Worker,
            ms(4000),
            !shared.broker_is_at_least([4, 3, 0])
        ),
        run(second, hang, true),
    );
}

/// Each job fits in the broker's timeout, but a whole prefetch of them doesn't.
#[tokio::test]
async fn a_loop_that_prefetches_past_the_consumer_timeout_has_no_good_job_cut_short() {
    let (scene, finished) = (Scene::new().await, Calls::default());
    let queue = scene.adopted("quorum", []).await;
    // Before 3.12 no policy sets one, and nothing is taken back.
    if scene.broker_is_at_least([3, 12, 0]) {
        let timeout = json!({ "consumer-timeout": 3000 });
        scene.set_policy(&scene.queue, timeout).await;
    }
    let jobs = scene.publish_many("job", 24).await;
    let layer = DeadLetterLayer::declare(scene.broker.url(), queue, policy("20ms"));
    let noted = finished.clone();
    let mut service = layer.await.unwrap().layer(service_fn(move |message| {
        let noted = noted.clone();
        async move {
            tokio::time::sleep(ms(500)).await;
            noted.note(&message);
            anyhow::Ok(())
        }
    }));
    let connection = lapin::Connection::connect(scene.broker.url(), Default::default());
    let connection = connection.await.unwrap();
    let one_at_a_time = async {
        let mut channel = connection.create_channel().await.unwrap();
        loop {
            // RabbitMQ 4.3 cancels the consumer, and older versions close the channel.
            if !channel.status().connected() {
                channel = connection.create_channel().await.unwrap();
            }
            channel.basic_qos(8, Default::default()).await.unwrap();
            let (name, (options, arguments)) = (scene.queue.as_str().into(), Default::default());
            let subscribed = channel.basic_consume(name, "".into(), options, arguments);
            let mut deliveries = subscribed.await.unwrap();
            while let Some(Ok(delivery)) = deliveries.next().await {
                service.ready().await.unwrap().call(delivery).await.unwrap();
            }
        }
    };
    let all_finished = || jobs.iter().all(|job| finished.of(job).count() > 0);
    tokio::select! {
        () = until_true("every job to finish", all_finished) => {}
        never = one_at_a_time => never,
    }
    assert_eq!(scene.logs("attempt failed"), [""; 0]);
    assert_eq!(scene.depth(&scene.name("parked")).await, 0);
}

struct PanicsWhenDropped;

impl Drop for PanicsWhenDropped {
    fn drop(&mut self) {
        panic!("in a destructor");
    }
}

#[tokio::test]
async fn a_destructor_that_panics_at_the_timeout_fails_the_attempt() {
    for host in Host::BOTH {
        let (scene, calls) = (Scene::new().await, Calls::default());
        let handler = |message: Message| async move {
            if message.body() == "hang" {
                let _guard = PanicsWhenDropped;
                std::future::pending::<()>().await;
            }
            Ok(())
        };
        let (queue, policy) = (Queue::new(&scene.queue), quick().timeout(ms(50)));
        let running = host
            .run(scene.broker.url(), queue, policy, 1, &calls, handler)
            .await;
        scene.publish("hang").await;
        scene.publish("good").await;
        assert_eq!(
            note(&scene.parked().await, "error"),
            "panicked: in a destructor"
        );
        running.stop().await;
        assert_eq!((calls.of("hang").count(), calls.of("good").count()), (4, 1));
    }
}

#[tokio::test]
async fn a_hook_whose_destructor_panics_at_shutdown_leaves_one_parked_copy() {
    let (scene, hooked) = (Scene::new().await, Calls::default());
    let noted = hooked.clone();
    let consumer = Calls::default()
        .failing(&scene.queue, quick().retries(0))
        .on_parked(move |message, _| {
            noted.note(&message);
            async {
                let _guard = PanicsWhenDropped;
                std::future::pending::<anyhow::Result<()>>().await
            }
        });
    let worker = Running::ready(scene.worker().shutdown_grace(ms(20)).consume(consumer)).await;
    scene.publish("bad").await;
    hooked.reach(1).await;
    worker.stop().await;
    let depths = [
        scene.depth(&scene.queue).await,
        scene.depth(&scene.name("parked")).await,
    ];
    assert_eq!(depths, [0, 1]);
}
