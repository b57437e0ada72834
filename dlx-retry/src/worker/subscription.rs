//! A consumer of one queue, on a channel of its own.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use lapin::Channel;
use lapin::message::Delivery;
use lapin::types::FieldTable;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::amqp::{Connection, short};
use crate::managed::Declarer;
use crate::{Error, ErrorKind};

/// How long each step of a shutdown may still take once the grace has run out.
const GOODBYE: Duration = Duration::from_secs(1);

pub(super) struct Subscription {
    pub(super) connection: Arc<Connection>,
    pub(super) channel: Channel,
    pub(super) deliveries: lapin::Consumer,
}

impl Subscription {
    pub(super) async fn open(
        connection: Arc<Connection>,
        queue: &str,
        prefetch: u16,
    ) -> Result<Self, Error> {
        let channel = connection.channel().await?;
        let subscribed = connection.request(async {
            channel.basic_qos(prefetch, Default::default()).await?;
            let (options, arguments) = (Default::default(), FieldTable::default());
            channel
                .basic_consume(short(queue), short(""), options, arguments)
                .await
        });
        let deliveries = subscribed
            .await
            .map_err(|error| error.context("cannot consume"))?;
        Ok(Self {
            connection,
            channel,
            deliveries,
        })
    }

    /// Reads the next item of `deliveries`. See [`timed_out`] for one of its errors.
    pub(super) async fn delivered(
        &self,
        next: Option<lapin::Result<Delivery>>,
    ) -> Result<Delivery, Error> {
        if let Some(next) = next {
            return next.map_err(|error| Error::amqp(&error));
        }
        let mut declarer = Declarer::new(self.connection.clone());
        let queue = self.deliveries.queue();
        match Box::pin(declarer.find_queue(queue.as_str())).await {
            Ok(_) => Err(timed_out()),
            Err(error) => Err(error.context("the broker cancelled the consumer")),
        }
    }

    /// Awaits a step of winding down for as long as the grace lasts. A broker that is merely slow
    /// has yet to read our acks, and would deliver those messages again if we left without waiting.
    pub(super) async fn within_grace(&self, give_up: &CancellationToken, step: impl Future) {
        tokio::select! {
            _ = step => {}
            _ = self.connection.lost() => {}
            _ = async { tokio::join!(give_up.cancelled(), sleep(GOODBYE)) } => {}
        }
    }

    /// Stops deliveries, and gives those that had not been read.
    pub(super) async fn cancel(&mut self, give_up: &CancellationToken) -> Vec<Delivery> {
        if self.channel.status().connected() {
            let tag = self.deliveries.tag();
            let cancelled = self.channel.basic_cancel(tag, Default::default());
            self.within_grace(give_up, cancelled).await;
        }
        // The broker sends them before its reply. Unconstrained, so that none is merely delayed.
        let ready = || {
            tokio::task::unconstrained(self.deliveries.next())
                .now_or_never()??
                .ok()
        };
        std::iter::from_fn(ready).collect()
    }
}

/// The broker cancelled the consumer of a queue that is still there.
pub(super) fn timed_out() -> Error {
    Error::new(
        ErrorKind::Refused,
        "the broker cancelled the consumer, and the queue is still there; \
         RabbitMQ 4.3 does that when a delivery outlasts its consumer timeout",
    )
}
