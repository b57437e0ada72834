//! The channels on which one walk holds the parking lot's messages, and settles them.
//!
//! A quorum queue stops a consumer at its prefetch, so each page has a consumer of its own.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::foreign::copies::Route;
use super::{POLL, Parked, ParkingLot, foreign, lock};
use crate::engine::Settlement;
use crate::format::headers;
use crate::format::record::Delivery;
use crate::format::record::copy::frame_size;
use crate::format::topology::Names;
use crate::model::{Error, ErrorKind};
use crate::transport::batching::Batching;
use crate::transport::{Channel, Connection, Consume, Request};

/// For each ack the broker walks the channel's unacked messages, so they are spread over channels.
const LANE_LENGTH: usize = 2000;
/// A page that stops short has lost messages to expiry or to another reader.
const DELIVERY_PATIENCE: Duration = Duration::from_secs(5);
/// RabbitMQ 3 shuffles the messages of a larger nack, and any version merges too many nacks.
const NACK_SIZE: usize = 32;
const NACKS_AT_ONCE: usize = 24;
const REQUEUE_POLL: Duration = Duration::from_millis(1);
const RELEASE_PATIENCE: Duration = Duration::from_secs(20);
/// A busy queue answers "no messages, no consumers" if it cannot count in time, so that answer is
/// believed only when it is repeated.
const IDLE_COUNTS: u32 = 5;

pub(super) struct Lanes<'a> {
    names: &'a Names,
    connection: Arc<Connection>,
    fetches_singly: bool,
    lanes: Vec<Arc<Lane>>,
    /// The lanes before this one take no more messages.
    first_open: usize,
    /// A message that is to be requeued just before the lane with this index, whatever its own.
    early: Option<(usize, Tag)>,
    pages: u64,
    taken: u64,
    /// Messages in the queue that nobody holds: the last count, and our own changes since.
    pub(super) ready: u64,
    consumers: u32,
}

/// A channel that holds messages.
struct Lane {
    channel: Channel,
    /// The tags that are not settled, in order.
    held: Mutex<Vec<u64>>,
    /// Locked until its frames are sent, since a later frame may span their tags.
    batching: tokio::sync::Mutex<Batching>,
}

/// Names a delivery to the broker.
#[derive(Clone)]
pub(super) struct Tag {
    lane: Arc<Lane>,
    number: u64,
}

/// A message that has been delivered to this walk.
pub(super) struct Taken {
    pub(super) tag: Tag,
    pub(super) message: Parked,
    /// How it came into the queue, if that is someone else's.
    pub(super) route: Option<Route>,
    /// How many deliveries came before it.
    pub(super) position: u64,
    pub(super) size: usize,
    pub(super) redelivered: bool,
    /// How much of the queue's delivery limit it has used.
    pub(super) delivery_count: u32,
    /// The walk that published it, if it is a fresh copy.
    pub(super) copied_by: Option<i64>,
}

/// What became of the messages that were requeued.
#[derive(Clone, Copy, Debug)]
pub(super) struct Requeued {
    pub(super) all: u64,
    /// How many of them the queue's count doesn't show.
    pub(super) missing: u64,
}

impl<'a> Lanes<'a> {
    pub(super) fn new(lot: &'a ParkingLot) -> Self {
        Self {
            names: &lot.names,
            connection: lot.connection.clone(),
            fetches_singly: lot.traits.may_be_auto_delete,
            lanes: Vec::new(),
            first_open: 0,
            early: None,
            pages: 0,
            taken: 0,
            ready: 0,
            consumers: 0,
        }
    }

    /// It is exact, because no consumer runs between pages.
    pub(super) async fn count(&mut self) -> Result<(), Error> {
        let lot = lock::find(&self.connection, self.names).await?;
        (self.ready, self.consumers) = (lot.ready.into(), lot.consumers);
        self.check()
    }

    /// The next `count` messages, or fewer if they have gone since they were counted.
    pub(super) async fn take(&mut self, count: u16) -> Result<Vec<Taken>, Error> {
        let lane = self.lane().await?;
        let consumer = format!("dlx-{:010}", self.pages);
        self.pages += 1;
        let deliveries = match self.fetches_singly {
            true => lane.fetch(&self.names.parked, count).await,
            false => lane.receive(&self.names.parked, &consumer, count).await,
        };
        let is_refused = matches!(&deliveries, Err(error) if error.kind() == ErrorKind::Permission);
        if is_refused && crate::support::lock(&lane.held).is_empty() {
            // The refusal closed it, which must not pass for messages being taken back.
            self.lanes.pop();
        }
        let deliveries = deliveries
            .map_err(|error| error.context(format!("cannot read '{}'", self.names.parked)))?;
        self.check()?;
        self.ready = self.ready.saturating_sub(deliveries.len() as u64);
        let read = |delivery: Delivery| {
            let header = |name| headers::get(&delivery.properties, name);
            let delivery_count = header(headers::DELIVERY_COUNT).and_then(headers::as_count);
            let copied_by = header(headers::COPIED_BY).and_then(headers::as_integer);
            let size = delivery.body.len() + frame_size(&delivery.properties).unwrap_or(1);
            let (number, redelivered) = (delivery.tag, delivery.redelivered);
            let (message, route) = if self.names.is_foreign() {
                let (message, route) = foreign::read(self.names, delivery);
                (message, Some(route))
            } else {
                (Parked::read(self.names, delivery), None)
            };
            self.taken += 1;
            Taken {
                tag: Tag {
                    lane: lane.clone(),
                    number,
                },
                position: self.taken - 1,
                delivery_count: delivery_count.filter(|_| redelivered).unwrap_or(0),
                message,
                route,
                size,
                redelivered,
                copied_by,
            }
        };
        Ok(deliveries.into_iter().map(read).collect())
    }

    /// Requeues one message now, and says whether the queue's count shows it again.
    pub(super) async fn requeue_one(&mut self, tag: &Tag) -> Result<bool, Error> {
        self.count().await?;
        tag.requeue().await?;
        self.await_growth(1).await
    }

    /// Requeues a message that came in a page of its own, and waits until the queue has dealt with
    /// it. Unlike the count of messages, that doesn't depend on what is parked meanwhile.
    pub(super) async fn requeue_page(&mut self, tag: &Tag) -> Result<(), Error> {
        self.count().await?;
        let (before, began) = (self.consumers, Instant::now());
        tag.requeue().await?;
        while self.consumers >= before && began.elapsed() < DELIVERY_PATIENCE {
            sleep(REQUEUE_POLL).await;
            self.count().await?;
        }
        Ok(())
    }

    /// The place behind every message taken so far, for [`requeue_at`](Self::requeue_at).
    pub(super) fn place(&mut self) -> usize {
        self.first_open = self.lanes.len();
        self.first_open
    }

    /// Has a message that came out of turn put back at `place`, unless it is acked.
    pub(super) fn requeue_at(&mut self, place: usize, tag: &Tag) {
        self.early = Some((place, tag.clone()));
    }

    /// Puts back what was not acked, in order, and waits until the queue has applied every ack.
    /// Closing sooner can drop acks, and so bring back messages that have been replayed.
    pub(super) async fn release(&mut self) -> Result<Requeued, Error> {
        let held = |lane: &Arc<Lane>| crate::support::lock(&lane.held).len() as u64;
        let all: u64 = self.lanes.iter().map(held).sum();
        let mut outcome = self.count().await;
        let expected = self.ready + all;
        if outcome.is_ok() {
            outcome = self.requeue_in_order().await;
        }
        for lane in &self.lanes {
            if lane.channel.is_open() {
                outcome = outcome.and(lane.requeue(0, true).await);
                if self.names.is_foreign() {
                    // A classic queue doesn't count a cancelled consumer, but answers this only
                    // after it has dealt with the channel's requeues.
                    let behind = lane.channel.request(Request::FindQueue(&self.names.parked));
                    outcome = outcome.and(behind.await.map(drop));
                }
            }
        }
        lock::await_no_consumers(&self.connection, self.names, RELEASE_PATIENCE).await?;
        outcome?;
        if all > 0 {
            self.await_growth(expected.saturating_sub(self.ready))
                .await?;
        }
        let missing = expected.saturating_sub(self.ready).min(all);
        Ok(Requeued { all, missing })
    }

    /// Gives up on the order if the count doesn't add up, as when someone else takes messages.
    async fn requeue_in_order(&mut self) -> Result<(), Error> {
        for (index, lane) in self.lanes.clone().into_iter().enumerate() {
            if let Some((_, tag)) = self.early.take_if(|(place, _)| *place == index)
                && crate::support::lock(&tag.lane.held).contains(&tag.number)
            {
                self.requeue_one(&tag).await?;
            }
            let held = std::mem::take(&mut *crate::support::lock(&lane.held));
            for volley in held.chunks(NACK_SIZE * NACKS_AT_ONCE) {
                for last in volley.chunks(NACK_SIZE).filter_map(<[u64]>::last) {
                    lane.requeue(*last, true).await?;
                }
                if !self.await_growth(volley.len() as u64).await? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Whether the queue comes to have `more` messages than at the last count.
    async fn await_growth(&mut self, more: u64) -> Result<bool, Error> {
        let (expected, began) = (self.ready + more, Instant::now());
        let mut idle = 0;
        while self.ready < expected {
            if idle == IDLE_COUNTS || began.elapsed() > DELIVERY_PATIENCE {
                return Ok(false);
            }
            sleep(if idle == 0 { REQUEUE_POLL } else { POLL }).await;
            self.count().await?;
            idle = if self.consumers == 0 { idle + 1 } else { 0 };
        }
        Ok(true)
    }

    async fn lane(&mut self) -> Result<Arc<Lane>, Error> {
        let last = self.lanes.last().cloned();
        let is_open = self.lanes.len() > self.first_open;
        let has_room =
            |lane: &&Arc<Lane>| is_open && crate::support::lock(&lane.held).len() < LANE_LENGTH;
        if let Some(lane) = last.as_ref().filter(has_room) {
            return Ok(lane.clone());
        }
        let channel = match self.connection.channel().await {
            Ok(channel) => channel,
            // Out of channels, a long lane is only slower.
            Err(error) => return last.ok_or(error),
        };
        let lane = Arc::new(Lane {
            channel,
            held: Mutex::default(),
            batching: Default::default(),
        });
        self.lanes.push(lane.clone());
        Ok(lane)
    }

    /// What a closed channel held is at the front again, and would be seen twice.
    fn check(&self) -> Result<(), Error> {
        let mut lanes = self.lanes.iter();
        if lanes.all(|lane| lane.channel.is_open()) {
            return Ok(());
        }
        Err(taken_back())
    }
}

impl Lane {
    async fn receive(&self, queue: &str, tag: &str, count: u16) -> Result<Vec<Delivery>, Error> {
        let consume = Consume {
            queue,
            prefetch: count,
            tag,
            ..Consume::default()
        };
        let mut consumer = self.channel.consume(consume).await?;
        let mut deliveries = Vec::with_capacity(count.into());
        while deliveries.len() < count.into()
            && let Ok(next) = timeout(DELIVERY_PATIENCE, consumer.next()).await
        {
            deliveries.push(next.ok_or_else(taken_back)??);
        }
        let cancelled = async {
            self.channel.request(Request::Cancel(tag)).await?;
            while let Some(late) = consumer.next().await {
                deliveries.push(late?);
            }
            Ok(())
        };
        self.channel.connection.in_time(cancelled).await?;
        crate::support::lock(&self.held).extend(deliveries.iter().map(|delivery| delivery.tag));
        Ok(deliveries)
    }

    async fn fetch(&self, queue: &str, count: u16) -> Result<Vec<Delivery>, Error> {
        let mut deliveries = Vec::new();
        while deliveries.len() < count.into()
            && let Some(delivery) = self.channel.get(queue).await?
        {
            crate::support::lock(&self.held).push(delivery.tag);
            deliveries.push(delivery);
        }
        Ok(deliveries)
    }

    /// With `multiple` it requeues every message up to the tag, or all of them if that is 0.
    async fn requeue(&self, tag: u64, multiple: bool) -> Result<(), Error> {
        let requeued = self.channel.settle(tag, Settlement::Requeue, multiple);
        self.channel.connection.in_time(requeued).await
    }

    async fn ack(&self, mut batch: Vec<(u64, Settlement)>) -> Result<(), Error> {
        batch.sort_unstable_by_key(|(tag, _)| *tag);
        crate::support::lock(&self.held)
            .retain(|held| batch.binary_search_by_key(held, |(tag, _)| *tag).is_err());
        let mut batching = self.batching.lock().await;
        let acked = batching.frames(&mut batch).write(&self.channel);
        let acked = self.channel.connection.in_time(acked).await;
        acked.map_err(|error| {
            if self.channel.connection.is_open() {
                taken_back()
            } else {
                error
            }
        })
    }
}

impl Tag {
    /// False once the broker has taken the message back, after which a copy would be a duplicate.
    pub(super) fn is_ours(&self) -> bool {
        self.lane.channel.is_open() && self.lane.channel.connection.is_open()
    }

    async fn requeue(&self) -> Result<(), Error> {
        crate::support::lock(&self.lane.held).retain(|held| *held != self.number);
        // Only so that later acks may span this tag.
        let mut batching = self.lane.batching.lock().await;
        batching.frames(&mut vec![(self.number, Settlement::Nack)]);
        self.lane.requeue(self.number, false).await
    }
}

/// Removes these messages from the queue.
pub(super) async fn ack(tags: &[Tag]) -> Result<(), Error> {
    for run in tags.chunk_by(|one, next| Arc::ptr_eq(&one.lane, &next.lane)) {
        let batch = run.iter().map(|tag| (tag.number, Settlement::Ack));
        run[0].lane.ack(batch.collect()).await?;
    }
    Ok(())
}

pub(super) fn taken_back() -> Error {
    Error::new(
        ErrorKind::Unreachable,
        "the broker took back the messages being read, which are still parked; \
         the connection was lost, or its consumer timeout is shorter than they were held",
    )
}
