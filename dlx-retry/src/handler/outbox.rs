//! Where a publisher's messages go.

use std::any::Any;
use std::time::Duration;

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

#[derive(Clone)]
pub(crate) struct Sending<'a> {
    /// The id of the delivery whose handler sends it, if one does.
    pub(crate) delivery: u64,
    pub(crate) to: Addressee<'a>,
    pub(crate) routing_key: &'a str,
    pub(crate) message: Outgoing,
    pub(crate) timeout: Option<Duration>,
}

#[derive(Clone, Copy)]
pub(crate) enum Addressee<'a> {
    Exchange {
        name: &'a str,
        mandatory: bool,
    },
    /// The routing key is the incoming message's `reply_to`.
    Caller,
    /// A work queue, after a delay.
    Later {
        queue: &'a str,
        delay: Duration,
    },
}

pub(crate) trait Outbox: Any + Send + Sync {
    /// Until the timeout, it waits out any fault that waiting can mend.
    fn send<'a>(&'a self, sending: Sending<'a>) -> BoxFuture<'a, Result<(), Error>>;
}
