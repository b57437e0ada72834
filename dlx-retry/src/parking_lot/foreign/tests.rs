use std::time::{Duration, SystemTime};

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};

use super::{copies, read};
use crate::format::headers::{self, from_text};
use crate::format::record::Delivery;
use crate::format::topology::Names;
use crate::model::Reason;
use crate::parking_lot::Parked;

const FRAME: usize = 131_072;

fn names() -> Names {
    Names::of_dead_letter_queue("orders_error").unwrap()
}

fn table<'a>(entries: impl IntoIterator<Item = (&'a str, AMQPValue)>) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in entries {
        table.insert(name.into(), value);
    }
    table
}

fn delivery(headers: FieldTable) -> Delivery {
    Delivery {
        exchange: "dead".into(),
        routing_key: "error.order.paid".into(),
        properties: BasicProperties::default().with_headers(headers),
        body: "7".into(),
        ..Delivery::default()
    }
}

fn with_texts(headers: &[(&str, &str)]) -> Parked {
    let headers = headers.iter().map(|(name, text)| (*name, from_text(*text)));
    read(&names(), delivery(table(headers))).0
}

fn with_deaths(deaths: &[(&str, &str)]) -> Parked {
    let entry = |(queue, reason): &(&str, &str)| {
        let keys = AMQPValue::FieldArray(vec![from_text("order.paid")].into());
        AMQPValue::FieldTable(table([
            ("queue", from_text(*queue)),
            ("reason", from_text(*reason)),
            ("count", 3i64.into()),
            ("time", AMQPValue::Timestamp(86_400)),
            ("exchange", from_text("shop")),
            ("routing-keys", keys),
        ]))
    };
    let deaths = AMQPValue::FieldArray(Vec::from_iter(deaths.iter().map(entry)).into());
    read(&names(), delivery(table([("x-death", deaths)]))).0
}

fn a_day_and(micros: u64) -> Option<SystemTime> {
    Some(SystemTime::UNIX_EPOCH + Duration::from_secs(86_400) + Duration::from_micros(micros))
}

fn replayed_headers(message: &Parked) -> Vec<String> {
    let copy = copies::replayed(message, FRAME).unwrap();
    Vec::from_iter(headers::all(&copy).map(|(name, _)| name.to_string()))
}

#[test]
fn a_rejection_gives_its_queue_reason_time_and_route() {
    let message = with_deaths(&[("orders", "rejected")]);
    let route = (message.exchange.as_str(), message.routing_key.as_str());
    assert_eq!(
        (message.queue.as_str(), message.reason, route),
        ("orders", Reason::Rejected, ("shop", "order.paid"))
    );
    assert_eq!((message.parked_at, message.attempts), (a_day_and(0), 3));
    assert_eq!(replayed_headers(&message), [""; 0]);
    assert_ne!(message.id, with_deaths(&[("refunds", "rejected")]).id);
}

#[test]
fn a_wait_between_retries_is_not_where_it_died() {
    for deaths in [
        [("wait", "expired"), ("orders", "rejected")],
        [("orders", "rejected"), ("wait", "expired")],
        [("orders", "expired"), ("wait", "expired")],
        [("orders", "maxlen"), ("other", "rejected")],
        [("orders", "expired"), ("other", "maxlen")],
    ] {
        assert_eq!(with_deaths(&deaths).queue, "orders", "{deaths:?}");
    }
}

#[test]
fn a_frameworks_failure_is_not_put_down_to_an_earlier_wait() {
    for (reason, queue) in [("expired", ""), ("rejected", "earlier")] {
        let properties = with_deaths(&[("earlier", reason)]).properties;
        let mut headers = properties.headers().clone().unwrap();
        headers.insert("x-exception-message".into(), from_text("down"));
        assert_eq!(read(&names(), delivery(headers)).0.queue, queue);
    }
}

#[test]
fn a_replay_keeps_the_expiration_that_dead_lettering_removed_in_a_header() {
    let mut message = with_deaths(&[("orders", "rejected")]);
    message.deaths[0].original_expiration = Some("500".into());
    assert_eq!(
        replayed_headers(&message),
        ["dlx-retry-original-expiration"]
    );
}

#[test]
fn mass_transit_names_its_queue_by_an_address_or_by_the_error_queues_name() {
    let fault = [
        ("MT-Reason", "fault"),
        ("MT-Fault-ExceptionType", "System.TimeoutException"),
        ("MT-Fault-Message", "Too slow"),
        ("MT-Fault-Timestamp", "1970-01-02T00:00:00.1234560Z"),
        ("MT-Fault-RetryCount", "2"),
        ("MT-MessageType", "urn:message:Shop:Order"),
    ];
    let message = with_texts(&fault);
    assert_eq!(message.error, "System.TimeoutException: Too slow");
    assert_eq!(
        (message.parked_at, message.attempts),
        (a_day_and(123_456), 3)
    );
    assert_eq!(replayed_headers(&message), ["MT-MessageType"]);
    for (address, queue) in [
        ("rabbitmq://host/submit-order", "submit-order"),
        ("rabbitmqs://host:5671/shop/a%20b?durable=false", "a b"),
        ("rabbitmq://host/events?bind=true&queue=audit", "audit"),
        ("rabbitmq://host", "orders"),
    ] {
        let headers = [&fault[..], &[("MT-Fault-InputAddress", address)]].concat();
        assert_eq!(with_texts(&headers).queue, queue);
    }
    let skipped = with_texts(&[("MT-Reason", "dead-letter")]);
    assert_eq!(skipped.reason, Reason::Unrouted);
}

#[test]
fn n_service_bus_has_a_time_format_of_its_own() {
    let message = with_texts(&[
        ("NServiceBus.FailedQ", "Sales"),
        (
            "NServiceBus.ExceptionInfo.ExceptionType",
            "System.Exception",
        ),
        ("NServiceBus.ExceptionInfo.Message", "No stock"),
        ("NServiceBus.TimeOfFailure", "1970-01-02 00:00:00:000250 Z"),
        ("NServiceBus.Retries", "3"),
        ("NServiceBus.MessageId", "a1"),
    ]);
    assert_eq!(
        (&*message.queue, &*message.error, message.parked_at),
        ("Sales", "System.Exception: No stock", a_day_and(250))
    );
    assert_eq!(replayed_headers(&message), ["NServiceBus.MessageId"]);
}

#[test]
fn spring_names_a_queue_only_through_the_default_exchange() {
    for (exchange, queue) in [("shop", ""), ("", "order.paid")] {
        let message = with_texts(&[
            ("x-exception-stacktrace", "java.io.IOException: down\n\tat"),
            ("x-original-exchange", exchange),
            ("x-original-routingKey", "order.paid"),
        ]);
        assert_eq!(message.error, "java.io.IOException: down");
        assert_eq!(
            (&*message.queue, &*message.exchange, &*message.routing_key),
            (queue, exchange, "order.paid")
        );
        assert_eq!(replayed_headers(&message), [""; 0]);
    }
}

#[test]
fn a_fresh_copy_reads_the_same_however_often_it_is_copied() {
    let mut stored = delivery(table([("x-exception-message", from_text("down"))]));
    stored.properties = (stored.properties.with_user_id("shop".into())).with_priority(3);
    let first = read(&names(), stored.clone());
    for walk in 0..2 {
        let (message, route) = read(&names(), stored.clone());
        stored.properties = copies::fresh(&message.properties, &route, walk, FRAME).unwrap();
        stored.exchange = names().moves.into();
        assert_eq!(*stored.properties.user_id(), None);
        assert_eq!(read(&names(), stored.clone()), first);
    }
}

#[test]
fn a_route_that_amqp_cannot_carry_is_not_believed() {
    let message = with_texts(&[
        ("x-exception-message", "down"),
        ("x-original-exchange", "shop"),
        ("x-original-routingKey", &"k".repeat(256)),
    ]);
    assert_eq!(message.routing_key, "error.order.paid");
}
