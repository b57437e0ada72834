use std::time::{Duration, SystemTime};

use lapin::BasicProperties;
use lapin::protocol::basic::gen_properties;
use lapin::types::{AMQPValue, FieldTable};
use proptest::prelude::*;
use proptest::sample::select;

use super::copy::{ParkedStamp, Purpose, Stamp, copy, frame_size};
use super::*;
use crate::format::headers;
use crate::format::headers::from_text;
use crate::format::topology::Names;
use crate::model::{Cause, Reason};
use crate::support::seeded;

const FRAME_MAX: usize = 131_072;

fn table(entries: impl IntoIterator<Item = (impl Into<String>, AMQPValue)>) -> FieldTable {
    let entries = entries
        .into_iter()
        .map(|(name, value)| (name.into().into(), value));
    entries.collect::<std::collections::BTreeMap<_, _>>().into()
}

fn read(exchange: &str, redelivered: bool, properties: &BasicProperties) -> History {
    History::read(
        &Names::new("q").unwrap(),
        Envelope {
            exchange,
            redelivered,
            properties,
        },
    )
}

fn deaths(entries: impl IntoIterator<Item = (&'static str, &'static str, AMQPValue)>) -> AMQPValue {
    let entry = |(queue, reason, count)| {
        let keys = AMQPValue::FieldArray(vec![from_text("order.paid")].into());
        let route = [("exchange", from_text("events")), ("routing-keys", keys)];
        table(route.into_iter().chain([
            ("queue", from_text(queue)),
            ("reason", from_text(reason)),
            ("count", count),
        ]))
        .into()
    };
    AMQPValue::FieldArray(Vec::from_iter(entries.into_iter().map(entry)).into())
}

fn stamp(failures: u32, cause: Option<&Cause>) -> Stamp<'_> {
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000);
    Stamp {
        queue: "q",
        exchange: "events",
        routing_key: "order.paid",
        failures,
        interruptions: 1,
        first_failure: Some(time),
        purpose: cause.map_or(Purpose::Plain, |cause| {
            Purpose::Parked(ParkedStamp {
                kind: cause.kind,
                id: 0xabc,
                cause,
                time: time + Duration::from_millis(1500),
                handler: "app::charge",
                route: None,
                host: "web-1",
            })
        }),
    }
}

fn cause(error: String) -> Cause {
    Cause {
        reason: Reason::Exhausted,
        error,
        kind: Some("db"),
        attempts: 4,
    }
}

#[test]
fn the_headers_for_order_and_suspects_are_format_1() {
    let header = |purpose, name| {
        let stamp = Stamp {
            purpose,
            ..stamp(1, None)
        };
        let copy = copy(&BasicProperties::default(), stamp, FRAME_MAX);
        crate::format::headers::get(&copy.properties, name).cloned()
    };
    let ordered = Purpose::Ordered {
        place: 7,
        due: Some(SystemTime::UNIX_EPOCH + Duration::from_millis(1500)),
    };
    assert_eq!(header(ordered, "dlx-retry-place"), Some(7i64.into()));
    let due = from_text("1970-01-01T00:00:01.500Z");
    assert_eq!(header(ordered, "dlx-retry-due"), Some(due));
    assert_eq!(
        header(Purpose::Suspect, "dlx-retry-suspect"),
        Some(true.into())
    );
}

/// Waiting and parked messages hold these headers. A change here needs a migration.
#[test]
fn the_stored_headers_are_format_1() {
    let cc = AMQPValue::FieldArray(vec![from_text("audit")].into());
    let original = BasicProperties::default()
        .with_user_id("shop".into())
        .with_expiration("5000".into())
        .with_headers(table([("CC", cc.clone()), ("tenant", from_text("acme"))]));
    let stored = BasicProperties::default().with_headers(table([
        ("tenant", from_text("acme")),
        ("dlx-retry-queue", from_text("q")),
        ("dlx-retry-attempts", 4i64.into()),
        ("dlx-retry-interruptions", 1i64.into()),
        (
            "dlx-retry-first-failure",
            from_text("2023-11-14T22:13:20.000Z"),
        ),
        (
            "dlx-retry-last-failure",
            from_text("2023-11-14T22:13:21.500Z"),
        ),
        ("dlx-retry-id", from_text("0000000000000abc")),
        ("dlx-retry-reason", from_text("exhausted")),
        ("dlx-retry-error", from_text("declined")),
        ("dlx-retry-kind", from_text("db")),
        ("dlx-retry-handler", from_text("app::charge")),
        ("dlx-retry-host", from_text("web-1")),
        ("dlx-retry-original-exchange", from_text("events")),
        ("dlx-retry-original-routing-key", from_text("order.paid")),
        ("dlx-retry-original-user-id", from_text("shop")),
        ("dlx-retry-original-expiration", from_text("5000")),
        ("dlx-retry-original-CC", cc),
    ]));
    assert_eq!(
        copy(
            &original,
            stamp(4, Some(&cause("declined".into()))),
            FRAME_MAX
        )
        .properties,
        stored
    );

    let history = read("q.return", false, &stored);
    assert_eq!((history.failures, history.noted_interruptions), (4, 1));
    assert_eq!(history.first_failure, stamp(4, None).first_failure);
    assert_eq!(history.route, Some(("events".into(), "order.paid".into())));
    assert_eq!(original_properties(&history, &stored), Some(original));
}

#[test]
fn the_count_is_the_work_queues_rejections_plus_the_last_moves() {
    let entries = deaths([
        ("q.retry.2.1s", "expired", 1.into()),
        ("other", "rejected", 9.into()),
        ("q", "rejected", 2.into()),
    ]);
    let properties = BasicProperties::default().with_headers(table([
        ("x-death", entries),
        ("dlx-retry-attempts", 5u8.into()),
    ]));
    assert_eq!(read("q.return", false, &properties).failures, 7);
    assert_eq!(read("q.dlx", false, &properties).arrival, Arrival::Bounced);
}

/// RabbitMQ 4.2.5's counts after nacks (N) and dropped connections (D): N N D D N D N N.
#[test]
fn interruptions_are_never_overcounted() {
    let seen = [
        (1, 1),
        (2, 2),
        (2, 1),
        (2, 2),
        (3, 5),
        (3, 1),
        (4, 7),
        (5, 8),
    ]
    .map(|(trips, delivery_count)| {
        History {
            trips,
            delivery_count,
            ..History::default()
        }
        .counted_interruptions()
    });
    assert_eq!(seen, [0, 0, 1, 0, 2, 1, 3, 3]);
}

fn any_value() -> impl Strategy<Value = AMQPValue> + Clone {
    let leaf = prop_oneof![
        any::<i8>().prop_map(AMQPValue::from),
        any::<u16>().prop_map(AMQPValue::from),
        any::<i64>().prop_map(AMQPValue::from),
        any::<u64>().prop_map(AMQPValue::Timestamp),
        any::<Vec<u8>>().prop_map(from_text),
        select(vec![
            "q",
            "rejected",
            "9999-12-31T23:59:59Z",
            "1-1-1T0:0:0Z"
        ])
        .prop_map(from_text),
        Just(AMQPValue::Void),
    ];
    leaf.prop_recursive(3, 12, 4, |inner| {
        let field = select(vec![
            "queue",
            "reason",
            "count",
            "time",
            "exchange",
            "routing-keys",
        ]);
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3)
                .prop_map(|items| AMQPValue::FieldArray(items.into())),
            prop::collection::vec((field, inner.clone()), 0..6)
                .prop_map(|fields| table(fields).into()),
            inner.prop_map(|count| deaths([("q", "rejected", count)])),
        ]
    })
}

fn any_properties() -> impl Strategy<Value = BasicProperties> {
    let name = select(vec![
        "x-death",
        "x-first-death-queue",
        "x-delivery-count",
        "CC",
        "tenant",
        "dlx-retry-queue",
        "dlx-retry-attempts",
        "dlx-retry-first-failure",
        "dlx-retry-original-exchange",
        "dlx-retry-original-routing-key",
        "dlx-retry-original-user-id",
        "dlx-retry-original-expiration",
        "dlx-retry-original-CC",
    ]);
    (
        prop::collection::vec((name, any_value()), 0..6),
        prop::option::of("[a-z\0]{0,9}"),
    )
        .prop_map(|(headers, id)| {
            let properties = BasicProperties::default().with_headers(table(headers));
            id.into_iter().fold(properties, |properties, id| {
                properties
                    .with_user_id(id.clone().into())
                    .with_message_id(id.into())
            })
        })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn whatever_a_publisher_sends_starts_afresh(properties in any_properties(), exchange in select(vec!["", "events"])) {
        let history = read(exchange, false, &properties);
        prop_assert_eq!((history.failures, history.counted_interruptions(), history.noted_interruptions), (0, 0, 0));
        let seen = original_properties(&history, &properties).unwrap_or(properties.clone());
        prop_assert_eq!(seen.user_id(), properties.user_id());
    }

    #[test]
    fn a_copy_gives_back_what_the_handler_saw_and_the_count(
        properties in any_properties(), exchange in select(vec!["", "events", "q.return", "q.dlx"]), failures: u32
    ) {
        let seen = original_properties(&read(exchange, true, &properties), &properties).unwrap_or(properties);
        let copy = copy(&seen, stamp(failures, None), FRAME_MAX);
        prop_assert!(copy.whole && copy.properties.user_id().is_none() && copy.properties.expiration().is_none());
        prop_assert!(headers::all(&copy.properties).all(|(name, _)| name.as_str() == "tenant" || name.as_str().starts_with("dlx-retry-")));
        let history = read("q.return", false, &copy.properties);
        prop_assert_eq!((history.failures, history.needs_rewrite), (failures, false));
        prop_assert_eq!(original_properties(&history, &copy.properties), Some(seen));
    }

    #[test]
    fn a_copy_always_fits_its_frame(
        sizes in prop::collection::vec(0..6_000usize, 0..4), name_length in 1..=255usize, error_length in 0..2_000usize
    ) {
        let headers = sizes.iter().enumerate().map(|(index, size)| (format!("dlx-retry-{index}{}", "n".repeat(name_length.min(244))), from_text("v".repeat(*size))));
        let properties = BasicProperties::default().with_headers(table(headers));
        let copy = copy(&properties, stamp(4, Some(&cause("é".repeat(error_length)))), 8192);
        let written = gen_properties(&copy.properties)(Vec::new().into()).unwrap().write.len() + 20;
        prop_assert!((written..=8192).contains(&frame_size(&copy.properties).unwrap()));
        prop_assert_eq!(copy.whole, headers::get(&copy.properties, headers::DROPPED).is_none());
    }
}
