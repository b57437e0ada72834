//! Two sites, as two vhosts, with a policy that federates every exchange but the broker's own.

use dlx_retry::parking_lot::Run;

use crate::prelude::*;

#[tokio::test]
async fn another_sites_retries_are_parked_unrun_and_its_real_messages_run() {
    let broker = Broker::builder().plugin("rabbitmq_federation");
    let scene = Scene::on(broker.start().await.unwrap()).await;
    scene.manage("PUT", "vhosts/far", json!({})).await;
    let all = json!({ "configure": ".*", "write": ".*", "read": ".*" });
    scene.manage("PUT", "permissions/far/guest", all).await;
    let far_url = format!("amqp://guest:guest@127.0.0.1:{}/far", scene.broker.port());

    let (near, far) = (Calls::default(), Calls::default());
    let queue = Queue::new(&scene.queue).bind(Exchange::topic("events"), "#");
    let near_worker = scene.start(near.failing(queue.clone(), quick())).await;
    let far_worker =
        Running::ready(Worker::new(&far_url).consume(far.failing(queue, quick()))).await;
    // An upstream with no host is in the same node.
    let upstream = json!({ "value": { "uri": "amqp:///%2f" } });
    scene
        .manage("PUT", "parameters/federation-upstream/far/near", upstream)
        .await;
    let policy = json!({
        "pattern": "^(?!amq\\.)", "apply-to": "exchanges",
        "definition": { "federation-upstream-set": "all" },
    });
    scene.manage("PUT", "policies/far/federate", policy).await;
    let moves = scene.name("move");
    for (exchange, key) in [
        ("events", "#"),
        (&moves, &scene.name("retry.1.20ms")),
        (&moves, &scene.queue),
    ] {
        let linked = || async {
            let path = format!("exchanges/%2f/{exchange}/bindings/source");
            let bindings = scene.manage("GET", &path, json!(null)).await;
            let federated = |binding: &serde_json::Value| {
                binding["routing_key"] == key && binding["destination_type"] == "exchange"
            };
            bindings.as_array()?.iter().any(federated).then_some(())
        };
        until("the federation link", linked).await;
    }

    // With a death header of its own, its first retry is a move on every version.
    let needs_a_move = with_headers([("x-first-death-queue", text("elsewhere"))]);
    scene.publish_with("bad here", needs_a_move).await;
    scene.parked().await;
    scene.logged("another site's retry").await;
    scene
        .publish_to("events", "k", b"bad everywhere", BasicProperties::default())
        .await;
    until_true("both sites to spend their retries", || {
        [&near, &far].map(|calls| calls.of("bad everywhere").count()) == [4, 4]
    })
    .await;
    scene.parked().await;
    near_worker.stop().await;
    assert_eq!(
        (near.of("bad here").count(), far.of("bad here").count()),
        (4, 0)
    );

    // It might have been the only copy, so an operator can still have it run.
    let mut lot = ParkingLot::open(&far_url, &scene.queue).await.unwrap();
    let copy = |message: &parking_lot::Parked| {
        message.reason == Reason::Federated && message.body == "bad here"
    };
    let selection = lot.select(Some(1), copy).await.unwrap();
    assert_eq!(lot.replay(selection, Run::default()).await.unwrap().done, 1);
    until_true("the replay to run", || far.of("bad here").count() == 4).await;
    far_worker.stop().await;
    assert_eq!(far.of("bad everywhere").attempts(), [1, 2, 3, 4]);
}
