//! The `Publisher` extractor.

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
