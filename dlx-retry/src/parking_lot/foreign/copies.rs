//! The copies that are made of someone else's messages. It does no I/O.

use std::collections::BTreeMap;
use std::time::SystemTime;

use lapin::BasicProperties;
use lapin::types::{AMQPValue, ShortString, is_sendable_short_string};

use crate::format::headers::{self, from_text, from_time};
use crate::format::record::copy::frame_size;
use crate::format::record::{Delivery, EXPIRATION, USER_ID, bare_properties};
use crate::format::topology::Names;
use crate::model::Cause;
use crate::parking_lot::Parked;

/// The starts of the names of the headers that say why a message died. A replay leaves them out, so
/// that its consumer counts retries afresh, and a second death isn't taken for the first.
const OF_A_FAILURE: [&str; 18] = [
    "MT-Fault-",
    "MT-Reason",
    "MT-Redelivery-Count",
    "NServiceBus.ExceptionInfo.",
    "NServiceBus.FailedQ",
    "NServiceBus.TimeOfFailure",
    "NServiceBus.Retries",
    "NServiceBus.FLRetries",
    "x-exception-",
    "x-original-exchange",
    "x-original-routingKey",
    headers::ID,
    headers::REASON,
    headers::ERROR,
    headers::KIND,
    headers::LAST_FAILURE,
    headers::HANDLER,
    headers::HOST,
];

#[derive(Clone, Debug, PartialEq)]
pub(in crate::parking_lot) struct Route {
    pub(in crate::parking_lot) exchange: String,
    pub(in crate::parking_lot) routing_key: String,
}

type Headers = BTreeMap<ShortString, AMQPValue>;

impl Route {
    /// `None` for text, from a header, that AMQP could not carry as a route.
    pub(super) fn new(exchange: &str, routing_key: &str) -> Option<Self> {
        let fits = |text: &&str| text.len() <= 255 && is_sendable_short_string(text);
        [exchange, routing_key].iter().all(fits).then(|| Self {
            exchange: exchange.into(),
            routing_key: routing_key.into(),
        })
    }

    pub(in crate::parking_lot) fn of(message: &Parked) -> Self {
        Self {
            exchange: message.exchange.clone(),
            routing_key: message.routing_key.clone(),
        }
    }
}

/// A delivery without what the broker's deliveries and our looks have added.
pub(super) fn as_first_stored(names: &Names, delivery: &Delivery) -> (Route, BasicProperties) {
    let delivered = &delivery.properties;
    let is_a_copy = delivery.exchange.as_str() == names.moves;
    let noted = |name| headers::text(delivered, name).filter(|_| is_a_copy);
    let route = Route {
        exchange: (noted(headers::COPIED_EXCHANGE).unwrap_or(delivery.exchange.as_str())).into(),
        routing_key: delivery.routing_key.to_string(),
    };
    let mut properties = bare_properties(delivered, &[]);
    if let Some(user) = noted(headers::COPIED_USER_ID) {
        properties = properties.with_user_id(ShortString::truncated(user));
    }
    let is_added = |name: &str| {
        headers::is_delivery_count(name)
            || name == headers::UNREADABLE
            || (is_a_copy && name.starts_with(headers::COPIED))
    };
    (route, with(properties, all_but(delivered, is_added)))
}

/// For the dead-letter queue itself. `None` if it cannot be published whole.
pub(in crate::parking_lot) fn fresh(
    properties: &BasicProperties,
    route: &Route,
    walk: i64,
    frame_max: usize,
) -> Option<BasicProperties> {
    let mut all = all_but(properties, headers::is_delivery_count);
    all.insert(headers::COPIED_BY.into(), walk.into());
    let exchange = from_text(route.exchange.as_str());
    all.insert(headers::COPIED_EXCHANGE.into(), exchange);
    // The broker takes a `user_id` only from that user.
    if let Some(user) = properties.user_id() {
        all.insert(headers::COPIED_USER_ID.into(), from_text(user.as_str()));
    }
    let copy = with(bare_properties(properties, &[USER_ID]), all);
    sendable(copy, &route.routing_key, frame_max)
}

/// For the queue that it died in. `None` if it cannot be published whole.
pub(in crate::parking_lot) fn replayed(
    message: &Parked,
    frame_max: usize,
) -> Option<BasicProperties> {
    let original = &message.properties;
    let is_of_a_failure = |name: &str| {
        headers::is_death(name) || OF_A_FAILURE.iter().any(|start| name.starts_with(start))
    };
    let mut all = all_but(original, is_of_a_failure);
    // An `expiration` could have it dropped while it waits, after its original has gone.
    let removed = (message.deaths.iter()).find_map(|it| it.original_expiration.as_deref());
    let expiration = original.expiration().as_ref().map(ShortString::as_str);
    let unsafe_to_send = [
        (
            USER_ID,
            original.user_id().as_ref().map(ShortString::as_str),
        ),
        (EXPIRATION, expiration.or(removed)),
    ];
    for (name, value) in unsafe_to_send {
        let name = ShortString::from(format!("{}{name}", headers::ORIGINAL));
        all.extend(value.map(|value| (name, from_text(value))));
    }
    let copy = with(bare_properties(original, &[USER_ID, EXPIRATION]), all);
    sendable(copy, &message.routing_key, frame_max)
}

/// For a live message that came to a paced replay, and is sent on. `None` if that would change it.
pub(in crate::parking_lot) fn passed_on(
    delivery: &Delivery,
    frame_max: usize,
) -> Option<BasicProperties> {
    let delivered = &delivery.properties;
    let is_plain = headers::get(delivered, headers::UNREADABLE).is_none();
    let all = all_but(delivered, headers::is_delivery_count);
    let copy = with(bare_properties(delivered, &[]), all);
    sendable(copy, delivery.routing_key.as_str(), frame_max)
        .filter(|copy| is_plain && copy.user_id().is_none())
}

/// For such a message from `queue`, if it is put in the dead-letter queue instead.
pub(in crate::parking_lot) fn set_down(
    delivery: &Delivery,
    queue: &str,
    (cause, time): (&Cause, SystemTime),
    frame_max: usize,
) -> Option<BasicProperties> {
    let route = Route::new(delivery.exchange.as_str(), delivery.routing_key.as_str())?;
    let mut all = all_but(&delivery.properties, |_| false);
    let noted = [
        (headers::QUEUE, from_text(queue)),
        (headers::REASON, from_text(cause.reason.as_str())),
        (headers::ERROR, from_text(cause.error.as_str())),
        (headers::LAST_FAILURE, from_time(time)),
        (headers::EXCHANGE, from_text(route.exchange.as_str())),
        (headers::ROUTING_KEY, from_text(route.routing_key.as_str())),
    ];
    all.extend(noted.map(|(name, value)| (name.into(), value)));
    let properties = with(bare_properties(&delivery.properties, &[EXPIRATION]), all);
    fresh(&properties, &route, 0, frame_max)
}

/// The message inside a [packed](crate::parking_lot::fresh_copy::packed) one.
pub(super) fn unpack(names: &Names, delivery: &Delivery) -> Option<Parked> {
    headers::get(&delivery.properties, headers::PACKED)
        .filter(|_| delivery.exchange.as_str() == names.moves)?;
    Parked::from_json(str::from_utf8(&delivery.body).ok()?).ok()
}

fn all_but(properties: &BasicProperties, is_left_out: impl Fn(&str) -> bool) -> Headers {
    let kept = headers::all(properties).filter(|(name, _)| !is_left_out(name.as_str()));
    kept.map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

fn with(properties: BasicProperties, all: Headers) -> BasicProperties {
    match all.is_empty() {
        true => properties,
        false => properties.with_headers(all.into()),
    }
}

fn sendable(copy: BasicProperties, key: &str, frame_max: usize) -> Option<BasicProperties> {
    let fits = frame_size(&copy).is_some_and(|size| size <= frame_max);
    (fits && Route::new("", key).is_some()).then_some(copy)
}
