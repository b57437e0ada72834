//! A broker in memory, which behaves like RabbitMQ in what this library relies on.
//!
//! It has direct, fanout and headers exchanges, and quorum and classic queues with a TTL, a delivery
//! limit and dead-lettering. It has no policies, permissions or length limits. The conformance test
//! holds it to what RabbitMQ does.

mod client;
mod message;
mod queues;
mod routing;

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use tokio::sync::Notify;
use tokio::time::Instant;

use self::queues::Broker;
use super::server::Version;
use crate::format::record::Delivery;
use crate::support::lock;

/// Its clones are one broker. As a [`Transport`](super::Transport), it connects to itself.
#[derive(Clone)]
pub(crate) struct MemoryBroker(Arc<Shared>);

struct Shared {
    broker: Mutex<Broker>,
    started: Instant,
    started_at: SystemTime,
    changed: Notify,
}

impl MemoryBroker {
    pub(crate) fn new(version: Version) -> Self {
        let started_at = SystemTime::now();
        Self(Arc::new(Shared {
            broker: Mutex::new(Broker::new(version, started_at)),
            started: Instant::now(),
            started_at,
            changed: Notify::new(),
        }))
    }

    /// Puts a message in a queue, as if it had been routed there.
    pub(crate) fn put(&self, queue: &str, message: Delivery) {
        self.change(|broker| broker.enqueue(queue, message.into()));
    }

    /// Lets messages expire for ever, with no waiting: its clock jumps to each expiry.
    pub(crate) async fn expire_at_once(&self) -> ! {
        self.change(|broker| broker.skips_waits = true);
        loop {
            let wait = self.next_expiry().await;
            self.change(|broker| broker.skipped += wait);
            self.change(Broker::expire);
        }
    }

    /// Lets messages expire for ever, by tokio's clock.
    #[cfg(test)]
    pub(crate) async fn expire_on_time(&self) -> ! {
        loop {
            let wait = self.next_expiry().await;
            let _ = tokio::time::timeout(wait, self.0.changed.notified()).await;
            self.change(Broker::expire);
        }
    }

    /// For each queue: the messages that are ready, and how many are unacked.
    #[cfg(test)]
    pub(crate) fn contents(&self) -> std::collections::BTreeMap<String, (Vec<Delivery>, usize)> {
        lock(&self.0.broker).contents()
    }

    /// How many messages are ready, and how many unacked, in all queues but these.
    #[cfg(test)]
    pub(crate) fn totals(&self, except: &[&str]) -> (usize, usize) {
        lock(&self.0.broker).totals(except)
    }

    /// Waits until some message has a TTL, and gives the time until the first expires.
    async fn next_expiry(&self) -> Duration {
        loop {
            let changed = self.0.changed.notified();
            match self.change(|broker| broker.next_expiry()) {
                Some(wait) => return wait,
                None => changed.await,
            }
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Broker) -> T) -> T {
        let mut broker = lock(&self.0.broker);
        broker.now = self.0.started_at + self.0.started.elapsed() + broker.skipped;
        let result = change(&mut broker);
        if std::mem::take(&mut broker.has_new_expiry) {
            self.0.changed.notify_waiters();
        }
        result
    }
}
