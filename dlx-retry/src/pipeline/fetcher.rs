//! Takes single messages from queues, on a channel of its own.

use std::sync::Arc;

use lapin::message::Delivery;
use lapin::options::BasicGetOptions;

use super::{Line, Pipeline};
use crate::Error;
use crate::amqp::short;
use crate::managed::Declarer;

#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub(super) ready: u32,
    pub(super) consumers: u32,
}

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
        Ok(self.counts(queue).await?.ready)
    }

    pub(super) async fn counts(&mut self, queue: &str) -> Result<Counts, Error> {
        let line = self.line;
        let counted = async {
            let found = self.declarer().await?.find_queue(queue).await?;
            Ok(Counts {
                ready: found.message_count(),
                consumers: found.consumer_count(),
            })
        };
        let counted = line.stop.run_until_cancelled(counted).await;
        counted.unwrap_or(Ok(Counts::default()))
    }

    pub(super) async fn get(&mut self, queue: &str) -> Result<Option<Delivery>, Error> {
        let (line, control) = (self.line, &self.pipeline.queue.control);
        let fetched = async {
            let declarer = self.declarer().await?;
            let channel = declarer.channel().await?;
            let got = channel.basic_get(short(queue), BasicGetOptions::default());
            declarer.connection.request(got).await
        };
        match line.stop.run_until_cancelled(fetched).await {
            Some(Err(error)) => {
                control.renew_after(&error).await;
                Err(error.context(format!("cannot read from queue '{queue}'")))
            }
            Some(Ok(got)) => Ok(got.map(|got| got.delivery)),
            None => Ok(None),
        }
    }

    async fn declarer(&mut self) -> Result<&mut Declarer, Error> {
        let connection = self.pipeline.queue.control.connection().await?;
        let current = |declarer: &Declarer| Arc::ptr_eq(&declarer.connection, &connection);
        let declarer = self.declarer.take().filter(current);
        let declarer = declarer.unwrap_or_else(|| Declarer::new(connection));
        Ok(self.declarer.insert(declarer))
    }
}
