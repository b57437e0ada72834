//! Takes single messages from one queue, on a channel of its own.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::acker::Acker;
use super::driver::Driver;
use super::task::Task;
use crate::engine::{Job, Settlement, Source};
use crate::format::record::Delivery;
use crate::model::{Counts, Error};
use crate::support::now;
use crate::transport::{ACKS_PATIENCE, BROKERS_ACK_WINDOW, Channel, Request, true_counts};

/// Once the service has stopped, the queue reads as empty.
pub(super) struct Fetcher<'a> {
    driver: &'a Arc<Driver>,
    queue: &'a str,
    /// Opened for the first message, so that an idle consumer needs none.
    channel: Option<Channel>,
    /// The broker numbers a channel's deliveries from one.
    last_tag: u64,
}

pub(super) struct Fetched<'a> {
    driver: &'a Arc<Driver>,
    pub(super) delivery: Delivery,
    acker: Acker,
}

impl<'a> Fetcher<'a> {
    pub(super) fn new(driver: &'a Arc<Driver>, queue: &'a str) -> Self {
        Self {
            driver,
            queue,
            channel: None,
            last_tag: 0,
        }
    }

    pub(super) async fn counts(&mut self) -> Result<Counts, Error> {
        let (driver, queue) = (self.driver, self.queue);
        let counted = async {
            let connection = driver.queue.control.connection().await?;
            (self.channel).take_if(|it| !it.is_open() || !Arc::ptr_eq(&it.connection, &connection));
            match &self.channel {
                // Behind our own acks, so that the counts include them.
                Some(channel) => channel.request(Request::FindQueue(queue)).await,
                None => driver.queue.counts(queue).await,
            }
        };
        let counted = driver.stop.run_until_cancelled(counted).await;
        counted.unwrap_or(Ok(Counts::default()))
    }

    pub(super) async fn get(&mut self) -> Result<Option<Fetched<'a>>, Error> {
        let (driver, queue) = (self.driver, self.queue);
        let fetched = async {
            let connection = driver.queue.control.connection().await?;
            let channel = match self.channel.take() {
                Some(it) if it.is_open() && Arc::ptr_eq(&it.connection, &connection) => it,
                _ => connection.channel().await?,
            };
            let channel = self.channel.insert(channel);
            let fetched = |delivery| Fetched {
                driver,
                delivery,
                acker: Acker::single(channel.clone()),
            };
            let got = channel.get(queue).await?;
            self.last_tag = got.as_ref().map_or(self.last_tag, |it| it.tag);
            Ok(got.map(fetched))
        };
        match driver.stop.run_until_cancelled(fetched).await {
            Some(Err(error)) => {
                driver.queue.control.renew_after(&error).await;
                Err(error.context(format!("cannot read from queue '{queue}'")))
            }
            fetched => fetched.unwrap_or(Ok(None)),
        }
    }

    /// For a shutdown: waits until closing the channel would drop none of its acks. A quorum queue
    /// counts each fetched message as a consumer until it has applied the ack.
    pub(super) async fn close(self) {
        let window = u32::from(BROKERS_ACK_WINDOW);
        let Some(channel) = self.channel.filter(|_| self.last_tag >= window.into()) else {
            return;
        };
        let count = || channel.request(Request::FindQueue(self.queue));
        let applied = timeout(ACKS_PATIENCE, async {
            while (true_counts(u32::MAX, count).await).is_ok_and(|it| it.consumers >= window) {
                sleep(Duration::from_millis(20)).await;
            }
        });
        self.driver.within_grace(&channel.connection, applied).await;
    }
}

impl Fetched<'_> {
    pub(super) async fn requeue(self) {
        let (tag, give_up) = (self.delivery.tag, &self.driver.give_up);
        self.acker.settle(tag, Settlement::Requeue, give_up).await;
    }

    pub(super) fn into_task(self, source: Source) -> Task {
        self.into_task_for(Job::new(source, now()))
    }

    pub(super) fn into_task_for(self, job: Job) -> Task {
        Task::new(self.driver, self.delivery, self.acker, job)
    }
}

/// Settles deliveries that are only to be moved, so that their copies are confirmed together.
pub(super) async fn run_all(tasks: Vec<Task>) {
    join_all(tasks.into_iter().map(Task::run)).await;
}
