//! The means to settle one delivery, whichever channel it came on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use lapin::options::{BasicAckOptions, BasicNackOptions};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::ack_sink::{ChannelScope, IsOpen};
use crate::engine::Settlement;
use crate::transport::Channel;

/// How often a channel is asked whether it is open, where nobody tells us.
const LIVENESS_POLL: Duration = Duration::from_millis(50);
/// How long a settlement may take to be written once the grace has run out.
const LAST_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) enum Acker {
    /// On the user's channel.
    Lapin(lapin::Acker),
    /// On a channel of ours, by itself. The flag says that it has been settled.
    Single(Channel, Arc<AtomicBool>),
    /// On a worker's subscription, together with others.
    Batched(Arc<ChannelScope>),
}

impl Acker {
    pub(crate) fn single(channel: Channel) -> Self {
        Self::Single(channel, Arc::default())
    }

    /// Whether the channel has closed, so that the broker has the delivery back.
    pub(super) fn is_lost(&self) -> bool {
        match self {
            Self::Lapin(acker) => acker.poisoned(),
            Self::Single(channel, _) => !channel.is_open(),
            Self::Batched(scope) => scope.is_lost(),
        }
    }

    /// Tells whether its channel is open, without keeping that open.
    pub(super) fn watch(&self) -> IsOpen {
        match self {
            Self::Lapin(acker) => {
                let acker = acker.clone();
                Arc::new(move || !acker.poisoned())
            }
            Self::Single(channel, _) => Arc::new(channel.watch()),
            Self::Batched(scope) => scope.is_open.clone(),
        }
    }

    /// Whether the delivery still takes up prefetch.
    pub(super) fn is_unsettled(&self) -> bool {
        match self {
            Self::Lapin(acker) => acker.usable(),
            Self::Single(_, settled) if settled.load(Ordering::Relaxed) => false,
            _ => !self.is_lost(),
        }
    }

    pub(super) async fn lost(&self) {
        if let Self::Batched(scope) = self {
            return scope.lost.cancelled().await;
        }
        while !self.is_lost() {
            sleep(LIVENESS_POLL).await;
        }
    }

    /// Gives `false` if the channel is gone, or still takes nothing soon after `give_up`.
    pub(super) async fn settle(
        &self,
        tag: u64,
        settlement: Settlement,
        give_up: &CancellationToken,
    ) -> bool {
        let written = async {
            match self {
                Self::Batched(scope) => scope.settle(tag, settlement),
                Self::Single(channel, settled) => {
                    settled.store(true, Ordering::Relaxed);
                    channel.settle(tag, settlement, false).await.is_ok()
                }
                // lapin reports a dead channel as `Ok(false)`.
                Self::Lapin(acker) => Box::pin(settle_with(acker, settlement)).await == Ok(true),
            }
        };
        // An alarm blocks a connection that has published, and it then writes nothing.
        let too_late = async {
            Box::pin(give_up.cancelled()).await;
            Box::pin(sleep(LAST_PATIENCE)).await;
        };
        tokio::select! {
            biased;
            written = written => written,
            () = too_late => false,
        }
    }
}

async fn settle_with(acker: &lapin::Acker, settlement: Settlement) -> lapin::Result<bool> {
    let (multiple, requeue) = (false, settlement == Settlement::Requeue);
    match settlement {
        Settlement::Ack => acker.ack(BasicAckOptions { multiple }).await,
        _ => acker.nack(BasicNackOptions { multiple, requeue }).await,
    }
}
