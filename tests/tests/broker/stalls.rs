//! Limits that keep the broker from taking our copies. Good messages flow, or health says why not.

use crate::prelude::*;

/// A vhost of the test's own, since limits are set for a whole vhost.
struct Limited {
    admin: Scene,
    url: String,
    publisher: lapin::Channel,
}

impl Limited {
    async fn new() -> Self {
        let admin = Scene::new().await;
        let vhost = &admin.queue;
        admin
            .manage("PUT", &format!("vhosts/{vhost}"), json!({}))
            .await;
        let all = json!({ "configure": ".*", "write": ".*", "read": ".*" });
        admin
            .manage("PUT", &format!("permissions/{vhost}/guest"), all)
            .await;
        let url = format!(
            "amqp://guest:guest@127.0.0.1:{}/{vhost}",
            admin.broker.port()
        );
        let connection = lapin::Connection::connect(&url, Default::default()).await;
        let publisher = connection.unwrap().create_channel().await.unwrap();
        Self {
            admin,
            url,
            publisher,
        }
    }

    async fn limit(&self, name: &str, value: i32) {
        let path = format!("vhost-limits/{}/{name}", self.admin.queue);
        self.admin
            .manage("PUT", &path, json!({ "value": value }))
            .await;
    }

    async fn publish(&self, prefix: &str, count: usize) {
        for number in 0..count {
            let (queue, body) = (self.admin.queue.as_str(), format!("{prefix} {number}"));
            let (options, properties) = Default::default();
            let sent = (self.publisher).basic_publish(
                "".into(),
                queue.into(),
                options,
                body.as_bytes(),
                properties,
            );
            sent.await.unwrap();
        }
    }

    async fn start(&self, host: Host, delays: &str, calls: &Calls) -> Hosted {
        let (queue, policy) = (Queue::new(&self.admin.queue), policy(delays).retries(2));
        let handler = |message: Message| async move {
            match body(&message).starts_with("bad") && message.attempt().number() == 1 {
                true => Err(Failure::retry_after(ms(200), "later").into()),
                false => Ok(()),
            }
        };
        host.run(&self.url, queue, policy, 8, calls, handler).await
    }
}

async fn stall_of(health: &Health) -> Error {
    let cause = until("a stall", || async { health.stalls().pop() }).await;
    assert_eq!(health.consumers()[0].1, Status::Stalled(cause.kind()));
    assert!(health.is_live() && !health.is_ready());
    cause
}

#[tokio::test]
async fn at_the_queue_limit_a_chosen_delay_waits_in_a_longer_holding_queue() {
    for host in Host::BOTH {
        let (vhost, calls) = (Limited::new().await, Calls::default());
        let running = vhost.start(host, "20ms, 500ms", &calls).await;
        vhost.limit("max-queues", 1).await;
        vhost.publish("bad", 40).await;
        vhost.publish("good", 1).await;
        calls.reach(81).await;
        running.stop().await;
        for number in 0..40 {
            assert_waited(calls.of(&format!("bad {number}")).gaps()[0], ms(500));
        }
        assert_eq!(vhost.admin.logs("holding queue instead").len(), 1);
        // Each refusal is an error in lapin's log.
        assert!(vhost.admin.logs("Channel closed").len() < 8);
    }
}

#[tokio::test]
async fn with_no_holding_queue_that_is_long_enough_it_stalls_until_the_limit_is_lifted() {
    let run = async |host| {
        let (vhost, calls) = (Limited::new().await, Calls::default());
        let running = vhost.start(host, "20ms", &calls).await;
        vhost.limit("max-queues", 1).await;
        vhost.publish("bad", 12).await;
        vhost.publish("good", 1).await;
        let cause = stall_of(&running.health).await;
        assert!(cause.to_string().contains("queue limit"), "{cause}");
        assert_eq!(cause.queue(), Some(vhost.admin.queue.as_str()));

        vhost.limit("max-queues", -1).await;
        calls.reach(25).await;
        assert!(within("readiness", running.health.ready()).await);
        running.stop().await;
        assert_eq!(vhost.admin.logs("stalled: ").len(), 1);
    };
    Host::each(run).await;
}

#[tokio::test]
async fn at_the_connection_limit_copies_go_out_on_the_connection_that_is_open() {
    for host in Host::BOTH {
        let (vhost, calls) = (Limited::new().await, Calls::default());
        let running = vhost.start(host, "20ms", &calls).await;
        vhost.limit("max-connections", 0).await;
        vhost.publish("bad", 20).await;
        vhost.publish("good", 1).await;
        calls.reach(41).await;
        assert!(running.health.is_ready());
        running.stop().await;
    }
}

/// A quorum queue takes a message or two more than its limit.
async fn fill_the_parking_lot(scene: &Scene) {
    let (parked, plain) = (scene.name("parked"), BasicProperties::default);
    scene.set_policy(&parked, json!({ "max-length": 1 })).await;
    let full =
        || async { (!scene.try_publish_to("", &parked, b"old", plain()).await).then_some(()) };
    until("the parking lot to fill", full).await;
}

async fn refuse_for_good(message: Message) -> anyhow::Result<()> {
    match body(&message).starts_with("bad") {
        true => Err(Failure::permanent("declined").kind("bank").into()),
        false => Ok(()),
    }
}

#[tokio::test]
async fn messages_that_a_full_parking_lot_refuses_step_aside_and_are_parked_later_whole() {
    let run = async |host: Host| {
        let (scene, calls) = (Scene::new().await, Calls::default());
        let (url, queue) = (scene.broker.url(), Queue::new(&scene.queue));
        let running = host
            .run(url, queue, quick(), 8, &calls, refuse_for_good)
            .await;
        fill_the_parking_lot(&scene).await;
        let bad = scene.publish_many("bad", 40).await;
        scene.publish("good").await;
        calls.reach(41).await;
        assert!(within("readiness", running.health.ready()).await);

        // The test doesn't wait out their half minute.
        let waiting = scene.name("wait.33s");
        scene
            .set_policy(&scene.name("parked"), json!({ "max-length": 1000 }))
            .await;
        scene
            .set_policy(&waiting, json!({ "message-ttl": 100 }))
            .await;
        let mut parked = Vec::new();
        while parked.len() < 40 {
            let message = scene.parked().await;
            if message.data != b"old" {
                let why = ["reason", "error", "kind", "attempts"].map(|name| note(&message, name));
                assert_eq!(why, ["permanent", "declined", "bank", "1"]);
                parked.push(String::from_utf8(message.data).unwrap());
            }
        }
        running.stop().await;
        assert_eq!((sorted(parked), calls.count()), (sorted(bad), 41));
    };
    Host::each(run).await;
}

#[tokio::test]
async fn on_a_queue_that_may_drop_them_they_stay_unacked_and_health_says_so() {
    let run = async |host: Host| {
        let (scene, calls) = (Scene::new().await, Calls::default());
        let (url, queue) = (scene.broker.url(), scene.adopted("classic", []).await);
        let running = host
            .run(url, queue, quick(), 4, &calls, refuse_for_good)
            .await;
        fill_the_parking_lot(&scene).await;
        scene.publish_many("bad", 4).await;
        scene.publish("good").await;
        let cause = stall_of(&running.health).await;
        assert_eq!(cause.kind(), ErrorKind::Refused);
        assert!(cause.to_string().contains(&scene.name("parked")), "{cause}");

        scene
            .set_policy(&scene.name("parked"), json!({ "max-length": 1000 }))
            .await;
        calls.reach(5).await;
        assert!(within("readiness", running.health.ready()).await);
        running.stop().await;
    };
    Host::each(run).await;
}

#[tokio::test]
async fn handlers_that_all_wait_to_publish_are_a_stall() {
    let scene = Scene::new().await;
    let (proxy, out) = (
        Proxy::to(scene.broker.port()).await,
        scene.listener("out", "", "").await,
    );
    let consumer = Consumer::new(
        &scene.queue,
        quick(),
        |State(out): State<String>, publisher: Publisher| async move {
            publisher.send("", &out, "event").await
        },
    );
    let consumer = consumer.state(out.clone()).concurrency(2).prefetch(4);
    let worker = Running::ready(Worker::new(proxy.url()).consume(consumer)).await;
    proxy.refuse(true);
    scene.publish_many("order", 3).await;
    assert_eq!(
        stall_of(&worker.health).await.kind(),
        ErrorKind::Unreachable
    );
    proxy.refuse(false);
    scene.reach_depth(&out, 3).await;
    scene.finish(worker).await;
}

#[tokio::test]
async fn a_message_above_a_lowered_size_limit_is_kept_named_once_and_sent_once() {
    let mut scene = Scene::on(Broker::start().await.unwrap()).await;
    let limit_to = async |scene: &Scene, bytes: usize| {
        let lower = format!(
            "application:set_env(rabbit, max_message_size, {bytes}), \
             persistent_term:put(max_message_size, {bytes})."
        );
        scene.broker.ctl(&["eval", &lower]).await.unwrap();
    };
    let large = vec![b'b'; 100_001];
    for (host, suffix) in Host::BOTH.into_iter().zip(["worker", "layer"]) {
        scene.queue = scene.name(suffix);
        let (queue, calls) = (scene.adopted("quorum", []).await, Calls::default());
        scene
            .publish_to("", &scene.queue, &large, BasicProperties::default())
            .await;
        scene.publish_many("bad", 20).await;
        limit_to(&scene, 100_000).await;
        let (url, failing) = (scene.broker.url(), |_| async { bail!("declined") });
        let running = host
            .run(url, queue, policy("500ms, 1s"), 8, &calls, failing)
            .await;

        // The others' three attempts leave it time for several more tries.
        scene.reach_depth(&scene.name("parked"), 20).await;
        assert!(running.health.is_ready());
        running.stop().await;
        assert_eq!(scene.take(&scene.queue).await.data, large);
        assert_eq!(scene.logs("too large to move").len(), 1);
        limit_to(&scene, 1_000_000).await;
    }
    let refusals = dlx_retry_tests::logs::containing(&["Channel closed", "message size 100001"]);
    assert_eq!(refusals.len(), 2);
}
