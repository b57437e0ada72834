//! Retries that fall due together, on someone else's queue that drops what it has no room for.

use dlx_retry_tests::hosts::start_loop;
use futures_util::StreamExt;
use futures_util::future::join_all;
use tower::{Layer, service_fn};

use crate::prelude::*;

/// Fails each first attempt, and lets later ones succeed once it is open.
#[derive(Clone)]
struct Gateway {
    open: Arc<Semaphore>,
    calls: Calls,
    handled: Calls,
}

impl Gateway {
    fn closed() -> Self {
        Self {
            open: Arc::new(Semaphore::new(0)),
            calls: Calls::default(),
            handled: Calls::default(),
        }
    }

    fn open(&self) {
        self.open.close();
    }

    async fn run(&self, host: Host, scene: &Scene, queue: &Queue, delay: &str) -> Hosted {
        let gateway = self.clone();
        let handler = move |message: Message| {
            let gateway = gateway.clone();
            async move {
                ensure!(message.attempt().number() > 1, "declined");
                let _ = gateway.open.acquire().await;
                gateway.handled.note(&message);
                Ok(())
            }
        };
        let url = scene.broker.url();
        (host.run(url, queue.clone(), policy(delay), 4, &self.calls, handler)).await
    }

    /// One at a time, so that the publisher itself never overruns the queue.
    async fn fail(&self, scene: &Scene, count: usize) -> Vec<String> {
        let bodies = Vec::from_iter((0..count).map(|number| format!("order {number}")));
        for body in &bodies {
            scene.publish(body).await;
            until_true("a first attempt", || self.calls.of(body).count() > 0).await;
        }
        bodies
    }

    async fn handles_once_each(&self, bodies: Vec<String>, scene: &Scene, hosted: Hosted) {
        self.open();
        self.handled.reach(bodies.len()).await;
        hosted.stop().await;
        assert_eq!(sorted(self.handled.bodies()), sorted(bodies));
        for message in self.handled.messages() {
            let route = (message.exchange(), message.routing_key());
            assert_eq!(
                (route, message.attempt().number()),
                (("", scene.queue.as_str()), 2)
            );
        }
        for queue in [&scene.queue, &scene.name("wait.aside")] {
            assert_eq!(scene.depth(queue).await, 0);
        }
    }
}

/// Puts a message in a holding queue, as a worker does after its first attempt.
async fn hold(scene: &Scene, holding: &str, body: &str) {
    let noted = with_headers([
        ("dlx-retry-attempts", AMQPValue::LongLongInt(1)),
        ("dlx-retry-original-exchange", text("")),
        ("dlx-retry-original-routing-key", text(&scene.queue)),
    ]);
    let (moves, holding) = (scene.name("move"), scene.name(holding));
    (scene.publish_to(&moves, &holding, body.as_bytes(), noted)).await;
}

const LIMITS: [(&str, &str, i32); 3] = [
    ("classic", "x-max-length", 2),
    ("quorum", "x-max-length", 2),
    ("classic", "x-max-length-bytes", 20),
];

#[tokio::test]
async fn retries_that_fall_due_while_every_handler_is_busy_wait_for_room() {
    Host::each(async |host| {
        for (kind, name, limit) in LIMITS {
            let (scene, gateway) = (Scene::new().await, Gateway::closed());
            let queue = scene.adopted(kind, [(name, limit.into())]).await;
            let failing = gateway.run(host, &scene, &queue, "1s").await;
            // Straight into the holding queue: a retry that ran would block the first attempts.
            let bodies = Vec::from_iter((0..40).map(|number| format!("order {number}")));
            for body in &bodies {
                hold(&scene, "retry.1.1s.aside", body).await;
            }
            gateway.calls.reach(4).await;
            scene.reach_depth(&scene.name("retry.1.1s.aside"), 0).await;
            gateway.handles_once_each(bodies, &scene, failing).await;
        }
    })
    .await;
}

#[tokio::test]
async fn retries_outlast_a_ttl_that_is_shorter_than_the_running_handlers() {
    let queues = [("classic", false), ("quorum", false), ("quorum", true)];
    let each = queues.map(|(kind, single)| {
        Host::each(async move |host| {
            let (scene, gateway) = (Scene::new().await, Gateway::closed());
            let ttl = ("x-message-ttl", AMQPValue::LongInt(2000));
            let arguments = [ttl.clone(), ("x-single-active-consumer", single.into())];
            let queue = scene.adopted(kind, arguments).await;
            let busy = gateway.run(host, &scene, &queue, "1s").await;
            let bodies = Vec::from_iter((0..12).map(|number| format!("order {number}")));
            for body in &bodies {
                hold(&scene, "retry.1.1s.aside", body).await;
            }
            // From a quorum queue with a single active consumer nothing can be taken back, so
            // the layer doesn't try whether its loop has more room.
            gateway.calls.reach(if single { 1 } else { 4 }).await;
            let _standby = match single {
                true => Some(gateway.run(host, &scene, &queue, "1s").await),
                false => None,
            };
            let clock = scene.name("clock");
            scene.declare(&clock, table([ttl])).await;
            for _twice_the_ttl in 0..2 {
                (scene.publish_to("", &clock, b"tick", BasicProperties::default())).await;
                scene.reach_depth(&clock, 0).await;
            }
            gateway.handles_once_each(bodies, &scene, busy).await;
        })
    });
    join_all(each).await;
}

#[tokio::test]
async fn retries_outlast_a_backlog_that_expires_and_run_one_at_a_time_if_all_else_does() {
    Host::each(async |host| {
        let (scene, calls, retried) = (Scene::new().await, Calls::default(), Calls::default());
        let queue = (scene.adopted("classic", [("x-message-ttl", 3000.into())])).await;
        let (turn, overlaps) = (Arc::new(Semaphore::new(1)), Calls::default());
        let shared = (turn, overlaps.clone(), retried.clone());
        let handler = move |message: Message| {
            let (turn, overlaps, noted) = shared.clone();
            async move {
                let _alone = turn.try_acquire().inspect_err(|_| overlaps.note(&message));
                // Whatever is in the queue during the slow one expires.
                let slow = message.body() == "new 100";
                tokio::time::sleep(ms(if slow { 3500 } else { 10 })).await;
                if message.attempt().number() > 1 {
                    noted.note(&message);
                }
                Ok(())
            }
        };
        let hosted = host.run(scene.broker.url(), queue, quick(), 1, &calls, handler);
        let hosted = hosted.await;
        scene.publish_many("new", 1000).await;
        let bodies = ["first", "second", "third"];
        for body in bodies {
            hold(&scene, "wait.aside", body).await;
        }
        retried.reach(bodies.len()).await;
        scene.reach_depth(&scene.queue, 0).await;
        hosted.stop().await;
        assert_eq!(retried.bodies(), bodies);
        assert_eq!(overlaps.count(), 0);
        assert!(calls.count() < 1000, "the backlog was meant to expire");
    })
    .await;
}

#[tokio::test]
async fn a_retry_that_hangs_holds_up_no_backlog_if_several_handlers_can_run() {
    Host::each(async |host| {
        let (scene, calls) = (Scene::new().await, Calls::default());
        let queue = scene.adopted("classic", []).await;
        let gates = Arc::new([Semaphore::new(0), Semaphore::new(0)]);
        let shared = gates.clone();
        let handler = move |message: Message| {
            let gates = shared.clone();
            async move {
                let is_a_retry = message.attempt().number() > 1;
                let _ = gates[usize::from(is_a_retry)].acquire().await;
                Ok(())
            }
        };
        let hosted = host.run(scene.broker.url(), queue, quick(), 2, &calls, handler);
        let hosted = hosted.await;
        let backlog = scene.publish_many("new", 1000).await;
        calls.reach(2).await;
        hold(&scene, "wait.aside", "hangs").await;
        gates[0].close();
        calls.reach(backlog.len() + 1).await;
        gates[1].close();
        hosted.stop().await;
        assert_eq!(calls.of("hangs").count(), 1);
    })
    .await;
}

#[tokio::test]
async fn due_retries_outlast_a_ttl_that_a_policy_gives_the_aside_queue() {
    Host::each(async |host| {
        let (scene, gateway) = (Scene::new().await, Gateway::closed());
        let (queue, aside) = (scene.adopted("classic", []).await, scene.name("wait.aside"));
        gateway.run(host, &scene, &queue, "1s").await.stop().await;
        (scene.set_policy(&aside, json!({ "message-ttl": 100 }))).await;
        // A policy takes a moment to reach a quorum queue.
        let mut bodies = Vec::new();
        while scene.depth(&scene.queue).await == 0 {
            assert!(bodies.len() < 100, "nothing came from the aside queue");
            bodies.push(format!("order {}", bodies.len()));
            hold(&scene, "retry.1.1s.aside", bodies.last().unwrap()).await;
            scene.reach_depth(&scene.name("retry.1.1s.aside"), 0).await;
        }
        let hosted = gateway.run(host, &scene, &queue, "1s").await;
        gateway.handles_once_each(bodies, &scene, hosted).await;
    })
    .await;
}

#[tokio::test]
async fn several_layers_that_are_all_busy_leave_no_retries_to_push_each_other_out() {
    let check = async |kind| {
        let (scene, calls) = (Scene::new().await, Calls::default());
        let queue = scene.adopted(kind, [("x-max-length", 1.into())]).await;
        let mut layers = Vec::new();
        for _ in 0..6 {
            let handler = |_| async {
                tokio::time::sleep(ms(500)).await;
                Ok(())
            };
            let url = scene.broker.url();
            let layer = Host::Layer.run(url, queue.clone(), policy("1s"), 1, &calls, handler);
            layers.push(layer.await);
        }
        let bodies = Vec::from_iter((0..36).map(|number| format!("order {number}")));
        join_all(bodies.iter().map(|body| hold(&scene, "wait.aside", body))).await;
        calls.reach(bodies.len()).await;
        join_all(layers.into_iter().map(Hosted::stop)).await;
        assert_eq!(sorted(calls.bodies()), sorted(bodies));
    };
    join_all(["classic", "quorum"].map(check)).await;
}

#[tokio::test]
async fn the_layer_forgets_the_prefetch_of_a_loop_that_has_ended() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let queue = scene.adopted("classic", [("x-max-length", 1.into())]).await;
    let layer = DeadLetterLayer::declare(scene.broker.url(), queue, quick());
    let (noted, open) = (calls.clone(), Arc::new(Semaphore::new(0)));
    let until_open = open.clone();
    let service = (layer.await.unwrap()).layer(service_fn(move |message: Message| {
        let (noted, until_open) = (noted.clone(), until_open.clone());
        async move {
            noted.note(&message);
            let _ = until_open.acquire().await;
            tokio::time::sleep(ms(5)).await;
            anyhow::Ok(())
        }
    }));
    let mut bodies = Vec::new();
    for (prefetch, count) in [(16, 16), (1, 40)] {
        let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
        let (url, name) = (scene.broker.url(), scene.queue.clone());
        let run = start_loop(url, name, prefetch, service.clone(), stopped).await;
        for number in 0..count {
            bodies.push(format!("order {number} of {count}"));
            hold(&scene, "wait.aside", bodies.last().unwrap()).await;
        }
        calls.reach(bodies.len()).await;
        open.close();
        drop(stop);
        run.await.unwrap().unwrap();
    }
    assert_eq!(sorted(calls.bodies()), sorted(bodies));
}

#[tokio::test]
async fn retries_that_fall_due_between_two_deploys_outlast_a_limit_or_a_ttl() {
    Host::each(async |host| {
        for definition in [json!({ "max-length": 2 }), json!({ "message-ttl": 3000 })] {
            let (scene, gateway) = (Scene::new().await, Gateway::closed());
            let queue = scene.adopted("classic", []).await;
            scene.set_policy(&scene.queue, definition.clone()).await;
            gateway.open();
            let first = gateway.run(host, &scene, &queue, "3s").await;
            let bodies = gateway.fail(&scene, 30).await;
            first.stop().await;
            scene.reach_depth(&scene.name("retry.1.3s.aside"), 0).await;
            if definition.get("message-ttl").is_some() {
                scene.publish("expires").await;
                scene.reach_depth(&scene.queue, 0).await;
            }
            let second = gateway.run(host, &scene, &queue, "3s").await;
            gateway.handles_once_each(bodies, &scene, second).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_worker_that_stands_by_runs_no_retry_until_it_takes_over() {
    for kind in ["classic", "quorum"] {
        let scene = Scene::new().await;
        let single = [("x-single-active-consumer", true.into())];
        let queue = scene.adopted(kind, single).await;
        let [active, standby] = [Gateway::closed(), Gateway::closed()];
        active.open();
        let first = active.run(Host::Worker, &scene, &queue, "20ms").await;
        let second = standby.run(Host::Worker, &scene, &queue, "20ms").await;
        active.fail(&scene, 20).await;
        active.handled.reach(20).await;
        assert_eq!(standby.calls.count(), 0);

        // No new message comes to show the standby that it has taken over.
        first.stop().await;
        hold(&scene, "retry.1.20ms.aside", "late").await;
        (standby.handles_once_each(vec!["late".into()], &scene, second)).await;
    }
}

#[tokio::test]
async fn what_other_settings_left_aside_is_retried_and_parked_after_a_rollback() {
    Host::each(async |host| {
        let (scene, calls) = (Scene::new().await, Calls::default());
        let (url, ours) = (scene.broker.url(), Queue::new(&scene.queue));
        let start = async |queue| host.start(url, queue, policy("1s,20ms"), &calls).await;
        start(ours.clone()).await.unwrap().stop().await;
        assert!(scene.inspect(&scene.name("wait.aside")).await.is_none());

        let other = start(ours.clone().max_length(1000)).await.unwrap();
        scene.publish("bad").await;
        calls.reach(1).await;
        other.stop().await;

        let rolled_back = start(ours).await.unwrap();
        assert_eq!(note(&scene.parked().await, "attempts"), "3");
        rolled_back.stop().await;
        assert_eq!(calls.attempts(), [1, 2, 3]);
    })
    .await;
}

#[tokio::test]
async fn a_running_worker_finds_an_aside_queue_that_another_has_added() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let worker = scene.worker().repair_interval(ms(100));
    let worker = Running::ready(worker.consume(calls.failing(&scene.queue, quick()))).await;
    let existing = Queue::existing(&scene.queue);
    drop(DeadLetterLayer::declare(scene.broker.url(), existing, quick()).await);
    let (moves, aside) = (scene.name("move"), scene.name("wait.aside"));
    (scene.publish_to(&moves, &aside, b"bad", BasicProperties::default())).await;
    assert_eq!(note(&scene.parked().await, "attempts"), "4");
    scene.finish(worker).await;
}

#[tokio::test]
async fn the_layer_returns_retries_behind_a_backlog_that_never_clears() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let queue = scene.adopted("classic", []).await;
    let layer = DeadLetterLayer::declare(scene.broker.url(), queue, quick());
    let (noted, channel, name) = (calls.clone(), scene.channel.clone(), scene.queue.clone());
    // Each good message puts another in the queue before it leaves.
    let service = layer
        .await
        .unwrap()
        .layer(service_fn(move |message: Message| {
            let (noted, channel, name) = (noted.clone(), channel.clone(), name.clone());
            async move {
                if message.body() == "bad" {
                    noted.note(&message);
                    bail!("declined");
                }
                let (options, properties) = Default::default();
                (channel.basic_publish("".into(), name.into(), options, b"good", properties))
                    .await?;
                Ok(())
            }
        }));
    scene.publish_many("good", 50).await;
    scene.publish("bad").await;
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let run = start_loop(scene.broker.url(), scene.queue.clone(), 1, service, stopped).await;
    assert_eq!(scene.parked().await.data, b"bad");
    drop(stop);
    run.await.unwrap().unwrap();
    assert_eq!(calls.attempts(), [1, 2, 3, 4]);
}

#[tokio::test]
async fn retries_go_straight_back_if_the_aside_queues_name_is_taken() {
    Host::each(async |host| {
        let (scene, calls) = (Scene::new().await, Calls::default());
        let queue = scene.adopted("classic", []).await;
        let theirs = scene.listener("wait.aside", "", "").await;
        (scene.publish_to("", &theirs, b"theirs", BasicProperties::default())).await;
        let hosted = host.start(scene.broker.url(), queue, quick(), &calls).await;
        scene.publish("bad").await;
        scene.parked().await;
        hosted.unwrap().stop().await;
        assert_eq!(calls.bodies(), ["bad"; 4]);
        assert_eq!(scene.depth(&theirs).await, 1);
    })
    .await;
}

/// Only handling them may clear the alarm, and no publisher can send a message to start that off.
#[tokio::test]
async fn retries_that_are_due_run_during_an_alarm() {
    let mut scene = Scene::on(Broker::start().await.unwrap()).await;
    let mut waiting = Vec::new();
    for host in Host::BOTH {
        scene.queue = scene.name(&format!("{host:?}"));
        let gateway = Gateway::closed();
        let queue = scene.adopted("classic", []).await;
        gateway.open();
        let first = gateway.run(host, &scene, &queue, "2s").await;
        let bodies = gateway.fail(&scene, 10).await;
        first.stop().await;
        scene.reach_depth(&scene.name("retry.1.2s.aside"), 0).await;
        waiting.push((host, gateway, queue, bodies));
    }
    let raise = ["set_disk_free_limit", "1000000GB"];
    scene.broker.ctl(&raise).await.unwrap();
    for (host, gateway, queue, bodies) in waiting {
        let _second = gateway.run(host, &scene, &queue, "2s").await;
        gateway.handled.reach(bodies.len()).await;
        assert_eq!(sorted(gateway.handled.bodies()), sorted(bodies));
    }
}

#[tokio::test]
async fn due_retries_that_wait_behind_one_that_cannot_be_moved_are_a_stall() {
    let mut scene = Scene::on(Broker::start().await.unwrap()).await;
    let (url, calls) = (scene.broker.url().to_owned(), Calls::default());
    let mut waiting = Vec::new();
    for host in Host::BOTH {
        // A queue each: a worker leaves the aside queue to whoever holds a message from it.
        scene.queue = scene.name(&format!("{host:?}"));
        let queue = scene.adopted("classic", []).await;
        let declaring = host.start(&url, queue.clone(), quick(), &calls).await;
        declaring.unwrap().stop().await;
        for number in 0..5 {
            hold(&scene, "wait.aside", &format!("bad {number}")).await;
        }
        waiting.push((host, queue));
    }
    let raise = ["set_disk_free_limit", "1000000GB"];
    scene.broker.ctl(&raise).await.unwrap();
    for (host, queue) in waiting {
        let hosted = host.start(&url, queue, quick(), &calls).await.unwrap();
        until_true("a stall", || {
            hosted.health.consumers()[0].1 == Status::Stalled(ErrorKind::Blocked)
        })
        .await;
    }
}

#[tokio::test]
async fn an_account_that_declares_nothing_uses_the_aside_queue_if_it_was_imported() {
    for (imported, holding) in [(true, "retry.1.1h.aside"), (false, "retry.1.1h")] {
        let (scene, calls) = (Scene::new().await, Calls::default());
        let queue = scene.adopted("classic", []).await;
        let topology = Topology::new(queue.clone(), &policy("1h")).unwrap();
        scene.import(topology).await;
        if !imported {
            scene.delete_queue(&scene.name("wait.aside")).await;
        }
        let write = format!(r"^{}\.move$", scene.queue);
        let read = format!(r"^{}(\..*)?$", scene.queue);
        let url = (scene.account(&scene.queue, "secret", ["", &write, &read])).await;
        let worker = Worker::new(url).without_declaring();
        let worker = Running::ready(worker.consume(calls.failing(queue, policy("1h")))).await;
        scene.publish("bad").await;
        scene.reach_depth(&scene.name(holding), 1).await;
        scene.finish(worker).await;
    }
}

/// The size that a copy may have is known only once the start has ended.
#[tokio::test]
async fn a_retry_that_is_due_during_a_slow_start_beside_another_consumer_comes_back_whole() {
    let scene = Scene::new().await;
    let queue = scene.adopted("classic", []).await;
    let consumer = || Calls::default().failing(queue.clone(), policy("1h, 2h, 3h, 4h").jitter(0.5));
    scene.start(consumer()).await.stop().await;
    let (aside, properties) = (
        scene.name("wait.aside"),
        with_headers([("tenant", text("a"))]),
    );
    scene.publish_to("", &aside, b"good", properties).await;
    // It is given every message, by its priority.
    let (name, first) = (
        scene.queue.as_str().into(),
        table([("x-priority", 1.into())]),
    );
    let other = (scene.channel).basic_consume(name, "".into(), Default::default(), first);
    let mut other = other.await.unwrap();

    let proxy = Proxy::to(scene.broker.port()).await;
    proxy.latency(ms(20));
    let worker = Running::ready(Worker::new(proxy.url()).consume(consumer())).await;
    scene.reach_depth(&aside, 0).await;
    scene.finish(worker).await;
    let returned = within("the retry", other.next()).await.unwrap().unwrap();
    assert_eq!(raw_header(&returned, "tenant"), Some(&text("a")));
}
