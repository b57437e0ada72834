//! Looking at a parking lot that an administrator's policies and limits apply to.

use std::collections::BTreeSet;
use std::time::Duration;

use dlx_retry::lapin::BasicProperties;
use dlx_retry::lapin::types::AMQPValue;
use futures_util::future::join_all;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::site::{Ran, Site, id, table, text, until};

const READ_ONLY: [&str; 3] = ["^$", "^$", r"\.parked$"];

/// The ids that `list` gives, as numbers.
async fn listed(site: &Site, options: &str) -> Vec<u32> {
    let list = site.dlx(&format!("list Q --json {options}")).await;
    let number = |line: &serde_json::Value| u32::from_str_radix(line["id"].as_str()?, 16).ok();
    list.exits(0).json_lines().iter().flat_map(number).collect()
}

#[tokio::test]
async fn no_command_uses_a_message_up_under_any_delivery_limit() {
    let check = async |limit: u32| {
        let site = Site::with(|queue| queue.ttl(Duration::ZERO)).await;
        site.govern_lot(json!({ "delivery-limit": limit })).await;
        site.park(0..20).await;
        let bystander = AMQPValue::FieldArray(vec![text(&site.name("Q.suspects"))].into());
        let hazards = BasicProperties::default()
            .with_user_id("guest".into())
            .with_expiration("1".into())
            .with_headers(table([("CC", bystander)]));
        site.publish("", "Q", hazards, b"20").await;
        site.publish("", "Q", BasicProperties::default(), b"21")
            .await;
        site.await_depth("Q.parked", 22).await;
        // The publisher's own `CC` put one there, which expires.
        site.await_depth("Q.suspects", 0).await;

        let first = site.export().await;
        assert_eq!(first[21]["deaths"][0]["reason"], "expired");
        let show = format!("show Q {}", id(3));
        for line in [
            "list Q --sample 2",
            &show,
            "replay Q --all -n",
            "purge Q --all -n",
        ] {
            site.dlx(line).await.exits(0);
        }
        assert_eq!(site.export().await, first, "at a limit of {limit}");

        site.dlx(&format!("purge Q --id {} --yes", id(0)))
            .await
            .exits(0);
        assert_eq!(site.export().await, first[1..]);
        assert_eq!(site.depth("Q.suspects").await, 0);
    };
    join_all([0, 1, 5].map(check)).await;
}

#[tokio::test]
async fn a_limit_that_comes_after_many_looks_takes_nothing() {
    let site = Site::new().await;
    site.park(0..20).await;
    let reader = format!("--url {}", site.account(READ_ONLY));
    for _ in 0..4 {
        assert_eq!(listed(&site, &reader).await, Vec::from_iter(0..20));
    }
    site.govern_lot(json!({ "delivery-limit": 1 })).await;
    for _ in 0..3 {
        assert_eq!(listed(&site, "--all").await, Vec::from_iter(0..20));
    }
}

#[tokio::test]
async fn looks_that_are_killed_or_interrupted_use_nothing_up() {
    let site = Site::new().await;
    site.govern_lot(json!({ "delivery-limit": 1 })).await;
    site.park(0..1500).await;
    let reading = async || {
        let mut child = site.spawn("list Q --bodies");
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(lines.next_line().await.unwrap().is_some());
        (child, lines)
    };

    let (child, mut lines) = reading().await;
    let mut kill = tokio::process::Command::new("sh");
    kill.args(["-c", &format!("kill -INT {}", child.id().unwrap())]);
    assert!(kill.status().await.unwrap().success());
    while lines.next_line().await.unwrap().is_some() {}
    Ran::of(child).await.exits(5).says("interrupted");
    assert_eq!(listed(&site, "--all").await, Vec::from_iter(0..1500));

    for _ in 0..3 {
        reading().await.0.kill().await.unwrap();
    }
    let kept = BTreeSet::from_iter(site.take_numbers("Q.parked").await);
    assert_eq!(kept, (0..1500).collect());
}

#[tokio::test]
async fn a_long_parking_lot_keeps_its_front_and_is_copied_only_under_a_limit() {
    let site = Site::new().await;
    site.park(0..10_100).await;
    let sample = listed(&site, "--sample 20").await;
    // Before 4.3 one message goes to the back, to find out whether there is a limit.
    assert!(sample.is_sorted() && sample[19] <= 20, "{sample:?}");
    assert_eq!(listed(&site, "--sample 20").await, sample);

    // Earlier versions have no such policy.
    let delays = site.broker_is_at_least([4, 3]);
    if delays {
        site.govern_lot(json!({ "delayed-retry-type": "all", "delayed-retry-min": 2000 }))
            .await;
    }
    let look = site.dlx("list Q --sample 20").await.exits(0);
    assert_eq!(look.contains("delayed-retry-type"), delays, "{look:?}");
    assert!(site.depth("Q.parked").await >= 10_099);
    site.await_depth("Q.parked", 10_100).await;

    site.govern_lot(json!({ "delivery-limit": 1 })).await;
    for _ in 0..3 {
        assert_eq!(listed(&site, "--sample 20").await.len(), 20);
    }
    assert_eq!(site.surplus(0..10_100).await, 0);
}

#[tokio::test]
async fn priorities_neither_repeat_nor_skip_a_message() {
    let site = Site::new().await;
    site.govern_lot(json!({ "delivery-limit": 0 })).await;
    for number in 0..60u8 {
        let properties = BasicProperties::default().with_priority(number % 3 * 4);
        site.publish("", "Q.parked", properties, number.to_string().as_bytes())
            .await;
    }
    for _ in 0..2 {
        let export = site.export().await;
        let bodies = BTreeSet::from_iter(export.iter().map(|line| line["body"].as_str()));
        assert_eq!((export.len(), bodies.len()), (60, 60));
    }
    assert_eq!(site.surplus(0..60).await, 0);
}

#[tokio::test]
async fn a_full_parking_lot_is_listed_and_stays_whole() {
    let check = async |(overflow, max_length): (&str, u32)| {
        let site = Site::new().await;
        site.park(0..50).await;
        site.govern_lot(
            json!({ "max-length": max_length, "overflow": overflow, "delivery-limit": 2 }),
        )
        .await;
        for _ in 0..5 {
            let found = BTreeSet::from_iter(listed(&site, "--all").await);
            assert_eq!(found, (0..50).collect(), "{overflow} at {max_length}");
        }
        assert_eq!(site.surplus(0..50).await, 0);
    };
    let lots = [
        ("drop-head", 50),
        ("reject-publish", 49),
        ("reject-publish", 30),
    ];
    join_all(lots.map(check)).await;
}

#[tokio::test]
async fn a_message_too_large_to_copy_outlasts_the_limit_too() {
    let site = Site::new().await;
    site.govern_lot(json!({ "delivery-limit": 1 })).await;
    let filler = text(&"x".repeat(site.frame_max() - 100));
    let properties = BasicProperties::default().with_headers(table([("filler", filler)]));
    site.publish("", "Q.parked", properties, b"large").await;
    let first = site.export().await;
    assert_eq!(first[0]["body"], "large");
    for _ in 0..4 {
        assert!(site.export().await == first);
    }
}

#[tokio::test]
async fn an_account_that_cannot_copy_is_stopped_at_the_limit_and_loses_nothing() {
    let site = Site::new().await;
    site.govern_lot(json!({ "delivery-limit": 2 })).await;
    site.park(0..20).await;
    let list = format!("list Q --url {}", site.account(READ_ONLY));
    for _ in 0..2 {
        site.dlx(&list).await.exits(0).says("holds 20 messages");
    }
    for _ in 0..3 {
        let look = site.dlx(&list).await;
        if site.broker_is_at_least([4, 3]) {
            look.exits(0).says("holds 20 messages");
        } else {
            look.exits(1).says("delivery-limit").says("ACCESS_REFUSED");
        }
    }
    if !site.broker_is_at_least([4, 3]) {
        assert_eq!(site.depth("Q.parked").await, 19);
        site.dlx("replay Q --from Q.parked.rescued.jsonl --yes")
            .await
            .exits(0);
    }
    assert_eq!(site.surplus(0..20).await, 0);
}

#[tokio::test]
async fn a_policy_that_delays_requeues_hides_nothing_or_is_named() {
    let site = Site::new().await;
    site.park(0..20).await;
    // Earlier versions have no such policy.
    let delays = site.broker_is_at_least([4, 3]);
    if delays {
        site.govern_lot(json!({ "delayed-retry-type": "all", "delayed-retry-min": 600_000 }))
            .await;
    }
    for _ in 0..2 {
        site.dlx("list Q").await.exits(0).says("holds 20 messages");
    }
    assert_eq!(site.dlx("status Q").await.row("parking lot")[3], "20");

    let list = format!("list Q --url {}", site.account(READ_ONLY));
    for _ in 0..2 {
        let look = site.dlx(&list).await.exits(0);
        assert_eq!(look.contains("delayed-retry-type"), delays, "{look:?}");
    }
    until("the status counts them", async || {
        let status = site.managed("status Q").await.exits(0);
        if delays {
            status.contains("also holds 20 messages that a `delayed-retry-type` policy hides")
        } else {
            status.row("parking lot")[3] == "20"
        }
    })
    .await;
}

#[tokio::test]
async fn listing_works_at_the_vhosts_limits_on_queues_and_connections() {
    let site = Site::in_own_vhost().await;
    site.govern_lot(json!({ "delivery-limit": 1 })).await;
    site.park(0..20).await;
    // The test holds one connection itself.
    for (limit, value) in [("max-queues", 4), ("max-connections", 2)] {
        let path = format!("vhost-limits/{}/{limit}", site.queue);
        site.put(&path, json!({ "value": value }));
    }
    for _ in 0..3 {
        until("the last connection is free again", async || {
            let look = site.dlx("list Q").await;
            if look.contains("connection limit") {
                return false;
            }
            look.exits(0).says("holds 20 messages");
            true
        })
        .await;
    }
    assert_eq!(site.take_numbers("Q.parked").await, Vec::from_iter(0..20));
}

#[tokio::test]
async fn after_a_killed_look_the_next_holds_few_messages_at_a_time() {
    let site = Site::new().await;
    site.govern_lot(json!({ "delivery-limit": 1 })).await;
    site.park(0..1000).await;
    // A reader that dies with them all leaves each at the limit.
    let dying = dlx_retry::lapin::Connection::connect(site.broker.url(), Default::default());
    let dying = dying.await.unwrap();
    let channel = dying.create_channel().await.unwrap();
    let (lot, (options, arguments)) = (site.name("Q.parked").into(), Default::default());
    let _consumer = channel
        .basic_consume(lot, "".into(), options, arguments)
        .await
        .unwrap();
    site.await_depth("Q.parked", 0).await;
    dying.close(200, "".into()).await.unwrap();
    site.await_depth("Q.parked", 1000).await;

    let mut most_held = 0;
    let watch = async {
        loop {
            // A queue that is too busy to count says 0.
            let depth = site.depth("Q.parked").await;
            most_held = most_held.max(1000u32.saturating_sub(depth) % 1000);
        }
    };
    let numbers = tokio::select! {
        numbers = listed(&site, "--all") => numbers,
        never = watch => never,
    };
    assert_eq!(numbers, Vec::from_iter(0..1000));
    assert!(most_held <= 32, "it held {most_held}");
}
