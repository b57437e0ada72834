//! A parked message as a new one, with no deliveries counted, that reads the same. It does no I/O.

use std::time::SystemTime;

use bytes::Bytes;
use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};

use super::Parked;
use super::foreign::copies::{self, Route};
use super::parked::Stored;
use crate::format::headers::{self, from_text, from_time};
use crate::format::record::Death;
use crate::format::record::copy::{Purpose, Stamp, copy, frame_size};
use crate::format::topology::Names;
use crate::model::Reason;
use crate::transport::Publish;

pub(super) struct FreshCopy {
    pub(super) properties: BasicProperties,
    pub(super) body: Bytes,
    /// In someone else's queue it keeps the one that it had.
    routing_key: Option<String>,
}

impl FreshCopy {
    /// `None` if no copy would read the same. `route` is how it came into someone else's queue.
    pub(super) fn of(
        names: &Names,
        (message, route): (&Parked, Option<&Route>),
        walk: Option<i64>,
        frame_max: usize,
    ) -> Option<Self> {
        if !names.is_foreign() {
            return plain(names, message, walk, frame_max);
        }
        let route = route.cloned().unwrap_or_else(|| Route::of(message));
        let properties = copies::fresh(&message.properties, &route, walk.unwrap_or(0), frame_max);
        Some(Self {
            properties: properties.filter(|_| message.is_readable())?,
            body: message.body.clone(),
            routing_key: Some(route.routing_key),
        })
    }

    pub(super) fn publish<'a>(&'a self, names: &'a Names) -> Publish<'a> {
        Publish {
            exchange: &names.moves,
            routing_key: self.routing_key.as_ref().unwrap_or(&names.parked),
            body: &self.body,
            properties: &self.properties,
            mandatory: true,
        }
    }

    pub(super) fn read(&self, names: &Names) -> Parked {
        let stored = Stored {
            exchange: &names.moves,
            routing_key: &names.parked,
            properties: &self.properties,
            body: self.body.clone(),
        };
        Parked::from_stored(names, stored)
    }
}

/// The message as a worker would have parked it, or `None` if that would change or lose anything.
pub(super) fn plain(
    names: &Names,
    message: &Parked,
    walk: Option<i64>,
    frame_max: usize,
) -> Option<FreshCopy> {
    let stamp = Stamp {
        queue: &names.work,
        exchange: &message.exchange,
        routing_key: &message.routing_key,
        failures: message.attempts,
        interruptions: 0,
        first_failure: message.first_failure,
        purpose: Purpose::Plain,
    };
    let properties = copy(&message.properties, stamp, frame_max).properties;
    let text = |text: &Option<String>| text.as_deref().map(from_text);
    let deaths = Vec::from_iter(message.deaths.iter().map(death_entry));
    let deaths = (!deaths.is_empty()).then(|| AMQPValue::FieldArray(deaths.into()));
    let mut all = properties.headers().clone().unwrap_or_default();
    insert(
        &mut all,
        [
            (headers::ID, Some(from_text(message.id.to_string()))),
            (headers::REASON, Some(from_text(message.reason.as_str()))),
            (headers::ERROR, Some(from_text(message.error.as_str()))),
            (headers::KIND, text(&message.kind)),
            (headers::LAST_FAILURE, message.parked_at.map(from_time)),
            (headers::HANDLER, text(&message.handler)),
            (headers::ROUTE, text(&message.route)),
            (headers::HOST, text(&message.host)),
            (headers::DROPPED, text(&message.dropped_headers)),
            (headers::DEATHS, deaths),
            (headers::COPIED_BY, walk.map(AMQPValue::from)),
        ],
    );
    if !all.contains_key(headers::RECEIVED_FROM) {
        all.insert(headers::RECEIVED_FROM.into(), spent_hops());
    }
    let copy = FreshCopy {
        properties: properties.with_headers(all),
        body: message.body.clone(),
        routing_key: None,
    };
    let fits = frame_size(&copy.properties).is_some_and(|size| size <= frame_max);
    (fits && is_same(&copy.read(names), message)).then_some(copy)
}

/// The message's export as a body, for one whose headers cannot be published. A version that
/// doesn't know this form takes it for unreadable, and so leaves it parked.
pub(super) fn packed(message: &Parked) -> FreshCopy {
    let note = "its body is the export of a message whose headers are too large to publish";
    let mut all = FieldTable::default();
    insert(
        &mut all,
        [
            (headers::PACKED, Some(true.into())),
            (headers::COPIED_BY, Some(0i64.into())),
            (headers::ID, Some(from_text(message.id.to_string()))),
            (
                headers::REASON,
                Some(from_text(Reason::Unreadable.as_str())),
            ),
            (headers::ERROR, Some(from_text(note))),
        ],
    );
    let properties = BasicProperties::default().with_delivery_mode(2);
    FreshCopy {
        properties: properties.with_headers(all),
        body: message.to_json().into(),
        routing_key: None,
    }
}

/// Federation doesn't forward a message that has made this many hops. Where a policy federates our
/// exchanges, each look would otherwise add its copies to the other sites' parking lots.
pub(super) fn spent_hops() -> AMQPValue {
    AMQPValue::FieldArray(vec![AMQPValue::FieldTable(FieldTable::default()); 8].into())
}

/// The exports decide where the values cannot, as with a header that is not a number.
fn is_same(one: &Parked, other: &Parked) -> bool {
    one == other || one.to_json() == other.to_json()
}

/// In the broker's own form.
fn death_entry(death: &Death) -> AMQPValue {
    let since_epoch = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).ok();
    let time = death.time.and_then(since_epoch);
    let keys = Vec::from_iter(death.routing_keys.iter().cloned().map(from_text));
    let expiration = death.original_expiration.as_deref();
    let mut entry = FieldTable::default();
    insert(
        &mut entry,
        [
            ("queue", Some(from_text(death.queue.as_str()))),
            ("reason", Some(from_text(death.reason.as_str()))),
            ("count", Some(i64::from(death.count).into())),
            (
                "time",
                time.map(|time| AMQPValue::Timestamp(time.as_secs())),
            ),
            ("exchange", Some(from_text(death.exchange.as_str()))),
            ("routing-keys", Some(AMQPValue::FieldArray(keys.into()))),
            ("original-expiration", expiration.map(from_text)),
        ],
    );
    AMQPValue::FieldTable(entry)
}

fn insert<const N: usize>(table: &mut FieldTable, entries: [(&str, Option<AMQPValue>); N]) {
    for (name, value) in entries {
        if let Some(value) = value {
            table.insert(name.into(), value);
        }
    }
}
