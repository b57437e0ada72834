//! Order by key. A body is its key, a space and a number.

use std::collections::BTreeMap;
use std::sync::Mutex;

use metrics_exporter_prometheus::PrometheusBuilder;

use crate::prelude::*;

fn key(message: &Message) -> String {
    body(message).split(' ').next().unwrap().into()
}

/// The bodies that have succeeded, in that order.
#[derive(Clone, Default)]
struct Applied(Arc<Mutex<Vec<String>>>, Calls);

impl Applied {
    fn consumer(
        &self,
        queue: impl Into<Queue>,
        policy: Policy,
        fails: impl Fn(&str, u32) -> bool + Send + Sync + 'static,
    ) -> Consumer {
        let applied = self.0.clone();
        let handler = move |message: Message| {
            let (applied, body) = (applied.clone(), body(&message));
            let fails = fails(&body, message.attempt().number());
            async move {
                tokio::time::sleep(ms(fastrand::u64(..3))).await;
                ensure!(!fails, "declined");
                applied.lock().unwrap().push(body);
                Ok(())
            }
        };
        self.1.consumer(queue, policy, handler).ordered_by(key)
    }

    fn all(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }

    async fn reach(&self, count: usize) {
        until_true(&format!("{count} successes"), || self.all().len() >= count).await;
    }
}

fn by_key(bodies: &[String]) -> BTreeMap<&str, Vec<&str>> {
    let mut keys = BTreeMap::<_, Vec<_>>::new();
    for (key, number) in bodies.iter().filter_map(|body| body.split_once(' ')) {
        keys.entry(key).or_default().push(number);
    }
    keys
}

async fn publish_orders(scene: &Scene, orders: usize) -> Vec<String> {
    let mut bodies = Vec::new();
    for order in 0..orders {
        bodies.extend(scene.publish_many(&order.to_string(), 3).await);
    }
    bodies
}

async fn has_status(running: &Running, status: Status) {
    let has_it = || running.health.consumers()[0].1 == status;
    until_true(&format!("{status:?}"), has_it).await;
}

#[apply(on_both_hosts_with_threads)]
async fn two_hundred_orders_take_effect_in_order_though_some_fail(host: Host) {
    for kind in ["ours", "quorum", "classic"] {
        let (scene, applied) = (Scene::new().await, Applied::default());
        let queue = match kind {
            "ours" => Queue::new(&scene.queue),
            kind => scene.adopted(kind, []).await,
        };
        let fails = |body: &str, attempt| body.ends_with("0 0") && attempt < 3;
        let running = scene
            .start_in(host, applied.consumer(queue, quick(), fails))
            .await;
        let sent = publish_orders(&scene, 200).await;
        applied.reach(600).await;
        scene.finish(running).await;
        assert_eq!(by_key(&applied.all()), by_key(&sent), "{kind}");
        assert_eq!(applied.1.count(), 640);
        assert_eq!(scene.depth(&scene.name("wait.ordered")).await, 0);
    }
}

#[apply(on_both_hosts)]
async fn a_retry_holds_back_only_its_key_and_keeps_its_count_and_delay_through_a_deploy(
    host: Host,
) {
    let (scene, applied) = (Scene::new().await, Applied::default());
    let recorder = PrometheusBuilder::new().build_recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let consumer = || applied.consumer(&scene.queue, policy("6s,10ms"), |body, _| body == "a 0");
    let running = scene.start_in(host, consumer().prefetch(16)).await;
    // Far more than the prefetch wait behind it.
    let mut sent = scene.publish_many("a", 100).await;
    sent.extend(scene.publish_many("b", 5).await);
    applied.reach(5).await;
    assert_eq!(applied.all(), sent[100..]);
    for gauge in ["held_keys{queue=\"q\"} 1", "held_messages{queue=\"q\"} 100"] {
        let page = || recorder.handle().render().replace(&scene.queue, "q");
        until_true(gauge, || page().lines().any(|it| it.ends_with(gauge))).await;
    }
    assert_eq!(scene.logs("a key is held back").len(), 1);

    running.stop().await;
    let running = scene.start_in(host, consumer()).await;
    let parked = scene.parked().await;
    assert_eq!(
        (&parked.data[..], note(&parked, "attempts").as_str()),
        (&b"a 0"[..], "3")
    );
    applied.reach(104).await;
    scene.finish(running).await;
    assert_eq!(applied.all()[5..], sent[1..100]);
    assert_eq!(applied.1.of("a 0").attempts(), [1, 2, 3]);
    assert_waited(applied.1.of("a 0").gaps()[0], ms(6000));
}

#[apply(on_both_hosts_with_threads)]
async fn deploys_under_load_keep_the_order(host: Host) {
    let (scene, applied) = (Scene::new().await, Applied::default());
    let consumer = || {
        applied
            .consumer(&scene.queue, quick(), |_, _| false)
            .prefetch(64)
    };
    scene.start(consumer()).await.stop().await;
    let mut sent = Vec::new();
    for key in 0..300 {
        sent.extend(scene.publish_many(&key.to_string(), 10).await);
    }
    for _ in 0..8 {
        let (before, running) = (applied.all().len(), scene.start_in(host, consumer()).await);
        applied.reach((before + 150).min(sent.len())).await;
        running.stop().await;
    }
    let running = scene.start_in(host, consumer()).await;
    applied.reach(sent.len()).await;
    scene.finish(running).await;
    assert_eq!(by_key(&applied.all()), by_key(&sent));
}

#[tokio::test(flavor = "multi_thread")]
async fn workers_that_come_and_go_take_turns_and_repeat_nothing() {
    for kind in ["quorum", "classic"] {
        let (scene, applied) = (Scene::new().await, Applied::default());
        let queue = scene.adopted(kind, []).await;
        let fails = |body: &str, attempt| body.ends_with('7') && attempt == 1;
        let consumer = || {
            applied
                .consumer(queue.clone(), quick(), fails)
                .concurrency(2)
        };
        let mut sent = Vec::new();
        for key in 0..15 {
            sent.extend(scene.publish_many(&key.to_string(), 100).await);
        }
        let mut active = scene.start(consumer()).await;
        for round in 1..=4 {
            has_status(&active, Status::Consuming).await;
            let standby = scene.start(consumer()).await;
            assert_eq!(standby.health.consumers()[0].1, Status::Standby);
            applied.reach(round * 200).await;
            std::mem::replace(&mut active, standby).stop().await;
        }
        applied.reach(1500).await;
        scene.finish(active).await;
        assert_eq!(by_key(&applied.all()), by_key(&sent), "{kind}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn workers_that_stop_as_they_subscribe_lose_nothing_to_a_delivery_limit() {
    let (scene, applied) = (Scene::new().await, Applied::default());
    let queue = scene
        .adopted("quorum", [("x-delivery-limit", 1.into())])
        .await;
    let consumer = || applied.consumer(queue.clone(), quick(), |_, _| false);
    let sent = scene.publish_many("a", 1000).await;
    for round in 0..10 {
        let has_left =
            || async { (scene.inspect(&scene.queue).await?.consumer_count() == 0).then_some(()) };
        until("the last worker to leave", has_left).await;
        let running = Running::spawn(scene.worker().consume(consumer()));
        // In turn: as it subscribes, and once it has moved some of what the last one left.
        within("the moment to stop", async {
            while scene.inspect(&scene.queue).await.unwrap().consumer_count() == 0 {}
        })
        .await;
        if round % 2 == 1 {
            tokio::time::sleep(ms(round * 4)).await;
        }
        running.stop().await;
    }
    let running = scene.start(consumer()).await;
    applied.reach(sent.len()).await;
    scene.finish(running).await;
    assert_eq!(applied.all(), sent);
}

#[tokio::test]
async fn in_an_alarm_a_new_worker_takes_nothing_that_a_delivery_limit_could_delete() {
    let mut scene = Scene::on(Broker::start().await.unwrap()).await;
    let mut queues = Vec::new();
    for kind in ["quorum", "classic", "ours", "our classic"] {
        scene.queue = kind.into();
        queues.push(match kind {
            "quorum" => scene.adopted(kind, [("x-delivery-limit", 1.into())]).await,
            "classic" => scene.adopted(kind, []).await,
            "ours" => Queue::new(kind),
            _ => Queue::new(kind).classic(),
        });
        let consumer = Calls::default().failing(queues[queues.len() - 1].clone(), quick());
        scene.start(consumer).await.stop().await;
        scene.publish_many("a", 100).await;
    }
    let raise = ["set_vm_memory_high_watermark", "0"];
    scene.broker.ctl(&raise).await.unwrap();

    // The others delete nothing, and emptying them may be what ends the alarm.
    for queue in queues.split_off(1) {
        let applied = Applied::default();
        let running = scene.start(applied.consumer(queue, quick(), |_, _| false));
        tokio::join!(running, applied.reach(100)).0.stop().await;
    }

    let applied = Applied::default();
    let start = async || {
        let fails = |body: &str, attempt| body == "a 0" && attempt == 1;
        let consumer = applied.consumer(queues[0].clone(), quick(), fails);
        let running = Running::spawn(scene.worker().consume(consumer));
        until_true("a stall", || !running.health.stalls().is_empty()).await;
        has_status(&running, Status::Stalled(ErrorKind::Blocked)).await;
        running
    };
    for _ in 0..3 {
        start().await.stop().await;
    }
    let running = start().await;
    let cause = running.health.stalls()[0].to_string();
    assert!(cause.contains("delivery limit"), "{cause}");
    assert_eq!((scene.depth("quorum").await, applied.1.count()), (100, 0));

    let clear = ["set_vm_memory_high_watermark", "0.6"];
    scene.broker.ctl(&clear).await.unwrap();
    applied.reach(100).await;
    has_status(&running, Status::Consuming).await;
    running.stop().await;
    let sent = Vec::from_iter((0..100).map(|number| format!("a {number}")));
    assert_eq!(applied.all(), sent);
}

#[tokio::test]
async fn a_standby_outlives_a_deleted_queue_and_shows_a_lost_broker() {
    let (scene, applied) = (Scene::new().await, Applied::default());
    let consumer = || applied.consumer(&scene.queue, quick(), |_, _| false);
    let (active, proxy) = (
        scene.start(consumer()).await,
        Proxy::to(scene.broker.port()).await,
    );
    let standby = Running::ready(Worker::new(proxy.url()).consume(consumer())).await;
    proxy.refuse(true);
    proxy.cut();
    has_status(&standby, Status::Reconnecting).await;
    scene.delete_queue(&scene.name("wait.turn")).await;
    proxy.refuse(false);
    until_true("it is ready again", || standby.health.is_ready()).await;
    active.stop().await;
    scene.publish("a 0").await;
    applied.reach(1).await;
    scene.finish(standby).await;
}

#[tokio::test]
async fn it_stands_by_beside_a_consumer_that_keeps_no_order() {
    let (scene, applied, plain) = (Scene::new().await, Applied::default(), Calls::default());
    let old = scene.start(plain.failing(&scene.queue, quick())).await;
    let new = scene
        .start(applied.consumer(&scene.queue, quick(), |_, _| false))
        .await;
    scene.publish_many("good", 20).await;
    plain.reach(20).await;
    assert_eq!(
        (new.health.consumers()[0].1, applied.1.count()),
        (Status::Standby, 0)
    );
    old.stop().await;
    scene.publish("a 0").await;
    applied.reach(1).await;
    scene.finish(new).await;
}

#[apply(on_both_hosts)]
async fn what_waits_comes_back_once_the_order_is_taken_off(host: Host) {
    for adopts in [false, true] {
        let (scene, applied, plain) = (Scene::new().await, Applied::default(), Calls::default());
        let queue = match adopts {
            true => scene.adopted("quorum", []).await,
            false => Queue::new(&scene.queue),
        };
        let consumer = applied.consumer(queue.clone(), policy("1h"), |_, _| true);
        let old = scene.start(consumer.prefetch(1)).await;
        let sent = scene.publish_many("good", 80).await;
        scene.publish("other 0").await;
        applied.1.reach(2).await;
        old.stop().await;

        let new = scene
            .start_in(host, plain.failing(queue, policy("1h,1h")))
            .await;
        plain.reach(81).await;
        scene.finish(new).await;
        assert_eq!(sorted(plain.bodies())[..80], sorted(sent));
        assert_eq!(plain.of("good 0").attempts(), [2]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_ordered_queue_stalls_and_the_next_worker_takes_all_of_it() {
    let (scene, applied) = (Scene::new().await, Applied::default());
    let is_down = Arc::new(AtomicBool::new(true));
    let consumer = || {
        let (is_down, policy) = (is_down.clone(), policy("8s").retries(1000));
        let fails = move |body: &str, _| body.ends_with(" 0") && is_down.load(SeqCst);
        applied
            .consumer(&scene.queue, policy, fails)
            .concurrency(200)
    };
    let running = scene.start(consumer()).await;
    let mut sent = Vec::new();
    for key in 0..110 {
        sent.extend(scene.publish_many(&key.to_string(), 100).await);
    }
    has_status(&running, Status::Stalled(ErrorKind::Refused)).await;
    running.stop().await;
    let stored = || async {
        Some(scene.depth(&scene.name("wait.ordered")).await).filter(|it| *it >= 10_000)
    };
    assert!(until("the queue to have them back", stored).await < 10_500);

    is_down.store(false, SeqCst);
    let running = scene.start(consumer()).await;
    applied.reach(11_000).await;
    scene.finish(running).await;
    assert_eq!(by_key(&applied.all()), by_key(&sent));
}

#[tokio::test]
async fn a_message_that_an_interrupted_move_has_doubled_runs_once() {
    let (scene, applied) = (Scene::new().await, Applied::default());
    let consumer = || applied.consumer(&scene.queue, quick(), |_, _| false);
    scene.start(consumer()).await.stop().await;
    // The last two only look alike.
    for (body, place, attempts) in [
        ("a 0", 5, 2),
        ("a 1", 6, 0),
        ("a 0", 5, 1),
        ("a 1", 6, 0),
        ("a 2", 7, 0),
        ("a 2", 8, 0),
    ] {
        let headers = [
            ("dlx-retry-place", place.into()),
            ("dlx-retry-attempts", attempts.into()),
        ];
        let (exchange, ordered) = (scene.name("move"), scene.name("wait.ordered"));
        (scene.publish_to(&exchange, &ordered, body.as_bytes(), with_headers(headers))).await;
    }
    let running = scene.start(consumer()).await;
    applied.reach(4).await;
    scene.finish(running).await;
    assert_eq!(applied.all(), ["a 0", "a 1", "a 2", "a 2"]);
    assert_eq!(applied.1.attempts(), [3, 1, 1, 1]);
    assert_eq!(scene.depth(&scene.name("wait.ordered")).await, 0);
}

#[tokio::test]
async fn what_a_policy_takes_out_of_the_ordered_queue_is_parked_whole() {
    let (scene, applied) = (Scene::new().await, Applied::default());
    let consumer = applied.consumer(&scene.queue, policy("1h"), |_, _| true);
    let running = scene.start(consumer).await;
    let ordered = scene.name("wait.ordered");
    scene
        .set_policy(&ordered, json!({"message-ttl": 1000}))
        .await;
    scene.publish("a 0").await;
    applied.1.reach(1).await;
    running.stop().await;

    scene.reach_depth(&scene.name("parked"), 1).await;
    let parked = scene.parked().await;
    assert_eq!(
        (&parked.data[..], note(&parked, "attempts").as_str()),
        (&b"a 0"[..], "1")
    );
}

#[tokio::test]
async fn an_auto_delete_queue_is_refused_and_left_as_it_was() {
    let scene = Scene::new().await;
    let options = lapin::options::QueueDeclareOptions {
        durable: true,
        auto_delete: true,
        ..Default::default()
    };
    let declared =
        (scene.channel).queue_declare(scene.queue.as_str().into(), options, Default::default());
    declared.await.unwrap();
    scene.publish("a 0").await;
    let consumer =
        Applied::default().consumer(Queue::existing(&scene.queue), quick(), |_, _| false);
    let error = refusal(scene.worker().consume(consumer)).await;
    assert!(
        error.to_string().contains("declare it without auto-delete"),
        "{error}"
    );
    assert_eq!(scene.depth(&scene.queue).await, 1);
}

#[apply(on_both_hosts)]
async fn a_shutdown_gives_nothing_back_to_someone_elses_length_limit(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let queue = scene.adopted("classic", [("x-max-length", 3.into())]).await;
    let slow = calls.consumer(queue.clone(), quick(), |message| async move {
        message.extract::<Cancellation>()?.cancelled().await;
        Ok(())
    });
    let running = scene.start_in(host, slow.ordered_by(|_| ())).await;
    let bodies = Vec::from_iter((0..20).map(|number| format!("good {number}")));
    for body in &bodies {
        scene.publish(body).await;
        scene.reach_depth(&scene.queue, 0).await;
    }
    calls.reach(1).await;
    running.stop().await;

    let consumer = calls.failing(queue, quick()).ordered_by(|_| ());
    let running = scene.start_in(host, consumer).await;
    until_true("the last message", || {
        calls.bodies().last() == bodies.last()
    })
    .await;
    scene.finish(running).await;
    assert_eq!(calls.bodies(), bodies);
}
