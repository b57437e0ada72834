//! Replays into a queue that may drop what waits in it, only as fast as its consumers take messages.
//!
//! A count cannot tell a message that was consumed from one that expired or was pushed out. So
//! copies are sent in rounds, with a [`Spillover`] consuming behind the workers. A copy that comes
//! to it is dropped and sent again later, and any other went straight to a worker, so its original
//! is acked. Live messages that come to it are sent on in the same way, ahead of the replay.
//!
//! Where there can be no spillover, copies go one at a time, and each must leave the queue at once.

use std::collections::VecDeque;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::reader::{self, Held};
use super::replay::{Offer, ReplayCopy, Replayer};
use super::safety::{Risk, Safety};
use super::spillover::Spillover;
use crate::model::{Error, ErrorKind, Refusal};

/// The most copies in a round. A classic queue passes over a consumer, and so over the spillover,
/// while 200 deliveries to it are unsent.
const MAX_WINDOW: usize = 64;
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// With no spillover, a copy that leaves the queue within this time counts as consumed.
const PROMPT: Duration = Duration::from_millis(250);

pub(super) struct Handover<'a> {
    replayer: &'a Replayer<'a>,
    safety: Safety,
    patience: Duration,
    spillover: Option<Spillover<'a>>,
    /// False once a spillover has proved impossible.
    may_join: bool,
    /// Whether the spillover is known to be given what the workers don't take.
    spillover_works: bool,
    window: usize,
    /// The counts as last seen, with only the others' consumers.
    counts: Counts,
    /// When the replay last moved, or a backlog ahead of it shrank.
    moved: Instant,
    shortest_backlog: u32,
    /// Since when the workers have taken nothing of what was on offer.
    busy_since: Option<Instant>,
    longest_busy: Duration,
    saw_live_messages: bool,
}

#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    ready: u32,
    consumers: u32,
}

/// What one round came to.
#[derive(Debug, Default)]
pub(super) struct Round {
    offered: bool,
    pub(super) taken: usize,
    pub(super) too_large: usize,
    /// Whether a copy may have been consumed, dropped or neither. Its original stays parked.
    pub(super) in_doubt: bool,
    pub(super) blocked: bool,
    pub(super) error: Option<Error>,
    /// How long to wait before the next.
    pub(super) pause: Duration,
}

/// What became of one copy.
enum Fate {
    Taken,
    CameBack,
    InDoubt,
    Failed(Error),
}

impl<'a> Handover<'a> {
    pub(super) fn new(replayer: &'a Replayer<'a>, safety: Safety, patience: Duration) -> Self {
        Self {
            may_join: safety.single_active_consumer != Some(true),
            spillover: None,
            spillover_works: false,
            window: 1,
            counts: Counts::default(),
            moved: Instant::now(),
            shortest_backlog: u32::MAX,
            busy_since: None,
            longest_busy: Duration::ZERO,
            saw_live_messages: false,
            replayer,
            safety,
            patience,
        }
    }

    /// How many messages to hold at a time. With more, a slow worker could make one batch outlast
    /// the broker's consumer timeout.
    pub(super) fn batch_size(&self) -> usize {
        self.window
    }

    /// Starts the wait anew, since time spent elsewhere says nothing of the consumers.
    pub(super) fn note_movement(&mut self) {
        (self.moved, self.shortest_backlog) = (Instant::now(), u32::MAX);
    }

    /// For how long the replay hasn't moved.
    pub(super) fn waited(&self) -> Duration {
        self.moved.elapsed()
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.waited() > self.patience
    }

    /// Whether live messages still depend on the spillover. The last copies keep the workers busy
    /// for about as long as the earlier ones did.
    pub(super) fn is_needed(&self) -> bool {
        let lingers = self.saw_live_messages && self.waited() < self.longest_busy * 2;
        let spillover = self.spillover.as_ref();
        !self.is_stalled() && spillover.is_some_and(|it| lingers || !it.kept.is_empty())
    }

    /// Offers the workers the kept messages and the front of `pending`, and acks what they take.
    pub(super) async fn round(&mut self, pending: &mut VecDeque<Offer>) -> Result<Round, Error> {
        let mut round = Round::default();
        self.look(&[]).await?;
        if self.spillover.as_ref().is_some_and(Spillover::must_leave) {
            // Where publishers set a `user_id`, it would be stuck again at once.
            let is_stuck = self.spillover.as_ref().is_some_and(|it| it.stuck);
            self.may_join &= !(is_stuck && self.replayer.names.is_foreign());
            self.leave().await?;
        } else if self.counts.ready == 0 && self.counts.consumers > 0 {
            if self.spillover.is_none() && self.may_join {
                self.join().await?;
            } else {
                self.offer(pending, &mut round).await?;
            }
        }
        let now = Instant::now();
        let until_due = pending.front().and_then(|offer| offer.due);
        let until_due = until_due.map_or(Duration::ZERO, |due| due.saturating_duration_since(now));
        if round.taken + round.too_large > 0 || round.blocked || !until_due.is_zero() {
            self.note_movement();
        }
        let flowing = self.busy_since.is_none() && round.offered;
        let waited = self.busy_since.map_or(self.waited(), |since| now - since);
        if round.blocked {
            round.pause = LONGEST_PAUSE;
        } else if !flowing {
            round.pause = (waited.max(until_due) / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        }
        Ok(round)
    }

    pub(super) async fn leave(&mut self) -> Result<(), Error> {
        match self.spillover.take() {
            Some(spillover) => {
                let left = spillover.leave(&self.safety).await;
                left.map_err(|error| self.explain(error))
            }
            None => Ok(()),
        }
    }

    async fn join(&mut self) -> Result<(), Error> {
        let ordered = self
            .replayer
            .reading
            .find_queue(&self.replayer.names.ordered);
        match ordered.await {
            // The worker keeps order by key, which a spillover would upset.
            Ok(found) if found.consumers > 0 => {
                self.may_join = false;
                return Ok(());
            }
            Err(error) if error.is_transient() => return Err(self.explain(error)),
            _ => {}
        }
        match Spillover::join(self.replayer).await {
            Ok(spillover) => self.spillover = Some(spillover),
            // The account may not read the queue, or a consumer has it to itself.
            Err(error) if error.is(Refusal::Forbidden) || error.is(Refusal::InExclusiveUse) => {
                self.may_join = false;
                return Ok(());
            }
            Err(error) => return Err(self.explain(error)),
        }
        self.spillover_works = self.safety.single_active_consumer == Some(false);
        self.look(&[]).await?;
        // A quorum queue doesn't count those who stand by for a single active consumer.
        if !self.spillover_works && self.counts.consumers == 0 {
            self.may_join = false;
            self.leave().await?;
        }
        Ok(())
    }

    async fn offer(
        &mut self,
        pending: &mut VecDeque<Offer>,
        round: &mut Round,
    ) -> Result<(), Error> {
        let (replayer, now) = (self.replayer, Instant::now());
        let kept = self.spillover.iter().flat_map(|spillover| &spillover.kept);
        let kept: Vec<_> = kept.map(|kept| &kept.copy).collect();
        let is_due = |offer: &&Offer| offer.due.is_none_or(|due| due <= now);
        let replays = pending.iter().take_while(is_due).map(|offer| &offer.copy);
        let mut copies = Vec::from_iter(kept.iter().copied().chain(replays).take(self.window));
        if let Some(index) = copies.iter().position(|it| replayer.may_be_too_large(it)) {
            copies.truncate(index.max(1));
        }
        let copies = Vec::from_iter(copies.into_iter().map(|copy| replayer.marked(copy)));
        let live = kept.len().min(copies.len());
        let mut originals = pending.iter().take(copies.len() - live);
        if originals.any(|offer| offer.held.as_ref().is_some_and(|held| !held.is_ours())) {
            return Err(reader::taken_back());
        }
        if copies.is_empty() {
            return Ok(());
        }
        round.offered = true;
        let mut fates = self.send(&copies).await?;
        self.adapt(&fates);
        let replays = fates.split_off(live);
        self.settle_kept(fates, round).await?;
        settle_replays(replays, pending, round).await
    }

    async fn send(&mut self, copies: &[(i64, ReplayCopy)]) -> Result<Vec<Fate>, Error> {
        let began = Instant::now();
        let sent = join_all(copies.iter().map(|(_, copy)| self.replayer.send(copy))).await;
        let marks: Vec<_> = copies.iter().map(|(mark, _)| *mark).collect();
        let came_back = self.look(&marks).await?;
        let certain = self.is_shielded() || self.safety.risk < Risk::Loses;
        let taken = certain || self.leaves_promptly(copies, began).await?;
        let fate = |(sent, mark): (Result<(), Error>, i64)| match sent {
            Err(error) => Fate::Failed(error),
            Ok(()) if came_back.contains(&mark) => Fate::CameBack,
            Ok(()) if taken => Fate::Taken,
            Ok(()) => Fate::InDoubt,
        };
        Ok(sent.into_iter().zip(marks).map(fate).collect())
    }

    fn is_shielded(&self) -> bool {
        self.spillover.is_some() && self.spillover_works
    }

    async fn leaves_promptly(
        &mut self,
        copies: &[(i64, ReplayCopy)],
        sent: Instant,
    ) -> Result<bool, Error> {
        let limits = self.safety.limits;
        let prompt = limits.ttl.map_or(PROMPT, |ttl| PROMPT.min(ttl / 2));
        while self.counts.ready > 0 || self.counts.consumers == 0 {
            sleep(SHORTEST_PAUSE).await;
            self.look(&[]).await?;
            if sent.elapsed() > prompt {
                return Ok(false);
            }
        }
        let size = copies.iter().map(|(_, copy)| copy.size()).sum();
        Ok(!limits.may_drop(size, sent.elapsed()))
    }

    /// Doubles the window while the workers take everything, and then follows what they take.
    fn adapt(&mut self, fates: &[Fate]) {
        let taken = fates.iter().filter(|fate| matches!(fate, Fate::Taken));
        let taken = taken.count();
        self.window = if !self.is_shielded() {
            1
        } else if taken == fates.len() {
            self.window.max(taken * 2).min(MAX_WINDOW)
        } else {
            taken.max(1)
        };
        if taken == 0 {
            self.busy_since.get_or_insert_with(Instant::now);
        } else if let Some(since) = self.busy_since.take() {
            self.longest_busy = self.longest_busy.max(since.elapsed());
        }
    }

    async fn settle_kept(&mut self, fates: Vec<Fate>, round: &mut Round) -> Result<(), Error> {
        let Some(spillover) = &mut self.spillover else {
            return Ok(());
        };
        for (index, fate) in fates.into_iter().enumerate().rev() {
            match fate {
                Fate::Taken => {
                    if let Some(kept) = spillover.kept.remove(index) {
                        spillover.ack(&kept.delivery).await?;
                    }
                }
                Fate::Failed(error) if error.kind() == ErrorKind::Blocked => round.blocked = true,
                Fate::Failed(_) => spillover.stuck = true,
                Fate::CameBack | Fate::InDoubt => {}
            }
        }
        Ok(())
    }

    /// Takes the counts, and gives those of `marks` whose copies have come back.
    async fn look(&mut self, marks: &[i64]) -> Result<Vec<i64>, Error> {
        let looked = match &mut self.spillover {
            Some(spillover) => spillover.look().await,
            None => (self
                .replayer
                .reading
                .find_queue(&self.replayer.names.work)
                .await)
                .map(|queue| (queue, Vec::new())),
        };
        let (queue, deliveries) = looked.map_err(|error| self.explain(error))?;
        let counts = Counts {
            ready: queue.ready,
            consumers: (queue.consumers).saturating_sub(self.spillover.is_some().into()),
        };
        if counts.ready < self.shortest_backlog && counts.consumers > 0 {
            (self.moved, self.shortest_backlog) = (Instant::now(), counts.ready);
        }
        self.counts = counts;
        let mut came_back = Vec::new();
        let Some(spillover) = &mut self.spillover else {
            return Ok(came_back);
        };
        for delivery in deliveries {
            self.spillover_works = true;
            match Replayer::mark_of(&delivery.properties).filter(|mark| marks.contains(mark)) {
                Some(mark) => {
                    spillover.ack(&delivery).await?;
                    came_back.push(mark);
                }
                None => {
                    self.saw_live_messages = true;
                    spillover.keep(delivery);
                }
            }
        }
        Ok(came_back)
    }

    fn explain(&self, error: Error) -> Error {
        let work = &self.replayer.names.work;
        error.context(format!("cannot follow the consumers of '{work}'"))
    }
}

/// Leaves at the front of `pending` the messages that are to be offered again.
async fn settle_replays(
    fates: Vec<Fate>,
    pending: &mut VecDeque<Offer>,
    round: &mut Round,
) -> Result<(), Error> {
    let offered: Vec<_> = pending.drain(..fates.len()).collect();
    let mut originals: Vec<Held> = Vec::new();
    for (offer, fate) in offered.into_iter().zip(fates).rev() {
        match fate {
            Fate::Taken => {
                round.taken += 1;
                originals.extend(offer.held);
            }
            Fate::CameBack => pending.push_front(offer),
            Fate::InDoubt => round.in_doubt = true,
            Fate::Failed(error) if error.is_too_large() => round.too_large += 1,
            Fate::Failed(error) if error.kind() == ErrorKind::Blocked => {
                round.blocked = true;
                pending.push_front(offer);
            }
            Fate::Failed(error) => round.error = Some(error),
        }
    }
    reader::ack(&originals).await
}
