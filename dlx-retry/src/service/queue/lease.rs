//! Keeps an `expires` policy from deleting the queues beside the work queue, which have no consumer.
//!
//! A quorum queue counts as used only on a `basic.get` or when a consumer leaves. Taking a message
//! would count against a delivery limit, end a delay early and change the parking lot's order. So
//! each queue is visited by a consumer that has no credit, and so is sent nothing.
//!
//! An idle consumer in a large worker visits its empty queues rarely, but the others as often.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::sleep;

use super::ManagedQueue;
use crate::model::{Error, ErrorKind};
use crate::service::log_once::LogOnce;
use crate::support::lock;
use crate::transport::{Connection, Version};

/// Each round opens a connection.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(250);
const LONGEST_INTERVAL: Duration = Duration::from_secs(30);
/// Soon, since the lease may have been running out while no worker ran.
const FIRST_INTERVAL: Duration = Duration::from_secs(3);
/// The most rounds that are skipped after a failure, each of which the broker logs.
const MOST_SKIPPED: u32 = 16;

struct Leases<'a> {
    queue: &'a ManagedQueue,
    log: LogOnce,
    /// The worker's connection when `failures` happened. A new one may have other permissions.
    connection: Weak<Connection>,
    failures: HashMap<String, Failures>,
    /// The queues that were empty at the last round, if the consumer was idle then.
    empty: HashSet<String>,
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
        log: LogOnce::new(queue.name(), "every queue is kept in use again"),
        connection: Weak::new(),
        failures: HashMap::new(),
        empty: HashSet::new(),
    };
    let interval = queue.group.options.repair_interval;
    let interval = interval.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
    let mut pause = interval.min(FIRST_INTERVAL);
    let mut rounds = queue.activity.rounds();
    loop {
        let empty_too = tokio::select! {
            biased;
            () = rounds.next(pause) => true,
            () = sleep(pause + SHORTEST_INTERVAL) => false,
        };
        // Whoever consumes reports an unreachable broker.
        if Box::pin(leases.renew(empty_too)).await.is_ok() {
            pause = interval;
        }
    }
}

impl Leases<'_> {
    async fn renew(&mut self, empty_too: bool) -> Result<(), Error> {
        let connection = self.queue.control.connection().await?;
        if connection.version() < Version::OLDEST_TESTED {
            return Ok(());
        }
        let declarer = self.queue.declarer().await?;
        let mut idle = Vec::new();
        for name in self.due(&connection) {
            if !empty_too && self.empty.contains(&name) {
                continue;
            }
            let found = declarer.find_queue(&name).await;
            let is_empty = found.as_ref().is_ok_and(|found| found.ready == 0);
            // After activity a message may still be on its way, so only an idle round believes it.
            match is_empty && !empty_too {
                true => self.empty.insert(name.clone()),
                false => self.empty.remove(&name),
            };
            match found {
                Ok(found) if found.consumers == 0 && (empty_too || !is_empty) => idle.push(name),
                Err(error) if error.is_transient() => return Err(error),
                // One that has a consumer cannot expire, and its lease starts when that leaves.
                outcome => self.note(name, outcome.map(drop)),
            }
        }
        if !idle.is_empty() {
            self.visit(&connection, idle).await;
        }
        if self.failures.is_empty() {
            self.log.over();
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
        let (group, options) = (&self.queue.group, &self.queue.group.options);
        let mut left = group.borrow_visitor().await;
        let client = format!("{} (lease)", options.client_name);
        let mut visitor = match left.take() {
            Some(visitor) => Ok(visitor),
            None => options.transport.visitor(&client, connection.peer()).await,
        };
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
        match visitor {
            Ok(visitor) if group.visitor_is_wanted() => *left = Some(visitor),
            Ok(visitor) => visitor.close().await,
            Err(_) => {}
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
            self.log.report(what, &error.clone().context(name));
        }
        failures.rounds_to_skip = match error.kind() {
            // Until there is a new connection.
            ErrorKind::Permission => u32::MAX,
            _ => failures.in_a_row.min(MOST_SKIPPED),
        };
        failures.in_a_row = failures.in_a_row.saturating_add(1);
    }
}
