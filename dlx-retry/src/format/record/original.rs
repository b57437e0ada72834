//! From a delivery's properties back to the publisher's.

use std::collections::BTreeMap;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, ShortString};

use super::{Arrival, History};
use crate::format::headers::{self, as_text};

/// A property that is a short string.
pub(super) struct TextProperty {
    /// Its name after `dlx-retry-original-`.
    pub(super) name: &'static str,
    pub(super) get: fn(&BasicProperties) -> &Option<ShortString>,
    pub(super) set: fn(BasicProperties, ShortString) -> BasicProperties,
}

pub(crate) const USER_ID: &str = "user-id";
pub(super) const PRIORITY: &str = "priority";
pub(crate) const EXPIRATION: &str = "expiration";

pub(super) const TEXT_PROPERTIES: [TextProperty; 10] = {
    use BasicProperties as P;
    [
        TextProperty {
            name: "content-type",
            get: P::content_type,
            set: P::with_content_type,
        },
        TextProperty {
            name: "content-encoding",
            get: P::content_encoding,
            set: P::with_content_encoding,
        },
        TextProperty {
            name: "correlation-id",
            get: P::correlation_id,
            set: P::with_correlation_id,
        },
        TextProperty {
            name: "reply-to",
            get: P::reply_to,
            set: P::with_reply_to,
        },
        TextProperty {
            name: EXPIRATION,
            get: P::expiration,
            set: P::with_expiration,
        },
        TextProperty {
            name: "message-id",
            get: P::message_id,
            set: P::with_message_id,
        },
        TextProperty {
            name: "type",
            get: P::kind,
            set: P::with_type,
        },
        TextProperty {
            name: USER_ID,
            get: P::user_id,
            set: P::with_user_id,
        },
        TextProperty {
            name: "app-id",
            get: P::app_id,
            set: P::with_app_id,
        },
        TextProperty {
            name: "cluster-id",
            get: P::cluster_id,
            set: P::with_cluster_id,
        },
    ]
};

/// The properties that aren't text or headers, with this priority. lapin cannot unset a property,
/// so we rebuild.
pub(super) fn numeric_properties(from: &BasicProperties, priority: Option<u8>) -> BasicProperties {
    let mut properties = BasicProperties::default();
    if let Some(mode) = from.delivery_mode() {
        properties = properties.with_delivery_mode(*mode);
    }
    if let Some(priority) = priority {
        properties = properties.with_priority(priority);
    }
    if let Some(timestamp) = from.timestamp() {
        properties = properties.with_timestamp(*timestamp);
    }
    properties
}

/// The properties without their headers, and without the text properties that are named.
pub(crate) fn bare_properties(from: &BasicProperties, left_out: &[&str]) -> BasicProperties {
    let kept = (TEXT_PROPERTIES.iter()).filter(|property| !left_out.contains(&property.name));
    let values = kept.filter_map(|property| Some((property.set, (property.get)(from).clone()?)));
    let numeric = numeric_properties(from, *from.priority());
    values.fold(numeric, |properties, (set, value)| set(properties, value))
}

/// The publisher's properties, or `None` if they are the delivery's.
pub(crate) fn original_properties(
    history: &History,
    delivered: &BasicProperties,
) -> Option<BasicProperties> {
    let ours = history.arrival != Arrival::Fresh;
    let added = |name: &str| {
        headers::is_delivery_count(name)
            || name == headers::UNREADABLE
            // Without this, a replay would be taken for another site's retry again.
            || (history.federated && name == headers::RECEIVED_FROM)
            || (history.died_here && headers::is_death(name))
            || (ours && name.starts_with(headers::PREFIX))
    };
    // An empty table cannot be told from none after a retry, so it is none on every attempt.
    let empty = delivered
        .headers()
        .as_ref()
        .is_some_and(|table| table.inner().is_empty());
    if !empty && !headers::all(delivered).any(|(name, _)| added(name.as_str())) {
        return None;
    }

    let mut kept = BTreeMap::new();
    let mut stashed = BTreeMap::new();
    for (name, value) in headers::all(delivered) {
        match name
            .as_str()
            .strip_prefix(headers::ORIGINAL)
            .filter(|_| ours)
        {
            Some(original) if headers::is_reserved(original) => {
                kept.insert(ShortString::truncated(original), value.clone());
            }
            // Handlers trust `user_id` because the broker checks it, so an outsider's stays a header.
            Some(USER_ID) if history.arrival == Arrival::Resubmitted => {
                kept.insert(name.clone(), value.clone());
            }
            Some(property) => drop(stashed.insert(property, value)),
            None if added(name.as_str()) => {}
            None => drop(kept.insert(name.clone(), value.clone())),
        }
    }
    let expiration = history.expiration.as_deref().map(headers::from_text);
    if let Some(expiration) = &expiration {
        stashed.entry(EXPIRATION).or_insert(expiration);
    }

    let stashed_priority = || headers::as_integer(stashed.get(PRIORITY)?)?.try_into().ok();
    let mut properties =
        numeric_properties(delivered, delivered.priority().or_else(stashed_priority));
    for property in &TEXT_PROPERTIES {
        let restored = || stashed.get(property.name).copied().and_then(short_text);
        if let Some(value) = (property.get)(delivered).clone().or_else(restored) {
            properties = (property.set)(properties, value);
        }
    }
    Some(if kept.is_empty() {
        properties
    } else {
        properties.with_headers(kept.into())
    })
}

fn short_text(value: &AMQPValue) -> Option<ShortString> {
    as_text(value)
        .filter(|text| text.len() <= 255)
        .map(ShortString::from)
}
