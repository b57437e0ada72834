//! Takes selected messages out of the parking lot: a copy or a save first, and then the ack.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::pace::Pace;
use super::reader::{self, Held, MAX_PAGE, PAGE_BYTES, Reader};
use super::relapse::{Relapse, Tally};
use super::replay::{Outgoing, Replayer};
use super::{Ending, Parked, ParkingLot, Report, Run, Selection, lock};
use crate::{Error, ErrorKind};

/// The most copies that await a confirm, and so about the most that a kill can duplicate.
const WINDOW: usize = 500;
const ALARM_POLL: Duration = Duration::from_millis(500);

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
    halt: CancellationToken,
}

/// The original once its copy is confirmed, or `None` if no copy was sent.
type Sent = Option<Result<Option<Held>, Error>>;

impl<'a, 'run> Drain<'a, 'run> {
    pub(super) async fn new(lot: &'a ParkingLot, run: Run<'run>) -> Result<Self, Error> {
        Ok(Self {
            pace: Pace::new(run.interval()?),
            depth: lock::depth_once_alone(&mut lot.declarer(), &lot.names).await?,
            relapse: Relapse::default(),
            report: Report::default(),
            in_flight: FuturesOrdered::new(),
            halt: CancellationToken::new(),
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
        loop {
            let mut reader = self.lot.reader();
            let walked = self.walk(&mut reader, &mut selection, &mut action).await;
            let settled = self.send(Vec::new(), 0).await;
            let released = reader.release().await;
            if walked.and_then(|over| settled.and(released).map(|()| over))? {
                return Ok(self.report);
            }
            lock::depth_once_alone(&mut self.lot.declarer(), &self.lot.names).await?;
        }
    }

    /// Sends messages that have no original to ack.
    pub(super) async fn restore(
        mut self,
        replayer: &'a Replayer<'a>,
        messages: &mut (dyn Iterator<Item = io::Result<Parked>> + Send),
    ) -> Result<Report, Error> {
        let mut messages = messages.peekable();
        let mut reader = self.lot.reader();
        while messages.peek().is_some() {
            reader.count().await?;
            if self.must_stop(reader.total(), true) {
                break;
            }
            let (mut copies, mut bytes) = (Vec::new(), 0);
            while copies.len() < self.pace.batch_size()
                && bytes < PAGE_BYTES
                && let Some(message) = messages.next()
            {
                let message = message.map_err(Error::invalid)?;
                bytes += message.body.len();
                copies.push((None, replayer.prepare(message)?));
            }
            let sends = self.schedule(replayer, copies);
            self.send(sends, 0).await?;
        }
        Ok(self.report)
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
            while batch.len() < self.pace.batch_size()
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
            _ if batch.is_empty() => Ok(()),
            Action::Replay(replayer, edit) => {
                let mut copies = Vec::with_capacity(batch.len());
                for (held, message) in batch {
                    let edited = edit(message).map_err(Error::invalid)?;
                    match edited.and_then(|message| replayer.prepare(message).ok()) {
                        Some(copy) => copies.push((Some(held), copy)),
                        None => self.report.left += 1,
                    }
                }
                let sends = self.schedule(replayer, copies);
                // A throttled run has no pipeline to keep full, and takes stock with nothing open.
                let overlap = if self.pace.batch_size() == MAX_PAGE {
                    sends.len().min(WINDOW) / 2
                } else {
                    0
                };
                self.send(sends, overlap).await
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

    fn schedule(
        &mut self,
        replayer: &'a Replayer<'a>,
        copies: Vec<(Option<Held>, Outgoing)>,
    ) -> Vec<BoxFuture<'a, Sent>> {
        let now = Instant::now();
        let send = |(held, copy)| {
            send_when_due(replayer, held, copy, self.pace.due(now), self.halt.clone()).boxed()
        };
        copies.into_iter().map(send).collect()
    }

    /// Returns with at most `overlap` copies still in flight. After a failure or a stop it starts
    /// no more, but still acks what is confirmed.
    async fn send(&mut self, sends: Vec<BoxFuture<'a, Sent>>, overlap: usize) -> Result<(), Error> {
        let mut sends = sends.into_iter();
        let mut outcome = Ok(());
        loop {
            let room = WINDOW - self.in_flight.len();
            self.in_flight.extend(sends.by_ref().take(room));
            if self.in_flight.len() <= if self.halt.is_cancelled() { 0 } else { overlap } {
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
                    self.report.blocked = self.lot.publishing.is_blocked();
                    self.advance(0);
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

    fn advance(&mut self, messages: usize) {
        self.report.done += messages as u64;
        (self.run.progress)(&self.report);
    }
}

async fn send_when_due(
    replayer: &Replayer<'_>,
    held: Option<Held>,
    copy: Outgoing,
    due: Option<Instant>,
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
