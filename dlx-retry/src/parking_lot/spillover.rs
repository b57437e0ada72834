//! A consumer of the work queue with the lowest priority, which is given only what every worker is
//! too busy to take. While it runs no message waits in the queue, so none can expire there or be
//! pushed out.

use std::collections::VecDeque;
use std::time::SystemTime;

use futures_util::{FutureExt, StreamExt};
use lapin::message::Delivery;
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Consumer};

use super::replay::{Outgoing, Replayer};
use super::safety::Risk;
use crate::amqp::short;
use crate::record::copy::{Parked, Stamp, copy};
use crate::record::{Envelope, History, original_properties};
use crate::{Cause, Error, ErrorKind, Reason};

/// The most messages that are kept for the workers.
const MAX_KEPT: usize = 500;
/// With room for all the copies of a round besides.
const PREFETCH: u16 = 2 * MAX_KEPT as u16;
const TAG: &str = "dlx-replay";

pub(super) struct Spillover<'a> {
    replayer: &'a Replayer<'a>,
    channel: Channel,
    consumer: Consumer,
    /// Unacked until a worker has taken a copy of each, oldest first.
    pub(super) kept: VecDeque<Kept>,
    /// Whether it holds a message that cannot be copied whole.
    pub(super) stuck: bool,
}

/// A message that came to us, and isn't the copy of one that we hold.
pub(super) struct Kept {
    pub(super) delivery: Delivery,
    pub(super) copy: Outgoing,
    /// Whether it is a replayed message that a worker took and gave back.
    replayed: bool,
}

impl<'a> Spillover<'a> {
    /// It needs read permission on the work queue.
    pub(super) async fn join(replayer: &'a Replayer<'a>) -> Result<Self, Error> {
        let channel = replayer.reading.channel().await?;
        let mut arguments = FieldTable::default();
        arguments.insert("x-priority".into(), AMQPValue::LongInt(i32::MIN));
        let consumer = replayer.reading.request(async {
            channel.basic_qos(PREFETCH, Default::default()).await?;
            let queue = short(&replayer.names.work);
            channel
                .basic_consume(queue, short(TAG), Default::default(), arguments)
                .await
        });
        Ok(Self {
            consumer: consumer.await?,
            replayer,
            channel,
            kept: VecDeque::new(),
            stuck: false,
        })
    }

    pub(super) fn must_leave(&self) -> bool {
        self.stuck || self.kept.len() >= MAX_KEPT
    }

    /// The queue's counts, and what has been delivered. The reply shares its channel with the
    /// deliveries, so it comes after those that the queue has made.
    pub(super) async fn look(&mut self) -> Result<(lapin::Queue, Vec<Delivery>), Error> {
        let options = QueueDeclareOptions {
            passive: true,
            ..Default::default()
        };
        let work = short(&self.replayer.names.work);
        let found = self
            .channel
            .queue_declare(work, options, FieldTable::default());
        let queue = self.replayer.reading.request(found).await?;
        let mut deliveries = Vec::new();
        // Unconstrained, or tokio could report as pending a delivery that has arrived.
        while let Some(next) = tokio::task::unconstrained(self.consumer.next()).now_or_never() {
            let cancelled = || Error::new(ErrorKind::Refused, "the broker cancelled its consumer");
            deliveries.push(
                next.ok_or_else(cancelled)?
                    .map_err(|error| Error::amqp(&error))?,
            );
        }
        Ok((queue, deliveries))
    }

    pub(super) fn keep(&mut self, delivery: Delivery) {
        let replayed = self.replayer.sent_in_this_run(&delivery.properties);
        match self.copy_of(&delivery, None) {
            Some(copy) => self.kept.push_back(Kept {
                delivery,
                copy,
                replayed,
            }),
            None => self.stuck = true,
        }
    }

    pub(super) async fn ack(&self, delivery: &Delivery) -> Result<(), Error> {
        let acked = self
            .channel
            .basic_ack(delivery.delivery_tag, Default::default());
        self.replayer.reading.request(acked).await
    }

    /// Stops consuming, and puts a copy of each kept message somewhere safe. A requeue could reach
    /// the queue's delivery limit, and so many at once could overrun its length limit.
    pub(super) async fn leave(mut self, risk: Risk) -> Result<(), Error> {
        let connection = &self.replayer.reading;
        let cancelled = self.channel.basic_cancel(short(TAG), Default::default());
        // If the channel has closed, the broker has taken everything back.
        connection.request(cancelled).await?;
        while let Some(Ok(delivery)) = self.consumer.next().await {
            self.keep(delivery);
        }
        for kept in &self.kept {
            if self.put_back(kept, risk).await {
                self.ack(&kept.delivery).await?;
            }
        }
        connection
            .request(self.channel.close(200, "done".into()))
            .await
    }

    /// Says whether a copy is safe. If not, the broker requeues the message.
    async fn put_back(&self, kept: &Kept, risk: Risk) -> bool {
        let (replayer, names) = (self.replayer, self.replayer.names);
        // If there is no aside queue, the copy reaches none, and is parked.
        let waits_in = match risk {
            Risk::Loses => Some(&names.aside),
            _ => Some(&names.work).filter(|_| !kept.replayed),
        };
        if let Some(queue) = waits_in
            && replayer.send_to(queue, &kept.copy).await.is_ok()
        {
            return true;
        }
        let cause = Cause {
            reason: Reason::Unknown,
            error: "no worker had room for it when a replay ended".into(),
            kind: None,
            attempts: 0,
        };
        match self.copy_of(&kept.delivery, Some(&cause)) {
            Some(copy) => replayer.send_to(&names.parked, &copy).await.is_ok(),
            None => false,
        }
    }

    /// As a worker's move, it keeps the message's route and its counts. With a cause it is parked.
    fn copy_of(&self, delivery: &Delivery, cause: Option<&Cause>) -> Option<Outgoing> {
        let (names, delivered) = (self.replayer.names, &delivery.properties);
        let envelope = Envelope::of(delivery);
        let history = History::read(names, envelope);
        let (exchange, routing_key) = match &history.route {
            Some((exchange, key)) => (exchange.as_str(), key.as_str()),
            None => (envelope.exchange, delivery.routing_key.as_str()),
        };
        let interruptions = (history.counted_interruptions()).max(history.redelivered.into());
        let host = crate::host();
        let stamp = Stamp {
            queue: &names.work,
            exchange,
            routing_key,
            failures: history.failures,
            interruptions: history.noted_interruptions.saturating_add(interruptions),
            first_failure: history.first_failure,
            parked: cause.map(|cause| Parked {
                id: crate::random_id(),
                cause,
                kind: None,
                time: SystemTime::now(),
                handler: "dlx replay",
                host,
            }),
        };
        let original = original_properties(&history, delivered);
        let original = original.as_ref().unwrap_or(delivered);
        let copy = copy(original, stamp, self.replayer.frame_max);
        (copy.whole && !history.unreadable).then(|| Outgoing {
            properties: copy.properties,
            body: delivery.data.clone().into(),
        })
    }
}
