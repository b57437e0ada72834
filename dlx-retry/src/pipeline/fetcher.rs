//! Takes single messages from queues, on a channel of its own.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use lapin::message::Delivery;
use lapin::options::BasicGetOptions;
use lapin::types::FieldTable;

use super::{Line, Pipeline};
use crate::Error;
use crate::amqp::short;
use crate::managed::Declarer;

/// How long a subscription for one message waits for it.
const FIRST_DELIVERY: Duration = Duration::from_secs(2);

/// Once the line has stopped, every queue reads as empty.
pub(crate) struct Fetcher<'a> {
    pipeline: &'a Pipeline,
    pub(super) line: &'a Arc<Line>,
    declarer: Option<Declarer>,
}

impl<'a> Fetcher<'a> {
    pub(crate) fn new(pipeline: &'a Pipeline, line: &'a Arc<Line>) -> Self {
        Self {
            pipeline,
            line,
            declarer: None,
        }
    }

    pub(crate) async fn depth(&mut self, queue: &str) -> Result<u32, Error> {
        let line = self.line;
        let found = async {
            Ok(self
                .declarer()
                .await?
                .find_queue(queue)
                .await?
                .message_count())
        };
        line.stop.run_until_cancelled(found).await.unwrap_or(Ok(0))
    }

    pub(super) async fn get(&mut self, queue: &str) -> Result<Option<Delivery>, Error> {
        self.fetch(queue, |channel| async move {
            let got = channel
                .basic_get(short(queue), BasicGetOptions::default())
                .await?;
            Ok(got.map(|got| got.delivery))
        })
        .await
    }

    /// As `get`, which a quorum queue with a single active consumer refuses.
    pub(crate) async fn consume_one(&mut self, queue: &str) -> Result<Option<Delivery>, Error> {
        self.fetch(queue, |channel| async move {
            channel.basic_qos(1, Default::default()).await?;
            let mut deliveries = channel
                .basic_consume(
                    short(queue),
                    short(""),
                    Default::default(),
                    FieldTable::default(),
                )
                .await?;
            let first = tokio::time::timeout(FIRST_DELIVERY, deliveries.next()).await;
            channel
                .basic_cancel(deliveries.tag(), Default::default())
                .await?;
            match first {
                Ok(first) => first.transpose(),
                // One may have crossed the cancel.
                Err(_) => deliveries.next().await.transpose(),
            }
        })
        .await
    }

    async fn fetch<F>(
        &mut self,
        queue: &str,
        request: impl FnOnce(lapin::Channel) -> F,
    ) -> Result<Option<Delivery>, Error>
    where
        F: Future<Output = lapin::Result<Option<Delivery>>>,
    {
        let line = self.line;
        let fetched = async {
            let declarer = self.declarer().await?;
            let channel = declarer.channel().await?;
            declarer.connection.request(request(channel)).await
        };
        let fetched = line
            .stop
            .run_until_cancelled(fetched)
            .await
            .unwrap_or(Ok(None));
        fetched.map_err(|error| error.context(format!("cannot read from queue '{queue}'")))
    }

    async fn declarer(&mut self) -> Result<&mut Declarer, Error> {
        let declarer = match self
            .declarer
            .take()
            .filter(|declarer| declarer.connection.is_open())
        {
            Some(declarer) => declarer,
            None => Declarer::new(self.pipeline.queue.control.connection().await?),
        };
        Ok(self.declarer.insert(declarer))
    }
}
