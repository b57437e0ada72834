//! The handlers of a scenario, which do with each message what its script says.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use tokio::time::sleep;

use super::network::{Fault, Life};
use super::scenario::{ROUTE, ms, properties};
use super::story::Entry;
use crate::handler::{Batch, Failure, Message, Route};
use crate::model::Policy;

/// It takes two holding queues.
pub(super) const CHOSEN_DELAY: Duration = ms(1900);
const OUTAGE: Duration = ms(2500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Script {
    /// It fails this many attempts, and then succeeds.
    Fail(u32),
    FailWithChosenDelay(u32),
    Panic,
    Hang,
    Permanent,
    Discard,
    Abort,
    FailInTheOutage,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Batching {
    pub(super) size: usize,
    /// Whether the handler says which items failed. Otherwise the first error is the batch's.
    pub(super) names_failures: bool,
}

#[derive(Clone)]
pub(super) struct Player {
    pub(super) life: Arc<Life>,
    pub(super) scripts: Vec<Script>,
    /// How many calls are running, in all processes.
    pub(super) running: Arc<AtomicUsize>,
}

struct Running<'a>(&'a AtomicUsize);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

pub(super) fn number_of(message: &Message) -> usize {
    str::from_utf8(message.body()).unwrap().parse().unwrap()
}

impl Player {
    pub(super) fn into_route(self, policy: Policy, batching: Option<Batching>) -> Route {
        let Some(batching) = batching else {
            return Route::new(policy, move |message: Message| {
                self.clone().play(vec![message].into(), false)
            });
        };
        let policy = policy.batch(batching.size).linger(ms(30));
        Route::new(policy, move |batch: Batch<Message>| {
            self.clone().play(batch, batching.names_failures)
        })
    }

    async fn play(self, batch: Batch<Message>, names_failures: bool) -> Result<(), Failure> {
        self.running.fetch_add(1, SeqCst);
        let _running = Running(&self.running);
        for message in &batch {
            let number = number_of(message);
            (self.note(Entry::Began(number, message.attempt().number()))).await;
            let route = (message.exchange(), message.routing_key());
            if route != ROUTE || *message.properties() != properties(number) {
                self.note(Entry::Altered(number)).await;
            }
        }
        self.life.step().await;
        sleep(self.life.network.up_to(20)).await;
        let (mut done, mut result) = (Vec::new(), Ok(()));
        for (index, message) in batch.iter().enumerate() {
            let failure = self.follow(message).await;
            let is_own = names_failures || batch.len() == 1;
            match &failure {
                None => done.push(number_of(message)),
                // This holds whatever becomes of the rest of the call.
                Some(it) if it.is_discard() && is_own => {
                    self.note(Entry::Done(number_of(message))).await
                }
                Some(_) => {}
            }
            match failure {
                Some(failure) if names_failures => batch.fail(index, failure),
                Some(failure) if is_own => result = Err(failure),
                // As a transaction does, it undoes the others.
                Some(failure) => return Err(failure),
                None => {}
            }
        }
        for number in done {
            self.note(Entry::Done(number)).await;
        }
        result
    }

    async fn follow(&self, message: &Message) -> Option<Failure> {
        let (number, attempt) = (number_of(message), message.attempt().number());
        let (script, life) = (self.scripts[number], &self.life);
        let failure = match script {
            Script::Fail(failures) if attempt <= failures => Failure::retry("declined"),
            Script::FailWithChosenDelay(failures) if attempt <= failures => {
                Failure::retry_after(CHOSEN_DELAY, "later")
            }
            Script::FailInTheOutage if life.network.journal.elapsed() < OUTAGE => {
                Failure::retry("down")
            }
            Script::Panic | Script::Hang => Failure::retry("not returned"),
            Script::Permanent => Failure::permanent("never"),
            Script::Discard => return Some(Failure::discard("spam")),
            Script::Abort => {
                if !life.killed.is_cancelled() {
                    life.kill(Fault::Abort);
                }
                return std::future::pending().await;
            }
            _ => return None,
        };
        self.note(Entry::Failed(number, attempt)).await;
        match script {
            // Unlike `panic!`, this prints nothing.
            Script::Panic => std::panic::resume_unwind(Box::new("a bug")),
            Script::Hang => std::future::pending().await,
            _ => Some(failure),
        }
    }

    /// A process that has been killed does nothing more.
    async fn note(&self, entry: Entry) {
        match self.life.killed.is_cancelled() {
            true => std::future::pending().await,
            false => self.life.network.journal.note(entry),
        }
    }
}
