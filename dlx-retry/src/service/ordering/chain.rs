//! Publishes a turn's redeliveries without waiting for each one's confirm, and still in order.
//!
//! A copy may reach the ordered queue only behind those before it. Waiting for their confirms would
//! leave a whole prefetch exposed to the work queue's delivery limit for that many round trips.
//! So each passes one channel on to the next once it has written its copy. The broker keeps a
//! channel's order, and after any failure nothing is passed on, so the queue gets no gap.

use std::pin::pin;
use std::sync::Mutex;

use futures_util::FutureExt;
use tokio::sync::oneshot;
use tokio::task::unconstrained;

use crate::model::{Error, ErrorKind};
use crate::support::lock;
use crate::transport::{OneChannel, Publish, Sender};

/// What the latest link will pass on, unless there has been none in this turn.
#[derive(Default)]
pub(in crate::service) struct Chain(Mutex<Option<oneshot::Receiver<OneChannel>>>);

/// Dropping it unused fails all the later ones.
pub(in crate::service) struct ChainLink {
    before: Option<oneshot::Receiver<OneChannel>>,
    after: oneshot::Sender<OneChannel>,
}

impl Chain {
    /// Call it in the order of delivery.
    pub(in crate::service) fn extend(&self) -> ChainLink {
        let (after, next) = oneshot::channel();
        let before = lock(&self.0).replace(next);
        ChainLink { before, after }
    }

    pub(super) fn end(&self) {
        *lock(&self.0) = None;
    }
}

impl ChainLink {
    pub(in crate::service) async fn send(
        self,
        sender: &Sender,
        publish: Publish<'_>,
    ) -> Result<(), Error> {
        let broken = |_| Error::new(ErrorKind::Unreachable, "an earlier copy was not sent");
        let channel = match self.before {
            Some(before) => before.await.map_err(broken)?,
            None => sender.one_channel().await?,
        };
        let mut confirm = pin!(channel.send(publish));
        // The first poll puts it in the channel's buffer.
        let at_once = unconstrained(&mut confirm).now_or_never().transpose()?;
        let _ = self.after.send(channel.clone());
        match at_once {
            Some(()) => Ok(()),
            None => confirm.await,
        }
    }
}
