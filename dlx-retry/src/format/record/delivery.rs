//! A message as the broker delivered it, and as its publisher sent it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::OnceLock;

use bytes::Bytes;
use lapin::BasicProperties;
use lapin::types::ShortString;

use super::history::{Envelope, History};
use super::original::original_properties;

#[derive(Clone, Debug, Default)]
pub(crate) struct Delivery {
    /// Its number on its channel, from 1.
    pub(crate) tag: u64,
    pub(crate) redelivered: bool,
    pub(crate) exchange: ShortString,
    pub(crate) routing_key: ShortString,
    pub(crate) properties: BasicProperties,
    pub(crate) body: Bytes,
}

impl Delivery {
    pub(crate) fn envelope(&self) -> Envelope<'_> {
        Envelope {
            exchange: self.exchange.as_str(),
            redelivered: self.redelivered,
            properties: &self.properties,
        }
    }
}

/// A delivery whose headers have been read.
pub(crate) struct Received {
    /// Tells it from every other delivery to the same service.
    pub(crate) id: u64,
    pub(crate) delivery: Delivery,
    pub(crate) history: History,
    /// Worked out on first use. `None` if they are the delivery's.
    original: OnceLock<Option<Box<BasicProperties>>>,
    fingerprint: OnceLock<u64>,
}

impl Received {
    pub(crate) fn new(id: u64, delivery: Delivery, history: History) -> Self {
        Self {
            id,
            delivery,
            history,
            original: OnceLock::new(),
            fingerprint: OnceLock::new(),
        }
    }

    /// The publisher's properties.
    pub(crate) fn properties(&self) -> &BasicProperties {
        let delivered = &self.delivery.properties;
        let restore = || original_properties(&self.history, delivered).map(Box::new);
        let original = self.original.get_or_init(restore);
        original.as_deref().unwrap_or(delivered)
    }

    /// The publisher's exchange and routing key.
    pub(crate) fn route(&self) -> (&str, &str) {
        let delivery = &self.delivery;
        match &self.history.route {
            Some((exchange, key)) => (exchange, key),
            None => (delivery.exchange.as_str(), delivery.routing_key.as_str()),
        }
    }

    /// The same for each delivery of one message, and for messages that a handler cannot tell apart.
    pub(crate) fn fingerprint(&self) -> u64 {
        let properties = &self.delivery.properties;
        let ids = (properties.message_id(), properties.correlation_id());
        let identity = (&self.delivery.body, self.route().1, ids);
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        *self.fingerprint.get_or_init(|| hasher.hash_one(identity))
    }
}
