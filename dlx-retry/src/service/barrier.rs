//! Keeps handlers from starting while redelivered messages are being moved.
//!
//! A handler that kills the process adds one to the delivery count of every message that the process
//! holds, and at its limit a queue with no dead-letter exchange deletes the message. A move clears the
//! count. So after a crash the moves come first, before the next handler can crash too.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use crate::model::Error;
use crate::support::lock;

#[derive(Default)]
pub(crate) struct Barrier {
    holds: AtomicUsize,
    lifted: Notify,
    cause: Mutex<Option<Error>>,
}

/// The barrier stands until every one of these is dropped.
pub(crate) struct Hold(Arc<Barrier>);

impl Barrier {
    pub(crate) fn hold(self: &Arc<Self>) -> Hold {
        self.holds.fetch_add(1, Ordering::SeqCst);
        Hold(self.clone())
    }

    pub(super) fn stands(&self) -> bool {
        self.holds.load(Ordering::SeqCst) > 0
    }

    pub(super) async fn lifted(&self) {
        while self.stands() {
            let lifted = self.lifted.notified();
            if self.stands() {
                lifted.await;
            }
        }
    }

    /// Why it stands for more than a moment, if it does.
    pub(super) fn cause(&self) -> Option<Error> {
        lock(&self.cause).clone()
    }
}

impl Hold {
    pub(super) fn explain(&self, cause: Error) {
        *lock(&self.0.cause) = Some(cause);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.0.holds.fetch_sub(1, Ordering::SeqCst) == 1 {
            *lock(&self.0.cause) = None;
            self.0.lifted.notify_waiters();
        }
    }
}
