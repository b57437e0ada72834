//! Takes selected messages out of the parking lot: a copy or a save first, and then the ack.

use std::collections::VecDeque;
use std::io;
use std::iter::Peekable;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::handover::Handover;
use super::pace::Pace;
use super::reader::{self, Held, MAX_PAGE, PAGE_BYTES, Reader};
use super::relapse::{Relapse, Tally};
use super::replay::{Offer, ReplayCopy, Replayer};
use super::{Ending, Parked, ParkingLot, Report, Run, Selection, lock, work_queue};
use crate::model::{Error, ErrorKind};

/// The most copies that await a confirm, and so about the most that a kill can duplicate.
const WINDOW: usize = 500;
const ALARM_POLL: Duration = Duration::from_millis(500);
/// A shorter wait for the consumers isn't worth a word.
const NOTICEABLE: Duration = Duration::from_secs(3);

pub(super) enum Action<'a> {
    Replay(&'a Replayer<'a>, Edit<'a>),
    Purge(Save<'a>),
}

type Edit<'a> = Box<dyn FnMut(Parked) -> io::Result<Option<Parked>> + Send + 'a>;
type Save<'a> = Box<dyn FnMut(&[Parked]) -> io::Result<()> + Send + 'a>;

pub(super) struct Drain<'a, 'run> {
    lot: &'a ParkingLot,
    run: Run<'run>,
    pace: Pace,
    relapse: Relapse,
    /// The depth at the start.
    depth: u64,
    report: Report,
    /// Copies that await their confirm. They outlast a batch, so that the pipeline never empties.
    in_flight: FuturesOrdered<BoxFuture<'a, Sent>>,
    /// Whether the last copy that was started must have no other in flight beside it.
    alone: bool,
    halt: CancellationToken,
    /// Set if the work queue isn't known to be safe. Copies then go through it, and none is in flight.
    handover: Option<Handover<'a>>,
}

/// The original once its copy is confirmed, or `None` if no copy was sent.
type Sent = Option<Result<Option<Held>, Error>>;

impl<'a, 'run> Drain<'a, 'run> {
    pub(super) async fn new(lot: &'a ParkingLot, run: Run<'run>) -> Result<Self, Error> {
        Ok(Self {
            pace: Pace::new(run.interval()?),
            depth: lock::depth_once_alone(&lot.connection, &lot.names).await?,
            relapse: Relapse::default(),
            report: Report::default(),
            in_flight: FuturesOrdered::new(),
            alone: false,
            halt: CancellationToken::new(),
            handover: None,
            lot,
            run,
        })
    }

    /// Works in walks that each end within the broker's consumer timeout.
    pub(super) async fn take(
        mut self,
        mut selection: Selection,
        mut action: Action<'a>,
    ) -> Result<Report, Error> {
        if let Action::Replay(replayer, _) = action
            && !selection.is_empty()
        {
            self.choose_speed(replayer).await?;
        }
        loop {
            let mut reader = self.lot.reader();
            let walked = self.walk(&mut reader, &mut selection, &mut action).await;
            let settled = self.settle(walked.is_ok()).await;
            let released = reader.release().await;
            if walked.and_then(|over| settled.and(released).map(|()| over))? {
                return Ok(self.report);
            }
            lock::depth_once_alone(&self.lot.connection, &self.lot.names).await?;
        }
    }

    /// Sends messages that have no original to ack.
    pub(super) async fn restore(
        mut self,
        replayer: &'a Replayer<'a>,
        messages: &mut (dyn Iterator<Item = io::Result<Parked>> + Send),
    ) -> Result<Report, Error> {
        let mut messages = messages.peekable();
        if messages.peek().is_some() {
            self.choose_speed(replayer).await?;
        }
        let sent = self.send_all(replayer, messages).await;
        let settled = self.settle(sent.is_ok()).await;
        sent.and(settled).map(|()| self.report)
    }

    async fn choose_speed(&mut self, replayer: &'a Replayer<'a>) -> Result<(), Error> {
        let (trust, limits, patience) = (self.run.trust, self.run.limits, self.run.patience);
        self.handover = work_queue::handover(replayer, trust, limits, patience).await?;
        self.report.paced = self.handover.is_some();
        self.advance(0);
        Ok(())
    }

    fn batch_size(&self) -> usize {
        let most = self
            .handover
            .as_ref()
            .map_or(MAX_PAGE, Handover::batch_size);
        self.pace.batch_size().min(most)
    }

    async fn send_all(
        &mut self,
        replayer: &'a Replayer<'a>,
        mut messages: Peekable<impl Iterator<Item = io::Result<Parked>>>,
    ) -> Result<(), Error> {
        let mut reader = self.lot.reader();
        while messages.peek().is_some() {
            reader.count().await?;
            if self.must_stop(reader.total(), true) {
                break;
            }
            let (mut copies, mut bytes) = (Vec::new(), 0);
            while copies.len() < self.batch_size()
                && bytes < PAGE_BYTES
                && let Some(message) = messages.next()
            {
                let message = message.map_err(Error::invalid)?;
                bytes += message.body.len();
                copies.push((None, replayer.prepare(message)?));
            }
            self.replay(replayer, copies, 0).await?;
        }
        Ok(())
    }

    /// Gives `false` if it ran out of time, and another walk is needed.
    async fn walk(
        &mut self,
        reader: &mut Reader<'_>,
        selection: &mut Selection,
        action: &mut Action<'a>,
    ) -> Result<bool, Error> {
        let (began, removed_before) = (Instant::now(), self.report.done);
        // Passing over the front again must never take up a whole walk.
        let mut skipping = None;
        let mut ahead = VecDeque::from(reader.page(u64::MAX).await?);
        while !ahead.is_empty() && !selection.is_empty() {
            let replaying = matches!(action, Action::Replay(..));
            if self.must_stop(reader.total() + removed_before, replaying) {
                break;
            }
            if skipping.is_some_and(|skipping| began.elapsed() > self.run.hold.max(skipping * 2)) {
                return Ok(false);
            }
            let mut batch = Vec::new();
            while batch.len() < self.batch_size()
                && let Some((mut held, message)) = ahead.pop_front()
            {
                if held.claim(selection) {
                    batch.push((held, message));
                }
            }
            let read_on = async {
                if ahead.is_empty() && !selection.is_empty() {
                    reader.page(u64::MAX).await
                } else {
                    reader.count().await.map(|()| Vec::new())
                }
            };
            let reached = began.elapsed();
            let (page, acted) = tokio::join!(read_on, self.act(action, batch));
            acted?;
            ahead.extend(page?);
            if self.report.done > removed_before {
                skipping.get_or_insert(reached);
            }
        }
        Ok(true)
    }

    /// `total` counts every message that has been in the parking lot since the start.
    fn must_stop(&mut self, total: u64, replaying: bool) -> bool {
        self.report.newly_parked = total.saturating_sub(self.depth);
        let tally = Tally {
            replayed: self.report.done,
            parked: self.report.newly_parked,
        };
        if (&mut self.run.stop).now_or_never().is_some() {
            self.stopped();
        }
        if self.report.ending == Ending::Finished
            && replaying
            && !self.run.keep_going
            && self.relapse.is_evident(tally)
        {
            self.report.ending = Ending::ParkedAgain;
        }
        self.report.ending != Ending::Finished
    }

    fn stopped(&mut self) {
        // A future that has finished may not be polled again.
        self.run.stop = std::future::pending().boxed();
        self.report.ending = Ending::Stopped;
    }

    async fn act(
        &mut self,
        action: &mut Action<'a>,
        batch: Vec<(Held, Parked)>,
    ) -> Result<(), Error> {
        match action {
            // Live messages must not wait on us while we pass over those that stay parked.
            _ if batch.is_empty() => self.end_handover(true).await,
            Action::Replay(replayer, edit) => {
                let mut copies = Vec::with_capacity(batch.len());
                for (held, message) in batch {
                    let edited = edit(message).map_err(Error::invalid)?;
                    match edited.and_then(|message| replayer.prepare(message).ok()) {
                        Some(copy) => copies.push((Some(held), copy)),
                        None => self.report.left += 1,
                    }
                }
                // A throttled run has no pipeline to keep full, and takes stock with nothing open.
                let overlap = if self.pace.batch_size() == MAX_PAGE {
                    copies.len().min(WINDOW) / 2
                } else {
                    0
                };
                self.replay(replayer, copies, overlap).await
            }
            Action::Purge(save) => {
                let (held, messages): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
                save(&messages).map_err(|error| {
                    Error::new(ErrorKind::Refused, error).context("cannot save the messages")
                })?;
                reader::ack(&held).await?;
                self.advance(held.len());
                Ok(())
            }
        }
    }

    async fn replay(
        &mut self,
        replayer: &'a Replayer<'a>,
        copies: Vec<(Option<Held>, ReplayCopy)>,
        overlap: usize,
    ) -> Result<(), Error> {
        let now = Instant::now();
        let offer = |(held, copy)| Offer {
            held,
            copy,
            due: self.pace.due(now),
        };
        let mut offers: VecDeque<_> = copies.into_iter().map(offer).collect();
        let Some(mut handover) = self.handover.take() else {
            return self.send(Some((replayer, offers)), overlap).await;
        };
        handover.note_movement();
        let mut outcome = Ok(());
        while !offers.is_empty() && self.report.ending == Ending::Finished && outcome.is_ok() {
            outcome = self.round(&mut handover, &mut offers).await;
        }
        self.handover = Some(handover);
        outcome
    }

    /// Waits for whatever is under way.
    async fn settle(&mut self, went_well: bool) -> Result<(), Error> {
        let sent = self.send(None, 0).await;
        sent.and(self.end_handover(went_well).await)
    }

    /// Stops consuming from the work queue, if `gently` only once no live message depends on that.
    async fn end_handover(&mut self, gently: bool) -> Result<(), Error> {
        let Some(mut handover) = self.handover.take() else {
            return Ok(());
        };
        let mut outcome = Ok(());
        while gently && handover.is_needed() && self.may_wait() && outcome.is_ok() {
            outcome = self.round(&mut handover, &mut VecDeque::new()).await;
        }
        let left = handover.leave().await;
        self.handover = Some(handover);
        outcome.and(left)
    }

    fn may_wait(&self) -> bool {
        matches!(self.report.ending, Ending::Finished | Ending::ParkedAgain)
    }

    async fn round(
        &mut self,
        handover: &mut Handover<'a>,
        offers: &mut VecDeque<Offer>,
    ) -> Result<(), Error> {
        let round = self.attend(handover.round(offers)).await?;
        let unfinished = !offers.is_empty();
        if round.in_doubt {
            self.report.ending = Ending::InDoubt;
        } else if unfinished && handover.is_stalled() {
            self.report.ending = Ending::Stalled;
        }
        self.report.blocked = round.blocked;
        self.report.waiting = unfinished && handover.waited() > NOTICEABLE;
        self.leave_too_large(round.too_large);
        self.advance(round.taken);
        if let Some(error) = round.error {
            return Err(error);
        }
        if !round.pause.is_zero() {
            self.attend(sleep(round.pause)).await;
        }
        Ok(())
    }

    /// Lets `work` finish, and meanwhile notes a stop or an alarm.
    async fn attend<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                () = &mut self.run.stop => self.stopped(),
                outcome = &mut work => return outcome,
                () = sleep(ALARM_POLL) => self.note_alarm(),
            }
        }
    }

    /// Returns with at most `overlap` copies still in flight. After a failure or a stop it starts
    /// no more, but still acks what is confirmed.
    async fn send(
        &mut self,
        mut batch: Option<(&'a Replayer<'a>, VecDeque<Offer>)>,
        overlap: usize,
    ) -> Result<(), Error> {
        let mut outcome = Ok(());
        loop {
            let all_started = match &mut batch {
                Some((replayer, offers)) => self.start(replayer, offers),
                None => true,
            };
            let may_overlap = all_started && !self.halt.is_cancelled();
            if self.in_flight.len() <= if may_overlap { overlap } else { 0 } {
                return outcome;
            }
            let mut results = (&mut self.in_flight).ready_chunks(WINDOW);
            let results = tokio::select! {
                biased;
                () = &mut self.run.stop => {
                    self.stopped();
                    self.halt.cancel();
                    continue;
                }
                results = results.next() => results,
                () = sleep(ALARM_POLL) => {
                    self.note_alarm();
                    continue;
                }
            };
            let (mut confirmed, mut originals) = (0, Vec::new());
            for result in results.into_iter().flatten().flatten() {
                match result {
                    Ok(held) => {
                        confirmed += 1;
                        originals.extend(held);
                    }
                    Err(error) if error.is_too_large() => self.leave_too_large(1),
                    Err(error) => outcome = outcome.and(Err(error)),
                }
            }
            outcome = outcome.and(reader::ack(&originals).await);
            self.report.blocked = false;
            self.advance(confirmed);
            if outcome.is_err() {
                self.halt.cancel();
            }
        }
    }

    /// Starts the copies that there is room for, and says whether that was all of them.
    fn start(&mut self, replayer: &'a Replayer<'a>, offers: &mut VecDeque<Offer>) -> bool {
        while self.in_flight.len() < WINDOW
            && let Some(next) = offers.front()
            && let alone = replayer.may_be_too_large(&next.copy)
            && (self.in_flight.is_empty() || !(alone || self.alone))
            && let Some(offer) = offers.pop_front()
        {
            self.alone = alone;
            let sent = send_when_due(replayer, offer, self.halt.clone());
            self.in_flight.push_back(sent.boxed());
        }
        offers.is_empty()
    }

    fn note_alarm(&mut self) {
        self.report.blocked = self.lot.publishing.is_blocked() || self.lot.reading.is_blocked();
        self.advance(0);
    }

    fn leave_too_large(&mut self, messages: usize) {
        self.report.left += messages as u64;
        self.report.too_large += messages as u64;
    }

    fn advance(&mut self, messages: usize) {
        self.report.done += messages as u64;
        (self.run.progress)(&self.report);
    }
}

async fn send_when_due(
    replayer: &Replayer<'_>,
    Offer { held, copy, due }: Offer,
    halt: CancellationToken,
) -> Sent {
    if let Some(due) = due {
        halt.run_until_cancelled(sleep_until(due)).await;
    }
    while !halt.is_cancelled() {
        if held.as_ref().is_some_and(|held| !held.is_ours()) {
            return Some(Err(reader::taken_back()));
        }
        match replayer.send(&copy).await {
            // Nothing was sent, so another try makes no duplicate.
            Err(error) if error.kind() == ErrorKind::Blocked => sleep(ALARM_POLL).await,
            sent => return Some(sent.map(|()| held)),
        }
    }
    None
}
