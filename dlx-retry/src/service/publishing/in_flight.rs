//! Bounds what one publisher holds for a broker that is slow or away.

use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};

use crate::model::{Error, ErrorKind};
use crate::support::lock;

const MOST_BYTES: usize = 64 << 20;
const MOST_MESSAGES: usize = 4096;
/// With no answer for this long, those who wait for a place would only pile up.
const SILENCE: Duration = Duration::from_secs(2);

pub(super) struct InFlight {
    bytes: Arc<Semaphore>,
    /// Or when it was last idle.
    last_answer: Mutex<Instant>,
}

pub(super) type Place = OwnedSemaphorePermit;

impl InFlight {
    pub(super) fn new() -> Self {
        Self {
            bytes: Arc::new(Semaphore::new(MOST_BYTES)),
            last_answer: Instant::now().into(),
        }
    }

    /// Waits for room for a message of this size.
    pub(super) async fn enter(&self, size: usize, may_refuse: bool) -> Result<Place, Error> {
        if self.bytes.available_permits() == MOST_BYTES {
            self.note_answer();
        }
        let cost = size.clamp(MOST_BYTES / MOST_MESSAGES, MOST_BYTES) as u32;
        if let Ok(place) = self.bytes.clone().try_acquire_many_owned(cost) {
            return Ok(place);
        }
        let mut place = pin!(self.bytes.clone().acquire_many_owned(cost));
        while !may_refuse || lock(&self.last_answer).elapsed() < SILENCE {
            if let Ok(place) = timeout(SILENCE / 4, &mut place).await {
                return Ok(place.expect("it is never closed"));
            }
        }
        let text = format!(
            "the broker takes nothing, and the limit of {MOST_MESSAGES} messages or {} MiB is \
             waiting for it already",
            MOST_BYTES >> 20
        );
        Err(Error::new(ErrorKind::Unreachable, text))
    }

    pub(super) fn note_answer(&self) {
        *lock(&self.last_answer) = Instant::now();
    }
}

/// Awaits `publish`. If the caller gives up once it `is_written`, a task awaits the rest. So the
/// message keeps its place while it is in a buffer, and a node that never confirms is still left.
pub(super) async fn finishing_if_dropped<F>(publish: F, is_written: impl Fn() -> bool) -> F::Output
where
    F: Future<Output: Send> + Send + 'static,
{
    let mut guard = Unfinished(Some(Box::pin(publish)), is_written);
    let output = guard.0.as_mut().expect("it has just been set").await;
    guard.0 = None;
    output
}

struct Unfinished<F: Future<Output: Send> + Send + 'static, W: Fn() -> bool>(
    Option<Pin<Box<F>>>,
    W,
);

impl<F: Future<Output: Send> + Send + 'static, W: Fn() -> bool> Drop for Unfinished<F, W> {
    fn drop(&mut self) {
        if let Some(publish) = self
            .0
            .take()
            .filter(|_| self.1() && !std::thread::panicking())
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(publish);
        }
    }
}
