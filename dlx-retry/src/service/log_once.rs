//! Logs a fault once, however often it recurs, and once more when it is over.

use std::sync::Mutex;

use tracing::{info, warn};

use crate::model::{Error, ErrorKind};
use crate::support::lock;

pub(crate) struct LogOnce {
    queue: String,
    recovery: &'static str,
    reported: Mutex<Vec<ErrorKind>>,
}

impl LogOnce {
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
