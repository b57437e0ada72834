//! What reading the suspects, forward and aside queues has in common.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::activity::Rounds;
use super::fetcher::{Fetched, Fetcher};
use super::log_once::LogOnce;
use super::queue::{ManagedQueue, Sign};
use crate::format::topology::SideQueue;
use crate::model::{Error, ErrorKind};
use crate::transport::pause_after_refusals;

/// Also the wait before the first look, in which a restarted worker clears its redeliveries.
const POLL: Duration = Duration::from_secs(1);

/// When a queue is next looked at.
pub(super) struct Polling<'a> {
    queue: &'a ManagedQueue,
    log: LogOnce,
    refusals: u32,
    not_before: Instant,
    /// `None` until a look has had an answer.
    rounds: Option<Rounds<'a>>,
}

impl<'a> Polling<'a> {
    pub(super) fn new(queue: &'a ManagedQueue, recovery: &'static str) -> Self {
        Self {
            queue,
            log: LogOnce::new(queue.name(), recovery),
            refusals: 0,
            not_before: Instant::now(),
            rounds: None,
        }
    }

    /// Waits for the next look at a queue that was empty.
    pub(super) async fn next(&mut self) {
        self.after_idle(POLL).await;
        while !self.queue.is_declared() {
            self.queue.declared().await;
            sleep(POLL).await;
        }
    }

    /// Waits this long, or longer if the consumer is idle too.
    pub(super) async fn after_idle(&mut self, pause: Duration) {
        match &mut self.rounds {
            Some(rounds) => rounds.after(pause).await,
            None => sleep(pause).await,
        }
        self.after(Duration::ZERO).await;
    }

    pub(super) async fn after(&self, pause: Duration) {
        let next = self.not_before.max(Instant::now() + pause);
        if next > Instant::now() {
            sleep_until(next).await;
        }
    }

    /// Takes a look's result. Each refusal is an error in the broker's log, so they grow rarer.
    pub(super) fn note<T>(&mut self, looked: &Result<T, Error>) {
        match looked {
            Err(error) if error.is_transient() => return,
            Err(error) if error.kind() == ErrorKind::NotFound => self.queue.request_repair(),
            Err(error) => self.log.report("cannot read the side queues", error),
            Ok(_) => {
                self.refusals = 0;
                (self.rounds).get_or_insert_with(|| self.queue.activity.rounds());
                return self.log.over();
            }
        }
        self.not_before = Instant::now() + pause_after_refusals(self.refusals);
        self.refusals += 1;
    }
}

/// The next message, unless it is someone else's: that one goes straight back. The queue's name
/// may be another service's too, and ours are those that came through our own exchange.
pub(super) async fn take_own<'a>(
    queue: &ManagedQueue,
    fetcher: &mut Fetcher<'a>,
    side: SideQueue,
) -> Result<Option<Fetched<'a>>, Error> {
    if !queue.owns(side) {
        return Ok(None);
    }
    match fetcher.get().await? {
        Some(got) if got.delivery.exchange.as_str() != queue.topology.names.way_into(side) => {
            queue.note_sign(side, Sign::ForeignMessage);
            // If this fails the channel is gone, which returns the message too.
            got.requeue().await;
            Ok(None)
        }
        got => Ok(got),
    }
}
