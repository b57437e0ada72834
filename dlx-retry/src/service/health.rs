//! What each consumer is doing, for health checks.

use tokio::sync::watch;

use crate::model::{Error, ErrorKind};

/// What one consumer is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It has not consumed yet.
    Starting,
    /// It is taking messages.
    Consuming,
    /// It keeps order by key, and takes over once the queue has no other consumer.
    Standby,
    /// It can run nothing, because the broker won't take what it has to publish, or because too many
    /// messages wait to keep their order. It keeps its deliveries and keeps trying. This is the kind
    /// of the cause, and [`Health::stalls`] has the text.
    Stalled(ErrorKind),
    /// It has paused for an outage. See [`Consumer::pause_on_outage`](crate::Consumer::pause_on_outage).
    Paused,
    /// It lost the broker or the queue, and keeps trying.
    Reconnecting,
    /// It is shutting down.
    Draining,
    /// The worker has returned, or was dropped.
    Stopped,
}

/// A view of a [`Worker`](crate::Worker) or a [`DeadLetter`](crate::DeadLetter) service, for
/// liveness and readiness checks. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Health(watch::Receiver<Vec<Entry>>);

#[derive(Debug)]
struct Entry {
    queue: String,
    /// The subscription's. A consumer that is paused or stalled is otherwise `Consuming`.
    status: Status,
    paused: bool,
    stall: Option<Error>,
}

impl Entry {
    fn stall(&self) -> Option<&Error> {
        let is_working = matches!(self.status, Status::Consuming | Status::Stalled(_));
        self.stall.as_ref().filter(|_| is_working && !self.paused)
    }

    fn status(&self) -> Status {
        match self.stall() {
            Some(cause) => Status::Stalled(cause.kind()),
            None if self.paused && self.status == Status::Consuming => Status::Paused,
            None => self.status,
        }
    }
}

impl Health {
    /// False once the worker has stopped. An unreachable broker or a stall leaves it true, since a
    /// restart would not help.
    pub fn is_live(&self) -> bool {
        self.0.has_changed().is_ok()
    }

    /// Whether every consumer is taking messages, or standing by to.
    pub fn is_ready(&self) -> bool {
        self.is_live() && all_consuming(&self.0.borrow())
    }

    /// Waits until [`is_ready`](Self::is_ready). Gives `false` if the worker stops first.
    pub async fn ready(&self) -> bool {
        self.0
            .clone()
            .wait_for(|consumers| all_consuming(consumers))
            .await
            .is_ok()
            && self.is_live()
    }

    /// Each consumer's queue and status.
    pub fn consumers(&self) -> Vec<(String, Status)> {
        let live = self.is_live();
        let shown = |entry: &Entry| {
            let status = if live {
                entry.status()
            } else {
                Status::Stopped
            };
            (entry.queue.clone(), status)
        };
        self.0.borrow().iter().map(shown).collect()
    }

    /// The cause for each consumer that is [stalled](Status::Stalled). Each names its queue.
    ///
    /// ```
    /// # let health = dlx_retry::Worker::new("amqp://localhost").health();
    /// for cause in health.stalls() {
    ///     eprintln!("stalled: {cause}");
    /// }
    /// ```
    pub fn stalls(&self) -> Vec<Error> {
        let live = self.is_live();
        let entries = self.0.borrow();
        let causes = entries.iter().filter_map(Entry::stall).filter(|_| live);
        causes.cloned().collect()
    }

    pub(super) fn any_is(&self, status: Status) -> bool {
        self.is_live() && self.0.borrow().iter().any(|it| it.status() == status)
    }
}

fn all_consuming(consumers: &[Entry]) -> bool {
    !consumers.is_empty()
        && consumers
            .iter()
            .all(|entry| matches!(entry.status(), Status::Consuming | Status::Standby))
}

/// The writing end. The worker is live for as long as one exists.
#[derive(Clone, Debug, Default)]
pub(crate) struct HealthSender(watch::Sender<Vec<Entry>>);

impl HealthSender {
    pub(crate) fn health(&self) -> Health {
        Health(self.0.subscribe())
    }

    pub(crate) fn set(&self, queue: &str, status: Status) {
        self.0.send_modify(
            |entries| match entries.iter_mut().find(|entry| entry.queue == queue) {
                Some(entry) => entry.status = status,
                None => entries.push(Entry {
                    queue: queue.into(),
                    status,
                    paused: false,
                    stall: None,
                }),
            },
        );
    }

    pub(crate) fn set_paused(&self, queue: &str, paused: bool) {
        self.change(queue, |entry| entry.paused = paused);
    }

    pub(crate) fn set_stall(&self, queue: &str, cause: Option<Error>) {
        let cause = cause.map(|cause| cause.on_queue(queue));
        self.change(queue, |entry| entry.stall = cause);
    }

    fn change(&self, queue: &str, change: impl FnOnce(&mut Entry)) {
        self.0.send_modify(|entries| {
            if let Some(entry) = entries.iter_mut().find(|entry| entry.queue == queue) {
                change(entry);
            }
        });
    }
}
