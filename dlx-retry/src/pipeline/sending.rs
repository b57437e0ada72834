//! Gets a move's copy confirmed, or finds what else to do while the broker won't take it.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use lapin::BasicProperties;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{Job, Pipeline, Turn};
use crate::amqp::{Cooldown, Publish, is_too_large, pause_after};
use crate::managed::Trouble;
use crate::progress::{PATIENCE, Stuck, unconfirmed};
use crate::verdict::{Destination, IfStuck, Move};
use crate::{Error, ErrorKind, lock};

const STUCK_POLL: Duration = Duration::from_millis(250);
/// How long a copy that is merely slow may hold up a shutdown whose grace has run out.
const LAST_PATIENCE: Duration = Duration::from_secs(5);
/// The most oversized messages that are remembered as named in the log.
const NAMED_KEPT: usize = 1024;

pub(super) enum Fate {
    /// The copy is in this queue, which is a holding queue if it took a detour.
    Confirmed(Destination),
    Lost,
    Instead(IfStuck),
}

/// What one consumer's moves share.
pub(super) struct Moves {
    stuck: AtomicUsize,
    trouble: Trouble,
    park_to_trouble: Trouble,
    refusals: Cooldown,
    park_to_refusals: Cooldown,
    /// The queues whose copies take a detour, and the fingerprints of oversized messages.
    /// Each has been logged.
    detoured: Mutex<HashSet<String>>,
    oversized: Mutex<HashSet<u64>>,
}

impl Moves {
    pub(super) fn new(queue: &str) -> Self {
        let cooldown = || Cooldown::new(Duration::from_millis(100), Duration::from_secs(30));
        Self {
            stuck: AtomicUsize::new(0),
            trouble: Trouble::new(queue, "moves go through again"),
            park_to_trouble: Trouble::new(queue, "the exchange takes parked messages again"),
            refusals: cooldown(),
            park_to_refusals: cooldown(),
            detoured: Mutex::default(),
            oversized: Mutex::default(),
        }
    }
}

/// One copy on its way.
struct Sending<'a, 'turn> {
    pipeline: &'a Pipeline,
    job: &'a Job,
    plan: Move,
    turn: &'a mut Turn<'turn>,
    began: Instant,
    stuck: Option<Stuck<'a>>,
}

impl Pipeline {
    pub(super) async fn send_copy(
        &self,
        job: &Job,
        plan: Move,
        properties: &BasicProperties,
        turn: &mut Turn<'_>,
    ) -> Fate {
        let mut sending = Sending {
            pipeline: self,
            job,
            plan,
            turn,
            began: Instant::now(),
            stuck: None,
        };
        tokio::select! {
            biased;
            fate = sending.until_settled(properties) => fate,
            () = job.lost() => Fate::Lost,
        }
    }

    async fn publish(
        &self,
        job: &Job,
        to: Destination,
        properties: &BasicProperties,
    ) -> Result<(), Error> {
        let (queue, moves) = (&self.queue, &self.moves);
        let send = async |refusals: &Cooldown, exchange: &str, routing_key: &str| {
            refusals.check()?;
            let publish = Publish {
                exchange,
                routing_key,
                body: job.message.body(),
                properties,
                mandatory: true,
            };
            let sent = queue.moves.send(publish).await;
            // Any other refusal is about this message, not about the exchange.
            let kind = sent.as_ref().err().map(Error::kind);
            if matches!(
                kind,
                None | Some(ErrorKind::NotFound | ErrorKind::Permission)
            ) {
                refusals.note(&sent);
            }
            sent
        };
        if let Destination::Holding(holding) = to {
            queue.provide(holding, queue.returns_to()).await?;
        }
        if let (Destination::ParkingLot(_), Some((exchange, key))) = (to, &queue.topology.queue.park_to)
            && let key = key.as_deref().unwrap_or(job.message.routing_key())
            // The way that it came would only lead back here.
            && (exchange.name.as_str(), key) != (job.message.exchange(), job.message.routing_key())
        {
            match Box::pin(send(&moves.park_to_refusals, &exchange.name, key)).await {
                Err(error) if !error.is_transient() => {
                    moves
                        .park_to_trouble
                        .report("parking in the queue's own parking lot instead", &error);
                }
                sent => return sent.inspect(|()| moves.park_to_trouble.over()),
            }
        }
        send(
            &moves.refusals,
            &queue.topology.names.moves,
            &self.queue_of(to),
        )
        .await
    }

    fn queue_of(&self, destination: Destination) -> String {
        let names = &self.queue.topology.names;
        match destination {
            Destination::Holding(holding) => names.holding(holding, self.queue.returns_to()),
            Destination::WorkQueue => names.work.clone(),
            Destination::AsideQueue => names.aside.clone(),
            Destination::Suspects => names.suspects.clone(),
            Destination::ParkingLot(_) => names.parked.clone(),
        }
    }
}

impl Sending<'_, '_> {
    async fn until_settled(&mut self, properties: &BasicProperties) -> Fate {
        let (pipeline, job) = (self.pipeline, self.job);
        let mut failures = 0;
        while !job.is_lost() {
            let error = match self.try_once(self.plan.to, properties).await {
                Ok(fate) => return fate,
                Err(error) => error,
            };
            if error.kind() == ErrorKind::NotFound {
                pipeline.queue.request_repair();
            }
            let pause = sleep(pause_after(failures));
            failures += 1;
            // A reconnect, a repair or fresh credentials soon mend anything else.
            let lasting = matches!(error.kind(), ErrorKind::Blocked | ErrorKind::Refused)
                || self.began.elapsed() > PATIENCE;
            if !lasting {
                self.report(&error);
                pause.await;
                continue;
            }
            self.count_as_stuck(&error);
            if let Some(fate) = Box::pin(self.detour(&error, properties)).await {
                return fate;
            }
            self.report(&error);
            if let Some(instead) = self.give_way(&error) {
                return Fate::Instead(instead);
            }
            job.line.shutdown.run_until_cancelled(pause).await;
        }
        Fate::Lost
    }

    async fn try_once(
        &mut self,
        to: Destination,
        properties: &BasicProperties,
    ) -> Result<Fate, Error> {
        let (pipeline, job) = (self.pipeline, self.job);
        tokio::select! {
            biased;
            sent = pipeline.publish(job, to, properties) => sent?,
            instead = self.while_unanswered() => return Ok(Fate::Instead(instead)),
        }
        if to == self.plan.to {
            let moves = &pipeline.moves;
            if moves.stuck.load(Ordering::Relaxed) == usize::from(self.stuck.is_some()) {
                moves.trouble.over();
            }
            let mut detoured = lock(&moves.detoured);
            if !detoured.is_empty() && detoured.remove(&pipeline.queue_of(to)) {
                let (queue, to) = (pipeline.queue.name(), pipeline.queue_of(to));
                info!(queue, to, "copies go straight to their queue again");
            }
        }
        Ok(Fate::Confirmed(to))
    }

    /// A copy that is merely slow will still arrive, so giving it up would double the message.
    async fn while_unanswered(&mut self) -> IfStuck {
        sleep(PATIENCE).await;
        let (pipeline, cause) = (self.pipeline, unconfirmed());
        pipeline
            .moves
            .trouble
            .report_if_first("a move is waiting", &cause);
        if self.stuck.is_none() {
            self.count_as_stuck(&cause);
        }
        loop {
            if pipeline.queue.publishing.is_blocked()
                && let Some(instead) = self.give_way(&cause)
            {
                return instead;
            }
            if self.job.line.give_up.is_cancelled() && self.began.elapsed() > LAST_PATIENCE {
                return IfStuck::Requeue;
            }
            sleep(STUCK_POLL).await;
        }
    }

    /// Sends the copy to wait in a holding queue, if only its own queue won't take it.
    async fn detour(&mut self, cause: &Error, properties: &BasicProperties) -> Option<Fate> {
        let pipeline = self.pipeline;
        // Waiting gets it parked as soon as there is room, so wait while that holds up nothing.
        let can_wait = matches!(self.plan.to, Destination::ParkingLot(_)) && !self.is_crowded();
        if can_wait || cause.is_transient() || is_too_large(cause) {
            return None;
        }
        for holding in pipeline.case(self.job).detours(self.plan.to) {
            let via = Destination::Holding(holding);
            if let Ok(fate) = self.try_once(via, properties).await {
                if lock(&pipeline.moves.detoured).insert(pipeline.queue_of(self.plan.to)) {
                    let (queue, via) = (pipeline.queue.name(), pipeline.queue_of(via));
                    let error = cause.message();
                    warn!(queue, error, via, "copies wait in a holding queue instead");
                }
                return Some(fate);
            }
        }
        None
    }

    /// What to do instead of waiting any longer, now that the copy is known not to get through.
    fn give_way(&self, cause: &Error) -> Option<IfStuck> {
        let mut hold = lock(&self.job.hold);
        match &*hold {
            // An oversized message would hold up the others for ever, to no end.
            Some(hold) if self.job.near_limit && !is_too_large(cause) => {
                hold.explain(cause.clone().context(
                    "a crash could make the broker delete a redelivered message that cannot be moved",
                ));
            }
            _ => *hold = None,
        }
        match self.plan.if_stuck {
            _ if self.job.line.shutdown.is_cancelled() => Some(IfStuck::Requeue),
            IfStuck::Wait => {
                self.job.waits.store(true, Ordering::SeqCst);
                self.pipeline.move_waits.notify_waiters();
                None
            }
            IfStuck::RunOnceResumed => (!self.pipeline.is_paused()).then_some(IfStuck::Run),
            // Waiting keeps the error for the parked copy, so wait while there is room.
            IfStuck::Nack(_) if !self.is_crowded() => None,
            instead => Some(instead),
        }
    }

    fn is_crowded(&self) -> bool {
        let pipeline = self.pipeline;
        pipeline.moves.stuck.load(Ordering::Relaxed) > pipeline.stuck_limit.load(Ordering::Relaxed)
    }

    fn count_as_stuck(&mut self, cause: &Error) {
        let pipeline = self.pipeline;
        let stuck = pipeline
            .progress
            .stuck(self.job.message.delivery_id(), cause);
        if self.stuck.replace(stuck).is_none() {
            // Others may run meanwhile: this could last for hours.
            *self.turn = Turn::default();
            let before = pipeline.moves.stuck.fetch_add(1, Ordering::Relaxed);
            pipeline.queue.metrics.stuck(before + 1);
        }
    }

    fn report(&self, error: &Error) {
        let (moves, message) = (&self.pipeline.moves, &self.job.message);
        if !is_too_large(error) {
            return moves.trouble.report("a move is waiting", error);
        }
        let mut named = lock(&moves.oversized);
        if named.len() < NAMED_KEPT && named.insert(message.fingerprint()) {
            let (queue, error) = (self.pipeline.queue.name(), error.message());
            warn!(queue, error, oversized = ?message, "too large to move, so it stays unacked; raise the broker's `max_message_size`");
        }
    }
}

impl Drop for Sending<'_, '_> {
    fn drop(&mut self) {
        if self.stuck.is_some() {
            let before = self.pipeline.moves.stuck.fetch_sub(1, Ordering::Relaxed);
            self.pipeline.queue.metrics.stuck(before - 1);
        }
    }
}
