//! Where a handler's own messages go.

use std::any::Any;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use lapin::BasicProperties;

use crate::model::Error;

/// A message to publish. Text and bytes convert into one. It is persistent unless it says otherwise.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outgoing {
    /// The body.
    pub body: Bytes,
    /// The properties and headers.
    pub properties: BasicProperties,
}

impl Outgoing {
    /// The value as JSON, with that content type.
    pub fn json(value: &impl serde::Serialize) -> serde_json::Result<Self> {
        let properties = BasicProperties::default().with_content_type("application/json".into());
        Ok(Self {
            body: serde_json::to_vec(value)?.into(),
            properties,
        })
    }
}

impl<Body: Into<Bytes>> From<Body> for Outgoing {
    fn from(body: Body) -> Self {
        Self {
            body: body.into(),
            ..Self::default()
        }
    }
}

pub(crate) struct Sending<'a> {
    /// The id of the delivery whose handler sends it.
    pub(crate) delivery: u64,
    pub(crate) exchange: &'a str,
    pub(crate) routing_key: &'a str,
    pub(crate) message: Outgoing,
    pub(crate) mandatory: bool,
}

pub(crate) trait Outbox: Any + Send + Sync {
    /// Waits out any fault that waiting can mend.
    fn send<'a>(&'a self, sending: Sending<'a>) -> BoxFuture<'a, Result<(), Error>>;
}
