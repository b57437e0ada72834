//! A consumer of the work queue with the lowest priority, which is given only what every worker is
//! too busy to take. While it runs no message waits in the queue, so none can expire there or be
//! pushed out.

use std::collections::VecDeque;
use std::time::SystemTime;

use lapin::types::{AMQPValue, FieldTable};

use super::foreign::copies;
use super::replay::{ReplayCopy, Replayer};
use super::safety::{Risk, Safety};
use crate::engine::Settlement;
use crate::format::record::copy::{ParkedStamp, Purpose, Stamp, copy};
use crate::format::record::{Delivery, History, original_properties};
use crate::model::{Cause, Counts, Error, ErrorKind, Reason};
use crate::transport::{Channel, Consume, Deliveries, Request};

/// The most messages that are kept for the workers.
const MAX_KEPT: usize = 500;
/// With room for all the copies of a round besides.
const PREFETCH: u16 = 2 * MAX_KEPT as u16;
const TAG: &str = "dlx-replay";

pub(super) struct Spillover<'a> {
    replayer: &'a Replayer<'a>,
    channel: Channel,
    consumer: Deliveries,
    /// Unacked until a worker has taken a copy of each, oldest first.
    pub(super) kept: VecDeque<Kept>,
    /// Whether it holds a message that cannot be copied whole.
    pub(super) stuck: bool,
}

/// A message that came to us, and isn't the copy of one that we hold.
pub(super) struct Kept {
    pub(super) delivery: Delivery,
    pub(super) copy: ReplayCopy,
    /// Whether it is a replayed message that a worker took and gave back.
    replayed: bool,
}

impl<'a> Spillover<'a> {
    /// It needs read permission on the work queue.
    pub(super) async fn join(replayer: &'a Replayer<'a>) -> Result<Self, Error> {
        let channel = replayer.reading.channel().await?;
        let mut arguments = FieldTable::default();
        arguments.insert("x-priority".into(), AMQPValue::LongInt(i32::MIN));
        let consumer = channel.consume(Consume {
            queue: &replayer.names.work,
            prefetch: PREFETCH,
            tag: TAG,
            arguments,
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
    pub(super) async fn look(&mut self) -> Result<(Counts, Vec<Delivery>), Error> {
        let find = Request::FindQueue(&self.replayer.names.work);
        let queue = self.channel.request(find).await?;
        let mut deliveries = Vec::new();
        while let Some(next) = self.consumer.try_next() {
            let cancelled = || Error::new(ErrorKind::Refused, "the broker cancelled its consumer");
            deliveries.push(next.ok_or_else(cancelled)??);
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
        let acked = self.channel.settle(delivery.tag, Settlement::Ack, false);
        self.replayer.reading.in_time(acked).await
    }

    /// Stops consuming, and puts a copy of each kept message somewhere safe. A requeue could reach
    /// the queue's delivery limit, and so many at once could overrun its length limit.
    pub(super) async fn leave(mut self, safety: &Safety) -> Result<(), Error> {
        // If the channel has closed, the broker has taken everything back.
        self.channel.request(Request::Cancel(TAG)).await?;
        while let Some(Ok(delivery)) = self.consumer.next().await {
            self.keep(delivery);
        }
        for kept in &self.kept {
            if self.put_back(kept, safety).await {
                self.ack(&kept.delivery).await?;
            }
        }
        self.channel.request(Request::Close).await.map(drop)
    }

    /// Says whether a copy is safe. If not, the broker requeues the message.
    async fn put_back(&self, kept: &Kept, safety: &Safety) -> bool {
        let (replayer, names) = (self.replayer, self.replayer.names);
        let (waits_in, may_be_parked) = match safety.risk {
            // Someone else's dead-letter queue may drop messages too. So a message goes back to where
            // it would have been without us, unless only that queue is known to drop it.
            _ if names.is_foreign() => {
                let drops = safety.has_a_limit && !safety.dead_letters;
                let is_better_parked = drops && !replayer.lot_has_a_limit;
                (
                    Some(&names.work).filter(|_| !is_better_parked),
                    is_better_parked,
                )
            }
            // If there is no aside queue, the copy reaches none, and is parked.
            Risk::Loses => (Some(&names.aside), true),
            _ => (Some(&names.work).filter(|_| !kept.replayed), true),
        };
        if let Some(queue) = waits_in
            && replayer.send_to(queue, &kept.copy).await.is_ok()
        {
            return true;
        }
        if !may_be_parked {
            return false;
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
    fn copy_of(&self, delivery: &Delivery, cause: Option<&Cause>) -> Option<ReplayCopy> {
        let (names, delivered) = (self.replayer.names, &delivery.properties);
        let (frame_max, now) = (self.replayer.frame_max, SystemTime::now());
        let copy_with = |properties| ReplayCopy {
            properties,
            body: delivery.body.clone(),
            routing_key: delivery.routing_key.to_string(),
        };
        if names.is_foreign() {
            let properties = match cause {
                Some(cause) => copies::set_down(delivery, &names.work, (cause, now), frame_max),
                None => copies::passed_on(delivery, frame_max),
            };
            return properties.map(copy_with);
        }
        let envelope = delivery.envelope();
        let history = History::read(names, envelope);
        let (exchange, routing_key) = match &history.route {
            Some((exchange, key)) => (exchange.as_str(), key.as_str()),
            None => (envelope.exchange, delivery.routing_key.as_str()),
        };
        let interruptions = (history.counted_interruptions()).max(history.redelivered.into());
        let host = crate::support::host();
        let stamp = Stamp {
            queue: &names.work,
            exchange,
            routing_key,
            failures: history.failures,
            interruptions: history.noted_interruptions.saturating_add(interruptions),
            first_failure: history.first_failure,
            purpose: cause.map_or(Purpose::Plain, |cause| {
                Purpose::Parked(ParkedStamp {
                    id: crate::support::random_id(),
                    cause,
                    kind: None,
                    time: now,
                    handler: "dlx replay",
                    route: None,
                    host,
                })
            }),
        };
        let original = original_properties(&history, delivered);
        let original = original.as_ref().unwrap_or(delivered);
        let copy = copy(original, stamp, frame_max);
        (copy.whole && !history.unreadable).then(|| copy_with(copy.properties))
    }
}
