//! Repeats a refusal from memory for a while, instead of asking the broker again.
//!
//! Each refusal closes a channel or a connection, and is an error in the broker's log and in lapin's.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::{Error, lock};

pub(crate) struct Cooldown {
    shortest: Duration,
    longest: Duration,
    last: Mutex<Option<Refusal>>,
}

struct Refusal {
    error: Error,
    at: Instant,
    kept_for: Duration,
}

impl Cooldown {
    /// The first refusal is kept for `shortest`, and each further one twice as long, up to `longest`.
    pub(crate) fn new(shortest: Duration, longest: Duration) -> Self {
        Self {
            shortest,
            longest,
            last: Mutex::default(),
        }
    }

    /// Gives the last refusal, unless it is time to ask again.
    pub(crate) fn check(&self) -> Result<(), Error> {
        match &*lock(&self.last) {
            Some(last) if last.at.elapsed() < last.kept_for => Err(last.error.clone()),
            _ => Ok(()),
        }
    }

    /// Notes the broker's answer. An error with no reply code is no refusal, and changes nothing.
    pub(crate) fn note<T>(&self, answer: &Result<T, Error>) {
        let mut last = lock(&self.last);
        let kept_for = match (answer, &*last) {
            (Ok(_), _) => return *last = None,
            (Err(error), _) if error.reply_code().is_none() => return,
            // Requests that were under way together count once.
            (_, Some(last)) if last.at.elapsed() < last.kept_for => return,
            (_, Some(last)) => self.longest.min(last.kept_for * 2),
            (_, None) => self.shortest,
        };
        *last = answer.as_ref().err().map(|error| Refusal {
            error: error.clone(),
            at: Instant::now(),
            kept_for,
        });
    }
}
