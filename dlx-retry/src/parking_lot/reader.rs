//! Walks a queue of any length, in pages, with no message kept in memory.
//!
//! AMQP cannot browse, so a message that is passed over stays unacked until the walk ends. A
//! quorum queue stops a consumer at its prefetch, so each page has a consumer of its own.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use lapin::Channel;
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicNackOptions};
use tokio::time::{Instant, sleep, timeout};

use super::selection::Claim;
use super::{Id, Parked, Selection, lock};
use crate::amqp::{Connection, short};
use crate::managed::Declarer;
use crate::pipeline::Settlement;
use crate::record::copy::frame_size;
use crate::topology::Names;
use crate::worker::Batching;
use crate::{Error, ErrorKind};

/// Pages start small, until the size of the messages is known.
const FIRST_PAGE: usize = 16;
pub(super) const MAX_PAGE: usize = 1000;
pub(super) const PAGE_BYTES: usize = 8 << 20;
/// For each ack the broker walks the channel's unacked messages, so they are spread over channels.
const LANE_LENGTH: usize = 2 * MAX_PAGE;
/// A page that stops short has lost messages to expiry or to another reader.
const DELIVERY_PATIENCE: Duration = Duration::from_secs(5);
/// The most pages that are read only to keep the queue in order.
const PAGES_FOR_ORDER: usize = 10;
/// RabbitMQ 3 shuffles the messages of a larger nack, and any version merges too many nacks.
const NACK_SIZE: usize = 32;
const NACKS_AT_ONCE: usize = 24;
const REQUEUE_POLL: Duration = Duration::from_millis(1);
const RELEASE_PATIENCE: Duration = Duration::from_secs(20);

pub(super) struct Reader<'a> {
    names: &'a Names,
    declarer: Declarer,
    lanes: Vec<Arc<Lane>>,
    pages: u64,
    page_size: usize,
    delivered: u64,
    ready: u64,
    largest: usize,
    /// Whether the last message had been read before.
    among_requeued: bool,
}

/// A channel that holds messages.
struct Lane {
    connection: Arc<Connection>,
    channel: Channel,
    /// The tags that are not acked, in order.
    held: Mutex<Vec<u64>>,
    batching: Mutex<Batching>,
}

/// A delivered message, which goes back to the queue unless it is acked.
pub(super) struct Held {
    lane: Arc<Lane>,
    tag: u64,
    id: Id,
    claim: Option<Claim>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(declarer: Declarer, names: &'a Names) -> Self {
        Self {
            names,
            declarer,
            lanes: Vec::new(),
            pages: 0,
            page_size: FIRST_PAGE,
            delivered: 0,
            ready: 0,
            largest: 1,
            among_requeued: false,
        }
    }

    /// The messages that this walk has been given, and those ahead of it at the last count.
    pub(super) fn total(&self) -> u64 {
        self.delivered + self.ready
    }

    /// Counts the messages ahead. It is exact, because no consumer runs between pages.
    pub(super) async fn count(&mut self) -> Result<(), Error> {
        let lot = lock::find(&mut self.declarer, self.names).await?;
        self.ready = lot.message_count().into();
        self.check_lanes()
    }

    /// At most `limit` more messages, and none only at the end of the queue.
    pub(super) async fn page(&mut self, limit: u64) -> Result<Vec<(Held, Parked)>, Error> {
        loop {
            self.count().await?;
            let size = self.ready.min(limit).min(self.page_size as u64);
            if size == 0 {
                return Ok(Vec::new());
            }
            let lane = self.lane().await?;
            let tag = format!("dlx-{:010}", self.pages);
            self.pages += 1;
            let deliveries = lane.receive(&self.names.parked, &tag, size as u16).await;
            let deliveries = deliveries
                .map_err(|error| error.context(format!("cannot read '{}'", self.names.parked)))?;
            self.check_lanes()?;
            self.delivered += deliveries.len() as u64;
            self.ready = self.ready.saturating_sub(deliveries.len() as u64);
            let Some(largest) = deliveries.iter().map(size_of).max() else {
                continue;
            };
            self.largest = largest;
            self.page_size = self.full_page().min(self.page_size * 4);
            self.among_requeued = deliveries.last().is_some_and(|last| last.redelivered);
            let read = |delivery: Delivery| {
                let (lane, tag) = (lane.clone(), delivery.delivery_tag);
                let message = Parked::read(self.names, delivery);
                (
                    Held {
                        lane,
                        tag,
                        id: message.id,
                        claim: None,
                    },
                    message,
                )
            };
            return Ok(deliveries.into_iter().map(read).collect());
        }
    }

    /// Puts back what was not acked, in order, and waits until the queue has applied every ack.
    /// Closing sooner can drop acks, and so bring back messages that have been replayed.
    pub(super) async fn release(mut self) -> Result<(), Error> {
        let mut outcome = self.requeue_in_order().await;
        for lane in &self.lanes {
            if lane.channel.status().connected() {
                outcome = outcome.and(lane.requeue(0).await);
            }
        }
        lock::await_no_consumers(&mut self.declarer, self.names, RELEASE_PATIENCE).await?;
        outcome
    }

    /// Gives up on the order if the count doesn't add up, as when someone else takes messages.
    async fn requeue_in_order(&mut self) -> Result<(), Error> {
        self.pass_requeued().await?;
        self.count().await?;
        for lane in self.lanes.clone() {
            let held = std::mem::take(&mut *crate::lock(&lane.held));
            for volley in held.chunks(NACK_SIZE * NACKS_AT_ONCE) {
                let lasts = volley.chunks(NACK_SIZE).filter_map(<[u64]>::last);
                for last in lasts {
                    lane.requeue(*last).await?;
                }
                let (expected, began) = (self.ready + volley.len() as u64, Instant::now());
                while self.ready < expected {
                    if began.elapsed() > DELIVERY_PATIENCE {
                        return Ok(());
                    }
                    sleep(REQUEUE_POLL).await;
                    self.count().await?;
                }
            }
        }
        Ok(())
    }

    /// A quorum queue puts a requeued message behind those requeued earlier, so a walk that stops
    /// among them rotates the queue. Where that is quick, it goes on past them.
    async fn pass_requeued(&mut self) -> Result<(), Error> {
        let quick = (PAGES_FOR_ORDER * self.full_page()) as u64;
        while self.among_requeued && (1..=quick).contains(&self.ready) {
            self.page(u64::MAX).await?;
        }
        Ok(())
    }

    fn full_page(&self) -> usize {
        (PAGE_BYTES / self.largest).clamp(1, MAX_PAGE)
    }

    async fn lane(&mut self) -> Result<Arc<Lane>, Error> {
        let last = self.lanes.last().cloned();
        let has_room = |lane: &&Arc<Lane>| crate::lock(&lane.held).len() < LANE_LENGTH;
        if let Some(lane) = last.as_ref().filter(has_room) {
            return Ok(lane.clone());
        }
        let connection = self.declarer.connection.clone();
        let channel = match connection.channel().await {
            Ok(channel) => channel,
            // Out of channels, a long lane is only slower.
            Err(error) => return last.ok_or(error),
        };
        let lane = Arc::new(Lane {
            connection,
            channel,
            held: Mutex::default(),
            batching: Mutex::default(),
        });
        self.lanes.push(lane.clone());
        Ok(lane)
    }

    /// What a closed channel held is at the front again, and would be seen twice.
    fn check_lanes(&self) -> Result<(), Error> {
        let mut lanes = self.lanes.iter();
        if lanes.all(|lane| lane.channel.status().connected()) {
            return Ok(());
        }
        Err(taken_back())
    }
}

impl Lane {
    async fn receive(&self, queue: &str, tag: &str, count: u16) -> Result<Vec<Delivery>, Error> {
        let (connection, channel) = (&self.connection, &self.channel);
        connection
            .request(channel.basic_qos(count, Default::default()))
            .await?;
        let (options, arguments) = Default::default();
        let mut consumer = connection
            .request(channel.basic_consume(short(queue), short(tag), options, arguments))
            .await?;
        let mut deliveries = Vec::with_capacity(count.into());
        while deliveries.len() < count.into()
            && let Ok(next) = timeout(DELIVERY_PATIENCE, consumer.next()).await
        {
            let delivery = next.ok_or_else(taken_back)?;
            deliveries.push(delivery.map_err(|error| Error::amqp(&error))?);
        }
        let cancelled = async {
            channel.basic_cancel(short(tag), Default::default()).await?;
            while let Some(late) = consumer.next().await {
                deliveries.push(late?);
            }
            Ok(())
        };
        connection.request(cancelled).await?;
        crate::lock(&self.held).extend(deliveries.iter().map(|delivery| delivery.delivery_tag));
        Ok(deliveries)
    }

    /// Requeues every message up to the tag `last`, or all of them if that is 0.
    async fn requeue(&self, last: u64) -> Result<(), Error> {
        let options = BasicNackOptions {
            multiple: true,
            requeue: true,
        };
        let requeued = self.channel.basic_nack(last, options);
        self.connection.request(requeued).await
    }

    async fn ack(&self, mut batch: Vec<(u64, Settlement)>) -> Result<(), Error> {
        batch.sort_unstable_by_key(|(tag, _)| *tag);
        crate::lock(&self.held)
            .retain(|held| batch.binary_search_by_key(held, |(tag, _)| *tag).is_err());
        let frames = crate::lock(&self.batching).frames(&mut batch);
        let ack = |tag, multiple| self.channel.basic_ack(tag, BasicAckOptions { multiple });
        let acked = async {
            try_join_all(frames.singles.iter().map(|(tag, _)| ack(*tag, false))).await?;
            match frames.multiple {
                Some((tag, _)) => ack(tag, true).await,
                None => Ok(()),
            }
        };
        let acked = self.connection.request(acked).await;
        acked.map_err(|error| {
            if self.connection.is_open() {
                taken_back()
            } else {
                error
            }
        })
    }
}

impl Held {
    /// Takes the message out of the selection, and says whether it was in it.
    pub(super) fn claim(&mut self, selection: &mut Selection) -> bool {
        self.claim = selection.claim(self.id);
        self.claim.is_some()
    }

    /// False once the broker has taken the message back, after which a copy would be a duplicate.
    pub(super) fn is_ours(&self) -> bool {
        self.lane.channel.status().connected() && self.lane.connection.is_open()
    }
}

/// Removes these messages from the queue.
pub(super) async fn ack(messages: &[Held]) -> Result<(), Error> {
    for run in messages.chunk_by(|one, next| Arc::ptr_eq(&one.lane, &next.lane)) {
        let batch = run.iter().map(|held| (held.tag, Settlement::Ack));
        run[0].lane.ack(batch.collect()).await?;
        run.iter()
            .flat_map(|held| &held.claim)
            .for_each(Claim::removed);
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

fn size_of(delivery: &Delivery) -> usize {
    delivery.data.len() + frame_size(&delivery.properties).unwrap_or(1)
}
