//! How a message ended, put together from the outcome of each of its deliveries.

use std::time::Duration;

use super::published::{Published, published};
use crate::handler::Message;
use crate::model::Outcome;

/// How a message ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// `Handled`, `Parked` or `Discarded`.
    pub outcome: Outcome,
    /// The number of its last attempt.
    pub attempts: u32,
    /// What each call that didn't succeed returned, in order.
    pub errors: Vec<String>,
    /// How long it was held before each further call. A delay that the handler chose may be a little
    /// longer, as on a real broker, and a `TestWorker` shortens them all.
    pub delays: Vec<Duration>,
    /// What the handler published in [`simulate`](super::simulate()). A `TestWorker` really sends
    /// that, and leaves this empty.
    pub published: Vec<Published>,
}

/// A message that has not ended yet.
#[derive(Default)]
pub(super) struct Journey {
    errors: Vec<String>,
    delays: Vec<Duration>,
}

impl Journey {
    /// Takes a delivery's outcome, and gives the report if that was the end.
    pub(super) fn note(
        &mut self,
        message: &Message,
        outcome: Outcome,
        error: Option<&str>,
    ) -> Option<Report> {
        self.errors.extend(error.map(String::from));
        if let Outcome::Retrying(delay) | Outcome::Postponed(delay) = outcome {
            self.delays.push(delay);
        }
        let has_ended = matches!(
            outcome,
            Outcome::Handled | Outcome::Parked(_) | Outcome::Discarded
        );
        has_ended.then(|| Report {
            outcome,
            attempts: message.attempt().number(),
            errors: std::mem::take(&mut self.errors),
            delays: std::mem::take(&mut self.delays),
            published: published(message),
        })
    }
}
