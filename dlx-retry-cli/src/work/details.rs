//! What is known of one message, as names and values.

use std::time::SystemTime;

use dlx_retry::parking_lot::Parked;
use serde_json::Value;

use super::groups::GroupId;
use crate::words;

pub(crate) fn history(message: &Parked, now: SystemTime) -> Vec<(String, String)> {
    let time = |time| words::time(time, now);
    let exchange = match message.exchange.as_str() {
        "" => "(default)",
        name => name,
    };
    let facts = [
        ("id", Some(message.id.to_string())),
        ("group", Some(GroupId::of(&message.group()).to_string())),
        (
            "queue",
            Some(message.queue.clone()).filter(|it| !it.is_empty()),
        ),
        ("exchange", Some(exchange.into())),
        ("routing key", Some(message.routing_key.clone())),
        ("reason", Some(message.reason.to_string())),
        ("kind", message.kind.clone()),
        ("failed attempts", Some(message.attempts.to_string())),
        ("first failure", message.first_failure.map(time)),
        ("parked", message.parked_at.map(time)),
        ("route", message.route.clone()),
        ("handler", message.handler.clone()),
        ("host", message.host.clone()),
        ("dropped headers", message.dropped_headers.clone()),
    ];
    let deaths = message.deaths.iter().map(|death| {
        let account = format!("{} in {}, count {}", death.reason, death.queue, death.count);
        ("dead-lettered", account)
    });
    let known = facts
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)));
    let all = known.chain(deaths);
    all.map(|(name, value)| (name.into(), value)).collect()
}

/// In the export's notation, which shows each header's type.
pub(crate) fn properties(message: &Parked) -> Vec<(String, String)> {
    let line: Value = serde_json::from_str(&message.to_json_without_body()).unwrap_or_default();
    let entries = |object: &Value| object.as_object().cloned().unwrap_or_default();
    let mut properties = entries(&line["properties"]);
    let headers = entries(&properties.remove("headers").unwrap_or_default());
    let headers = headers
        .into_iter()
        .map(|(name, value)| (format!("header {name}"), value));
    let shown = properties.into_iter().chain(headers);
    shown
        .map(|(name, value)| match value {
            Value::String(text) => (name, text),
            other => (name, other.to_string()),
        })
        .collect()
}
