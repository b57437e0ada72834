//! The `x-death` header, typed.

use std::time::{Duration, SystemTime};

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};

use crate::format::headers::{self, as_count, as_text, field};
use crate::model::Reason;

/// The last second of the year 9999, past which a time cannot be written as RFC 3339.
const LAST_SECOND: u64 = 253_402_300_799;

/// One entry of `x-death`: the times that one queue dead-lettered a message for one reason.
///
/// The first entry is the latest, which after a retry is a holding queue's. Look an entry up by
/// queue and reason, not by position. A publisher can write this header too, so it is no proof.
///
/// ```
/// use dlx_retry::{Death, Reason, lapin::BasicProperties};
///
/// fn expired_in_orders(properties: &BasicProperties) -> bool {
///     Death::all(properties)
///         .iter()
///         .any(|death| death.queue == "orders" && death.reason == Reason::Expired)
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Death {
    /// The queue that dead-lettered the message.
    pub queue: String,
    /// Why it did.
    pub reason: Reason,
    /// How often it did.
    pub count: u32,
    /// When it first did, to the second.
    pub time: Option<SystemTime>,
    /// The exchange through which the message had come, that first time.
    pub exchange: String,
    /// The routing key that it had, and then any `CC` keys.
    pub routing_keys: Vec<String>,
    /// The `expiration` property, which dead-lettering removes.
    pub original_expiration: Option<String>,
}

impl Death {
    /// Every well-formed entry, the latest first.
    pub fn all(properties: &BasicProperties) -> Vec<Self> {
        entries(properties).filter_map(Self::read).collect()
    }

    pub(crate) fn latest(properties: &BasicProperties) -> Option<Self> {
        Self::read(entries(properties).next()?)
    }

    /// The latest entry of this queue that has this reason, or any if `None`.
    pub(crate) fn find(
        properties: &BasicProperties,
        queue: &str,
        reason: Option<Reason>,
    ) -> Option<Self> {
        entries(properties)
            .filter(|entry| text(entry, "queue") == Some(queue))
            .filter(|entry| {
                reason.is_none_or(|reason| text(entry, "reason") == Some(reason.as_str()))
            })
            .find_map(Self::read)
    }

    fn read(entry: &FieldTable) -> Option<Self> {
        let routing_keys = field(entry, "routing-keys").and_then(AMQPValue::as_array);
        let seconds = field(entry, "time").and_then(AMQPValue::as_timestamp);
        Some(Self {
            queue: text(entry, "queue")?.into(),
            reason: Reason::named(text(entry, "reason")?),
            count: as_count(field(entry, "count")?)?,
            time: seconds
                .filter(|seconds| *seconds <= LAST_SECOND)
                .and_then(|seconds| {
                    SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
                }),
            exchange: text(entry, "exchange").unwrap_or_default().into(),
            routing_keys: routing_keys
                .into_iter()
                .flatten()
                .filter_map(as_lossy_text)
                .collect(),
            original_expiration: text(entry, "original-expiration").map(Into::into),
        })
    }
}

fn entries(properties: &BasicProperties) -> impl Iterator<Item = &FieldTable> {
    let entries = headers::get(properties, headers::DEATH).and_then(AMQPValue::as_array);
    entries
        .into_iter()
        .flatten()
        .filter_map(AMQPValue::as_field_table)
}

fn text<'a>(entry: &'a FieldTable, name: &str) -> Option<&'a str> {
    as_text(field(entry, name)?)
}

fn as_lossy_text(value: &AMQPValue) -> Option<String> {
    Some(String::from_utf8_lossy(value.as_long_string()?.as_bytes()).into_owned())
}
