//! One subscription to a queue, from `basic.consume` until it is lost or has ended in good order.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::OptionFuture;
use tokio::time::{sleep, timeout};
use tokio_util::sync::DropGuard;

use super::standby::Standby;
use crate::engine::Source;
use crate::format::record::Delivery;
use crate::model::{Counts, Error, ErrorKind};
use crate::service::{AckSink, Acker, ChannelScope, DeadLetter, Driver, OurTurn, watchdog};
use crate::support::{now, step_aside};
use crate::transport::{
    ACKS_PATIENCE, BROKERS_ACK_WINDOW, BROKERS_PATIENCE, Channel, Connection, Consume, Deliveries,
    Request, Version, true_counts,
};

/// Redeliveries come first, and with none by now the queue has none.
const FIRST_DELIVERIES: Duration = Duration::from_millis(250);
/// How many deliveries are dispatched before other tasks get a turn.
const BURST: usize = 256;
/// With no delivery for this long, one is unlikely to cross a cancel.
const QUIET: Duration = Duration::from_millis(50);
/// How long a cancel waits for that. A standby's queue is never empty, nor its prefetch full.
const QUIET_PATIENCE: Duration = Duration::from_secs(2);
const FIRST_TO_CANCEL_ON_TIMEOUT: Version = Version([4, 3, 0]);

/// Dropping it tells its deliveries that the channel is lost, and closes that.
pub(super) struct Subscription {
    service: DeadLetter,
    source: Source,
    queue: String,
    prefetch: u16,
    /// If a pause changes its prefetch: whether there was one when it began.
    in_a_pause: Option<bool>,
    began: Instant,
    /// False if the queue is known to have been empty just before.
    had_messages: bool,
    /// The broker numbers a channel's deliveries from one.
    last_tag: u64,
    sink: AckSink,
    scope: Arc<ChannelScope>,
    pub(super) channel: Channel,
    deliveries: Deliveries,
    /// With `ordered_by`, the turn and this subscription end together.
    turn: Option<DropGuard>,
}

impl Subscription {
    pub(super) async fn open(
        service: &DeadLetter,
        source: Source,
        queue: &str,
        connection: &Arc<Connection>,
        turn: Option<OurTurn>,
    ) -> Result<Self, Error> {
        let turn = turn.map(|turn| turn.ended.drop_guard());
        let (driver, managed) = (service.driver(), &service.driver().queue);
        // Handlers wait for the aside queue's redeliveries, so it is worth asking if there are any.
        let had_messages = source == Source::WorkQueue || managed.counts(queue).await?.ready > 0;
        // A pause holds only the message that it tries next. But a work queue that has an aside
        // queue keeps its prefetch, to set its backlog aside.
        let narrows = source == Source::AsideQueue || !managed.has_aside_queue();
        let in_a_pause = narrows.then(|| driver.is_paused());
        let prefetch = if in_a_pause == Some(true) {
            1
        } else {
            service.prefetch()
        };
        let (began, channel) = (now(), connection.channel().await?);
        let consume = Consume {
            queue,
            prefetch,
            tag: driver.settings.tag.as_deref().unwrap_or_default(),
            arguments: driver.settings.arguments(),
        };
        let deliveries = channel.consume(consume).await;
        let deliveries = deliveries.map_err(|error| error.context("cannot consume"))?;
        // From here on, deleting the queue cancels us. Before, it could have been swapped unseen.
        if managed.capabilities().ladder && !managed.unchanged_since(now().into()).await {
            let text = "the queue could not be checked after subscribing";
            return Err(Error::new(ErrorKind::Unreachable, text));
        }
        let (sink, scope) = AckSink::new(channel.clone(), driver.stop.child_token());
        Ok(Self {
            service: service.clone(),
            queue: queue.into(),
            last_tag: 0,
            source,
            prefetch,
            in_a_pause,
            began,
            had_messages,
            sink,
            scope,
            channel,
            deliveries,
            turn,
        })
    }

    /// Gives its deliveries to the service. `Ok` means that it should now end, or be replaced.
    pub(super) async fn feed(&mut self, standby: &Standby) -> Result<(), Error> {
        let (driver, connection) = (self.driver().clone(), self.channel.connection.clone());
        let (source, in_a_pause, queue) = (self.source, self.in_a_pause, self.queue.clone());
        let (reads_aside_queue, delivered) = (source == Source::AsideQueue, AtomicBool::new(false));
        let may_delete = reads_aside_queue || !driver.queue.capabilities().counts_deliveries;
        let awaits_redeliveries = may_delete && self.had_messages;
        let started = async {
            if awaits_redeliveries {
                sleep(FIRST_DELIVERIES).await;
            }
            standby.has_started(source);
            std::future::pending().await
        };
        let pause_changed = driver
            .engine
            .until(|it| in_a_pause == Some(!it.is_paused()));
        let turn = self.turn.as_ref().map(|turn| turn.token().clone());
        let turn_ended = OptionFuture::from(turn.as_ref().map(|turn| turn.cancelled()));
        let rounds = driver.queue.activity.rounds();
        let ended = tokio::select! {
            biased;
            () = driver.stop.cancelled() => Ok(()),
            Some(()) = turn_ended => Err(Error::new(ErrorKind::Unreachable, "the turn has ended")),
            () = pause_changed => Ok(()),
            () = standby.until_active(false), if reads_aside_queue => Ok(()),
            never = started => never,
            error = self.dispatch_all(standby, &delivered) => Err(error),
            error = connection.lost() => Err(error),
            error = watchdog::forgotten(&connection, &queue, &delivered, rounds) => Err(error),
        };
        ended.inspect(|()| standby.has_started(source))
    }

    /// Cancels it, and lets its deliveries finish beside whatever comes next.
    pub(super) fn end(self) {
        self.driver().clone().spawn(self.finish());
    }

    fn driver(&self) -> &Arc<Driver> {
        self.service.driver()
    }

    /// Runs until the deliveries end, and says why they did.
    async fn dispatch_all(&mut self, standby: &Standby, delivered: &AtomicBool) -> Error {
        loop {
            for _ in 0..BURST {
                let delivery = match self.deliveries.next().await {
                    Some(Ok(delivery)) => delivery,
                    Some(Err(error)) => return error,
                    None => return Box::pin(self.why_cancelled()).await,
                };
                delivered.store(true, Ordering::Relaxed);
                if self.last_tag == 0 && self.source == Source::WorkQueue {
                    standby.work_queue_delivered(self.driver());
                }
                if self.last_tag == 0 && !delivery.redelivered {
                    standby.has_started(self.source);
                }
                self.dispatch(delivery);
            }
            // lapin's stream never yields by itself while it has deliveries.
            step_aside().await;
        }
    }

    fn dispatch(&mut self, delivery: Delivery) {
        self.last_tag = self.last_tag.max(delivery.tag);
        let acker = Acker::Batched(self.scope.clone());
        self.service.submit(delivery, acker, self.source);
    }

    async fn why_cancelled(&self) -> Error {
        let lasted = self.began..now();
        if let Err(error) = self.driver().queue.counts(&self.queue).await {
            return error.context("the broker cancelled the consumer");
        }
        if self.channel.connection.version() < FIRST_TO_CANCEL_ON_TIMEOUT {
            // It has been deleted, and made again already.
            return Error::new(ErrorKind::Refused, "the broker cancelled the consumer");
        }
        self.driver().note_cancel(lasted);
        Error::new(
            ErrorKind::Refused,
            "the broker cancelled the consumer, and the queue is still there; \
             RabbitMQ 4.3 does that when a delivery outlasts its consumer timeout",
        )
    }

    async fn finish(mut self) {
        self.scope.stop.cancel();
        // A quorum queue takes back a delivery that crosses the cancel or the close, and counts that
        // against its delivery limit, which on someone else's queue may delete the message.
        if self.driver().queue.has_aside_queue() {
            let _ = timeout(QUIET_PATIENCE, self.take_all_that_come()).await;
        }
        // A delivery that crossed a cancel would be put back ahead of those that we leave unsettled.
        let consumers_before = match self.turn {
            Some(_) => {
                self.take_those_on_their_way().await;
                None
            }
            None => self.cancel().await,
        };
        self.sink.release();
        let (
            driver,
            Self {
                mut sink,
                scope,
                channel,
                queue,
                turn,
                ..
            },
        ) = (self.driver().clone(), self);
        drop(scope);
        let connection = &channel.connection;
        tokio::select! {
            biased;
            () = sink.all_settled() => {}
            _ = connection.lost() => return,
        }
        driver.within_grace(connection, sink.all_written()).await;
        if turn.is_some() {
            driver
                .within_grace(connection, driver.queue.acks_read())
                .await;
        }
        if let Some(before) = consumers_before {
            let applied = timeout(ACKS_PATIENCE, acks_applied(connection, &queue, before));
            driver.within_grace(connection, applied).await;
        }
        driver
            .within_grace(connection, channel.request(Request::Close))
            .await;
    }

    /// Stops deliveries, and hands back those that haven't started. Gives the queue's count of
    /// consumers before the cancel, if the acks need waiting for.
    async fn cancel(&mut self) -> Option<u32> {
        let connection = &self.channel.connection;
        let mut consumers_before = None;
        if self.prefetch >= BROKERS_ACK_WINDOW {
            let counted = timeout(BROKERS_PATIENCE, counts(connection, &self.queue)).await;
            // With no answer in time, wait until the queue has no consumer at all.
            consumers_before = counted.map_or(Some(1), |found| Some(found?.consumers));
        }
        if self.channel.is_open() {
            let cancelled = self.channel.request(Request::Cancel(&self.deliveries.tag));
            self.driver().within_grace(connection, cancelled).await;
        }
        // The broker sends them before its reply.
        self.dispatch_arrived();
        consumers_before
    }

    /// The broker's reply on this channel comes behind them.
    async fn take_those_on_their_way(&mut self) {
        let behind_them = self.channel.request(Request::FindQueue(&self.queue));
        (self
            .driver()
            .within_grace(&self.channel.connection, behind_them))
        .await;
        self.dispatch_arrived();
    }

    fn dispatch_arrived(&mut self) {
        while let Some(Some(Ok(delivery))) = self.deliveries.try_next() {
            self.dispatch(delivery);
        }
    }

    /// Returns once the prefetch is full, or the queue is empty and has been silent for a moment.
    /// The sink holds back every ack meanwhile, since each would bring another delivery.
    async fn take_all_that_come(&mut self) {
        while self.last_tag < self.sink.settled() + u64::from(self.prefetch) {
            match timeout(QUIET, self.deliveries.next()).await {
                Ok(Some(Ok(delivery))) => self.dispatch(delivery),
                Ok(_) => return,
                Err(_) => {
                    let found = counts(&self.channel.connection, &self.queue).await;
                    if found.is_none_or(|found| found.ready == 0) {
                        return;
                    }
                }
            }
        }
    }
}

/// A quorum queue counts a cancelled consumer until its last ack is applied. AMQP gives no other
/// sign, so if another worker subscribes meanwhile, this lasts until the caller's deadline.
async fn acks_applied(connection: &Connection, queue: &str, consumers_before: u32) {
    while (counts(connection, queue).await).is_some_and(|now| now.consumers >= consumers_before) {
        sleep(Duration::from_millis(20)).await;
    }
}

/// Gives `None` if we may not look.
async fn counts(connection: &Connection, queue: &str) -> Option<Counts> {
    true_counts(u32::MAX, || connection.find_queue(queue))
        .await
        .ok()
}
