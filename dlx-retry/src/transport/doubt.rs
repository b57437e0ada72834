//! Whether a publish that has not been confirmed may have reached a queue all the same.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

/// Counts the tries that were written, and that the broker has not ruled out.
#[derive(Default)]
pub(crate) struct Doubt(AtomicU32);

impl Doubt {
    pub(crate) fn may_have_arrived(&self) -> bool {
        self.0.load(SeqCst) > 0
    }

    pub(super) fn note_written(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    pub(super) fn note_turned_away(&self) {
        self.0.fetch_sub(1, SeqCst);
    }
}
