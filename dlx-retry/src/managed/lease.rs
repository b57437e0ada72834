//! Keeps an `expires` policy from deleting the queues beside the work queue, which have no consumer.
//!
//! A quorum queue counts as used only on a `basic.get` or when a consumer leaves. Taking a message
//! would count against a delivery limit, end a delay early and change the parking lot's order. So
//! each queue is visited by a consumer that has no credit, and so is sent nothing.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::sleep;

use super::{ManagedQueue, Trouble};
use crate::amqp::{Connection, Visitor};
use crate::{Error, ErrorKind, lock};

/// Each round opens a connection.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(250);
const LONGEST_INTERVAL: Duration = Duration::from_secs(30);
/// Soon, since the lease may have been running out while no worker ran.
const FIRST_INTERVAL: Duration = Duration::from_secs(3);
/// The most rounds that are skipped after a failure, each of which the broker logs.
const MOST_SKIPPED: u32 = 16;

struct Leases<'a> {
    queue: &'a ManagedQueue,
    trouble: Trouble,
    /// The worker's connection when `failures` happened. A new one may have other permissions.
    connection: Weak<Connection>,
    failures: HashMap<String, Failures>,
}

#[derive(Default)]
struct Failures {
    in_a_row: u32,
    rounds_to_skip: u32,
}

/// Renews the leases for ever.
pub(super) async fn keep(queue: &ManagedQueue) {
    let mut leases = Leases {
        queue,
        trouble: Trouble::new(queue.name(), "every queue is kept in use again"),
        connection: Weak::new(),
        failures: HashMap::new(),
    };
    let interval = queue.access.repair_interval;
    let interval = interval.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
    let mut pause = interval.min(FIRST_INTERVAL);
    loop {
        sleep(pause).await;
        // Whoever consumes reports an unreachable broker.
        if queue.is_declared() && Box::pin(leases.renew()).await.is_ok() {
            pause = interval;
        }
    }
}

impl Leases<'_> {
    async fn renew(&mut self) -> Result<(), Error> {
        let connection = self.queue.control.connection().await?;
        if !Visitor::works_with(&connection) {
            return Ok(());
        }
        let mut declarer = self.queue.declarer().await?;
        let mut idle = Vec::new();
        for name in self.due(&connection) {
            match declarer.find_queue(&name).await {
                Ok(found) if found.consumer_count() == 0 => idle.push(name),
                Err(error) if error.is_transient() => return Err(error),
                // One that has a consumer cannot expire, and its lease starts when that leaves.
                outcome => self.note(name, outcome.map(drop)),
            }
        }
        if !idle.is_empty() {
            self.visit(&connection, idle).await;
        }
        if self.failures.is_empty() {
            self.trouble.over();
        }
        Ok(())
    }

    /// The queues to look at in this round.
    fn due(&mut self, connection: &Arc<Connection>) -> Vec<String> {
        if !self.connection.ptr_eq(&Arc::downgrade(connection)) {
            self.connection = Arc::downgrade(connection);
            for failures in self.failures.values_mut() {
                failures.rounds_to_skip = 0;
            }
        }
        let topology = self.queue.topology_on(connection);
        let mut parts = topology.base();
        parts.add(self.queue.added_parts());
        let mut names = Vec::from_iter(parts.queues.into_iter().map(|part| part.name));
        let state = lock(&self.queue.state);
        // The repair has asked for permission on these already.
        let hidden = state.memory.hidden_names();
        names.retain(|name| match self.failures.get_mut(name) {
            Some(failures) if failures.rounds_to_skip > 0 => {
                failures.rounds_to_skip -= 1;
                false
            }
            _ => !hidden.contains(&name.as_str()),
        });
        // If the connection fails on one queue, it is to be one that matters less.
        names.sort_by_key(|name| *name != topology.names.parked);
        names
    }

    async fn visit(&mut self, connection: &Connection, names: Vec<String>) {
        let access = &self.queue.access;
        let client = format!("{} {} (lease)", access.client_name, self.queue.name());
        let mut visitor = Visitor::open(&access.source, connection, client).await;
        for name in names {
            let outcome = match &mut visitor {
                Ok(visitor) => visitor.visit(&name).await,
                Err(error) => Err(error.clone()),
            };
            let is_lost = visitor.is_ok() && outcome.as_ref().is_err_and(Error::is_transient);
            // If the whole broker has gone, that is for others to say.
            if connection.is_open() {
                self.note(name, outcome);
            }
            if is_lost {
                return;
            }
        }
        if let Ok(visitor) = visitor {
            visitor.close().await;
        }
    }

    fn note(&mut self, name: String, outcome: Result<(), Error>) {
        let Err(error) = outcome else {
            self.failures.remove(&name);
            return;
        };
        let failures = self.failures.entry(name.clone()).or_default();
        // A missing queue is the repair's business. One other failure is no news: the connection
        // may have been lost, or the queue deleted, just then.
        let lasting = error.kind() == ErrorKind::Permission || failures.in_a_row > 0;
        if error.kind() != ErrorKind::NotFound && lasting {
            let what = "cannot keep a queue in use, so an `expires` policy would delete it";
            self.trouble.report(what, &error.clone().context(name));
        }
        failures.rounds_to_skip = match error.kind() {
            // Until there is a new connection.
            ErrorKind::Permission => u32::MAX,
            _ => failures.in_a_row.min(MOST_SKIPPED),
        };
        failures.in_a_row = failures.in_a_row.saturating_add(1);
    }
}
