//! Drains the suspects queue, one message at a time with nothing else running, and the forward queue.
//!
//! They are polled, not consumed: a suspect that waited in a prefetch window would be charged with
//! another message's crash. Either name may turn out to be someone else's, so a message is taken
//! only if it came through our own exchange.

use std::sync::Arc;
use std::time::Duration;

use lapin::message::Delivery;
use lapin::options::BasicNackOptions;
use tokio::time::{Instant, sleep, timeout};

use super::{Fetcher, Line, Pass, Pipeline, Source};
use crate::managed::{Declarer, Sign, Trouble, pause_after_refusals};
use crate::topology::SideQueue;
use crate::{Error, ErrorKind};

/// Also the wait before the first look, in which a restarted worker clears its redeliveries.
const POLL: Duration = Duration::from_secs(1);
/// How long new work is first held back for the running handlers to finish.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
/// How long forwarding may go on before suspects get a turn.
const FORWARD_TURN: Duration = Duration::from_secs(5);
const FORWARD_BATCH: usize = 64;

/// When one queue may next be read. One that cannot be read must not hold up the other.
pub(super) struct Pace {
    trouble: Trouble,
    refusals: u32,
    pub(super) next: Instant,
}

impl Pace {
    pub(super) fn new(queue: &str, recovery: &'static str) -> Self {
        Self {
            trouble: Trouble::new(queue, recovery),
            refusals: 0,
            next: Instant::now(),
        }
    }

    fn is_due(&self) -> bool {
        Instant::now() >= self.next
    }
}

/// Counts the forward queue's consumers, on a channel of its own.
#[derive(Default)]
struct Counter {
    declarer: Option<Declarer>,
    /// RabbitMQ 4.2.6 and 4.3.0 want configure permission for that, and reading works without it.
    forbidden: bool,
}

impl Pipeline {
    /// Runs until the line stops.
    pub(crate) async fn drain_side_queues(&self, line: &Arc<Line>) {
        let queue = self.queue.name();
        let mut forward = Pace::new(queue, "the forward queue can be read again");
        let mut suspects = Pace::new(queue, "the suspects queue can be read again");
        let mut fetcher = Fetcher::new(self, line);
        let mut counter = Counter::default();
        let mut patience = FIRST_PATIENCE;
        while line.stop.run_until_cancelled(sleep(POLL)).await.is_some() {
            if !self.queue.is_declared() {
                continue;
            }
            if forward.is_due() {
                let drained = self.forward(&mut fetcher, &mut counter).await;
                self.keep_pace(&mut forward, drained);
            }
            if suspects.is_due() {
                let tried = self.try_suspects(&mut fetcher, patience).await;
                let drained = tried.map(|emptied| {
                    // One long handler must not idle the worker for as long as it runs.
                    (suspects.next, patience) = match emptied {
                        true => (Instant::now(), FIRST_PATIENCE),
                        false => (Instant::now() + patience, patience * 2),
                    };
                });
                self.keep_pace(&mut suspects, drained);
            }
        }
    }

    pub(super) fn keep_pace(&self, pace: &mut Pace, drained: Result<(), Error>) {
        match drained {
            Ok(()) => {
                pace.refusals = 0;
                return pace.trouble.over();
            }
            Err(error) if error.is_transient() => return,
            Err(error) if error.kind() == ErrorKind::NotFound => self.queue.request_repair(),
            Err(error) => pace.trouble.report("cannot read the side queues", &error),
        }
        pace.next = Instant::now() + pause_after_refusals(pace.refusals);
        pace.refusals += 1;
    }

    /// The next message, unless it is someone else's. That one goes straight back.
    async fn take_own(
        &self,
        fetcher: &mut Fetcher<'_>,
        side: SideQueue,
    ) -> Result<Option<Delivery>, Error> {
        let names = &self.queue.topology.names;
        if !self.queue.owns(side) {
            return Ok(None);
        }
        match fetcher.get(names.side(side)).await? {
            Some(got) if got.exchange.as_str() != names.way_into(side) => {
                self.queue.note_sign(side, Sign::ForeignMessage);
                let back = BasicNackOptions {
                    requeue: true,
                    multiple: false,
                };
                // If this fails the channel is gone, which returns the message too.
                let _ = got.acker.nack(back).await;
                Ok(None)
            }
            got => Ok(got),
        }
    }

    /// Gives `false` if the running handlers didn't finish in time.
    async fn try_suspects(
        &self,
        fetcher: &mut Fetcher<'_>,
        patience: Duration,
    ) -> Result<bool, Error> {
        let suspects = &self.queue.topology.names.suspects;
        // The gate is fair, so other work gets a turn between one suspect and the next.
        while !self.is_paused()
            && self.queue.owns(SideQueue::Suspects)
            && fetcher.depth(suspects).await? > 0
        {
            let waiting = timeout(patience, self.gate.lock.clone().write_owned());
            let Some(Ok(alone)) = fetcher.line.stop.run_until_cancelled(waiting).await else {
                return Ok(false);
            };
            let Some(got) = self.take_own(fetcher, SideQueue::Suspects).await? else {
                break;
            };
            let job = self.admit(got, Source::Suspects, fetcher.line);
            self.process(&job, Some(Pass::Alone(alone))).await?;
        }
        Ok(true)
    }

    /// Passes what the broker dead-lettered on to the user's exchange, with its original key.
    async fn forward(&self, fetcher: &mut Fetcher<'_>, counter: &mut Counter) -> Result<(), Error> {
        if self.queue.topology.queue.park_to.is_none()
            || self.queue.has_given_up(SideQueue::Forward)
        {
            return Ok(());
        }
        let counted = self.count_forward(counter);
        fetcher
            .line
            .stop
            .run_until_cancelled(counted)
            .await
            .transpose()?;
        let began = Instant::now();
        while began.elapsed() < FORWARD_TURN {
            let mut jobs = Vec::new();
            while jobs.len() < FORWARD_BATCH
                && let Some(got) = self.take_own(fetcher, SideQueue::Forward).await?
            {
                jobs.push(self.admit(got, Source::Forward, fetcher.line));
            }
            self.process_all(&jobs).await;
            if jobs.len() < FORWARD_BATCH {
                break;
            }
        }
        Ok(())
    }

    /// A consumer that keeps the queue empty shows in no other way.
    async fn count_forward(&self, counter: &mut Counter) -> Result<(), Error> {
        if counter.forbidden {
            return Ok(());
        }
        let declarer = match counter.declarer.take() {
            Some(declarer) if declarer.connection.is_open() => declarer,
            _ => Declarer::new(self.queue.control.connection().await?),
        };
        let declarer = counter.declarer.insert(declarer);
        let found = declarer
            .find_queue(&self.queue.topology.names.forward)
            .await;
        let (ready, consumers) = match &found {
            Ok(found) => (found.message_count(), found.consumer_count()),
            Err(error) if error.kind() == ErrorKind::NotFound => (0, 0),
            Err(error) if error.kind() == ErrorKind::Permission => {
                counter.forbidden = true;
                return Ok(());
            }
            Err(error) => return Err(error.clone()),
        };
        self.queue
            .note_sign(SideQueue::Forward, Sign::Counts { ready, consumers });
        found.map(drop)
    }
}
