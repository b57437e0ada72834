//! The end of a drain in the user's loop, whose channel may be closed as soon as that returns.
//!
//! A slow quorum queue would then [drop some of our acks](BROKERS_ACK_WINDOW), and deliver those
//! messages again. A worker watches its own consumer go, but we know neither whether nor when the
//! user has cancelled theirs. So a visitor subscribes behind the acks, which the queue answers only
//! once it has dealt with those that came before.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::driver::Driver;
use super::queue::ManagedQueue;
use crate::model::Error;
use crate::transport::{ACKS_PATIENCE, BROKERS_ACK_WINDOW, Version};

/// How long it may still take once the grace has run out.
const LAST_PATIENCE: Duration = Duration::from_secs(1);

impl Driver {
    /// Waits until closing the user's channel would drop no ack, or else for the rest of the grace.
    pub(super) async fn await_last_acks(&self, grace_ends: Instant) {
        let last_tag = self.calls.as_ref().map_or(0, |calls| calls.take_last_tag());
        if last_tag >= BROKERS_ACK_WINDOW.into() {
            let now = Instant::now();
            let deadline = grace_ends.clamp(now + LAST_PATIENCE, now + ACKS_PATIENCE);
            // If the broker has gone or refuses, there is nothing more to wait for.
            let _ = timeout_at(deadline, visit_behind_the_acks(&self.queue)).await;
        }
    }
}

async fn visit_behind_the_acks(queue: &ManagedQueue) -> Result<(), Error> {
    let (options, connection) = (&queue.group.options, queue.control.connection().await?);
    if connection.version() < Version::OLDEST_TESTED {
        return Ok(());
    }
    queue.acks_read().await;
    let client = format!("{} (drain)", options.client_name);
    let mut visitor = (options.transport.visitor(&client, connection.peer())).await?;
    let visited = visitor.visit(queue.name()).await;
    visitor.close().await;
    visited
}
