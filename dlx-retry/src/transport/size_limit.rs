//! The broker's limit on a message's size, which it tells us only by refusing one.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::model::{Error, Refusal};
use crate::support::lock;

/// An administrator may raise the limit, so it is forgotten after this long.
const KEPT_FOR: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct SizeLimit(Mutex<Option<(usize, Instant)>>);

impl SizeLimit {
    pub(super) fn learn_from(&self, error: &Error) {
        if let Some(&Refusal::TooLarge(bytes)) = error.refusal() {
            *lock(&self.0) = Some((bytes, Instant::now()));
        }
    }

    /// Refuses a body that the broker would, which saves sending it and losing the channel.
    pub(super) fn check(&self, body: &[u8]) -> Result<(), Error> {
        match *lock(&self.0) {
            Some((limit, learnt)) if body.len() > limit && learnt.elapsed() < KEPT_FOR => {
                let size = body.len();
                Err(Error::refused(
                    Refusal::TooLarge(limit),
                    format!("message size {size} is larger than the broker's max size {limit}"),
                ))
            }
            _ => Ok(()),
        }
    }
}
