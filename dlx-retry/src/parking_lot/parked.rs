//! A parked message, read from its headers.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::hash::Hasher;
use std::str::FromStr;
use std::time::SystemTime;

use bytes::Bytes;
use fnv::FnvHasher;
use lapin::BasicProperties;

use super::{fields, fold, fresh_copy};
use crate::format::body::{Body, BodyError};
use crate::format::headers;
use crate::format::record::Death;
use crate::format::record::{Arrival, Delivery, Envelope, History, original_properties};
use crate::format::topology::Names;
use crate::model::{Error, Reason};
use crate::support::text::cut;

/// Names a parked message for as long as it stays parked. It is written as 16 hex digits.
///
/// A worker draws it at random. For a message that the broker parked it is a hash of the content,
/// so messages that are alike in every way share one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(u64);

impl Id {
    /// Stands in until the content has been hashed.
    pub(super) const NONE: Self = Self(0);
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Id({self})")
    }
}

impl FromStr for Id {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let is_id = text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let number = u64::from_str_radix(text, 16).ok().filter(|_| is_id);
        number
            .map(Self)
            .ok_or_else(|| Error::invalid("an id is 16 hex digits"))
    }
}

/// A parked message: what the publisher sent, and what became of it.
///
/// Its text comes from publishers and handlers, and may hold control characters.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Parked {
    /// Its id, which doesn't change when it is looked at.
    pub id: Id,
    /// The work queue. In someone else's dead-letter queue it is the one that the message died in, or
    /// empty if no header says.
    pub queue: String,
    /// Why it was parked.
    pub reason: Reason,
    /// The label from [`Failure::kind`](crate::Failure::kind), or `panic` or `timeout`.
    pub kind: Option<String>,
    /// The last error and its sources, or what the broker did.
    pub error: String,
    /// How many attempts failed.
    pub attempts: u32,
    /// When the first did.
    pub first_failure: Option<SystemTime>,
    /// When it was parked.
    pub parked_at: Option<SystemTime>,
    /// The handler that failed, if a worker parked it.
    pub handler: Option<String>,
    /// Its route, if that worker has a [`Router`](crate::Router).
    pub route: Option<String>,
    /// That worker's host.
    pub host: Option<String>,
    /// The names of headers that the parked copy could not keep.
    pub dropped_headers: Option<String>,
    /// Its dead-letterings, the latest first, if the broker parked it.
    pub deaths: Vec<Death>,
    /// The exchange that it was published to.
    pub exchange: String,
    /// The routing key that it was published with.
    pub routing_key: String,
    /// The publisher's properties. In someone else's dead-letter queue they include the headers that
    /// say why it died.
    pub properties: BasicProperties,
    /// The publisher's body.
    pub body: Bytes,
}

/// A message as the parking lot holds it.
pub(super) struct Stored<'a> {
    pub(super) exchange: &'a str,
    pub(super) routing_key: &'a str,
    pub(super) properties: &'a BasicProperties,
    pub(super) body: Bytes,
}

impl Parked {
    /// What it has in common with messages that failed the same way: its kind, or else its error
    /// with ids and numbers folded to `*`, such as `order * not found`.
    pub fn group(&self) -> Cow<'_, str> {
        match &self.kind {
            Some(kind) => kind.into(),
            None => self.folded_error().into(),
        }
    }

    /// Its error with ids and numbers folded to `*`, whether or not it has a kind.
    pub fn folded_error(&self) -> String {
        fold::fold(&self.error)
    }

    /// The body as a handler that takes `String` or [`Json`](crate::Json) would read it.
    pub fn text(&self) -> Result<String, BodyError> {
        Body(&self.body, &self.properties).text()
    }

    /// False if part of it was not valid UTF-8, and has been replaced by `?`. The original bytes
    /// are then in the header `x-unreadable-properties` or `x-unreadable-route`.
    pub fn is_readable(&self) -> bool {
        self.reason != Reason::Unreadable
    }

    pub(super) fn read(names: &Names, delivery: Delivery) -> Self {
        let stored = Stored {
            exchange: delivery.exchange.as_str(),
            routing_key: delivery.routing_key.as_str(),
            properties: &delivery.properties,
            body: delivery.body,
        };
        Self::from_stored(names, stored)
    }

    pub(super) fn from_stored(names: &Names, stored: Stored<'_>) -> Self {
        if let Some(unpacked) = stored.unpack(names) {
            return unpacked;
        }
        let without_hops = stored.without_spent_hops();
        let delivered = without_hops.as_ref().unwrap_or(stored.properties);
        let envelope = Envelope {
            exchange: stored.exchange,
            redelivered: false,
            properties: delivered,
        };
        let (history, death) = History::of_parked(names, envelope);
        let properties = original_properties(&history, delivered);
        let properties = properties.unwrap_or_else(|| delivered.clone());
        let (exchange, routing_key) = history
            .route
            .unwrap_or_else(|| (stored.exchange.into(), stored.routing_key.into()));

        // On any other message, these headers are a publisher's.
        let by_worker = death.is_none() && history.arrival != Arrival::Fresh;
        let noted = |name| headers::text(delivered, name).filter(|_| by_worker);
        let attempts = headers::get(delivered, headers::ATTEMPTS).filter(|_| by_worker);
        let (mut reason, mut error) = match &death {
            Some(death) => (death.reason, broker_account(death.reason).into()),
            None => (
                noted(headers::REASON).map_or(Reason::Unknown, Reason::named),
                noted(headers::ERROR)
                    .unwrap_or("no cause is recorded")
                    .into(),
            ),
        };
        if let Some(flaw) = headers::text(delivered, headers::UNREADABLE) {
            (reason, error) = (Reason::Unreadable, flaw.into());
        }
        let id = noted(headers::ID).and_then(|id| id.parse().ok());
        let mut parked = Self {
            id: id.unwrap_or(Id::NONE),
            queue: names.work.clone(),
            reason,
            kind: noted(headers::KIND).map(Into::into),
            error,
            attempts: attempts
                .and_then(headers::as_count)
                .unwrap_or(history.failures),
            first_failure: history.first_failure,
            parked_at: match &death {
                Some(death) => death.time,
                None => headers::time(delivered, headers::LAST_FAILURE).filter(|_| by_worker),
            },
            handler: noted(headers::HANDLER).map(Into::into),
            route: noted(headers::ROUTE).map(Into::into),
            host: noted(headers::HOST).map(Into::into),
            dropped_headers: noted(headers::DROPPED).map(Into::into),
            deaths: match death {
                Some(_) => Death::all(delivered),
                None if by_worker => copied_deaths(delivered),
                None => Vec::new(),
            },
            exchange,
            routing_key,
            properties,
            body: stored.body,
        };
        if id.is_none() {
            parked.id = Id(parked.hash_content(|_| false).finish());
        }
        // Another queue's dead letter, which a binding or a shovel has brought here.
        if death.is_none()
            && !by_worker
            && parked.is_readable()
            && let Some(death) = Death::latest(delivered)
        {
            parked.take_cause_from(death, delivered);
        }
        parked
    }

    fn take_cause_from(&mut self, death: Death, delivered: &BasicProperties) {
        self.error = format!("{} in {}", death.reason, death.queue);
        (self.reason, self.parked_at) = (death.reason, death.time);
        self.deaths = Death::all(delivered);
        self.exchange = cut(death.exchange, 255);
        self.routing_key = cut(
            death.routing_keys.into_iter().next().unwrap_or_default(),
            255,
        );
    }

    /// For a queue that several others dead-letter to. RabbitMQ 3 writes a copy's death headers anew.
    pub(super) fn content_id_in_any_queue(&self) -> Id {
        let mut hasher = self.hash_content(headers::is_death);
        hasher.write(self.queue.as_bytes());
        hasher.write(self.reason.as_str().as_bytes());
        Id(hasher.finish())
    }

    /// Exports hold these ids, so the hash and its input may never change. The input has nothing
    /// that a delivery alters, provided that the raw bytes of an unreadable message are left out:
    /// they include the delivery count.
    fn hash_content(&self, is_left_out: fn(&str) -> bool) -> FnvHasher {
        let mut properties = fields::Properties::from(&self.properties);
        if let Some(table) = &mut properties.headers {
            table.retain(|name, _| name != headers::UNREADABLE_PROPERTIES && !is_left_out(name));
        }
        let seconds = self.parked_at.and_then(|time| {
            let since = time.duration_since(SystemTime::UNIX_EPOCH).ok()?;
            Some(since.as_secs())
        });
        let content = (&self.exchange, &self.routing_key, seconds, properties);
        let mut hasher = FnvHasher::default();
        hasher.write(&serde_json::to_vec(&content).unwrap_or_default());
        hasher.write(&self.body);
        hasher
    }
}

impl Stored<'_> {
    /// `None` unless it has the header that keeps a fresh copy from being federated.
    fn without_spent_hops(&self) -> Option<BasicProperties> {
        headers::get(self.properties, headers::ID)?;
        headers::get(self.properties, headers::RECEIVED_FROM)
            .filter(|hops| **hops == fresh_copy::spent_hops())?;
        let mut table = self.properties.headers().as_ref()?.inner().clone();
        table.remove(headers::RECEIVED_FROM);
        Some(self.properties.clone().with_headers(table.into()))
    }

    /// The message inside one that [`packed`](fresh_copy::packed) made.
    fn unpack(&self, names: &Names) -> Option<Parked> {
        headers::get(self.properties, headers::PACKED).filter(|_| self.exchange == names.moves)?;
        Parked::from_json(str::from_utf8(&self.body).ok()?).ok()
    }
}

fn copied_deaths(properties: &BasicProperties) -> Vec<Death> {
    let Some(entries) = headers::get(properties, headers::DEATHS) else {
        return Vec::new();
    };
    let table = BTreeMap::from([(headers::DEATH.into(), entries.clone())]);
    Death::all(&BasicProperties::default().with_headers(table.into()))
}

fn broker_account(reason: Reason) -> &'static str {
    match reason {
        Reason::Expired => "expired in the work queue",
        Reason::MaxLength => "pushed out of the full work queue",
        Reason::DeliveryLimit => "reached the work queue's delivery limit",
        Reason::Rejected => "rejected by a consumer",
        _ => "dead-lettered by the broker",
    }
}
