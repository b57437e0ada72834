//! Keeps an `expires` policy from deleting the queues beside the work queue, which have no consumer.
//!
//! A quorum queue counts as used only on a `basic.get` or when a consumer leaves. Taking a message
//! would count against a delivery limit, end a delay early and change the parking lot's order. So
//! each queue is visited by a consumer that has no credit, and so is sent nothing.
//!
//! The idle consumers of a large worker take turns to visit their empty queues. Another process may
//! fill one and then end, so a change in the work queue's consumers also brings a visit.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::ManagedQueue;
use crate::model::{Error, ErrorKind};
use crate::service::log_once::LogOnce;
use crate::support::lock;
use crate::transport::{Connection, Version};

/// Soon, since the lease may have been running out while no worker ran.
const FIRST_INTERVAL: Duration = Duration::from_secs(3);
/// How many idle consumers visit their empty queues in one round.
const TURNS_IN_A_ROUND: usize = 8;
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
    /// How many the work queue had at the last round, if the consumer was idle then.
    consumers: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Round {
    Busy,
    /// The consumer is idle, and it is its turn.
    AllQueues,
    QueuesWithMessages,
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
        consumers: None,
    };
    let interval = queue.group.options.lease_interval();
    let turns = queue.group.consumers.div_ceil(TURNS_IN_A_ROUND) as u32;
    let (mut pause, mut rounds) = (interval.min(FIRST_INTERVAL), queue.activity.rounds());
    sleep(pause).await;
    let (mut round, mut began) = (Round::Busy, Instant::now());
    let mut next_turn = began;
    loop {
        // Whoever consumes reports an unreachable broker.
        let is_done = Box::pin(leases.renew(round)).await.is_ok();
        if is_done {
            pause = interval;
        }
        next_turn = match round {
            Round::QueuesWithMessages => next_turn,
            _ if !is_done => began,
            Round::AllQueues => began + interval * turns,
            // At random, which spreads the turns over the rounds.
            Round::Busy => began + interval * fastrand::u32(..turns),
        };
        began = queue.group.next_visit(pause);
        tokio::select! {
            biased;
            () = sleep_until(began) => {}
            () = rounds.until_busy(), if round == Round::QueuesWithMessages => {}
            // Someone else may have declared it long ago, and declaring doesn't count as using it.
            () = queue.chosen.added.notified() => {}
        }
        began = began.min(Instant::now());
        round = match rounds.begin() {
            true => Round::Busy,
            false if began >= next_turn => Round::AllQueues,
            false => Round::QueuesWithMessages,
        };
    }
}

impl Leases<'_> {
    async fn renew(&mut self, round: Round) -> Result<(), Error> {
        let connection = self.queue.control.connection().await?;
        if connection.version() < Version::OLDEST_TESTED {
            return Ok(());
        }
        // All consumers look at the same time, and each that does so at once needs a channel.
        let looked = (self.queue.group).in_declaring_turn(self.look(&connection, round));
        let (unused, consumers) = looked.await?;
        if !unused.is_empty() {
            self.visit(&connection, unused).await?;
        }
        self.consumers = consumers;
        if self.failures.is_empty() {
            self.log.over();
        }
        Ok(())
    }

    /// Gives the queues to visit, and the work queue's count of consumers.
    async fn look(
        &mut self,
        connection: &Arc<Connection>,
        round: Round,
    ) -> Result<(Vec<String>, Option<u32>), Error> {
        let declarer = self.queue.declarer().await?;
        let consumers = match round {
            Round::Busy => None,
            _ => declarer.find_queue(self.queue.name()).await.ok(),
        };
        let consumers = consumers.map(|counts| counts.consumers);
        let are_the_same = consumers.is_some() && consumers == self.consumers;
        let empty_too = round != Round::QueuesWithMessages || !are_the_same;
        let (mut unused, mut holds_work) = (Vec::new(), false);
        for name in self.due(connection) {
            if !empty_too && self.empty.contains(&name) {
                continue;
            }
            let found = declarer.find_queue(&name).await;
            let is_empty = found.as_ref().is_ok_and(|found| found.ready == 0);
            // After activity a message may still be on its way, so only an idle round believes it.
            match is_empty && round != Round::Busy {
                true => self.empty.insert(name.clone()),
                false => self.empty.remove(&name),
            };
            holds_work |= found.is_ok() && !is_empty && name != self.queue.topology.names.parked;
            match found {
                Ok(found) if found.consumers == 0 && (empty_too || !is_empty) => unused.push(name),
                Err(error) if error.is_transient() => return Err(error),
                // One that has a consumer cannot expire, and its lease starts when that leaves.
                outcome => self.note(name, outcome.map(drop)),
            }
        }
        // Retries fall due in the aside queue, which a worker that has had no delivery only polls.
        (self.queue.activity).expect_work(holds_work && self.queue.has_aside_queue());
        Ok((unused, consumers))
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
        // It holds nothing, and a visitor would be taken for a worker.
        names.retain(|name| *name != topology.names.turn);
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

    /// It fails if waiting may mend what kept it from a queue.
    async fn visit(&mut self, connection: &Connection, names: Vec<String>) -> Result<(), Error> {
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
            let lost = outcome.clone().err();
            let lost = lost.filter(|error| visitor.is_ok() && error.is_transient());
            // If the whole broker has gone, that is for others to say.
            if connection.is_open() {
                self.note(name, outcome);
            }
            lost.map_or(Ok(()), Err)?;
        }
        match visitor {
            Ok(visitor) if group.visitor_is_wanted() => *left = Some(visitor),
            Ok(visitor) => visitor.close().await,
            Err(error) if error.is_transient() => return Err(error),
            Err(_) => {}
        }
        Ok(())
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
            // It may be made again at any moment, and would expire while we skipped it.
            ErrorKind::NotFound => 0,
            _ => failures.in_a_row.min(MOST_SKIPPED),
        };
        failures.in_a_row = failures.in_a_row.saturating_add(1);
    }
}
