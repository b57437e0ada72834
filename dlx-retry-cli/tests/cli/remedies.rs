//! What `check` finds on brokers that were set up for others, and that each remedy works.

use std::sync::Arc;

use dlx_retry::lapin::BasicProperties;
use dlx_retry::lapin::options::QueueDeclareOptions;
use dlx_retry::testing::Broker;
use dlx_retry::{DeadLetterLayer, Failure, Policy, Queue};
use serde_json::{Value, json};

use crate::site::{Site, policy, table, text, until};

/// A site whose work queue was declared by someone else, with these arguments.
async fn adopted(arguments: Value) -> Site {
    let mut site = Site::new().await;
    site.queue += "-old";
    site.add_queue("Q", arguments).await;
    let declared =
        DeadLetterLayer::declare(site.broker.url(), Queue::existing(&site.queue), policy());
    drop(declared.await.unwrap());
    site
}

/// Sets a policy with a key that came with `version`, or asserts that an older broker refuses it.
async fn impose_since(site: &Site, version: [u32; 2], definition: Value) -> bool {
    if site.is_at_least(version) {
        site.impose("policies", "", 0, definition).await;
        return true;
    }
    let (name, definition) = (&site.queue, definition.to_string());
    let refusal = site
        .broker
        .ctl(&["set_policy", name, name, &definition])
        .await;
    assert!(refusal.unwrap_err().to_string().contains("not recognised"));
    site.is_sound().await;
    false
}

#[tokio::test]
async fn a_delayed_retry_policy_no_longer_hides_parked_messages() {
    let site = Site::new().await;
    let delayed = json!({ "delayed-retry-type": "all", "delayed-retry-min": 600_000 });
    if impose_since(&site, [4, 3], delayed).await {
        let found = site.managed("check Q").await.exits(6);
        found.says(".parked: a policy sets delayed-retry-type");
        site.fix().await;
    }
    site.park(0..1).await;
    for _ in 0..3 {
        assert!(site.reject_one("Q.parked", true).await);
        site.await_depth("Q.parked", 1).await;
    }
}

#[tokio::test]
async fn a_consumer_timeout_policy_is_lifted() {
    let site = Site::new().await;
    let timeout = json!({ "consumer-timeout": 1500, "queue-leader-locator": "balanced" });
    if impose_since(&site, [3, 12], timeout).await {
        let found = site.managed("check Q").await.exits(0);
        found.says(&site.name("Q: a policy sets consumer-timeout to 1500"));
        site.fix().await;
        for queue in ["Q", "Q.suspects", "Q.parked"] {
            site.await_policy("/", queue, json!({ "queue-leader-locator": "balanced" }))
                .await;
        }
        site.is_sound().await;
    }
}

#[tokio::test]
async fn without_a_dead_letter_routing_key_a_nack_finds_its_step_again() {
    let site = Site::new().await;
    site.declare(Policy::default().backoff("50ms,1h".parse().unwrap()))
        .await;
    site.impose(
        "policies",
        "$",
        0,
        json!({ "dead-letter-routing-key": "dead" }),
    )
    .await;
    site.managed("check Q")
        .await
        .exits(0)
        .says("retries by move instead");
    site.fix().await;

    site.fill("Q", 1).await;
    // Before 3.13 there is no ladder, and what is rejected is parked.
    let (nacks, end) = match site.is_at_least([3, 13]) {
        true => (2, "Q.retry.2.1h"),
        false => (1, "Q.parked"),
    };
    for _ in 0..nacks {
        until("it is delivered", async || {
            site.reject_one("Q", false).await
        })
        .await;
    }
    site.await_depth(end, 1).await;
}

#[tokio::test]
async fn what_an_adopted_queue_would_drop_is_parked_after_a_fix() {
    for (arguments, by_policy, sent) in [
        (
            json!({ "x-max-length": 1 }),
            json!({ "message-ttl": 600_000 }),
            4,
        ),
        (json!({}), json!({ "max-length-bytes": 1 }), 4),
        (
            json!({ "x-message-ttl": 50 }),
            json!({ "max-length": 100 }),
            3,
        ),
        (
            json!({ "x-queue-type": "quorum" }),
            json!({ "max-length": 1 }),
            4,
        ),
        (
            json!({ "x-queue-type": "quorum" }),
            json!({ "message-ttl": 50 }),
            3,
        ),
    ] {
        let site = adopted(arguments).await;
        site.impose("policies", "$", 0, by_policy.clone()).await;
        site.managed("check Q")
            .await
            .exits(6)
            .says("has no dead-letter exchange");
        let fixed = site.fix().await;
        for (key, value) in by_policy.as_object().unwrap() {
            assert_eq!(fixed["applied"][0]["definition"][key], *value);
        }
        site.fill("Q", sent).await;
        site.await_depth("Q.parked", 3).await;
    }
}

#[tokio::test]
async fn an_adopted_queues_delivery_limit_parks_after_a_fix() {
    let site = adopted(json!({ "x-queue-type": "quorum", "x-delivery-limit": 2 })).await;
    site.managed("check Q")
        .await
        .exits(6)
        .says("reach its delivery-limit");
    site.fix().await;
    site.is_sound().await;
    site.fill("Q", 1).await;
    until("it is parked", async || {
        site.reject_one("Q", true).await;
        site.depth("Q.parked").await == 1
    })
    .await;
}

#[tokio::test]
async fn dead_letters_are_parked_by_another_way_if_our_exchanges_name_is_taken() {
    let site = adopted(json!({ "x-max-length": 1 })).await;
    let name = site.name("Q.dlx");
    let deleted = site
        .channel
        .exchange_delete(name.as_str().into(), Default::default());
    deleted.await.unwrap();
    site.put(
        &format!("exchanges/%2f/{name}"),
        json!({ "type": "direct" }),
    );
    site.fix().await;
    site.fill("Q", 4).await;
    site.await_depth("Q.parked", 3).await;
}

#[tokio::test]
async fn an_adopted_queue_that_deletes_itself_has_to_be_declared_again() {
    let site = adopted(json!({ "x-expires": 600_000 })).await;
    let delete = async || {
        let deleted = site
            .channel
            .queue_delete(site.name("Q").into(), Default::default());
        deleted.await.unwrap();
    };
    let unmended = async |problem| {
        let found = site.managed("check Q --fix --yes").await.exits(6);
        found.says(problem).says("declare it again");
    };
    unmended("it has x-expires").await;

    delete().await;
    let options = QueueDeclareOptions {
        auto_delete: true,
        ..QueueDeclareOptions::durable()
    };
    let declared = site
        .channel
        .queue_declare(site.name("Q").into(), options, Default::default());
    declared.await.unwrap();
    unmended("deleted when its consumers leave").await;

    delete().await;
    site.add_queue("Q", json!({})).await;
    let declared =
        DeadLetterLayer::declare(site.broker.url(), Queue::existing(&site.queue), policy());
    drop(declared.await.unwrap());
    site.is_sound().await;
}

#[tokio::test]
async fn after_a_fix_another_sites_retries_no_longer_arrive() {
    let broker = Broker::builder().plugin("rabbitmq_federation").start();
    let site = Site::on(Arc::new(broker.await.unwrap()), |queue| queue).await;
    let there = site.add_vhost("there");
    drop(
        DeadLetterLayer::declare(there.as_str(), site.queue.as_str(), policy())
            .await
            .unwrap(),
    );
    for vhost in ["%2f", "there"] {
        site.put(
            &format!("exchanges/{vhost}/events"),
            json!({ "type": "fanout" }),
        );
    }
    let upstream = json!({ "value": { "uri": "amqp:///%2f" } });
    site.put("parameters/federation-upstream/there/here", upstream);
    let federate = json!({
        "pattern": r"^(?!amq\.)", "apply-to": "exchanges",
        "definition": { "federation-upstream-set": "all" },
    });
    site.put_policy("policies/there/federate", federate).await;

    // A link shows as a binding from the exchange here to a queue of its own.
    let is_linked = |exchange: &str| {
        let path = format!("exchanges/%2f/{}/bindings/source", site.name(exchange));
        site.look_up(&path).to_string().contains("federation: ")
    };
    until("the sites are linked", async || is_linked("Q.move")).await;
    // RabbitMQ 4.3 leaves a link's bindings behind if it stops that link while it is starting.
    let starting = "[L || L <- rabbit_federation_status:status(), \
                    proplists:get_value(status, L) =/= running].";
    until("every link runs", async || {
        site.broker.ctl(&["eval", starting]).await.unwrap().trim() == "[]"
    })
    .await;
    let check = format!("check Q --url {there}");
    let found = site.managed(&check).await.exits(6);
    found
        .says(".move: a policy sets federation-upstream-set")
        .says("the policy 'federate'");

    site.managed(&format!("{check} --fix --yes")).await.exits(0);
    until("our links end", async || {
        !is_linked("Q.move") && !is_linked("Q.dlx")
    })
    .await;
    assert_eq!(site.look_up("exchanges/there/events")["policy"], "federate");
    let parked_there = async || {
        let listed = site.dlx(&format!("list Q --bodies --url {there}")).await;
        listed.exits(0).json_lines().len()
    };
    let before = parked_there().await;
    let working = site.work(|_| Err(Failure::retry("down")));
    site.fill("Q", 1).await;
    site.await_depth("Q.parked", 1).await;
    assert_eq!(working.seen(2).await.len(), 2);
    assert_eq!(parked_there().await, before);
}

#[tokio::test]
async fn once_the_feature_flags_are_on_a_message_that_expires_is_parked() {
    let broker = Broker::builder().only_feature_flags(&["quorum_queue", "stream_queue"]);
    let site = Site::on(Arc::new(broker.start().await.unwrap()), |queue| queue).await;
    let expire_one = async || {
        let brief = BasicProperties::default().with_expiration("1".into());
        site.publish("", "Q", brief, b"0").await;
    };
    // 3.10 has neither flag, 4.0 requires the first, and 4.3 both.
    if site.is_at_least([3, 13]) && !site.is_at_least([4, 0]) {
        expire_one().await;
        let is_held = async || site.managed("check Q").await.contains("yet to confirm: 1");
        until("the broker holds it", is_held).await;
        site.managed("check Q")
            .await
            .exits(6)
            .says("message_containers is off");
        site.paste(site.managed("check Q").await.command("enable_feature_flag"))
            .await;
        site.managed("check Q")
            .await
            .exits(0)
            .says("x-first-death-reason=expired");
        let arguments = table([
            ("x-match", text("all-with-x")),
            ("x-first-death-queue", text(&site.queue)),
            ("x-first-death-reason", text("expired")),
        ]);
        let (lot, exchange) = (site.name("Q.parked"), site.name("Q.dlx"));
        let (lot, exchange, channel) = (lot.as_str(), exchange.as_str(), &site.channel);
        let bound = channel.queue_bind(
            lot.into(),
            exchange.into(),
            "".into(),
            Default::default(),
            arguments.clone(),
        );
        bound.await.unwrap();
        site.await_depth("Q.parked", 1).await;
        let unbound = channel.queue_unbind(lot.into(), exchange.into(), "".into(), arguments);
        unbound.await.unwrap();
        site.take_numbers("Q.parked").await;
    } else if site.is_at_least([4, 0]) && !site.is_at_least([4, 3]) {
        site.managed("check Q")
            .await
            .exits(0)
            .says("message_containers_deaths_v2 is off");
        site.paste(site.managed("check Q").await.command("enable_feature_flag"))
            .await;
    }
    site.managed("check Q").await.exits(0).never_says("is off");
    expire_one().await;
    site.await_depth("Q.parked", 1).await;
}
