//! One consumer's engine, for the many tasks that use it.

use std::sync::Mutex;

use tokio::sync::Notify;

use crate::engine::Engine;
use crate::support::lock;

pub(crate) struct SharedEngine {
    engine: Mutex<Engine>,
    changed: Notify,
}

impl SharedEngine {
    pub(super) fn new(engine: Engine) -> Self {
        Self {
            engine: engine.into(),
            changed: Notify::new(),
        }
    }

    pub(crate) fn read<T>(&self, read: impl FnOnce(&Engine) -> T) -> T {
        read(&lock(&self.engine))
    }

    /// Changes it, and wakes the delivery whose turn has come, if any.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Engine) -> T) -> T {
        let (result, next) = {
            let mut engine = lock(&self.engine);
            (change(&mut engine), engine.take_waker())
        };
        if let Some(next) = next {
            next.wake();
        }
        result
    }

    /// Has every `until` look again. Most changes are of no interest to them.
    pub(super) fn announce(&self) {
        self.changed.notify_waiters();
    }

    pub(crate) async fn until(&self, condition: impl Fn(&Engine) -> bool) {
        loop {
            let changed = self.changed.notified();
            if self.read(&condition) {
                return;
            }
            changed.await;
        }
    }
}
