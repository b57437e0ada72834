//! What a worker's consumers are doing, for health checks.

use tokio::sync::watch;

/// What one consumer is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It has not consumed yet.
    Starting,
    /// It is taking messages.
    Consuming,
    /// It has paused for an outage. See [`Consumer::pause_on_outage`](crate::Consumer::pause_on_outage).
    Paused,
    /// It lost the broker or the queue, and keeps trying.
    Reconnecting,
    /// It is shutting down.
    Draining,
    /// The worker has returned, or was dropped.
    Stopped,
}

/// A view of a [`Worker`](crate::Worker), for liveness and readiness checks. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Health(watch::Receiver<Vec<(String, Status)>>);

impl Health {
    /// False once the worker has stopped. An unreachable broker leaves it true, since a restart
    /// would not help.
    pub fn is_live(&self) -> bool {
        self.0.has_changed().is_ok()
    }

    /// Whether every consumer is taking messages.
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
        let mut consumers = self.0.borrow().clone();
        if !self.is_live() {
            consumers
                .iter_mut()
                .for_each(|(_, status)| *status = Status::Stopped);
        }
        consumers
    }
}

fn all_consuming(consumers: &[(String, Status)]) -> bool {
    !consumers.is_empty()
        && consumers
            .iter()
            .all(|(_, status)| *status == Status::Consuming)
}

/// The writing end. The worker is live for as long as one exists.
#[derive(Clone, Debug, Default)]
pub(super) struct Board(watch::Sender<Vec<(String, Status)>>);

impl Board {
    pub(super) fn health(&self) -> Health {
        Health(self.0.subscribe())
    }

    pub(super) fn set(&self, queue: &str, status: Status) {
        self.0.send_modify(|consumers| {
            match consumers.iter_mut().find(|(name, _)| name == queue) {
                Some((_, current)) => *current = status,
                None => consumers.push((queue.into(), status)),
            }
        });
    }
}
