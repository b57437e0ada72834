//! `--dlq`, on queues that no worker of ours has seen.

use dlx_retry::lapin::message::Delivery;
use dlx_retry::lapin::options::*;
use dlx_retry::lapin::types::AMQPValue;
use dlx_retry::lapin::{BasicProperties, Connection, Consumer, ExchangeKind};
use futures_util::StreamExt;
use serde_json::{Value, json};

use crate::site::{DEADLINE, Ran, Site, table, text, until};

/// Both `Q.billing` and `Q.audit` get `order.*` from the exchange `Q.shop`. They dead-letter, by the
/// message's own key, to the queue `Q.dead`, which has these arguments.
pub(crate) async fn a_teams_queues(arguments: Value) -> Site {
    let site = Site::new().await;
    site.add_queue("Q.dead", arguments).await;
    for queue in ["Q.billing", "Q.audit"] {
        let arguments = json!({ "x-dead-letter-exchange": site.name("Q.dying") });
        site.add_queue(queue, arguments).await;
    }
    let ways = [
        ("Q.shop", "Q.billing"),
        ("Q.shop", "Q.audit"),
        ("Q.dying", "Q.dead"),
    ];
    for (exchange, queue) in ways.map(|(from, to)| (site.name(from), site.name(to))) {
        let (channel, name) = (&site.channel, || exchange.as_str().into());
        let (options, arguments) = Default::default();
        let declared = channel.exchange_declare(name(), ExchangeKind::Topic, options, arguments);
        declared.await.unwrap();
        let (options, arguments) = Default::default();
        let bound = channel.queue_bind(queue.into(), name(), "order.*".into(), options, arguments);
        bound.await.unwrap();
    }
    site
}

/// Publishes these numbers, which `Q.billing` rejects and `Q.audit` takes.
pub(crate) async fn billing_rejects(site: &Site, numbers: std::ops::Range<u32>) {
    let dead = site.depth("Q.dead").await + numbers.len() as u32;
    for number in numbers {
        let properties = BasicProperties::default()
            .with_delivery_mode(2)
            .with_headers(table([("tenant", text("acme"))]));
        let body = number.to_string();
        (site.publish("Q.shop", "order.paid", properties, body.as_bytes())).await;
        assert!(site.reject_one("Q.billing", false).await);
    }
    site.await_depth("Q.dead", dead).await;
    site.take_numbers("Q.audit").await;
}

async fn next(site: &Site, queue: &str) -> Delivery {
    site.await_any(queue).await;
    let got = (site.channel).basic_get(site.name(queue).into(), Default::default());
    got.await.unwrap().unwrap().delivery
}

fn header_names(delivery: &Delivery) -> Vec<&str> {
    let headers = delivery.properties.headers().iter().flatten();
    Vec::from_iter(headers.map(|(name, _)| name.as_str()))
}

async fn consume_one_at_a_time(site: &Site, queue: &str) -> (Connection, Consumer) {
    let connection = Connection::connect(&site.url, Default::default())
        .await
        .unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.basic_qos(1, Default::default()).await.unwrap();
    let (options, arguments) = Default::default();
    let consumer = channel.basic_consume(site.name(queue).into(), "".into(), options, arguments);
    (connection, consumer.await.unwrap())
}

async fn export(site: &Site) -> Vec<Value> {
    let listed = site.dlx("list --dlq Q.dead --bodies").await;
    listed.exits(0).json_lines()
}

#[tokio::test]
async fn a_dead_letter_goes_back_to_its_queue_alone_and_can_die_again() {
    for kind in ["classic", "quorum"] {
        let site = a_teams_queues(json!({ "x-queue-type": kind })).await;
        billing_rejects(&site, 0..3).await;
        let first = export(&site).await.remove(0);
        let fields = ["queue", "reason", "exchange", "routing_key"].map(|it| &first[it]);
        let (billing, shop) = (site.name("Q.billing"), site.name("Q.shop"));
        assert_eq!(fields, [&billing, "rejected", &shop, "order.paid"]);
        assert!(first["parked_at"].is_string());
        let id = first["id"].as_str().unwrap();
        let shown = site.dlx(&format!("show --dlq Q.dead {id}")).await;
        shown.exits(0).says(&format!("rejected in {billing}"));

        let replay = format!("replay --dlq Q.dead --id {id} --yes");
        site.dlx(&replay).await.exits(1).says("has no consumer");
        site.managed(&replay).await.exits(0).says("Replayed 1");
        let replayed = next(&site, "Q.billing").await;
        assert_eq!(replayed.routing_key.as_str(), "order.paid");
        assert_eq!(header_names(&replayed), ["tenant"]);
        assert_eq!(site.depth("Q.audit").await, 0);
        replayed.reject(Default::default()).await.unwrap();
        site.await_depth("Q.dead", 3).await;

        let exchanges = site.look_up("exchanges/%2f?columns=name").to_string();
        assert!(
            !exchanges.contains(&site.name("Q.dead.dlx-")),
            "{exchanges}"
        );
        assert_eq!(site.take_numbers("Q.dead").await, [1, 2, 0]);
    }
}

#[tokio::test]
async fn looking_uses_up_no_message_and_other_tools_still_find_its_death() {
    let plain = json!({ "x-queue-type": "quorum" });
    let strict = json!({ "x-queue-type": "quorum", "x-delivery-limit": 0 });
    for (arguments, looks) in [(plain, 22), (strict, 2)] {
        let site = a_teams_queues(arguments).await;
        billing_rejects(&site, 0..3).await;
        let first = export(&site).await;
        for _ in 0..looks {
            assert_eq!(export(&site).await, first);
        }
        let stored = next(&site, "Q.dead").await;
        assert_eq!(stored.routing_key.as_str(), "order.paid");
        let deaths = dlx_retry::Death::all(&stored.properties);
        assert_eq!(deaths[0].queue, site.name("Q.billing"));
        assert_eq!(site.depth("Q.dead").await, 2);
    }
}

#[tokio::test]
async fn an_auto_delete_queue_outlasts_a_look_even_by_an_account_that_cannot_tell() {
    let site = Site::new().await;
    let options = QueueDeclareOptions {
        auto_delete: true,
        ..QueueDeclareOptions::durable()
    };
    let name = site.name("Q.dead").into();
    let declared = (site.channel).queue_declare(name, options, Default::default());
    declared.await.unwrap();
    site.fill("Q.dead", 40).await;
    for url in [site.url.clone(), site.account(["", "", ".*"])] {
        let listed = site.dlx(&format!("list --dlq Q.dead --url {url}")).await;
        listed.exits(0).says("40").says("no cause is recorded");
    }
    assert_eq!(site.take_numbers("Q.dead").await, Vec::from_iter(0..40));
}

#[tokio::test]
async fn each_frameworks_message_goes_to_the_queue_that_it_names_or_else_to_the_one_given() {
    let site = a_teams_queues(json!({ "x-queue-type": "quorum" })).await;
    let address = format!("rabbitmq://localhost/{}", site.name("Q.billing"));
    let cc = AMQPValue::FieldArray(vec![text(&site.name("Q"))].into());
    let headers = [
        table([
            ("MT-Fault-Message", text("Order 7 was not found")),
            ("MT-Fault-InputAddress", text(&address)),
        ]),
        table([
            ("NServiceBus.ExceptionInfo.Message", text("No stock")),
            ("NServiceBus.FailedQ", text(&site.name("Q.audit"))),
            ("CC", cc),
        ]),
        table([
            ("x-exception-message", text("Connection refused")),
            ("x-original-exchange", text("shop")),
            ("x-original-routingKey", text("order.sent")),
        ]),
    ];
    for (number, headers) in headers.into_iter().enumerate() {
        let properties = BasicProperties::default().with_headers(headers);
        let properties = properties.with_user_id("guest".into());
        let body = number.to_string();
        (site.publish("Q.dying", "order.failed", properties, body.as_bytes())).await;
    }
    // Only its own user may publish a `user_id`.
    let operator = format!("--url {}", site.account([".*"; 3]));
    let dlx = async |line: &str| site.dlx(&format!("{line} --dlq Q.dead {operator}")).await;
    let list = dlx("list").await.exits(0).says("Order * was not found");
    list.says("No stock").says("Connection refused");

    let replay = "replay --yes --assume-safe";
    let refused = dlx(&format!("{replay} --all")).await.exits(2);
    refused.says("1 message died in").says("--to");
    let named = dlx(&format!("{replay} --died-in Q.billing --died-in Q.audit")).await;
    named.exits(0);
    assert_eq!(site.take_numbers("Q.billing").await, [0]);
    assert_eq!(site.take_numbers("Q.audit").await, [1]);

    dlx("purge --all --yes --save saved.jsonl").await.exits(0);
    let from_file = format!("{replay} --from saved.jsonl");
    dlx(&from_file).await.exits(2).says("--to");
    dlx(&format!("{from_file} --to Q.typo")).await.exits(3);
    dlx(&format!("{from_file} --to Q.dead")).await.exits(2);
    dlx(&format!("{from_file} --to Q.audit")).await.exits(0);
    let replayed = next(&site, "Q.audit").await;
    assert_eq!(replayed.routing_key.as_str(), "order.sent");
    assert_eq!(header_names(&replayed), ["dlx-retry-original-user-id"]);
    assert_eq!((site.depth("Q").await, site.depth("Q.dead").await), (0, 0));

    for queue in ["Q.parked", "Q.retry.1.50ms"] {
        let ours = site.dlx(&format!("list --dlq {queue}")).await;
        ours.exits(2).says("name its work queue");
    }
    site.add_queue("Q.log", json!({ "x-queue-type": "stream" }))
        .await;
    site.dlx("list --dlq Q.log")
        .await
        .exits(1)
        .says("is a stream");
    site.dlx("list Q.dead").await.exits(3).says("--dlq");
}

#[tokio::test]
async fn a_replay_into_a_short_queue_loses_neither_its_own_messages_nor_live_ones() {
    let site = a_teams_queues(json!({})).await;
    billing_rejects(&site, 0..40).await;
    site.add_queue("Q.short", json!({ "x-max-length": 2 }))
        .await;
    let (_connection, mut consumer) = consume_one_at_a_time(&site, "Q.short").await;

    let replay = site.dlx("replay --dlq Q.dead --all --yes --to Q.short");
    let consume = async {
        let mut seen = Vec::new();
        while seen.len() < 45 {
            let delivery = consumer.next().await.unwrap().unwrap();
            if seen.is_empty() {
                // The consumer is busy, and these are more than the queue would keep.
                let is_paced = async || site.find("Q.short").await.unwrap().consumer_count() == 2;
                until("the replay consumes too", is_paced).await;
                for number in 40..45 {
                    let body = number.to_string();
                    (site.publish("", "Q.short", Default::default(), body.as_bytes())).await;
                }
            }
            let number: u32 = str::from_utf8(&delivery.data).unwrap().parse().unwrap();
            let key = if number < 40 { "order.paid" } else { "Q.short" };
            assert_eq!(delivery.routing_key.as_str(), site.name(key));
            seen.push(number);
            delivery.ack(Default::default()).await.unwrap();
        }
        seen.sort();
        seen
    };
    let (replayed, seen) = tokio::join!(replay, tokio::time::timeout(DEADLINE, consume));
    replayed.exits(0).says("only as fast as it is consumed");
    assert_eq!(seen.unwrap(), Vec::from_iter(0..45));
    assert_eq!(site.depth("Q.dead").await, 0);
}

#[cfg(unix)]
#[tokio::test]
async fn live_messages_that_an_interrupted_replay_holds_go_to_the_queue_that_keeps_them() {
    let (full, roomy) = (json!({ "x-max-length": 5 }), json!({}));
    for (dead, target, in_target) in [(&full, &roomy, 20), (&roomy, &full, 0)] {
        let site = a_teams_queues(dead.clone()).await;
        billing_rejects(&site, 0..5).await;
        site.add_queue("Q.busy", target.clone()).await;
        let (_connection, mut consumer) = consume_one_at_a_time(&site, "Q.busy").await;
        let replay = site.spawn("replay --dlq Q.dead --all --yes --to Q.busy");
        let _never_acked = consumer.next().await;
        // The first has left, and the replay holds the other four.
        for number in 5..25 {
            let body = number.to_string();
            (site.publish("", "Q.busy", Default::default(), body.as_bytes())).await;
        }
        let mut kill = tokio::process::Command::new("sh");
        kill.args(["-c", &format!("kill -INT {}", replay.id().unwrap())]);
        assert!(kill.status().await.unwrap().success());
        Ran::of(replay).await.exits(5);
        assert_eq!(site.depth("Q.busy").await, in_target);
        assert_eq!(site.depth("Q.dead").await, 24 - in_target);
    }
}
