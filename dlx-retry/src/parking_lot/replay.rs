//! Publishes a parked message to its work queue.

use std::sync::Arc;

use lapin::BasicProperties;

use super::Parked;
use crate::Error;
use crate::amqp::{Connection, Publish, Sender};
use crate::record::copy::{Stamp, copy};
use crate::record::headers;
use crate::topology::Names;

pub(super) struct Replayer<'a> {
    pub(super) names: &'a Names,
    pub(super) sender: Sender,
    pub(super) connection: Arc<Connection>,
}

/// A copy that is ready to go.
pub(super) struct Outgoing {
    properties: BasicProperties,
    body: bytes::Bytes,
}

impl Replayer<'_> {
    pub(super) fn prepare(&self, message: Parked) -> Result<Outgoing, Error> {
        Ok(Outgoing {
            properties: properties(&message, self.names, self.connection.frame_max())?,
            body: message.body,
        })
    }

    pub(super) async fn send(&self, copy: &Outgoing) -> Result<(), Error> {
        let publish = Publish {
            exchange: &self.names.moves,
            routing_key: &self.names.work,
            body: &copy.body,
            properties: &copy.properties,
            mandatory: true,
        };
        self.sender.send(publish).await
    }
}

pub(super) fn properties(
    message: &Parked,
    names: &Names,
    frame_max: usize,
) -> Result<BasicProperties, Error> {
    if message.queue != names.work {
        return Err(Error::invalid(format!(
            "it belongs to the queue '{}', not '{}'",
            message.queue, names.work
        )));
    }
    let stamp = Stamp {
        queue: &names.work,
        exchange: &message.exchange,
        routing_key: &message.routing_key,
        failures: 0,
        interruptions: 0,
        first_failure: None,
        parked: None,
    };
    let copy = copy(&message.properties, stamp, frame_max);
    if !copy.whole {
        return Err(Error::invalid(format!(
            "these headers are too large to publish, or have a NUL in a name: {}",
            headers::text(&copy.properties, headers::DROPPED).unwrap_or_default()
        )));
    }
    Ok(copy.properties)
}
