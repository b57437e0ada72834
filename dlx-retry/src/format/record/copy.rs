//! From the publisher's properties to those of a copy that is safe to publish.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable, ShortString, is_sendable_short_string};

use super::original::{EXPIRATION, PRIORITY, TEXT_PROPERTIES, USER_ID, numeric_properties};
use crate::format::headers::{self, from_text, from_time};
use crate::model::Cause;
use crate::support::text::{cut, printable};

/// The longest error text on a parked copy, in bytes.
pub(crate) const MAX_ERROR: usize = 4096;
/// The longest list of dropped headers, in bytes.
const MAX_DROPPED: usize = 512;

/// What we write on every copy.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stamp<'a> {
    pub(crate) queue: &'a str,
    pub(crate) exchange: &'a str,
    pub(crate) routing_key: &'a str,
    pub(crate) failures: u32,
    pub(crate) interruptions: u32,
    pub(crate) first_failure: Option<SystemTime>,
    pub(crate) purpose: Purpose<'a>,
}

/// What a copy is for, where that adds headers.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Purpose<'a> {
    Plain,
    /// For the holding queue of a chosen delay, after which this much of that is left.
    Waiting(Duration),
    Ordered {
        place: u64,
        due: Option<SystemTime>,
    },
    Suspect,
    Parked(ParkedStamp<'a>),
}

/// What we add on a parked copy.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ParkedStamp<'a> {
    pub(crate) id: u64,
    pub(crate) cause: &'a Cause,
    /// The cause's kind, or the one that an earlier copy recorded.
    pub(crate) kind: Option<&'a str>,
    pub(crate) time: SystemTime,
    pub(crate) handler: &'a str,
    pub(crate) route: Option<&'a str>,
    pub(crate) host: &'a str,
}

#[derive(Debug)]
pub(crate) struct Copy {
    pub(crate) properties: BasicProperties,
    /// False if some of the publisher's headers had to be left out.
    pub(crate) whole: bool,
}

type Headers = BTreeMap<ShortString, AMQPValue>;

/// Builds a copy that routes nowhere else, never expires, belongs to no user, and fits one frame.
pub(crate) fn copy(original: &BasicProperties, stamp: Stamp<'_>, frame_max: usize) -> Copy {
    let mut ours = stamp.headers();
    let mut priority = *original.priority();
    // Only the first message of a queue can expire, so one that overtook would make the others late.
    if let Some(priority) = priority.take_if(|_| matches!(stamp.purpose, Purpose::Waiting(_))) {
        let name = format!("{}{PRIORITY}", headers::ORIGINAL);
        ours.insert(name.into(), i64::from(priority).into());
    }
    let mut properties = numeric_properties(original, priority);
    for property in &TEXT_PROPERTIES {
        let Some(value) = (property.get)(original) else {
            continue;
        };
        if matches!(property.name, USER_ID | EXPIRATION)
            || !is_sendable_short_string(value.as_str())
        {
            let name = format!("{}{}", headers::ORIGINAL, property.name);
            ours.insert(name.into(), from_text(value.as_str()));
        } else {
            properties = (property.set)(properties, value.clone());
        }
    }

    let mut theirs = Vec::new();
    let mut dropped = Vec::new();
    for (name, value) in headers::all(original) {
        let prefix = if headers::is_reserved(name.as_str()) {
            headers::ORIGINAL
        } else {
            ""
        };
        let stored = format!("{prefix}{name}");
        match entry_size(&stored, value) {
            Some(size) => theirs.push((size, name, stored, value)),
            None => dropped.push(name.as_str()),
        }
    }

    // Our error text gives way first, then the publisher's largest headers.
    let error = ours.remove(headers::ERROR);
    let error_entry = if error.is_some() {
        text_entry_size(headers::ERROR, 0)
    } else {
        0
    };
    let fixed = frame_size(&properties).unwrap_or(0) + table_size(&ours).unwrap_or(0) + error_entry;
    let mut size = fixed + theirs.iter().map(|(size, ..)| size).sum::<usize>();
    if size > frame_max || !dropped.is_empty() {
        size += text_entry_size(headers::DROPPED, MAX_DROPPED);
        theirs.sort_by_key(|(size, ..)| *size);
        while size > frame_max
            && let Some((freed, name, ..)) = theirs.pop()
        {
            size -= freed;
            dropped.push(name.as_str());
        }
        ours.insert(
            headers::DROPPED.into(),
            from_text(printable(&dropped.join(", "), MAX_DROPPED)),
        );
    }
    if let Some(error) = error.as_ref().and_then(headers::as_text) {
        ours.insert(
            headers::ERROR.into(),
            from_text(cut(error.into(), frame_max.saturating_sub(size))),
        );
    }
    ours.extend(
        theirs
            .into_iter()
            .map(|(_, _, stored, value)| (stored.into(), value.clone())),
    );
    Copy {
        properties: properties.with_headers(ours.into()),
        whole: dropped.is_empty(),
    }
}

impl Stamp<'_> {
    fn headers(&self) -> Headers {
        let mut all = Headers::new();
        let mut add = |name: &str, value| drop(all.insert(name.into(), value));
        add(headers::QUEUE, from_text(self.queue));
        // These two can come from a header, and so be of any length.
        add(headers::EXCHANGE, from_text(cut(self.exchange.into(), 255)));
        add(
            headers::ROUTING_KEY,
            from_text(cut(self.routing_key.into(), 255)),
        );
        add(headers::ATTEMPTS, i64::from(self.failures).into());
        if self.interruptions > 0 {
            add(headers::INTERRUPTIONS, i64::from(self.interruptions).into());
        }
        if let Some(time) = self.first_failure {
            add(headers::FIRST_FAILURE, from_time(time));
        }
        if let Purpose::Ordered { place, due } = self.purpose {
            let place = i64::try_from(place).unwrap_or(i64::MAX);
            add(headers::PLACE, place.into());
            due.into_iter()
                .for_each(|due| add(headers::DUE, from_time(due)));
        }
        if let Purpose::Waiting(rest) = self.purpose
            && !rest.is_zero()
        {
            add(headers::REMAINING, (rest.as_millis() as i64).into());
        }
        if let Purpose::Suspect = self.purpose {
            add(headers::SUSPECT, true.into());
        }
        if let Purpose::Parked(parked) = self.purpose {
            add(headers::ID, from_text(format!("{:016x}", parked.id)));
            add(headers::REASON, from_text(parked.cause.reason.as_str()));
            add(headers::ERROR, from_text(parked.cause.error.as_str()));
            add(headers::LAST_FAILURE, from_time(parked.time));
            add(headers::HANDLER, from_text(printable(parked.handler, 255)));
            add(headers::HOST, from_text(printable(parked.host, 255)));
            if let Some(route) = parked.route {
                add(headers::ROUTE, from_text(printable(route, 255)));
            }
            if let Some(kind) = parked.kind {
                add(headers::KIND, from_text(printable(kind, 255)));
            }
        }
        all
    }
}

/// At least the size of the frame that carries these properties, or `None` if lapin cannot write
/// them. A frame above the connection's limit would fail the whole connection.
pub(crate) fn frame_size(properties: &BasicProperties) -> Option<usize> {
    // The frame's envelope, the content header, and the properties that are numbers.
    let mut size = 8 + 14 + 10;
    for value in TEXT_PROPERTIES
        .iter()
        .filter_map(|property| (property.get)(properties).as_ref())
    {
        size += short_size(value.as_str())?;
    }
    let headers = properties.headers().as_ref().map(FieldTable::inner);
    Some(size + headers.map_or(Some(0), table_size)?)
}

fn short_size(text: &str) -> Option<usize> {
    is_sendable_short_string(text).then_some(1 + text.len())
}

fn table_size(table: &Headers) -> Option<usize> {
    let entries = table
        .iter()
        .map(|(name, value)| entry_size(name.as_str(), value));
    Some(4 + entries.sum::<Option<usize>>()?)
}

fn entry_size(name: &str, value: &AMQPValue) -> Option<usize> {
    Some(short_size(name)? + value_size(value)?)
}

fn text_entry_size(name: &str, length: usize) -> usize {
    1 + name.len() + 5 + length
}

fn value_size(value: &AMQPValue) -> Option<usize> {
    let payload = match value {
        AMQPValue::Void => 0,
        AMQPValue::Boolean(_) | AMQPValue::ShortShortInt(_) | AMQPValue::ShortShortUInt(_) => 1,
        AMQPValue::ShortInt(_) | AMQPValue::ShortUInt(_) => 2,
        AMQPValue::LongInt(_) | AMQPValue::LongUInt(_) | AMQPValue::Float(_) => 4,
        AMQPValue::DecimalValue(_) => 5,
        AMQPValue::LongLongInt(_) | AMQPValue::Double(_) | AMQPValue::Timestamp(_) => 8,
        AMQPValue::LongString(text) => 4 + text.len(),
        AMQPValue::ByteArray(bytes) => 4 + bytes.len(),
        AMQPValue::FieldArray(items) => {
            4 + items.into_iter().map(value_size).sum::<Option<usize>>()?
        }
        AMQPValue::FieldTable(table) => table_size(table.inner())?,
        AMQPValue::ShortString(_) => return None,
    };
    Some(1 + payload)
}
