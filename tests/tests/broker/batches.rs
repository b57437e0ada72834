//! Many messages in one call.

use std::sync::Mutex;

use tower::layer::layer_fn;
use tower::{ServiceExt, service_fn};

use crate::prelude::*;

/// A call's bodies with their attempts, and whether it succeeded.
type Call = (Vec<(String, u32)>, bool);

#[derive(Clone, Default)]
struct Sink(Arc<Mutex<Vec<Call>>>);

impl Sink {
    /// A call fails whole if `fails` gives an error for one of its bodies.
    fn consumer(
        &self,
        queue: impl Into<Queue>,
        policy: Policy,
        fails: impl Fn(&str) -> Option<Failure> + Send + Sync + 'static,
    ) -> Consumer {
        let calls = self.0.clone();
        Consumer::new(queue, policy, move |batch: Batch<Message>| {
            let items = Vec::from_iter(batch.iter().map(|it| (body(it), it.attempt().number())));
            let failure = items.iter().find_map(|(body, _)| fails(body));
            calls.lock().unwrap().push((items, failure.is_none()));
            std::future::ready(failure.map_or(Ok(()), Err))
        })
    }

    fn sizes(&self) -> Vec<usize> {
        self.0
            .lock()
            .unwrap()
            .iter()
            .map(|(items, _)| items.len())
            .collect()
    }

    fn stored(&self) -> Vec<(String, u32)> {
        let calls = self.0.lock().unwrap();
        let succeeded = calls.iter().filter(|(_, succeeded)| *succeeded);
        succeeded.flat_map(|(items, _)| items.clone()).collect()
    }

    async fn store(&self, count: usize) {
        until_true(&format!("{count} items"), || self.stored().len() >= count).await;
    }
}

/// Only a full batch starts by itself within a test.
fn only_when_full(policy: Policy, size: usize) -> Policy {
    policy.batch(size).linger(Duration::from_secs(300))
}

#[apply(on_both_hosts)]
async fn one_bad_item_among_100_costs_15_calls_and_its_neighbours_nothing(host: Host) {
    let (scene, sink) = (Scene::new().await, Sink::default());
    let fails = |body: &str| (body == "row 57").then(|| Failure::permanent("a bad row"));
    let consumer = sink.consumer(&scene.queue, only_when_full(quick(), 100), fails);
    let running = scene.start_in(host, consumer).await;
    scene.publish_many("row", 100).await;

    let parked = scene.parked().await;
    assert_eq!(
        (&parked.data[..], note(&parked, "attempts").as_str()),
        (&b"row 57"[..], "1")
    );
    sink.store(99).await;
    scene.finish(running).await;
    assert!(
        sink.sizes()[0] == 100 && sink.sizes().len() <= 15,
        "{:?}",
        sink.sizes()
    );
    assert_eq!(Vec::from_iter(sink.stored().iter().map(|it| it.1)), [1; 99]);
}

#[apply(on_both_hosts)]
async fn an_outage_costs_20_calls_a_batch_and_the_last_attempt_is_alone(host: Host) {
    let (scene, sink) = (Scene::new().await, Sink::default());
    let policy = only_when_full(policy("200ms"), 100);
    let consumer = sink.consumer(&scene.queue, policy, |_| Some(Failure::retry("down")));
    let running = scene.start_in(host, consumer).await;
    let bodies = scene.publish_many("row", 100).await;
    scene.reach_depth(&scene.name("parked"), 100).await;
    running.stop().await;

    let calls = sink.0.lock().unwrap();
    assert_eq!(
        calls.iter().filter(|(items, _)| items[0].1 == 1).count(),
        20
    );
    for body in bodies {
        let alone = vec![(body, 2)];
        assert!(calls.iter().any(|(items, _)| *items == alone), "{alone:?}");
    }
}

#[apply(on_both_hosts)]
async fn no_item_is_dropped_or_parked_for_an_error_that_it_shared(host: Host) {
    let (scene, sink) = (Scene::new().await, Sink::default());
    // So many are bad that the search gives up before it has called the good one alone.
    let fails = |body: &str| (body != "row 61").then(|| Failure::discard("spam"));
    let consumer = sink.consumer(&scene.queue, only_when_full(quick(), 100), fails);
    let running = scene.start_in(host, consumer).await;
    scene.publish_many("row", 100).await;
    sink.store(1).await;
    until_true("99 discards", || scene.logs("discarded").len() == 99).await;
    scene.finish(running).await;
    assert_eq!(sink.stored(), [("row 61".into(), 1)]);
}

#[apply(on_both_hosts)]
async fn items_that_do_not_decode_or_are_named_fail_in_one_call(host: Host) {
    let (scene, calls) = (Scene::new().await, Arc::new(Mutex::new(Vec::new())));
    let seen = calls.clone();
    let handler = move |numbers: Batch<Json<i32>>| {
        seen.lock()
            .unwrap()
            .push(Vec::from_iter(numbers.iter().map(|it| it.0)));
        if let Some(index) = numbers.iter().position(|it| it.is_negative()) {
            numbers.fail(index, Failure::permanent("negative"));
        }
        async { anyhow::Ok(()) }
    };
    let consumer = Consumer::new(&scene.queue, only_when_full(quick(), 4), handler);
    let running = scene.start_in(host, consumer).await;
    for body in ["x", "1", "-2", "3"] {
        scene.publish(body).await;
    }
    let parked = [scene.parked().await, scene.parked().await];
    let parked = parked.map(|it| (note(&it, "reason"), String::from_utf8(it.data).unwrap()));
    let wanted = [("permanent", "-2"), ("undecodable", "x")];
    assert_eq!(
        sorted(parked.into()),
        wanted.map(|(a, b)| (a.into(), b.into()))
    );
    scene.finish(running).await;
    assert_eq!(*calls.lock().unwrap(), [[1, -2, 3]]);
}

#[apply(on_both_hosts)]
async fn a_shutdown_flushes(host: Host) {
    let (scene, sink) = (Scene::new().await, Sink::default());
    let arrived = Arc::new(AtomicUsize::new(0));
    let counted = arrived.clone();
    let consumer = sink.consumer(&scene.queue, only_when_full(quick(), 100), |_| None);
    // Each has a key of its own, and the function shows that it has arrived.
    let consumer = consumer.ordered_by(move |message| {
        counted.fetch_add(1, SeqCst);
        body(message)
    });
    let running = scene.start_in(host, consumer).await;
    scene.publish_many("row", 7).await;
    until_true("the deliveries", || arrived.load(SeqCst) == 7).await;
    scene.finish(running).await;
    assert_eq!(sink.sizes(), [7]);
}

#[apply(on_both_hosts)]
async fn after_two_kills_the_suspects_are_still_one_batch(host: Host) {
    let (scene, sink) = (Scene::new().await, Sink::default());
    let consumer = || sink.consumer(&scene.queue, only_when_full(quick(), 100), |_| None);
    scene.start(consumer()).await.stop().await;
    scene.publish_many("row", 100).await;
    for _ in 0..2 {
        scene.interrupt(&scene.queue, 100).await;
        scene.reach_depth(&scene.queue, 100).await;
    }
    let running = scene.start_in(host, consumer()).await;
    sink.store(100).await;
    scene.finish(running).await;
    assert_eq!(scene.logs("interrupted twice").len(), 100);
    // The first look may come while some are still being moved.
    assert!(sink.sizes().len() <= 3, "{:?}", sink.sizes());
}

/// Closing a channel drops the acks beyond 32 that are in flight to a quorum queue.
#[apply(on_both_hosts)]
async fn a_batch_of_suspects_that_ends_in_a_shutdown_is_not_run_again(host: Host) {
    end_a_batch_in_a_shutdown(host, "suspects").await;
}

#[apply(on_both_hosts)]
async fn nor_is_one_from_the_ordered_queue(host: Host) {
    end_a_batch_in_a_shutdown(host, "wait.ordered").await;
}

async fn end_a_batch_in_a_shutdown(host: Host, side_queue: &str) {
    let is_ordered = side_queue == "wait.ordered";
    let (scene, began) = (Scene::new().await, Arc::new(Semaphore::new(0)));
    let consumer = || {
        let began = began.clone();
        let handler = move |rows: Batch<Bytes>, shutdown: Cancellation| {
            began.add_permits(rows.len());
            async move {
                shutdown.cancelled().await;
                anyhow::Ok(())
            }
        };
        let consumer = Consumer::new(&scene.queue, only_when_full(quick(), 100), handler);
        match is_ordered {
            true => consumer.ordered_by(|it| it.body().clone()),
            false => consumer,
        }
    };
    scene.start(consumer()).await.stop().await;
    let (moves, side_queue) = (scene.name("move"), scene.name(side_queue));
    if is_ordered {
        // Behind one that stays unacked, each needs an ack of its own.
        let due = with_headers([("dlx-retry-due", text("2999-01-01T00:00:00Z"))]);
        scene.publish_to(&moves, &side_queue, b"later", due).await;
    }
    for row in 0..100 {
        (scene.publish_to(&moves, &side_queue, &[row], Default::default())).await;
    }
    let running = scene.start_in(host, consumer()).await;
    let _ = within("the batch", began.acquire_many(100)).await;
    running.stop().await;
    let is_let_go =
        || async { (scene.inspect(&side_queue).await).filter(|it| it.consumer_count() == 0) };
    assert_eq!(
        until("the last ack", is_let_go).await.message_count(),
        u32::from(is_ordered)
    );
}

#[tokio::test]
async fn a_layer_that_skips_the_handler_stops_the_consumer_and_acks_nothing() {
    let (scene, sink) = (Scene::new().await, Sink::default());
    let consumer = || sink.consumer(&scene.queue, only_when_full(quick(), 10), |_| None);
    scene.start(consumer()).await.stop().await;
    scene.publish_many("row", 10).await;
    let skip = layer_fn(|_| {
        service_fn(async |message: Message| {
            ensure!(message.body().is_empty(), "it was given an item");
            Ok(())
        })
    });
    let error = refusal(scene.worker().consume(consumer().layer(skip))).await;
    assert!(
        error.to_string().contains("a batch that nothing has read"),
        "{error}"
    );
    scene.reach_depth(&scene.queue, 10).await;
}

#[tokio::test]
async fn a_layer_that_reads_the_batch_afterwards_erases_no_failure() {
    let scene = Scene::new().await;
    let handler = async |numbers: Batch<(Message, Json<i32>)>| {
        numbers.fail(0, Failure::permanent(body(&numbers[0].0)));
        anyhow::Ok(())
    };
    let audit = layer_fn(|inner: HandlerService| {
        service_fn(move |message: Message| {
            let called = inner.clone().oneshot(message.clone());
            async move {
                called.await.and(
                    message
                        .extract::<Batch<Message>>()
                        .map(drop)
                        .map_err(Into::into),
                )
            }
        })
    });
    let consumer = Consumer::new(&scene.queue, only_when_full(quick(), 3), handler);
    let running = scene.start(consumer.layer(audit)).await;
    for body in ["x", "1", "2"] {
        scene.publish(body).await;
    }
    let parked = vec![scene.parked().await.data, scene.parked().await.data];
    assert_eq!(sorted(parked), [b"1", b"x"]);
    scene.finish(running).await;
}

#[apply(on_both_hosts)]
async fn items_that_fail_because_an_items_cancellation_fired_cost_no_attempt(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let noted = calls.clone();
    let handler = move |batch: Batch<(Message, Cancellation)>| {
        noted.note(&batch[0].0);
        async move {
            batch[2].1.cancelled().await;
            (1..batch.len()).for_each(|index| batch.fail(index, "stopped early"));
            anyhow::Ok(())
        }
    };
    let consumer = Consumer::new(&scene.queue, only_when_full(quick().retries(0), 5), handler);
    let running = scene.start_in(host, consumer).await;
    scene.publish_many("row", 5).await;
    calls.reach(1).await;
    running.stop().await;
    scene.reach_depth(&scene.queue, 4).await;
    assert_eq!(scene.depth(&scene.name("parked")).await, 0);
}

#[tokio::test]
async fn scattered_failures_that_are_named_cause_no_pause() {
    let scene = Scene::new().await;
    let handler = async |rows: Batch<String>| {
        let bad = (0..rows.len()).filter(|index| rows[*index].ends_with('0'));
        bad.for_each(|index| rows.fail(index, "declined"));
        anyhow::Ok(())
    };
    let consumer = Consumer::new(&scene.queue, only_when_full(policy("1h"), 100), handler);
    let running = scene.start(consumer.pause_on_outage(5)).await;
    scene.publish_many("row", 300).await;
    scene.reach_depth(&scene.name("retry.1.1h"), 30).await;
    scene.finish(running).await;
    assert_eq!(scene.logs("paused"), [""; 0]);
}
