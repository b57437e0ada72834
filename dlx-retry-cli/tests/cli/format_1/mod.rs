//! What the first release stored opens whole. The README here describes the data.

mod restore;

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use dlx_retry::lapin::BasicProperties;
use dlx_retry::lapin::types::AMQPValue;
use dlx_retry::parking_lot::Parked;
use dlx_retry::{Consumer, Exchange, Failure, Message, ParkingLot, Policy, Queue, Reason, Worker};
use serde_json::Value;

use self::restore::{Stored, restore};
use crate::site::{Site, table, text, until};

macro_rules! stored_on {
    ($version:literal) => {
        Stored {
            definitions: include_str!(concat!($version, "/definitions.json")),
            messages: include_str!(concat!($version, "/messages.jsonl")),
            export: include_str!(concat!($version, "/export.jsonl")),
        }
    };
}

/// The messages that were not yet parked, and the attempts that each has left.
const UNFINISHED: [(&str, &[u32]); 3] = [
    ("moved", &[2, 3, 4]),
    ("suspect", &[2, 3, 4]),
    ("waiting", &[3, 4]),
];
const PARKED: [(&str, Reason, u32); 3] = [
    ("exhausted", Reason::Exhausted, 4),
    ("expired", Reason::Expired, 0),
    ("permanent", Reason::Permanent, 1),
];

#[tokio::test]
async fn what_the_first_release_stored_on_this_kind_of_broker_is_format_1() {
    let site = Site::new().await;
    if retries_by_nack(&site) {
        // Two nacks before the upgrade, and one after it.
        upgrade(&site, stored_on!("4.2.5"), 3).await;
    } else {
        upgrade(&site, stored_on!("3.10.8"), 0).await;
    }
}

#[tokio::test]
async fn what_it_stored_before_the_broker_was_upgraded_too_is_format_1() {
    let site = Site::new().await;
    let nacks = retries_by_nack(&site).into();
    upgrade(&site, stored_on!("3.10.8"), nacks).await;
}

fn retries_by_nack(site: &Site) -> bool {
    let version = site.broker.version().split('.');
    version.map(|n| n.parse().unwrap_or(0)).ge([3, 13, 3])
}

/// `nacks` is how often the waiting message will have been nacked by its last attempt.
async fn upgrade(site: &Site, stored: Stored, nacks: u32) {
    let url = restore(site, &stored).await;
    check_parking_lot(site, &url, stored.export).await;

    let seen = Arc::new(Mutex::new(Vec::new()));
    let worker = Worker::new(&url).consume(consumer(seen.clone()));
    let operator = async {
        let calls = |count| {
            until("the handler has run", {
                let seen = seen.clone();
                async move || seen.lock().unwrap().len() >= count
            })
        };
        calls(8).await;
        site.write("export.jsonl", stored.export);
        let replay = format!("replay orders --from export.jsonl --yes --url {url}");
        site.dlx(&replay).await.exits(0);
        calls(11).await;
    };
    worker.run_until(operator).await.unwrap();

    let seen = seen.lock().unwrap().clone();
    let calls = |name| {
        seen.iter()
            .filter(move |call| id(call.properties()) == name)
    };
    let replayed = PARKED.map(|(name, ..)| (name, &[1][..]));
    for (name, attempts) in UNFINISHED.into_iter().chain(replayed) {
        let numbers = calls(name).map(|call| call.attempt().number());
        assert_eq!(Vec::from_iter(numbers), attempts, "{name}");
        for call in calls(name) {
            let route = (call.exchange(), call.routing_key());
            assert_as_published(name, route, call.properties(), call.body());
        }
    }
    let deaths = calls("waiting").next_back().unwrap().deaths();
    assert_eq!(deaths[0].queue, "orders.retry.3.200ms");
    let rejected = deaths.iter().find(|death| death.reason == Reason::Rejected);
    assert_eq!(rejected.map_or(0, |death| death.count), nacks);

    // The replay has removed the old ones by their ids.
    let spent = UNFINISHED.map(|(name, _)| (name, Reason::Exhausted, 4));
    assert_parked(&scan(&url).await, spent);
}

async fn check_parking_lot(site: &Site, url: &str, export: &str) {
    let parked = scan(url).await;
    assert_parked(&parked, PARKED);
    let exported = export.lines().map(|line| Parked::from_json(line).unwrap());
    assert_eq!(parked, Vec::from_iter(exported));

    let listed = site.dlx(&format!("list orders --bodies --url {url}")).await;
    let listed = listed.exits(0).json_lines();
    assert_eq!(listed.len(), PARKED.len());
    for (now, then) in listed.iter().zip(export.lines()) {
        // A later release may add fields.
        let then: Value = serde_json::from_str(then).unwrap();
        for (field, value) in then.as_object().unwrap() {
            assert_eq!(now.get(field), Some(value), "{field}");
        }
    }
}

/// The settings that the first release ran with. Only the replayed messages succeed.
fn consumer(seen: Arc<Mutex<Vec<Message>>>) -> Consumer {
    let queue = Queue::new("orders").bind(Exchange::topic("shop"), "order.*");
    let policy = Policy::default().backoff("100ms, 1500ms, 200ms".parse().unwrap());
    Consumer::new(queue, policy, move |message: Message| {
        let replayed = PARKED.iter().any(|old| old.0 == id(message.properties()));
        seen.lock().unwrap().push(message);
        std::future::ready(replayed.then_some(()).ok_or(Failure::retry("declined")))
    })
}

async fn scan(url: &str) -> Vec<Parked> {
    let mut lot = ParkingLot::open(url, "orders").await.unwrap();
    let mut parked = Vec::new();
    let keep = |message| {
        parked.push(message);
        ControlFlow::Continue(())
    };
    lot.scan(keep).await.unwrap();
    lot.close().await;
    parked
}

fn id(properties: &BasicProperties) -> &str {
    properties.message_id().as_ref().unwrap().as_str()
}

fn assert_parked(parked: &[Parked], expected: [(&str, Reason, u32); 3]) {
    let mut found = Vec::new();
    for message in parked {
        let name = id(&message.properties);
        let route = (message.exchange.as_str(), message.routing_key.as_str());
        assert_as_published(name, route, &message.properties, &message.body);
        found.push((name, message.reason, message.attempts));
    }
    found.sort_by_key(|(name, ..)| *name);
    assert_eq!(found, expected);
}

fn assert_as_published(name: &str, route: (&str, &str), properties: &BasicProperties, body: &[u8]) {
    let array = |items: &[AMQPValue]| AMQPValue::FieldArray(items.to_vec().into());
    let published = BasicProperties::default()
        .with_headers(table([
            ("tenant", text("acme")),
            ("cents", AMQPValue::LongInt(1999)),
            ("tags", array(&[text("é"), true.into()])),
            ("CC", array(&[text("audit")])),
        ]))
        .with_message_id(name.into())
        .with_content_type("application/json".into())
        .with_correlation_id("c-1".into())
        .with_reply_to("answers".into())
        .with_type("order".into())
        .with_app_id("till".into())
        .with_user_id("guest".into())
        .with_delivery_mode(2)
        .with_priority(3)
        .with_timestamp(1_772_357_400)
        .with_expiration(if name == "expired" { "1" } else { "600000" }.into());
    assert_eq!(properties, &published);
    assert_eq!(route, ("shop", format!("order.{name}").as_str()));
    assert_eq!(body, format!(r#"{{"order":"{name}"}}"#).as_bytes());
}
