//! Logs a fault once, however often it recurs, and once more when it is over.

use std::sync::Mutex;
use std::time::Duration;

use tracing::{info, warn};

use crate::{Error, ErrorKind, lock};

/// How long to wait after the broker has refused something this many times in a row: from a second
/// to half a minute. Each refusal is an error in its log and in lapin's.
pub(crate) fn pause_after_refusals(refusals: u32) -> Duration {
    Duration::from_secs((1 << refusals.min(5)).min(30))
}

pub(crate) struct Trouble {
    queue: String,
    recovery: &'static str,
    reported: Mutex<Vec<ErrorKind>>,
}

impl Trouble {
    pub(crate) fn new(queue: &str, recovery: &'static str) -> Self {
        Self {
            queue: queue.into(),
            recovery,
            reported: Mutex::default(),
        }
    }

    pub(crate) fn report(&self, what: &str, error: &Error) {
        let mut reported = lock(&self.reported);
        if !reported.contains(&error.kind()) {
            reported.push(error.kind());
            warn!(queue = self.queue, error = error.message(), "{what}");
        }
    }

    /// For a symptom, which adds nothing once a cause has been reported.
    pub(crate) fn report_if_first(&self, what: &str, error: &Error) {
        if lock(&self.reported).is_empty() {
            self.report(what, error);
        }
    }

    pub(crate) fn over(&self) {
        if !std::mem::take(&mut *lock(&self.reported)).is_empty() {
            info!(queue = self.queue, "{}", self.recovery);
        }
    }
}
