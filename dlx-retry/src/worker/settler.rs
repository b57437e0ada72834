//! Writes one channel's acks and nacks.

use futures_util::future::try_join_all;
use lapin::Channel;
use lapin::options::{BasicAckOptions, BasicNackOptions};
use tokio::sync::mpsc::UnboundedReceiver;

use super::batching::Batching;
use crate::pipeline::Settlement;
use crate::scheduling::step_aside;

/// Runs until every sender is gone, or a write fails.
pub(super) async fn settle_all(
    channel: Channel,
    mut settlements: UnboundedReceiver<(u64, Settlement)>,
) -> lapin::Result<()> {
    let mut batching = Batching::default();
    let mut batch = Vec::new();
    while settlements.recv_many(&mut batch, usize::MAX).await > 0 {
        // Handlers that are about to finish join this batch, at no cost in waiting.
        step_aside().await;
        batch.extend(std::iter::from_fn(|| settlements.try_recv().ok()));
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
