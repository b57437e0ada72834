//! `replay`.

use std::time::{Duration, Instant};

use dlx_retry::lapin::types::AMQPValue;
use dlx_retry::lapin::{BasicProperties, Connection};
use dlx_retry::parking_lot::Run;
use dlx_retry::{Exchange, Failure, Message, ParkingLot};

use crate::site::{Ran, Site, id, table, text};

fn fail(_: &Message) -> Result<(), Failure> {
    Err(Failure::retry("still broken"))
}

#[tokio::test]
async fn a_replay_reaches_its_own_queue_alone_with_fresh_retries() {
    let site = Site::with(|queue| {
        let events = Exchange::fanout(format!("{}-events", queue.name()));
        queue.bind(events, "")
    })
    .await;
    let (other, events) = (site.name("Q-other"), site.name("Q-events"));
    let durable = dlx_retry::lapin::options::QueueDeclareOptions {
        durable: true,
        ..Default::default()
    };
    site.channel
        .queue_declare(other.clone().into(), durable, Default::default())
        .await
        .unwrap();
    let (options, arguments) = Default::default();
    site.channel
        .queue_bind(
            other.clone().into(),
            events.into(),
            "".into(),
            options,
            arguments,
        )
        .await
        .unwrap();
    let worker = site.work(fail);
    let copied = table([("CC", AMQPValue::FieldArray(vec![text(&other)].into()))]);
    site.publish(
        "Q-events",
        "paid",
        BasicProperties::default().with_headers(copied),
        b"",
    )
    .await;
    site.await_depth("Q.parked", 1).await;

    site.dlx("replay Q --all --yes")
        .await
        .exits(0)
        .says("Replayed 1 message ");
    let attempts = worker
        .seen(4)
        .await
        .into_iter()
        .map(|message| message.attempt().number());
    assert_eq!(Vec::from_iter(attempts), [1, 2, 1, 2]);
    site.await_depth("Q.parked", 1).await;
    assert_eq!(site.depth("Q-other").await, 1);
}

#[tokio::test]
async fn the_message_stays_the_publishers_through_a_replay_and_an_export() {
    let site = Site::with(|queue| {
        let events = Exchange::topic(format!("{}-events", queue.name()));
        queue.bind(events, "order.*")
    })
    .await;
    let headers = table([
        ("binary", AMQPValue::LongString(vec![0xff, 0].into())),
        ("bytes", AMQPValue::ByteArray(vec![1, 2].into())),
        ("large", AMQPValue::LongLongInt(i64::MAX)),
        (
            "nested",
            AMQPValue::FieldTable(table([("small", AMQPValue::ShortInt(-2))])),
        ),
    ]);
    let every = BasicProperties::default()
        .with_content_type("application/x-thing".into())
        .with_content_encoding("raw".into())
        .with_headers(headers)
        .with_delivery_mode(2)
        .with_priority(9)
        .with_correlation_id("c-1".into())
        .with_reply_to("answers".into())
        .with_expiration("600000".into())
        .with_message_id("m-1".into())
        .with_timestamp(1_700_000_000)
        .with_type("order".into())
        .with_user_id("guest".into())
        .with_app_id("shop".into());
    let worker = site.work(|_| Err(Failure::permanent("no")));
    let sent = [
        ("order.every", every, &b"\x00\xff\r\n"[..]),
        ("order.none", BasicProperties::default(), b""),
    ];
    for (key, properties, body) in &sent {
        site.publish("Q-events", key, properties.clone(), body)
            .await;
    }
    site.await_depth("Q.parked", 2).await;

    // Not the account in `user_id`, and with no more permission than the manual asks for.
    let mut operator = site.account(["^$", r"\.move$", r"\.parked$"]);
    if site.broker.version().starts_with("4.3") {
        // It counts a queue's consumers only for an account with some permission on that queue.
        let line = format!("replay Q --all --yes --url {operator}");
        site.dlx(&line).await.exits(1).says("read or configure");
        operator = site.account(["^$", r"\.move$", &format!(r"^{}(\.parked)?$", site.queue)]);
    }
    site.dlx(&format!("replay Q --all --yes --url {operator}"))
        .await
        .exits(0);
    worker.seen(4).await;
    site.await_depth("Q.parked", 2).await;
    site.write(
        "export.jsonl",
        site.dlx("list Q --bodies").await.exits(0).out,
    );
    site.dlx(&format!(
        "replay Q --from export.jsonl --yes --url {operator}"
    ))
    .await
    .exits(0);

    let seen = worker.seen(6).await;
    for (key, properties, body) in &sent {
        let attempts = Vec::from_iter(seen.iter().filter(|message| message.routing_key() == *key));
        assert_eq!(attempts.len(), 3);
        for message in attempts {
            assert_eq!(message.exchange(), site.name("Q-events"));
            assert_eq!(
                (message.properties(), &message.body()[..]),
                (properties, *body)
            );
        }
    }
}

#[tokio::test]
async fn what_the_broker_parked_is_replayed_with_its_route_and_does_not_expire_again() {
    let site = Site::new().await;
    let properties = BasicProperties::default().with_expiration("1".into());
    for _ in 0..3 {
        site.publish("", "Q", properties.clone(), b"alike in every way")
            .await;
    }
    site.await_depth("Q.parked", 3).await;

    site.dlx("replay Q --reason expired --limit 2 --yes")
        .await
        .exits(0);
    assert_eq!(site.depth("Q.parked").await, 1);
    for message in site.work(|_| Ok(())).seen(2).await {
        assert_eq!(
            (message.exchange(), message.routing_key()),
            ("", &*site.queue)
        );
        assert_eq!(
            (message.properties(), message.attempt().number()),
            (&properties, 1)
        );
    }
}

#[tokio::test]
async fn it_ends_with_the_messages_that_were_there_though_later_ones_have_priority() {
    let site = Site::new().await;
    site.park(0..100).await;
    let mut lot = ParkingLot::open(site.broker.url(), &site.queue)
        .await
        .unwrap();
    let all = lot.select_all().await.unwrap();
    let now = jiff::Timestamp::now().to_string();
    for number in 100..110 {
        let parked = table([("dlx-retry-last-failure", text(&now))]);
        let properties = BasicProperties::default()
            .with_priority(9)
            .with_headers(parked);
        site.publish(
            "Q.move",
            "Q.parked",
            properties,
            number.to_string().as_bytes(),
        )
        .await;
    }
    assert_eq!(lot.replay(all, Run::default()).await.unwrap().done, 100);
    assert_eq!(site.take_numbers("Q").await, Vec::from_iter(0..100));
    assert_eq!(site.depth("Q.parked").await, 10);
}

#[tokio::test]
async fn it_stops_early_when_the_messages_are_parked_again() {
    let site = Site::new().await;
    site.park(0..600).await;
    let _worker = site.work(|_| Err(Failure::permanent("still broken")));
    let stopped = site
        .dlx("replay Q --all --rate 40 --yes --json")
        .await
        .exits(5);
    let stopped = stopped.says("failing again").json();
    assert_eq!(stopped["ending"], "parked_again");
    assert!(stopped["done"].as_u64().unwrap() < 600);
    site.await_depth("Q.parked", 600).await;

    site.dlx("replay Q --all --keep-going --yes")
        .await
        .exits(0)
        .says("Replayed 600 messages");
    site.await_depth("Q.parked", 600).await;
}

#[tokio::test]
async fn a_rate_is_a_ceiling() {
    let site = Site::new().await;
    site.park(0..21).await;
    let began = Instant::now();
    site.dlx("replay Q --all --rate 1200/m --yes")
        .await
        .exits(0);
    assert!(began.elapsed() >= Duration::from_secs(1));
    assert_eq!(site.depth("Q").await, 21);
}

#[tokio::test]
async fn sigkill_loses_nothing() {
    let site = Site::new().await;
    site.park(0..3000).await;
    for line in [
        "replay Q --error declined --rate 300 -y",
        "replay Q --all --rate 1000 -y",
        "replay Q --all -y",
    ] {
        let before = site.depth("Q").await;
        let mut child = site.spawn(line);
        crate::site::until("it is under way", async || site.depth("Q").await > before).await;
        child.kill().await.unwrap();
        // The lock has gone with it.
        site.dlx("list Q --sample 1").await.exits(0);
    }
    assert!(site.surplus(0..3000).await < 3000);
}

#[cfg(unix)]
#[tokio::test]
async fn ctrl_c_stops_with_no_duplicates() {
    let site = Site::new().await;
    site.park(0..1000).await;
    let child = site.spawn("replay Q --all --rate 50 --yes --json");
    site.await_any("Q").await;
    let mut kill = tokio::process::Command::new("sh");
    kill.args(["-c", &format!("kill -INT {}", child.id().unwrap())]);
    assert!(kill.status().await.unwrap().success());

    let result = Ran::of(child).await.exits(5).json();
    assert_eq!(result["ending"], "interrupted");
    assert_eq!(result["done"], site.depth("Q").await);
    assert_eq!(site.surplus(0..1000).await, 0);
}

#[tokio::test]
async fn a_work_queue_that_is_full_or_unreachable_leaves_the_rest_parked() {
    let site = Site::with(|queue| queue.classic().max_length(5)).await;
    site.park(0..50).await;
    site.dlx("replay Q --all --yes")
        .await
        .exits(1)
        .says("Replayed 5 of 50")
        .says("may be full");

    let (queue, moves) = (site.name("Q"), site.name("Q.move"));
    site.channel
        .queue_unbind(
            queue.clone().into(),
            moves.into(),
            queue.into(),
            Default::default(),
        )
        .await
        .unwrap();
    site.dlx("replay Q --all --yes")
        .await
        .exits(3)
        .says("reached no queue");
    assert_eq!(site.surplus(0..50).await, 0);
}

#[tokio::test]
async fn a_missing_permission_is_named() {
    let site = Site::new().await;
    site.park(0..5).await;
    let reader = site.account(["^$", "^$", r"\.parked$"]);
    site.dlx(&format!("list Q --url {reader}")).await.exits(0);
    let refused = site
        .dlx(&format!("replay Q --all --yes --url {reader}"))
        .await;
    refused
        .exits(1)
        .says("ACCESS_REFUSED")
        .says(&site.name("Q.move"));
    assert_eq!(site.depth("Q.parked").await, 5);
}

#[tokio::test]
async fn a_message_too_large_to_publish_whole_stays_parked() {
    let site = Site::new().await;
    site.park(0..3).await;
    let connection = Connection::connect(site.broker.url(), Default::default())
        .await
        .unwrap();
    let filler = "x".repeat(connection.configuration().frame_max() as usize - 100);
    let properties = BasicProperties::default().with_headers(table([("filler", text(&filler))]));
    site.publish("", "Q.parked", properties, b"3").await;
    site.park(4..60).await;

    // With no time to hold anything, each page is a new walk that meets it again.
    let ran = site.dlx("replay Q --all --hold 1ms --yes --json").await;
    let result = ran.exits(5).says("cannot be sent unchanged").json();
    assert_eq!((&result["done"], &result["left"]), (&59.into(), &1.into()));
    assert_eq!(site.take_numbers("Q.parked").await, [3]);
}

#[tokio::test]
async fn nothing_moves_without_a_choice_and_consent() {
    let site = Site::new().await;
    site.park(0..6).await;
    for verb in ["replay", "purge"] {
        site.dlx(&format!("{verb} Q --yes"))
            .await
            .exits(2)
            .says("say which messages");
        site.dlx(&format!("{verb} Q --all"))
            .await
            .exits(2)
            .says("--yes");
        site.dlx(&format!("{verb} Q --all --kind x --yes"))
            .await
            .exits(2);
        site.dlx(&format!("{verb} Q --id {},{} --yes", id(1), id(99)))
            .await
            .exits(3)
            .says(&id(99));
        site.dlx(&format!("{verb} Q --kind x --yes"))
            .await
            .exits(0)
            .says("nothing to");
        site.dlx(&format!("{verb} Q --error declined --dry-run"))
            .await
            .exits(0)
            .says(" 2 messages");
    }
    assert_eq!(
        (site.depth("Q.parked").await, site.depth("Q").await),
        (6, 0)
    );
}
