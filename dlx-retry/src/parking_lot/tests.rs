use std::collections::BTreeSet;
use std::time::Duration;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, DecimalValue, FieldTable};
use proptest::prelude::*;
use tokio::time::Instant;

use super::backup::limit_reached;
use super::fold::fold;
use super::pace::Pace;
use super::relapse::{Relapse, Tally};
use super::{Parked, Run, Selection, fresh_copy};
use crate::format::headers::{self, from_text};
use crate::format::record::Delivery;
use crate::format::topology::Names;
use crate::support::seeded;

/// Files like this one are kept by users. Never edit it: add a format.
const FORMAT_1: &str = include_str!("format-1.jsonl");

fn fixture(line: usize) -> Parked {
    Parked::from_json(FORMAT_1.lines().nth(line).unwrap()).unwrap()
}

fn table<Name: Into<String>>(entries: impl IntoIterator<Item = (Name, AMQPValue)>) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in entries {
        table.insert(name.into().into(), value);
    }
    table
}

#[test]
fn format_1_is_read_and_written_as_it_always_was() {
    for line in FORMAT_1.lines() {
        assert_eq!(Parked::from_json(line).unwrap().to_json(), line);
    }
    let message = fixture(0);
    let header = |name| headers::get(&message.properties, name).cloned().unwrap();
    let price = DecimalValue {
        scale: 2,
        value: 1999,
    };
    assert_eq!(header("decimal"), AMQPValue::DecimalValue(price));
    assert_eq!(header("binary"), from_text([0xff, 0]));
    assert_eq!(header("large"), AMQPValue::LongLongInt(i64::MAX));
    assert_eq!(message.body, "{\"cents\":1999}\n");
}

#[test]
fn the_id_of_what_the_broker_parked_is_that_in_old_exports_however_often_it_is_delivered() {
    for deliveries in [0i64, 7] {
        let death = table([
            ("queue", from_text("orders")),
            ("reason", from_text("expired")),
            ("count", 1i64.into()),
            ("time", AMQPValue::Timestamp(1_772_357_400)),
            ("exchange", from_text("shop")),
            (
                "routing-keys",
                AMQPValue::FieldArray(vec![from_text("order.paid")].into()),
            ),
            ("original-expiration", from_text("5")),
        ]);
        let mut delivery = Delivery {
            redelivered: deliveries > 0,
            exchange: "orders.dlx".into(),
            routing_key: "order.paid".into(),
            body: vec![0, 0xff].into(),
            ..Delivery::default()
        };
        delivery.properties = BasicProperties::default().with_headers(table([
            (
                "x-death",
                AMQPValue::FieldArray(vec![AMQPValue::FieldTable(death)].into()),
            ),
            ("x-delivery-count", deliveries.into()),
        ]));
        assert_eq!(
            Parked::read(&Names::new("orders").unwrap(), delivery),
            fixture(1)
        );
    }
}

#[test]
fn ids_and_numbers_fold_and_words_do_not() {
    for (error, folded) in [
        ("order 17 not found.", "order * not found."),
        (
            "no user 3f2a91c0-7be4-4d18-9c3b-0a1b2c3d4e5f: gone",
            "no user *: gone",
        ),
        (
            "connect to 10.0.0.1:5432 failed after 1.5s.",
            "connect to * failed after *.",
        ),
        (
            "charge ch_MmlLrLkdIwHuix of -12.50 for ann@example.com",
            "charge * of * for *",
        ),
        (
            "order=ord_deadbeef status=open items=[1, 2, 3]",
            "order=* status=open items=[*]",
        ),
        (
            "GET https://shop/orders/17/items at 2026-03-01T09:30:00Z",
            "GET https://shop/orders/*/items at *",
        ),
        (
            "ConnectionRefused: missing field `unit_price`",
            "ConnectionRefused: missing field `unit_price`",
        ),
        ("注文17が見つかりません", "注文*が見つかりません"),
    ] {
        assert_eq!(fold(error), folded);
    }
}

#[test]
fn random_ids_almost_never_split_a_group() {
    let mut random = fastrand::Rng::with_seed(1);
    let groups: BTreeSet<_> = (0..20_000)
        .map(|_| {
            let token: String = (0..14).map(|_| random.alphanumeric()).collect();
            fold(&format!("ch_{token} of {:08x} failed", random.u32(..)))
        })
        .collect();
    assert_eq!(groups, ["* of * failed".into()].into());
}

#[test]
fn a_selection_gives_each_id_as_often_as_it_was_counted() {
    let (twin, other) = (fixture(0).id, fixture(1).id);
    let mut selection = Selection::from_iter([twin, twin]);
    selection.begin();
    let claims = [other, twin, twin, twin].map(|id| selection.claim(id).is_some());
    assert_eq!(claims, [false, true, true, false]);
    assert!(selection.is_empty());
}

#[test]
fn a_clone_of_a_selection_takes_only_what_the_original_left() {
    let (removed, left) = (fixture(0).id, fixture(1).id);
    let mut original = Selection::from_iter([removed, left]);
    let mut clone = original.clone();
    original.begin();
    original.claim(removed).unwrap().removed();
    assert!(original.claim(left).is_some());

    clone.begin();
    let claims = [removed, left].map(|id| clone.claim(id).is_some());
    assert_eq!(claims, [false, true]);
}

#[test]
fn a_fresh_copy_reads_the_same_and_carries_nothing_that_the_broker_acts_on() {
    let names = Names::new("orders").unwrap();
    for mut message in [fixture(0), fixture(1)] {
        let keys = AMQPValue::FieldArray(vec![from_text("audit")].into());
        message.properties = (message.properties.with_user_id("shop".into()))
            .with_expiration("5".into())
            .with_headers(table([("CC", keys)]));
        let copy = fresh_copy::plain(&names, &message, Some(7), 4096).unwrap();
        assert_eq!(copy.read(&names), message);
        assert_eq!(copy.body, message.body);
        let live = (copy.properties.user_id(), copy.properties.expiration());
        assert_eq!(live, (&None, &None));
        let names = headers::all(&copy.properties).map(|(name, _)| name.as_str());
        let foreign = Vec::from_iter(names.filter(|name| !name.starts_with(headers::PREFIX)));
        assert_eq!(foreign, [headers::RECEIVED_FROM]);
    }
}

#[test]
fn headers_that_do_not_fit_a_frame_are_packed_and_never_dropped() {
    let (names, mut message) = (Names::new("orders").unwrap(), fixture(0));
    let filler = table([("filler", from_text("x".repeat(4000)))]);
    message.properties = message.properties.with_headers(filler);
    assert!(fresh_copy::plain(&names, &message, None, 4096).is_none());
    assert_eq!(fresh_copy::packed(&message).read(&names), message);
}

#[test]
fn a_delivery_limit_is_blamed_only_for_about_all_of_the_most_delivered() {
    let counts = [[5; 10], [2; 10]].concat();
    let limits = [0, 2, 9, 10, 19, 20].map(|missing| limit_reached(&counts, missing));
    assert_eq!(limits, [None, None, Some(5), Some(5), Some(2), Some(2)]);
}

#[test]
fn a_pause_is_not_made_up_for_with_a_burst() {
    let (mut pace, start) = (Pace::new(Duration::from_millis(100)), Instant::now());
    assert_eq!(pace.due(start), None);
    assert_eq!(pace.due(start), Some(start + Duration::from_millis(100)));
    let later = start + Duration::from_secs(60);
    assert_eq!(pace.due(later), None);
    assert_eq!(pace.due(later), Some(later + Duration::from_millis(50)));
}

#[test]
fn a_rate_that_is_no_rate_is_refused() {
    for rate in [0.0, -1.0, f64::NAN, 0.001] {
        assert!(Run::default().rate(rate).interval().is_err(), "{rate}");
    }
    assert!(Run::default().rate(1.0 / 60.0).interval().is_ok());
}

/// After how many of 100,000 replays it stops, if `parked` gives the arrivals by then.
fn stops_after(parked: impl Fn(u64) -> u64) -> Option<u64> {
    let mut relapse = Relapse::default();
    (0..100_000).step_by(25).find(|&replayed| {
        let parked = parked(replayed);
        relapse.is_evident(Tally { replayed, parked })
    })
}

#[test]
fn a_relapse_is_noticed_soon_however_late_it_begins() {
    assert_eq!(stops_after(|replayed| replayed), Some(25));
    assert_eq!(
        stops_after(|replayed| replayed.saturating_sub(50_000)),
        Some(51_000)
    );
    assert_eq!(stops_after(|replayed| replayed / 4), None);
    assert_eq!(stops_after(|_| 9), None);
}

fn values() -> impl Strategy<Value = AMQPValue> {
    let bytes = || prop::collection::vec(any::<u8>(), 0..6);
    let leaf = prop_oneof![
        any::<String>().prop_map(from_text),
        bytes().prop_map(from_text),
        bytes().prop_map(|bytes| AMQPValue::ByteArray(bytes.into())),
        any::<i64>().prop_map(AMQPValue::LongLongInt),
        any::<u64>().prop_map(AMQPValue::Timestamp),
        any::<f32>().prop_map(AMQPValue::Float),
        any::<f64>().prop_map(AMQPValue::Double),
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3)
                .prop_map(|items| AMQPValue::FieldArray(items.into())),
            prop::collection::vec(("(?s).{0,5}", inner), 0..3)
                .prop_map(|entries| AMQPValue::FieldTable(table(entries))),
        ]
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn an_export_loses_nothing(value in values(), body: Vec<u8>, error in "(?s).{0,20}") {
        let properties = BasicProperties::default().with_headers(table([("h", value)]));
        let message = Parked { properties, error, body: body.into(), ..fixture(0) };
        let line = message.to_json();
        prop_assert!(!line.contains(char::is_control));
        prop_assert_eq!(Parked::from_json(&line), Ok(message));
    }

    #[test]
    fn any_text_folds_and_never_grows(error in "[a-fA-F0-9é_=@.:/, -]{0,30}") {
        prop_assert!(fold(&error).len() <= error.len());
    }
}
