//! Writes the acks and nacks of one subscription, in batches.

use std::sync::{Arc, Mutex};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

use crate::engine::Settlement;
use crate::model::Error;
use crate::support::{lock, step_aside};
use crate::transport::Channel;
use crate::transport::batching::Batching;

pub(super) type IsOpen = Arc<dyn Fn() -> bool + Send + Sync>;

/// What the deliveries of one subscription share.
pub(crate) struct ChannelScope {
    /// Start nothing more, and hand back what waits. From then on the sink writes nothing until it
    /// is released: the broker would answer each settlement with another delivery.
    pub(crate) stop: CancellationToken,
    pub(super) lost: CancellationToken,
    pub(super) is_open: IsOpen,
    settlements: UnboundedSender<(u64, Settlement)>,
    _in_use: DropGuard,
}

/// Dropping it tells the deliveries that their channel is lost.
pub(crate) struct AckSink {
    writer: AbortOnDropHandle<Result<(), Error>>,
    shared: Arc<Writer>,
    scope_dropped: CancellationToken,
    _lost: DropGuard,
}

struct Writer {
    channel: Channel,
    stop: CancellationToken,
    released: CancellationToken,
    /// How many deliveries it has settled, or is about to.
    settled: Mutex<u64>,
}

impl ChannelScope {
    pub(super) fn is_lost(&self) -> bool {
        self.lost.is_cancelled() || !(self.is_open)()
    }

    pub(super) fn settle(&self, tag: u64, settlement: Settlement) -> bool {
        (self.is_open)() && self.settlements.send((tag, settlement)).is_ok()
    }
}

impl AckSink {
    pub(crate) fn new(channel: Channel, stop: CancellationToken) -> (Self, Arc<ChannelScope>) {
        let (settlements, to_write) = unbounded_channel();
        let scope_dropped = CancellationToken::new();
        let scope = ChannelScope {
            stop: stop.clone(),
            lost: CancellationToken::new(),
            is_open: Arc::new(channel.watch()),
            settlements,
            _in_use: scope_dropped.clone().drop_guard(),
        };
        let shared = Arc::new(Writer {
            channel,
            stop,
            released: CancellationToken::new(),
            settled: Mutex::default(),
        });
        let sink = Self {
            writer: AbortOnDropHandle::new(tokio::spawn(shared.clone().write_all(to_write))),
            shared,
            scope_dropped,
            _lost: scope.lost.clone().drop_guard(),
        };
        (sink, Arc::new(scope))
    }

    /// It stays the same from the scope's stop until the release.
    pub(crate) fn settled(&self) -> u64 {
        *lock(&self.shared.settled)
    }

    pub(crate) fn release(&self) {
        self.shared.released.cancel();
    }

    /// Waits until nobody has the scope.
    pub(crate) async fn all_settled(&self) {
        self.scope_dropped.cancelled().await;
    }

    /// Waits until, besides, all is written or a write has failed.
    pub(crate) async fn all_written(&mut self) {
        let _ = (&mut self.writer).await;
    }
}

impl Writer {
    async fn write_all(
        self: Arc<Self>,
        mut settlements: UnboundedReceiver<(u64, Settlement)>,
    ) -> Result<(), Error> {
        let (mut batching, mut batch) = (Batching::default(), Vec::new());
        while settlements.recv_many(&mut batch, usize::MAX).await > 0 {
            // Handlers that are about to finish join this batch, at no cost in waiting.
            step_aside().await;
            batch.extend(std::iter::from_fn(|| settlements.try_recv().ok()));
            if !self.count_unless_stopped(batch.len()) {
                self.released.cancelled().await;
            }
            batching.frames(&mut batch).write(&self.channel).await?;
        }
        Ok(())
    }

    fn count_unless_stopped(&self, count: usize) -> bool {
        let mut settled = lock(&self.settled);
        let goes_on = !self.stop.is_cancelled();
        *settled += if goes_on { count as u64 } else { 0 };
        goes_on
    }
}
