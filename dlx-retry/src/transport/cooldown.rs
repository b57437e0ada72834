//! How long to leave the broker alone after a failure.
//!
//! Each refusal closes a channel or a connection, and is an error in the broker's log and in lapin's.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::model::Error;
use crate::support::lock;

/// How long to wait after the `failures`th failure in a row to reach the broker: from 100 ms to
/// 5 s, and jittered so that workers that failed together don't return together.
pub(crate) fn pause_after(failures: u32) -> Duration {
    let longest = Duration::from_millis(100 << failures.min(6)).min(Duration::from_secs(5));
    longest.mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// How long to wait after this many refusals in a row: from a second to half a minute.
pub(crate) fn pause_after_refusals(refusals: u32) -> Duration {
    Duration::from_secs((1 << refusals.min(5)).min(30))
}

/// Repeats a refusal from memory for a while, instead of asking the broker again.
pub(crate) struct Cooldown {
    shortest: Duration,
    longest: Duration,
    last: Mutex<Option<Remembered>>,
}

struct Remembered {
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

    /// Notes the broker's answer. An error that the broker has not logged changes nothing.
    pub(crate) fn note<T>(&self, answer: &Result<T, Error>) {
        let mut last = lock(&self.last);
        let kept_for = match (answer, &*last) {
            (Ok(_), _) => return *last = None,
            (Err(error), _) if !error.closed_the_channel() => return,
            // Requests that were under way together count once.
            (_, Some(last)) if last.at.elapsed() < last.kept_for => return,
            (_, Some(last)) => self.longest.min(last.kept_for * 2),
            (_, None) => self.shortest,
        };
        *last = answer.as_ref().err().map(|error| Remembered {
            error: error.clone(),
            at: Instant::now(),
            kept_for,
        });
    }
}
