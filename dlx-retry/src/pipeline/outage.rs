//! Tells an outage from a bad message: in an outage, different messages fail in a row.

use std::sync::Mutex;

use tokio::sync::watch;

use crate::{Message, lock};

pub(crate) struct Outage {
    pub(crate) threshold: usize,
    /// The fingerprints of the messages that have failed since the last success.
    streak: Mutex<Vec<u64>>,
    paused: watch::Sender<bool>,
}

impl Outage {
    pub(crate) fn new(threshold: usize) -> Self {
        Self {
            threshold,
            streak: Mutex::default(),
            paused: watch::Sender::new(false),
        }
    }

    pub(crate) fn is_paused(&self) -> bool {
        *self.paused.borrow()
    }

    pub(crate) async fn paused(&self) {
        // The sender is in `self`, so it cannot close.
        let _ = self.paused.subscribe().wait_for(|paused| *paused).await;
    }

    /// The streak stays, so that unless a success comes first, the next failure pauses again.
    pub(crate) fn resume(&self) {
        self.paused.send_replace(false);
    }

    pub(super) fn succeeded(&self) {
        lock(&self.streak).clear();
    }

    /// Notes a failure, and says whether the outage is to blame for it.
    pub(super) fn failed(&self, message: &Message) -> bool {
        let fingerprint = message.fingerprint();
        let mut streak = lock(&self.streak);
        // Messages with the same body look alike, but each has only one first attempt.
        let another = message.attempt().number() == 1 || !streak.contains(&fingerprint);
        if another && streak.len() < self.threshold {
            streak.push(fingerprint);
        }
        if streak.len() >= self.threshold {
            self.paused
                .send_if_modified(|paused| !std::mem::replace(paused, true));
        }
        self.is_paused()
    }
}
