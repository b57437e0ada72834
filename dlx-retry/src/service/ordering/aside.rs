//! During a turn, consumes the aside queue, where delayed messages fall due if the work queue
//! might drop them. Each joins its key's line from there, behind what the work queue had by then.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::mpsc::unbounded_channel;

use super::backlog::Backlog;
use crate::engine::{Job, Source};
use crate::format::record::History;
use crate::model::{Error, ErrorKind};
use crate::service::driver::Driver;
use crate::service::side_queues::Polling;
use crate::service::task::Task;
use crate::service::{AckSink, Acker};
use crate::support::now;
use crate::transport::{Channel, Connection, Consume};

/// It has a channel of its own, so that trouble with this queue doesn't end the turn.
/// Dropping it gives back all that it holds.
pub(super) struct AsideReader<'a> {
    driver: &'a Arc<Driver>,
    connection: &'a Arc<Connection>,
    subscribed: Option<(AckSink, Channel)>,
}

impl<'a> AsideReader<'a> {
    pub(super) fn new(driver: &'a Arc<Driver>, connection: &'a Arc<Connection>) -> Self {
        Self {
            driver,
            connection,
            subscribed: None,
        }
    }

    pub(super) async fn read(&mut self) -> Infallible {
        let driver = self.driver;
        driver.queue.aside_queue_found().await;
        let mut polling = Polling::new(&driver.queue, "the aside queue can be read again");
        loop {
            // Those come first, since a crash could make the work queue delete them.
            driver.await_moves_of_redeliveries().await;
            let ended = self.dispatch_all(&mut polling).await;
            self.subscribed = None;
            polling.note(&ended);
            polling.after(Duration::ZERO).await;
        }
    }

    /// For a shutdown, once every delivery has ended.
    pub(super) async fn close(&mut self) {
        if let Some((sink, channel)) = &mut self.subscribed {
            let aside = &self.driver.queue.topology.names.aside;
            self.driver.close_once_written(sink, channel, aside).await;
        }
    }

    async fn dispatch_all(&mut self, polling: &mut Polling<'_>) -> Result<Infallible, Error> {
        let (driver, channel) = (self.driver, self.connection.channel().await?);
        let names = &driver.queue.topology.names;
        let consume = Consume {
            queue: &names.aside,
            prefetch: driver.settings.prefetch() as u16,
            ..Consume::default()
        };
        let mut deliveries = channel.consume(consume).await?;
        polling.note(&Ok(()));
        let (sink, scope) = AckSink::new(channel.clone(), driver.stop.child_token());
        sink.release();
        self.subscribed = Some((sink, channel));
        let dispatch = |delivery| {
            let acker = Acker::Batched(scope.clone());
            let job = Job::new(Source::AsideQueue, now());
            driver.spawn(Task::new(driver, delivery, acker, job).start(None));
        };
        let (last_tag, (fell_due, mut due)) = (AtomicU64::new(0), unbounded_channel());
        let receive = async {
            while let Some(delivery) = deliveries.next().await.transpose()? {
                last_tag.store(delivery.tag, SeqCst);
                match History::read(names, delivery.envelope()).remaining {
                    // It only goes on to its next holding queue.
                    Some(_) => dispatch(delivery),
                    None => drop(fell_due.send(delivery)),
                }
            }
            let text = "the broker cancelled the consumer";
            Err(Error::new(ErrorKind::Refused, text))
        };
        let admit = async {
            let mut backlog = Backlog::new(driver, &last_tag);
            loop {
                let delivery = due.recv().await.expect("the sender outlives this");
                backlog.wait_behind(delivery.tag).await?;
                dispatch(delivery);
            }
        };
        tokio::select! {
            biased;
            ended = receive => ended,
            ended = admit => ended,
        }
    }
}
