//! The `Publisher` extractor.

use futures_util::StreamExt;
use metrics_exporter_prometheus::PrometheusBuilder;

use crate::prelude::*;

#[dead_letter(retries = 1, backoff = "20ms")]
async fn relay(
    Json((exchange, key)): Json<(String, String)>,
    publisher: Publisher,
) -> anyhow::Result<()> {
    Ok(publisher
        .send(&exchange, &key, Outgoing::json(&key)?)
        .await?)
}

#[dead_letter(retries = 1, backoff = "20ms")]
async fn shout(text: String, publisher: Publisher) -> Result<(), Failure> {
    publisher.reply(text.to_uppercase()).await
}

fn route(exchange: &str, key: &str) -> Outgoing {
    Outgoing::json(&(exchange, key)).unwrap()
}

#[tokio::test]
async fn a_sent_message_is_in_its_queue_by_the_time_of_the_ack() {
    let scene = Scene::new().await;
    let out = scene.listener("out", "", "").await;
    let worker = TestWorker::start(scene.broker.url(), relay::on(&scene.queue))
        .await
        .unwrap();
    assert_eq!(
        worker.send(route("", &out)).await.unwrap().outcome,
        Outcome::Handled
    );

    assert_eq!(scene.depth(&out).await, 1);
    let expected = BasicProperties::default()
        .with_content_type("application/json".into())
        .with_delivery_mode(2);
    assert_eq!(scene.take(&out).await.properties, expected);
}

#[tokio::test]
async fn a_send_that_goes_nowhere_fails_its_own_attempt_and_no_other() {
    let scene = Scene::new().await;
    let out = scene.listener("out", "", "").await;
    let worker = TestWorker::start(scene.broker.url(), relay::on(&scene.queue))
        .await
        .unwrap();
    let cases = [
        (route("", &out), Outcome::Handled, ""),
        (
            route("", &scene.name("nowhere")),
            Outcome::Parked(Reason::Exhausted),
            "it reached no queue",
        ),
        (
            route(&scene.name("no-exchange"), "key"),
            Outcome::Parked(Reason::Exhausted),
            "no exchange",
        ),
        (
            route("", &"k".repeat(256)),
            Outcome::Parked(Reason::Permanent),
            "at most 255 bytes",
        ),
    ];
    let sends = cases
        .iter()
        .cycle()
        .take(80)
        .map(|(message, outcome, error)| async {
            let report = worker.send(message.clone()).await.unwrap();
            assert_eq!(report.outcome, *outcome);
            assert!(
                report
                    .errors
                    .iter()
                    .all(|text| !error.is_empty() && text.contains(*error)),
                "{report:?}"
            );
        });
    futures_util::future::join_all(sends).await;
    assert_eq!(scene.depth(&out).await, 20);
}

#[tokio::test]
async fn a_reply_goes_to_the_caller_if_there_is_one() {
    let scene = Scene::new().await;
    let replies = scene.listener("replies", "", "").await;
    let worker = TestWorker::start(scene.broker.url(), shout::on(&scene.queue))
        .await
        .unwrap();
    let request = |reply_to: &str| Outgoing {
        body: "hello".into(),
        properties: BasicProperties::default()
            .with_reply_to(reply_to.into())
            .with_correlation_id("call-1".into()),
    };

    assert_eq!(
        worker.send(request(&replies)).await.unwrap().outcome,
        Outcome::Handled
    );
    let reply = scene.take(&replies).await;
    assert_eq!(
        (&reply.data[..], reply.properties.correlation_id()),
        (&b"HELLO"[..], &Some("call-1".into()))
    );
    assert_eq!(
        worker
            .send(request(&scene.name("gone")))
            .await
            .unwrap()
            .outcome,
        Outcome::Handled
    );
    assert_eq!(
        worker.send("hello").await.unwrap().outcome,
        Outcome::Parked(Reason::Permanent)
    );
}

#[tokio::test]
async fn a_reply_follows_any_kind_of_address_and_one_that_reaches_nobody_is_counted() {
    let scene = Scene::new().await;
    let recorder = PrometheusBuilder::new().build_recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let running = scene.start(shout::on(&scene.queue)).await;
    let request = |reply_to: &str| BasicProperties::default().with_reply_to(reply_to.into());

    let key = scene.name("key");
    let bound = scene.listener("bound", "amq.direct", &key).await;
    let slashed = scene.listener("a/b", "", "").await;
    for (reply_to, queue) in [
        (format!("amq.direct/{key}"), &bound),
        (slashed.clone(), &slashed),
    ] {
        scene.publish_with("hello", request(&reply_to)).await;
        assert_eq!(scene.take(queue).await.data, b"HELLO");
    }

    let (direct, channel) = ("amq.rabbitmq.reply-to", &scene.channel);
    let options = lapin::options::BasicConsumeOptions {
        no_ack: true,
        ..Default::default()
    };
    let replies = channel.basic_consume(direct.into(), "".into(), options, Default::default());
    let mut replies = replies.await.unwrap();
    let (queue, options) = (scene.queue.as_str().into(), Default::default());
    (channel
        .basic_publish("".into(), queue, options, b"hello", request(direct))
        .await)
        .unwrap();
    assert_eq!(
        within("a reply", replies.next())
            .await
            .unwrap()
            .unwrap()
            .data,
        b"HELLO"
    );

    for gone in [
        scene.name("gone"),
        format!("amq.direct/{key}.gone"),
        scene.name("gone/key"),
    ] {
        scene.publish_with("hello", request(&gone)).await;
    }
    let has = |name, count| {
        let line = format!(
            "dlx_retry_{name}_total{{queue=\"{}\"}} {count}\n",
            scene.queue
        );
        recorder.handle().render().contains(&line)
    };
    until_true("all six are handled", || has("handled", 6)).await;
    assert!(has("dropped_replies", 3));
    assert_eq!(scene.logs("a reply reached nobody").len(), 3);
    scene.finish(running).await;
}

#[tokio::test]
async fn an_event_that_nobody_listens_to_costs_one_call() {
    let scene = Scene::new().await;
    let note =
        async |key: String, publisher: Publisher| publisher.publish("amq.direct", &key, "7").await;
    let worker = TestWorker::start(
        scene.broker.url(),
        Consumer::new(&scene.queue, quick(), note),
    );
    let report = worker.await.unwrap().send(scene.name("key")).await.unwrap();
    assert_eq!((report.outcome, report.attempts), (Outcome::Handled, 1));
}

#[tokio::test]
async fn a_send_outlasts_a_cut_connection_at_no_cost_in_retries() {
    let scene = Scene::new().await;
    let (out, proxy) = (
        scene.listener("out", "", "").await,
        Proxy::to(scene.broker.port()).await,
    );
    let worker = Running::ready(Worker::new(proxy.url()).consume(relay::on(&scene.queue))).await;
    proxy.cut_on_publish();
    scene
        .publish_to(
            "",
            &scene.queue,
            &route("", &out).body,
            BasicProperties::default(),
        )
        .await;

    until_true("a second publishing connection", || {
        proxy.connections() == 3
    })
    .await;
    scene.finish(worker).await;
    assert!((1..=2).contains(&scene.depth(&out).await));
    assert_eq!(scene.logs("attempt failed").len(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_publish_that_closes_the_channel_fails_alone() {
    let plain = BasicProperties::default;
    // A wrong `user_id` has a channel of its own. Others go out again, and may arrive twice.
    for (bad, exact) in [
        (plain().with_user_id("someone else".into()), true),
        (plain().with_expiration("soon".into()), false),
    ] {
        for host in Host::BOTH {
            let (scene, calls) = (Scene::new().await, Calls::default());
            let out = scene.listener("out", "", "").await;
            let (target, bad) = (out.clone(), bad.clone());
            let handler = move |message: Message| {
                let (target, mut outgoing) = (target.clone(), Outgoing::from(body(&message)));
                if body(&message).ends_with("99") {
                    outgoing.properties = bad.clone();
                }
                let publisher: Publisher = message.extract().unwrap();
                async move { Ok(publisher.send("", &target, outgoing).await?) }
            };
            let (queue, policy) = (Queue::new(&scene.queue), quick().retries(0));
            let running = host
                .run(scene.broker.url(), queue, policy, 32, &calls, handler)
                .await;
            scene.publish_many("order", 350).await;
            calls.reach(350).await;

            let mut parked = Vec::new();
            for _ in 0..3 {
                parked.push(String::from_utf8(scene.parked().await.data).unwrap());
            }
            assert_eq!(sorted(parked), ["order 199", "order 299", "order 99"]);
            let mut arrived = std::collections::BTreeSet::new();
            while arrived.len() < 347 {
                let new = arrived.insert(scene.take(&out).await.data);
                assert!(new || !exact, "one arrived twice");
            }
            running.stop().await;
            assert_eq!(scene.depth(&scene.name("parked")).await, 0);
        }
    }
}
