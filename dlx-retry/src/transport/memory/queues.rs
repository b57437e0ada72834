//! Queues, their consumers, and the deliveries that channels hold.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, SystemTime};

use lapin::types::FieldTable;
use tokio::sync::mpsc::UnboundedSender;

use super::message::Stored;
use super::routing::{Exchanges, differs, missing};
use crate::engine::Settlement;
use crate::format::headers::{as_count, as_integer, as_text, field};
use crate::format::record::Delivery;
use crate::model::{Counts, Error, ErrorKind, Reason, Refusal};
use crate::transport::api::Request;
use crate::transport::server::Version;

/// From RabbitMQ 4, a quorum queue has this delivery limit unless it is given another.
const DEFAULT_DELIVERY_LIMIT: (Version, u32) = (Version([4, 0, 0]), 20);

pub(super) struct Broker {
    pub(super) version: Version,
    pub(super) now: SystemTime,
    /// How far its clock has jumped ahead.
    pub(super) skipped: Duration,
    pub(super) skips_waits: bool,
    pub(super) has_new_expiry: bool,
    exchanges: Exchanges,
    queues: BTreeMap<String, Queue>,
    channels: BTreeMap<u64, OpenChannel>,
    /// Numbers messages, channels and consumers.
    last_id: u64,
}

#[derive(Default)]
struct Queue {
    arguments: FieldTable,
    /// By the order in which they first came, so that one that comes back is at the front again.
    ready: BTreeMap<u64, Stored>,
    /// The one whose turn is next comes first, and those who stand by last.
    consumers: VecDeque<Consumer>,
}

struct Consumer {
    id: u64,
    channel: u64,
    tag: String,
    prefetch: usize,
    deliveries: UnboundedSender<Result<Delivery, Error>>,
}

#[derive(Default)]
struct OpenChannel {
    connection: u64,
    last_tag: u64,
    unacked: BTreeMap<u64, Unacked>,
}

struct Unacked {
    queue: String,
    consumer: u64,
    position: u64,
    stored: Stored,
}

impl Queue {
    fn text(&self, argument: &str) -> Option<&str> {
        field(&self.arguments, argument).and_then(as_text)
    }

    /// How many of its consumers, from the first, are sent messages.
    fn active_consumers(&self) -> usize {
        match field(&self.arguments, "x-single-active-consumer") {
            Some(_) => self.consumers.len().min(1),
            None => self.consumers.len(),
        }
    }

    fn is_quorum(&self) -> bool {
        self.text("x-queue-type") == Some("quorum")
    }
}

impl Broker {
    pub(super) fn new(version: Version, now: SystemTime) -> Self {
        Self {
            version,
            now,
            skipped: Duration::ZERO,
            skips_waits: false,
            has_new_expiry: false,
            exchanges: Exchanges::default(),
            queues: BTreeMap::new(),
            channels: BTreeMap::new(),
            last_id: 0,
        }
    }

    pub(super) fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub(super) fn open_channel(&mut self, connection: u64) -> u64 {
        let id = self.new_id();
        self.channels.entry(id).or_default().connection = connection;
        id
    }

    pub(super) fn is_open(&self, channel: u64) -> bool {
        self.channels.contains_key(&channel)
    }

    pub(super) fn close_connection(&mut self, connection: u64) {
        let channels = self
            .channels
            .iter()
            .filter(|(_, it)| it.connection == connection);
        self.close_channels(
            &Vec::from_iter(channels.map(|(id, _)| *id)),
            Some(&closed()),
        );
    }

    /// Their consumers are told the cause, if there is one.
    pub(super) fn close_channels(&mut self, channels: &[u64], cause: Option<&Error>) {
        for queue in self.queues.values_mut() {
            queue.consumers.retain(|consumer| {
                let is_closed = channels.contains(&consumer.channel);
                if let Some(cause) = cause.filter(|_| is_closed) {
                    let _ = consumer.deliveries.send(Err(cause.clone()));
                }
                !is_closed
            });
        }
        let closed = channels.iter().filter_map(|id| self.channels.remove(id));
        for unacked in Vec::from_iter(closed.flat_map(|channel| channel.unacked.into_values())) {
            self.take_back(unacked, true);
        }
    }

    pub(super) fn request(&mut self, channel: u64, request: Request<'_>) -> Result<Counts, Error> {
        match request {
            Request::FindQueue(name) => return self.counts(name),
            Request::DeclareQueue(wanted, _) => {
                let queue = self
                    .queues
                    .entry(wanted.name.clone())
                    .or_insert_with(|| Queue {
                        arguments: wanted.arguments.clone(),
                        ..Queue::default()
                    });
                check_arguments(&queue.arguments, &wanted.arguments)?;
                return self.counts(&wanted.name);
            }
            Request::DeleteQueue(name) => {
                self.queues.remove(name);
                (self.exchanges).unbind_where(|it| !it.to_exchange && it.destination == name);
            }
            Request::FindExchange(name) => self.exchanges.find(name)?,
            Request::DeclareExchange(exchange) => self.exchanges.declare(exchange)?,
            Request::DeleteExchange { name, if_unused } => {
                self.exchanges.delete(name, if_unused)?
            }
            Request::Bind(binding) => {
                match binding.to_exchange {
                    true => self.exchanges.find(&binding.destination)?,
                    false => drop(self.queue(&binding.destination)?),
                }
                self.exchanges.bind(binding)?;
            }
            Request::Unbind(binding) => self.exchanges.unbind(binding),
            Request::Cancel(tag) => {
                for queue in self.queues.values_mut() {
                    (queue.consumers).retain(|it| it.channel != channel || it.tag != tag);
                }
            }
            Request::Close => self.close_channels(&[channel], None),
            Request::UseConfirms => {}
        }
        Ok(Counts::default())
    }

    pub(super) fn publish(&mut self, message: Delivery, mandatory: bool) -> Result<(), Error> {
        self.exchanges.find(message.exchange.as_str())?;
        match self.route(message.into()) || !mandatory {
            true => Ok(()),
            false => Err(Error::refused(Refusal::Unroutable, "it reached no queue")),
        }
    }

    pub(super) fn enqueue(&mut self, name: &str, mut stored: Stored) {
        let position = self.new_id();
        if let Some(queue) = self.queues.get_mut(name) {
            let ttl = field(&queue.arguments, "x-message-ttl").and_then(as_count);
            stored.expires = ttl.map(|ttl| self.now + Duration::from_millis(ttl.into()));
            self.has_new_expiry |= ttl.is_some();
            queue.ready.insert(position, stored);
            self.deliver(name);
        }
    }

    pub(super) fn get(&mut self, channel: u64, queue: &str) -> Result<Option<Delivery>, Error> {
        self.queue(queue)?;
        let consumer = self.new_id();
        Ok(self.take_first(queue, channel, consumer))
    }

    /// Gives the consumer's tag.
    pub(super) fn consume(
        &mut self,
        channel: u64,
        queue: &str,
        prefetch: u16,
        deliveries: UnboundedSender<Result<Delivery, Error>>,
    ) -> Result<String, Error> {
        let id = self.new_id();
        self.queue(queue)?.consumers.push_back(Consumer {
            id,
            channel,
            tag: id.to_string(),
            prefetch: if prefetch == 0 {
                usize::MAX
            } else {
                prefetch.into()
            },
            deliveries,
        });
        self.deliver(queue);
        Ok(id.to_string())
    }

    pub(super) fn settle(
        &mut self,
        channel: u64,
        tag: u64,
        settlement: Settlement,
        multiple: bool,
    ) -> Result<(), Error> {
        let unacked = &mut self.channels.get_mut(&channel).ok_or_else(closed)?.unacked;
        let tags = match (multiple, tag) {
            (true, 0) => 0..=u64::MAX,
            _ if !unacked.contains_key(&tag) => {
                let text = format!("unknown delivery tag {tag}");
                return Err(Error::refused(Refusal::Unexplained, text));
            }
            (true, _) => 0..=tag,
            (false, _) => tag..=tag,
        };
        for (_, unacked) in Vec::from_iter(unacked.extract_if(tags, |_, _| true)) {
            let queue = unacked.queue.clone();
            match settlement {
                Settlement::Ack => {}
                Settlement::Nack => self.dead_letter(&queue, unacked.stored, Reason::Rejected),
                Settlement::Requeue => self.take_back(unacked, false),
            }
            self.deliver(&queue);
        }
        Ok(())
    }

    pub(super) fn next_expiry(&self) -> Option<Duration> {
        let first = |queue: &Queue| queue.ready.values().next()?.expires;
        let next = self.queues.values().filter_map(first).min()?;
        Some(next.duration_since(self.now).unwrap_or_default())
    }

    pub(super) fn expire(&mut self) {
        let (now, mut expired) = (self.now, Vec::new());
        let is_due = |_: &u64, it: &mut Stored| it.expires.is_some_and(|at| at <= now);
        for (name, queue) in &mut self.queues {
            expired.extend((queue.ready.extract_if(.., is_due)).map(|(_, it)| (name.clone(), it)));
        }
        for (queue, stored) in expired {
            self.dead_letter(&queue, stored, Reason::Expired);
        }
    }

    #[cfg(test)]
    pub(super) fn contents(&self) -> BTreeMap<String, (Vec<Delivery>, usize)> {
        let contents = |(name, queue): (&String, &Queue)| {
            let ready = queue.ready.values().map(|it| it.message.clone()).collect();
            (name.clone(), (ready, self.unacked_from(name).count()))
        };
        self.queues.iter().map(contents).collect()
    }

    #[cfg(test)]
    pub(super) fn totals(&self, except: &[&str]) -> (usize, usize) {
        let queues = (self.queues.iter()).filter(|(name, _)| !except.contains(&name.as_str()));
        let unacked = self.channels.values().map(|it| it.unacked.len()).sum();
        (queues.map(|(_, queue)| queue.ready.len()).sum(), unacked)
    }

    fn queue(&mut self, name: &str) -> Result<&mut Queue, Error> {
        self.queues
            .get_mut(name)
            .ok_or_else(|| missing("queue", name))
    }

    fn unacked_from(&self, queue: &str) -> impl Iterator<Item = &Unacked> {
        let all = self.channels.values().flat_map(|it| it.unacked.values());
        all.filter(move |unacked| unacked.queue == queue)
    }

    /// A quorum queue also counts whoever still holds a message as a consumer, and not those who
    /// stand by.
    fn counts(&self, name: &str) -> Result<Counts, Error> {
        let queue = self
            .queues
            .get(name)
            .ok_or_else(|| missing("queue", name))?;
        let holders = self.unacked_from(name).filter(|_| queue.is_quorum());
        let counted = match queue.is_quorum() {
            true => queue.active_consumers(),
            false => queue.consumers.len(),
        };
        let consumers = (queue.consumers.iter().take(counted).map(|it| it.id))
            .chain(holders.map(|it| it.consumer));
        Ok(Counts {
            ready: queue.ready.len() as u32,
            consumers: BTreeSet::from_iter(consumers).len() as u32,
        })
    }

    /// Gives whether it reached a queue.
    fn route(&mut self, stored: Stored) -> bool {
        let mut queues = self.exchanges.route(&stored.message);
        queues.retain(|queue| self.queues.contains_key(queue));
        for queue in &queues {
            self.enqueue(queue, stored.clone());
        }
        !queues.is_empty()
    }

    fn deliver(&mut self, name: &str) {
        while let Some(queue) = self.queues.get(name).filter(|it| !it.ready.is_empty()) {
            let held = |id| {
                self.unacked_from(name)
                    .filter(|it| it.consumer == id)
                    .count()
            };
            let has_room = |consumer: &Consumer| held(consumer.id) < consumer.prefetch;
            let active = queue.active_consumers();
            let turn = queue.consumers.iter().take(active).position(has_room);
            let Some(consumer) =
                turn.and_then(|turn| self.queue(name).ok()?.consumers.remove(turn))
            else {
                return;
            };
            if let Some(delivery) = self.take_first(name, consumer.channel, consumer.id) {
                // If nobody reads it, it stays unacked until the channel closes.
                let _ = consumer.deliveries.send(Ok(delivery));
            }
            if let Ok(queue) = self.queue(name) {
                queue.consumers.insert(active - 1, consumer);
            }
        }
    }

    fn take_first(&mut self, name: &str, channel: u64, consumer: u64) -> Option<Delivery> {
        let (queue, channel) = (self.queues.get_mut(name)?, self.channels.get_mut(&channel)?);
        let (position, stored) = queue.ready.pop_first()?;
        channel.last_tag += 1;
        let delivery = stored.delivered(channel.last_tag, queue.is_quorum(), self.version);
        let unacked = Unacked {
            queue: name.into(),
            consumer,
            position,
            stored,
        };
        channel.unacked.insert(channel.last_tag, unacked);
        Some(delivery)
    }

    fn take_back(&mut self, mut unacked: Unacked, channel_closed: bool) {
        let Some(queue) = self.queues.get_mut(&unacked.queue) else {
            return;
        };
        unacked.stored.note_return(channel_closed);
        let (since, default) = DEFAULT_DELIVERY_LIMIT;
        let limit = field(&queue.arguments, "x-delivery-limit").and_then(as_count);
        let limit = limit.or((self.version >= since).then_some(default));
        let count = unacked.stored.delivery_count(self.version);
        if queue.is_quorum() && limit.is_some_and(|limit| count > limit) {
            return self.dead_letter(&unacked.queue, unacked.stored, Reason::DeliveryLimit);
        }
        self.has_new_expiry |= unacked.stored.expires.is_some();
        queue.ready.insert(unacked.position, unacked.stored);
        self.deliver(&unacked.queue);
    }

    /// With no dead-letter exchange, the message is gone.
    fn dead_letter(&mut self, name: &str, mut stored: Stored, reason: Reason) {
        let Some(queue) = self.queues.get(name) else {
            return;
        };
        let Some(exchange) = queue.text("x-dead-letter-exchange") else {
            return;
        };
        stored.die(name, reason, self.now, self.version);
        stored.message.exchange = exchange.into();
        if let Some(key) = queue.text("x-dead-letter-routing-key") {
            stored.message.routing_key = key.into();
        }
        self.route(stored);
    }
}

fn check_arguments(current: &FieldTable, wanted: &FieldTable) -> Result<(), Error> {
    let mut names = current.inner().keys().chain(wanted.inner().keys());
    let Some(name) = names.find(|name| current.inner().get(*name) != wanted.inner().get(*name))
    else {
        return Ok(());
    };
    let value = field(current, name.as_str());
    let number = value.and_then(as_integer).map(|number| number.to_string());
    Err(differs(
        name.as_str(),
        number.or(value.and_then(as_text).map(Into::into)),
    ))
}

pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Unreachable, "the channel is closed")
}
