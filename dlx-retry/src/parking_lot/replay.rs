//! Publishes a parked message to its work queue.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use lapin::BasicProperties;
use tokio::time::Instant;

use super::foreign::copies;
use super::reader::Held;
use super::{Parked, ParkingLot, fields};
use crate::format::headers;
use crate::format::record::copy::{Purpose, Stamp, copy, frame_size};
use crate::format::topology::Names;
use crate::model::Error;
use crate::transport::{Connection, Link, Publish, Sender};

/// Tells one copy from any other: the run in its upper half, and a count in its lower. Workers
/// hide it from handlers, as they do every header with this prefix.
const MARK: &str = "dlx-retry-replay";
/// The size of that header: its name with its length, and its value with its type.
const MARK_SIZE: usize = 1 + MARK.len() + 9;

pub(super) struct Replayer<'a> {
    pub(super) names: &'a Names,
    /// The connection for publishing.
    pub(super) link: Link,
    /// The connection for consuming and counting, which an alarm doesn't block.
    pub(super) reading: Arc<Connection>,
    /// The room for a copy's properties, beside its mark.
    pub(super) frame_max: usize,
    /// Whether someone else's dead-letter queue may drop what is put in it.
    pub(super) lot_has_a_limit: bool,
    sender: Sender,
    /// The largest body that the broker has taken.
    largest: AtomicUsize,
    run: i32,
    marks: AtomicU32,
}

/// A copy that is ready to go.
pub(super) struct ReplayCopy {
    pub(super) properties: BasicProperties,
    pub(super) body: bytes::Bytes,
    /// Someone else's consumer sees this one. Ours reads a header.
    pub(super) routing_key: String,
}

impl ReplayCopy {
    /// At least what it counts against a length limit in bytes, which from 4.3 includes the headers.
    pub(super) fn size(&self) -> usize {
        self.body.len() + frame_size(&self.properties).unwrap_or_default()
    }
}

/// A copy, when it may go, and the original that it replaces.
pub(super) struct Offer {
    pub(super) copy: ReplayCopy,
    pub(super) due: Option<Instant>,
    pub(super) held: Option<Held>,
}

impl<'a> Replayer<'a> {
    pub(super) fn new(names: &'a Names, link: Link, lot: &ParkingLot) -> Self {
        let reading = lot.connection.clone();
        Self {
            frame_max: reading.peer().frame_max.saturating_sub(MARK_SIZE),
            lot_has_a_limit: lot.traits.may_have_a_limit,
            sender: Sender::new(link.clone()),
            largest: AtomicUsize::new(0),
            run: crate::support::random_id() as i32,
            marks: AtomicU32::new(0),
            names,
            link,
            reading,
        }
    }

    pub(super) fn prepare(&self, message: Parked) -> Result<ReplayCopy, Error> {
        Ok(ReplayCopy {
            properties: properties(&message, self.names, self.reading.peer().frame_max)?,
            body: message.body,
            routing_key: message.routing_key,
        })
    }

    /// The broker refuses a body over its size limit by closing the channel, which leaves other
    /// copies unconfirmed. So one that might be too large is sent alone.
    pub(super) fn may_be_too_large(&self, copy: &ReplayCopy) -> bool {
        copy.body.len() > self.largest.load(Ordering::Relaxed)
    }

    /// The same copy with a new mark, and that mark.
    pub(super) fn marked(&self, copy: &ReplayCopy) -> (i64, ReplayCopy) {
        let count = self.marks.fetch_add(1, Ordering::Relaxed);
        let mark = i64::from(self.run) << 32 | i64::from(count);
        let mut table = copy.properties.headers().clone().unwrap_or_default();
        table.insert(MARK.into(), mark.into());
        let marked = ReplayCopy {
            properties: copy.properties.clone().with_headers(table),
            body: copy.body.clone(),
            routing_key: copy.routing_key.clone(),
        };
        (mark, marked)
    }

    pub(super) fn mark_of(properties: &BasicProperties) -> Option<i64> {
        headers::as_integer(headers::get(properties, MARK)?)
    }

    pub(super) fn sent_in_this_run(&self, properties: &BasicProperties) -> bool {
        Self::mark_of(properties).is_some_and(|mark| mark >> 32 == i64::from(self.run))
    }

    pub(super) async fn send(&self, copy: &ReplayCopy) -> Result<(), Error> {
        self.send_to(&self.names.work, copy).await
    }

    pub(super) async fn send_to(&self, queue: &str, copy: &ReplayCopy) -> Result<(), Error> {
        let names = self.names;
        let (exchange, routing_key) = match &names.way_out {
            None => (&names.moves, queue),
            Some(_) if queue == names.parked => (&names.moves, copy.routing_key.as_str()),
            Some(way_out) => (way_out, copy.routing_key.as_str()),
        };
        let publish = Publish {
            exchange,
            routing_key,
            body: &copy.body,
            properties: &copy.properties,
            mandatory: true,
        };
        self.sender.send(publish).await?;
        self.largest.fetch_max(copy.body.len(), Ordering::Relaxed);
        Ok(())
    }
}

pub(super) fn properties(
    message: &Parked,
    names: &Names,
    frame_max: usize,
) -> Result<BasicProperties, Error> {
    if message.queue != names.work && !names.is_foreign() {
        return Err(Error::invalid(format!(
            "it belongs to the queue '{}', not '{}'",
            message.queue, names.work
        )));
    }
    fields::check_nesting(&message.properties).map_err(Error::invalid)?;
    if names.is_foreign() {
        let cause = "its headers are too large to publish, or have a NUL in a name";
        let copy = copies::replayed(message, frame_max.saturating_sub(MARK_SIZE));
        return copy.ok_or_else(|| Error::invalid(cause));
    }
    let stamp = Stamp {
        queue: &names.work,
        exchange: &message.exchange,
        routing_key: &message.routing_key,
        failures: 0,
        interruptions: 0,
        first_failure: None,
        purpose: Purpose::Plain,
    };
    let copy = copy(
        &message.properties,
        stamp,
        frame_max.saturating_sub(MARK_SIZE),
    );
    if !copy.whole {
        return Err(Error::invalid(format!(
            "these headers are too large to publish, or have a NUL in a name: {}",
            headers::text(&copy.properties, headers::DROPPED).unwrap_or_default()
        )));
    }
    Ok(copy.properties)
}
