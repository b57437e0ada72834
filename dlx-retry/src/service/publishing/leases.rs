//! Keeps an `expires` policy from deleting a holding queue that has a publisher's delayed messages.
//!
//! No worker may know of that queue, so the publisher visits it, as a worker does its own.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use tracing::warn;

use crate::model::{Error, ErrorKind};
use crate::service::group::ConnectOptions;
use crate::support::lock;
use crate::transport::{Link, Version};

pub(super) struct Leases {
    options: ConnectOptions,
    link: Link,
    /// By the holding queue's name.
    leases: Mutex<BTreeMap<String, Lease>>,
    added: Notify,
}

struct Lease {
    work_queue: String,
    needed_until: Instant,
    renewed: Option<Instant>,
    failures: u32,
    is_forbidden: bool,
}

impl Leases {
    pub(super) fn new(options: ConnectOptions, link: Link) -> Self {
        Self {
            options,
            link,
            leases: Mutex::default(),
            added: Notify::new(),
        }
    }

    /// For a message that is about to wait this long in the holding queue.
    pub(super) fn keep(&self, work_queue: &str, holding_queue: &str, delay: Duration) {
        let needed_until = Instant::now() + delay + self.options.lease_interval();
        let mut leases = lock(&self.leases);
        if let Some(lease) = leases.get_mut(holding_queue) {
            lease.needed_until = needed_until;
            return;
        }
        let lease = Lease {
            work_queue: work_queue.into(),
            needed_until,
            renewed: None,
            failures: 0,
            is_forbidden: false,
        };
        leases.insert(holding_queue.into(), lease);
        // At once, since the queue may have been unused for almost too long.
        self.added.notify_one();
    }

    pub(super) async fn renew_for_ever(self: Arc<Self>) {
        loop {
            let _ = timeout(self.options.lease_interval(), self.added.notified()).await;
            // Whoever publishes hears of an unreachable broker.
            let _ = self.renew(self.due()).await;
        }
    }

    fn due(&self) -> Vec<String> {
        let (mut leases, now) = (lock(&self.leases), Instant::now());
        leases.retain(|_, lease| lease.needed_until > now || lease.is_forbidden);
        let is_fresh = |renewed| now < renewed + self.options.lease_interval() / 2;
        let due =
            (leases.iter()).filter(|(_, it)| !it.is_forbidden && !it.renewed.is_some_and(is_fresh));
        due.map(|(name, _)| name.clone()).collect()
    }

    async fn renew(&self, names: Vec<String>) -> Result<(), Error> {
        if names.is_empty() {
            return Ok(());
        }
        let connection = self.link.connection().await?;
        if connection.version() < Version::OLDEST_TESTED {
            return Ok(());
        }
        let client = format!("{} (lease)", self.options.client_name);
        let mut visitor = (self.options.transport.visitor(&client, connection.peer())).await;
        for name in names {
            let visited = match &mut visitor {
                Ok(visitor) => visitor.visit(&name).await,
                Err(error) => Err(error.clone()),
            };
            let mut leases = lock(&self.leases);
            match (visited, leases.get_mut(&name)) {
                (Ok(()), Some(lease)) => {
                    (lease.renewed, lease.failures) = (Some(Instant::now()), 0)
                }
                (Err(error), Some(lease)) if error.kind() != ErrorKind::NotFound => {
                    lease.is_forbidden = error.kind() == ErrorKind::Permission;
                    // One failure is no news: the connection may have been lost just then.
                    lease.failures = lease.failures.saturating_add(1);
                    if !lease.is_forbidden && lease.failures != 2 {
                        continue;
                    }
                    warn!(
                        queue = lease.work_queue,
                        error = error.context(name).message(),
                        "cannot keep a queue in use, so an `expires` policy would delete it"
                    );
                }
                _ => {}
            }
        }
        visitor?.close().await;
        Ok(())
    }
}
