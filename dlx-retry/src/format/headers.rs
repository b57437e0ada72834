//! Header names, and readers that accept whatever a publisher may have put under them.
//!
//! The names are stored on waiting and parked messages, so they never change.

use std::time::SystemTime;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable, ShortString};

pub(crate) const PREFIX: &str = "dlx-retry-";
/// Goes before the name of a header or property that a copy cannot carry live.
pub(crate) const ORIGINAL: &str = "dlx-retry-original-";

pub(crate) const QUEUE: &str = "dlx-retry-queue";
pub(crate) const ATTEMPTS: &str = "dlx-retry-attempts";
pub(crate) const INTERRUPTIONS: &str = "dlx-retry-interruptions";
pub(crate) const FIRST_FAILURE: &str = "dlx-retry-first-failure";
pub(crate) const EXCHANGE: &str = "dlx-retry-original-exchange";
pub(crate) const ROUTING_KEY: &str = "dlx-retry-original-routing-key";

/// On a copy in a holding queue: how many milliseconds it has to wait after that queue's delay.
pub(crate) const REMAINING: &str = "dlx-retry-remaining";
/// On a copy in the ordered queue: its place in the order of delivery, and when it may run.
pub(crate) const PLACE: &str = "dlx-retry-place";
pub(crate) const DUE: &str = "dlx-retry-due";
/// On a blank message, by which a worker knows that it has all of the ordered queue.
pub(crate) const MARKER: &str = "dlx-retry-marker";
/// On a suspect that goes through the work queue, to find the worker that is active.
pub(crate) const SUSPECT: &str = "dlx-retry-suspect";

pub(crate) const ID: &str = "dlx-retry-id";
pub(crate) const REASON: &str = "dlx-retry-reason";
pub(crate) const ERROR: &str = "dlx-retry-error";
pub(crate) const KIND: &str = "dlx-retry-kind";
pub(crate) const LAST_FAILURE: &str = "dlx-retry-last-failure";
pub(crate) const HANDLER: &str = "dlx-retry-handler";
pub(crate) const ROUTE: &str = "dlx-retry-route";
pub(crate) const HOST: &str = "dlx-retry-host";
pub(crate) const DROPPED: &str = "dlx-retry-dropped-headers";

/// On the fresh copy that a look leaves of what the broker parked: its `x-death`.
pub(crate) const DEATHS: &str = "dlx-retry-deaths";
/// On any fresh copy: a random number, by which the look that made it knows it again.
pub(crate) const COPIED_BY: &str = "dlx-retry-copied-by";
/// The start of that name, and of these two, which a copy in someone else's dead-letter queue has.
pub(crate) const COPIED: &str = "dlx-retry-copied-";
pub(crate) const COPIED_EXCHANGE: &str = "dlx-retry-copied-exchange";
pub(crate) const COPIED_USER_ID: &str = "dlx-retry-copied-user-id";
/// On a parked message whose body is the export of the real one.
pub(crate) const PACKED: &str = "dlx-retry-packed";

/// Added on the way in, by `amqp::screen`, to a message that lapin could not have parsed.
pub(crate) const UNREADABLE: &str = "dlx-retry-unreadable";
/// The bytes that could not be parsed. They travel on as the publisher's own headers do.
pub(crate) const UNREADABLE_PROPERTIES: &str = "x-unreadable-properties";
pub(crate) const UNREADABLE_ROUTE: &str = "x-unreadable-route";

pub(crate) const DEATH: &str = "x-death";
pub(crate) const DELIVERY_COUNT: &str = "x-delivery-count";
/// From RabbitMQ 4.3. Unlike the delivery count, a nack and a consumer timeout raise it too.
pub(crate) const ACQUIRED_COUNT: &str = "x-acquired-count";
/// Written by the federation plugin: a table for each hop.
pub(crate) const RECEIVED_FROM: &str = "x-received-from";

/// Written by the broker when it dead-letters.
pub(crate) fn is_death(name: &str) -> bool {
    name == DEATH || name.starts_with("x-first-death-") || name.starts_with("x-last-death-")
}

/// Written by a quorum queue when it delivers.
pub(crate) fn is_delivery_count(name: &str) -> bool {
    name == DELIVERY_COUNT || name == ACQUIRED_COUNT
}

/// Would be routed on, counted or believed if a copy carried it under its own name.
pub(crate) fn is_reserved(name: &str) -> bool {
    name == "CC" || name == "BCC" || is_death(name) || name.starts_with(PREFIX)
}

pub(crate) fn all(
    properties: &BasicProperties,
) -> impl Iterator<Item = (&ShortString, &AMQPValue)> {
    properties.headers().iter().flatten()
}

pub(crate) fn get<'a>(properties: &'a BasicProperties, name: &str) -> Option<&'a AMQPValue> {
    field(properties.headers().as_ref()?, name)
}

pub(crate) fn field<'a>(table: &'a FieldTable, name: &str) -> Option<&'a AMQPValue> {
    table.inner().get(name)
}

pub(crate) fn text<'a>(properties: &'a BasicProperties, name: &str) -> Option<&'a str> {
    as_text(get(properties, name)?)
}

pub(crate) fn time(properties: &BasicProperties, name: &str) -> Option<SystemTime> {
    humantime::parse_rfc3339(text(properties, name)?).ok()
}

pub(crate) fn as_text(value: &AMQPValue) -> Option<&str> {
    match value {
        AMQPValue::LongString(text) => str::from_utf8(text.as_bytes()).ok(),
        AMQPValue::ShortString(text) => Some(text.as_str()),
        _ => None,
    }
}

pub(crate) fn as_integer(value: &AMQPValue) -> Option<i64> {
    Some(match *value {
        AMQPValue::ShortShortInt(number) => number.into(),
        AMQPValue::ShortShortUInt(number) => number.into(),
        AMQPValue::ShortInt(number) => number.into(),
        AMQPValue::ShortUInt(number) => number.into(),
        AMQPValue::LongInt(number) => number.into(),
        AMQPValue::LongUInt(number) => number.into(),
        AMQPValue::LongLongInt(number) => number,
        _ => return None,
    })
}

/// A negative number is no count, and a huge one saturates.
pub(crate) fn as_count(value: &AMQPValue) -> Option<u32> {
    let number = u64::try_from(as_integer(value)?).ok()?;
    Some(number.try_into().unwrap_or(u32::MAX))
}

pub(crate) fn from_text(text: impl Into<Vec<u8>>) -> AMQPValue {
    AMQPValue::LongString(text.into().into())
}

/// As text, which reads well in the management UI.
pub(crate) fn from_time(time: SystemTime) -> AMQPValue {
    from_text(humantime::format_rfc3339_millis(time.max(SystemTime::UNIX_EPOCH)).to_string())
}
