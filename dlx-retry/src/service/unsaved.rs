//! Waits until a holding queue that was declared on first use will outlast a kill of the broker.
//!
//! RabbitMQ confirms a new quorum queue's messages at once, but writes the queue's name to disk only
//! a second after making it. If every node is killed in between, the queue starts again, empty.
//! A declaration doesn't say whether it made the queue, or whether another process just did, so
//! each process waits the first time. The message is published before the wait, and so isn't late.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout_at};

use crate::model::{Error, ErrorKind};
use crate::transport::Connection;

/// The broker takes a second: two turns of a 500 ms timer (`auto_save` in its `ra_directory`).
pub(crate) const TIME_TO_SAVE: Duration = Duration::from_millis(1250);

/// That we have declared a queue.
pub(super) struct Declaration {
    queue: String,
    connection: Weak<Connection>,
    saved_by: Instant,
    saved: OnceCell<()>,
}

impl Declaration {
    pub(super) fn new(queue: String, on: &Arc<Connection>, time_to_save: Duration) -> Arc<Self> {
        Arc::new(Self {
            queue,
            connection: Arc::downgrade(on),
            saved_by: Instant::now() + time_to_save,
            saved: OnceCell::new(),
        })
    }

    /// False if the broker may have been killed too soon, so that the queue has to be declared again.
    pub(super) fn stands(&self) -> bool {
        self.saved.initialized() || self.connection.upgrade().is_some_and(|it| it.is_open())
    }

    /// Fails if the connection doesn't last until then. Callers that wait together share one check.
    pub(super) async fn saved(&self) -> Result<(), Error> {
        let check = async || {
            let lost = Error::new(ErrorKind::Unreachable, "the connection was lost");
            let connection = self.connection.upgrade().ok_or(lost)?;
            if let Ok(lost) = timeout_at(self.saved_by, connection.lost()).await {
                return Err(lost);
            }
            match connection.find_queue(&self.queue).await {
                Err(error) if error.is_transient() => Err(error),
                // Even a refusal shows that the node has lived this long.
                _ => Ok(()),
            }
        };
        let saved = self.saved.get_or_try_init(check).await.copied();
        saved.map_err(|error| error.context("the broker may not have saved a new holding queue"))
    }
}
