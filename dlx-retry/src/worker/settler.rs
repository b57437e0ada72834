//! Writes one channel's acks and nacks.

use std::sync::Arc;

use futures_util::future::try_join_all;
use lapin::Channel;
use lapin::options::{BasicAckOptions, BasicNackOptions};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio_util::task::AbortOnDropHandle;

use super::batching::Batching;
use crate::pipeline::Settlement;
use crate::scheduling::step_aside;

pub(super) struct Settler {
    task: AbortOnDropHandle<lapin::Result<()>>,
    /// How many deliveries it has settled. It holds the lock while it writes.
    written: Arc<Mutex<u64>>,
}

impl Settler {
    pub(super) fn spawn(
        channel: Channel,
        settlements: UnboundedReceiver<(u64, Settlement)>,
    ) -> Self {
        let written = Arc::<Mutex<u64>>::default();
        let task = tokio::spawn(settle_all(channel, settlements, written.clone()));
        Self {
            task: AbortOnDropHandle::new(task),
            written,
        }
    }

    /// Keeps it from writing until the guard is dropped, and gives how many it has settled.
    pub(super) async fn hold(&self) -> OwnedMutexGuard<u64> {
        self.written.clone().lock_owned().await
    }

    /// Waits until every sender is gone and all is written, or a write fails.
    pub(super) async fn finish(self) {
        let _ = self.task.await;
    }
}

async fn settle_all(
    channel: Channel,
    mut settlements: UnboundedReceiver<(u64, Settlement)>,
    written: Arc<Mutex<u64>>,
) -> lapin::Result<()> {
    let mut batching = Batching::default();
    let mut batch = Vec::new();
    while settlements.recv_many(&mut batch, usize::MAX).await > 0 {
        // Handlers that are about to finish join this batch, at no cost in waiting.
        step_aside().await;
        let mut written = written.lock().await;
        batch.extend(std::iter::from_fn(|| settlements.try_recv().ok()));
        *written += batch.len() as u64;
        let frames = batching.frames(&mut batch);
        try_join_all(
            frames
                .singles
                .into_iter()
                .map(|single| write(&channel, single, false)),
        )
        .await?;
        if let Some(multiple) = frames.multiple {
            write(&channel, multiple, true).await?;
        }
    }
    Ok(())
}

async fn write(
    channel: &Channel,
    (tag, settlement): (u64, Settlement),
    multiple: bool,
) -> lapin::Result<()> {
    let requeue = settlement == Settlement::Requeue;
    match settlement {
        Settlement::Ack => channel.basic_ack(tag, BasicAckOptions { multiple }).await,
        Settlement::Nack | Settlement::Requeue => {
            channel
                .basic_nack(tag, BasicNackOptions { multiple, requeue })
                .await
        }
    }
}
