//! Counts the messages that a replay or a purge is to take. It then takes only those.

use std::collections::BTreeMap;

use dlx_retry::parking_lot::{Id, Parked, Selection};

use super::filter::Filter;
use super::groups::Groups;
use super::lot::Lot;
use super::reading::{Progress, missing};
use super::session::Session;
use crate::exit::{Code, Exit, Outcome};
use crate::words;

/// Where the messages go.
#[derive(Clone, Copy)]
pub(crate) enum Goal<'a> {
    Purge,
    /// From someone else's dead-letter queue: to this one, or else each to where it died.
    Replay(Option<&'a str>),
}

/// One parking lot, and one queue that its messages are replayed to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Way {
    pub(crate) lot: Lot,
    pub(crate) to: Option<String>,
}

/// Every lot has at least one part, though that may be empty.
#[derive(Default)]
pub(crate) struct Choice {
    pub(crate) parts: Vec<(Way, Selection)>,
    pub(crate) groups: Groups,
}

impl Goal<'_> {
    /// `None` if the message doesn't name another queue that it died in.
    pub(crate) fn way(self, lot: &Lot, message: &Parked) -> Option<Way> {
        let mut way = self.way_for_none(lot);
        if matches!(self, Self::Replay(_)) && way.to.is_none() {
            let is_another = |queue: &&String| !queue.is_empty() && *queue != lot.name();
            way.to = Some(Some(&message.queue).filter(is_another)?.clone());
        }
        Some(way)
    }

    pub(crate) fn way_for_none(self, lot: &Lot) -> Way {
        let to = match (self, lot) {
            (Self::Purge, _) => None,
            (Self::Replay(_), Lot::Ours(work)) => Some(work.clone()),
            (Self::Replay(to), Lot::Foreign(_)) => to.map(String::from),
        };
        let lot = lot.clone();
        Way { lot, to }
    }
}

impl Choice {
    pub(crate) fn count(&self) -> u64 {
        self.parts.iter().map(|(_, part)| part.len()).sum()
    }
}

pub(crate) async fn choose(
    session: &mut Session,
    lots: &[Lot],
    (filter, limit): (&Filter, Option<u64>),
    goal: Goal<'_>,
    progress: &Progress,
) -> Outcome<Choice> {
    let (mut choice, mut unseen, mut lost) = (Choice::default(), filter.id.clone(), 0);
    for lot in lots {
        let mut ids = BTreeMap::<Way, Vec<Id>>::new();
        let left = limit.map(|limit| limit - choice.groups.total);
        let selected = select(session, lot, left, progress, |message| {
            unseen.retain(|id| *id != message.id);
            let matches = filter.matches(message);
            if matches {
                choice.groups.add(lot, message);
                match goal.way(lot, message) {
                    Some(way) => ids.entry(way).or_default().push(message.id),
                    None => lost += 1,
                }
            }
            matches
        });
        selected.await?;
        if ids.is_empty() {
            ids.insert(goal.way_for_none(lot), Vec::new());
        }
        let parts = ids
            .into_iter()
            .map(|(way, ids)| (way, Selection::from_iter(ids)));
        choice.parts.extend(parts);
    }
    if lost > 0 {
        return Err(without_a_queue(lost));
    }
    match unseen.first() {
        Some(id) if limit != Some(choice.count()) => {
            Err(Code::NotFound.because(missing(lots, *id) + "; nothing was changed"))
        }
        _ => Ok(choice),
    }
}

/// Shows `wanted` each message, until it has taken `limit`. It fails if it is stopped.
pub(crate) async fn select(
    session: &mut Session,
    lot: &Lot,
    limit: Option<u64>,
    Progress { bar, stop }: &Progress,
    mut wanted: impl FnMut(&Parked) -> bool,
) -> Outcome {
    let open = session.open(lot).await?;
    if limit == Some(0) {
        return Ok(());
    }
    bar.inc_length(open.depth().await?);
    let wanted = |message: &Parked| {
        bar.inc(1);
        wanted(message)
    };
    (open.select_until(limit, wanted, || stop.is_cancelled())).await?;
    match stop.is_cancelled() {
        true => Err(Code::Unfinished.because("interrupted")),
        false => Ok(()),
    }
}

pub(crate) fn without_a_queue(count: u64) -> Exit {
    Code::Usage.because(format!(
        "no header says which other queue {} died in. Name one with --to QUEUE, or leave those out with a \
         filter such as --died-in QUEUE. Nothing was sent",
        words::messages(count)
    ))
}

/// The queues that get messages, with their counts if there are several.
pub(crate) fn destinations<'a>(parts: impl IntoIterator<Item = (&'a Way, u64)>) -> String {
    let mut counts = BTreeMap::<&str, u64>::new();
    for (way, count) in parts.into_iter().filter(|(_, count)| *count > 0) {
        *counts
            .entry(way.to.as_deref().unwrap_or_default())
            .or_default() += count;
    }
    let describe = |(queue, count): (&&str, &u64)| match counts.len() {
        1 => queue.to_string(),
        _ => format!("{queue} ({})", words::number(*count)),
    };
    Vec::from_iter(counts.iter().map(describe)).join(", ")
}
