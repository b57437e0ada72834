//! What a replay or a purge is doing and how it ended, in words.

use dlx_retry::parking_lot::{Ending, Report};

use super::choice::Way;
use crate::exit::{Code, Exit, Outcome};
use crate::words;

const INTERRUPTED: &str = "interrupted; the rest are untouched";

pub(crate) struct Ended {
    pub(crate) report: Report,
    /// For scripts.
    pub(crate) word: &'static str,
    /// Set unless it took every message.
    pub(crate) exit: Option<Exit>,
}

impl Default for Ended {
    fn default() -> Self {
        Self {
            report: Report::default(),
            word: "finished",
            exit: None,
        }
    }
}

impl Ended {
    /// `done` is the last count that it reported, which an error doesn't carry.
    pub(crate) fn of(result: Outcome<Report>, way: &Way, count: u64, done: u64) -> Self {
        let mut report = result.as_ref().copied().unwrap_or_default();
        report.done = done;
        let (word, exit) = match result.map(|_| why_unfinished(&report, way, count)) {
            Ok(Some((word, why))) => (word, Some(Code::Unfinished.because(why))),
            Ok(None) => ("finished", None),
            Err(exit) => ("failed", Some(exit)),
        };
        Self { report, word, exit }
    }

    pub(crate) fn before_it_began() -> Self {
        Self {
            word: "interrupted",
            exit: Some(Code::Unfinished.because(INTERRUPTED)),
            ..Self::default()
        }
    }
}

fn why_unfinished(report: &Report, way: &Way, count: u64) -> Option<(&'static str, String)> {
    let gone = count.saturating_sub(report.done + report.left);
    let (left, to) = (
        words::messages(report.left),
        way.to.as_deref().unwrap_or_default(),
    );
    Some(match report.ending {
        Ending::Finished if report.too_large > 0 => (
            "finished",
            format!(
                "left {left} unsent, {} of them over the broker's max_message_size; raise that, or \
                 shorten them in an export for `dlx replay --from`",
                words::number(report.too_large)
            ),
        ),
        Ending::Finished if report.left > 0 => (
            "finished",
            format!(
                "left {left} parked that cannot be sent unchanged; see `dlx list {}`, and mend an \
                 export for `dlx replay --from`",
                way.lot.argument()
            ),
        ),
        Ending::Finished if gone > 0 => (
            "finished",
            format!(
                "{} left the parking lot by other means",
                words::messages(gone)
            ),
        ),
        Ending::Finished => return None,
        Ending::ParkedAgain => (
            "parked_again",
            format!(
                "{} were parked meanwhile, so the replayed ones are probably failing again, or \
                 expiring, or a policy is pushing them out. The rest are still parked; \
                 --keep-going replays them regardless",
                words::messages(report.newly_parked)
            ),
        ),
        Ending::Stalled => (
            "stalled",
            format!(
                "no consumer of {to} has room for a message, so the rest were not sent. See to \
                 the workers and replay again, with a longer --patience if their jobs are slow"
            ),
        ),
        Ending::InDoubt => (
            "in_doubt",
            format!(
                "no consumer was seen to take a copy from {to}, which may have dropped it. It \
                 counts as not replayed, though it may have been handled, and the rest were \
                 not sent. Give the account read permission on the queue. If it has a single \
                 active consumer, use a --rate that the consumer keeps up with, or lift the \
                 queue's limits. With none, --management or --assume-safe gives full speed"
            ),
        ),
        _ => ("interrupted", INTERRUPTED.into()),
    })
}

/// What an operator should know of a run that is under way.
pub(crate) fn notes(report: &Report) -> impl Iterator<Item = &'static str> + use<> {
    let notes = [
        (
            report.paced,
            "The queue may drop what waits in it, so this goes only as fast as it is consumed.",
        ),
        (
            report.waiting,
            "Waiting for a consumer to have room for the next message.",
        ),
        (
            report.blocked,
            "The broker has a memory or disk alarm; waiting for it to end.",
        ),
    ];
    (notes.into_iter()).filter_map(|(applies, note)| applies.then_some(note))
}

/// As in `7 of 20 messages`.
pub(crate) fn part_of(done: u64, count: u64) -> String {
    match done == count {
        true => words::messages(count),
        false => format!("{} of {}", words::number(done), words::messages(count)),
    }
}

pub(crate) fn name_of(way: &Way) -> String {
    match &way.to {
        Some(to) if way.lot.is_foreign() => format!("{} to {to}", way.lot.name()),
        _ => way.lot.name().into(),
    }
}
