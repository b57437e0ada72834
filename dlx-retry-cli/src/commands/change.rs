//! What `replay` and `purge` share: choose, ask, run and report.

use std::time::{Duration, SystemTime};

use dlx_retry::ParkingLot;
use dlx_retry::parking_lot::{Ending, Parked, Report, Run, Selection};
use dlx_retry_syntax::parse_duration;
use indicatif::ProgressBar;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::exit::{Code, Exit, Outcome};
use crate::filter::Filter;
use crate::groups::Groups;
use crate::{terminal, words};

#[derive(clap::Args)]
pub(super) struct Change {
    /// The work queue
    pub(super) queue: String,

    /// Every parked message
    #[arg(long, conflicts_with_all = Filter::NAMES)]
    pub(super) all: bool,

    /// At most this many, from the front
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub(super) limit: Option<u64>,

    /// Show what it would take, and change nothing
    #[arg(long, short = 'n')]
    pub(super) dry_run: bool,

    /// Don't ask; required when there is no terminal
    #[arg(long, short)]
    yes: bool,

    /// The longest that messages are held unacked; keep it below the broker's consumer timeout
    /// [default: 4m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, hide_short_help = true)]
    hold: Option<Duration>,

    #[command(flatten)]
    pub(super) filter: Filter,
}

/// The forms of a command's verb.
pub(super) struct Verb {
    pub(super) plain: &'static str,
    pub(super) doing: &'static str,
    pub(super) done: &'static str,
}

impl Change {
    /// Refuses, before any work, what could not go ahead.
    pub(super) fn check(&self, chosen_otherwise: bool) -> Outcome {
        if !self.all && self.filter.is_empty() && !chosen_otherwise {
            let message = "say which messages: --all, or a filter such as --group or --id";
            return Err(Code::Usage.because(message));
        }
        if !self.yes && !self.dry_run && !terminal::can_ask() {
            let message = "there is no terminal to ask on; add --yes, or --dry-run to look first";
            return Err(Code::Usage.because(message));
        }
        Ok(())
    }

    pub(super) async fn select(&self, lot: &mut ParkingLot) -> Outcome<(Selection, Groups)> {
        let bar = terminal::progress("Counting", lot.depth().await?);
        let (mut groups, mut unseen) = (Groups::default(), self.filter.id.clone());
        let selecting = select(lot, self.limit, |message| {
            bar.inc(1);
            unseen.retain(|id| *id != message.id);
            let matches = self.filter.matches(message);
            if matches {
                groups.add(message);
            }
            matches
        });
        let selection = selecting.await?;
        match unseen.first() {
            Some(id) if self.limit != Some(selection.len()) => {
                Err(Code::NotFound.because(format!(
                    "no message in '{}.parked' has the id {id}; nothing was changed",
                    self.queue
                )))
            }
            _ => Ok((selection, groups)),
        }
    }

    /// Shows what was chosen and asks. Gives `None` if there is nothing more to do.
    pub(super) fn propose(
        &self,
        verb: &'static Verb,
        count: u64,
        groups: &Groups,
        how: &str,
        json: bool,
    ) -> Outcome<Option<Task<'_>>> {
        let what = words::safe(&format!("{} {}{how}", verb.plain, words::messages(count)));
        let table = (groups.total > 0).then(|| groups.table(SystemTime::now()) + "\n\n");
        let table = table.unwrap_or_default();
        if self.dry_run || count == 0 {
            let printed = if json {
                terminal::print_json(&self.result(count, &Report::default(), "finished"))
            } else if count == 0 {
                terminal::print(format!("There is nothing to {}.", verb.plain))
            } else {
                terminal::print(format!("{table}Would {what}."))
            };
            return printed.map(|()| None);
        }
        if !self.yes {
            let question = what[..1].to_uppercase() + &what[1..];
            let table = console::strip_ansi_codes(&table);
            terminal::confirm(&format!("{table}{question}?"))?;
        }
        Ok(Some(Task {
            change: self,
            verb,
            count,
            json,
            stop: terminal::catch_interrupt()?,
            bar: terminal::progress(verb.doing, count),
        }))
    }

    fn result(&self, selected: u64, report: &Report, ending: &str) -> serde_json::Value {
        json!({
            "queue": self.queue, "dry_run": self.dry_run, "selected": selected,
            "done": report.done, "left": report.left, "too_large": report.too_large,
            "newly_parked": report.newly_parked, "paced": report.paced, "ending": ending,
        })
    }
}

/// As [`ParkingLot::select`], and Ctrl-C stops it cleanly.
pub(super) async fn select(
    lot: &mut ParkingLot,
    limit: Option<u64>,
    wanted: impl FnMut(&Parked) -> bool,
) -> Outcome<Selection> {
    terminal::scanning(async |stop| {
        let selecting = lot.select_until(limit, wanted, || stop.is_cancelled());
        Ok(selecting.await?)
    })
    .await
}

/// A change that has been agreed to.
pub(super) struct Task<'a> {
    change: &'a Change,
    verb: &'static Verb,
    count: u64,
    json: bool,
    stop: CancellationToken,
    bar: ProgressBar,
}

impl Task<'_> {
    pub(super) fn run(&self) -> Run<'_> {
        let (before, mut last) = (self.bar.position(), Report::default());
        let observe = move |report: &Report| {
            self.bar.set_position(before + report.done);
            for note in news(&last, report) {
                self.bar.suspend(|| terminal::tell(note));
            }
            last = *report;
        };
        let run = Run::default()
            .progress(observe)
            .until(self.stop.cancelled());
        match self.change.hold {
            Some(hold) => run.hold(hold),
            None => run,
        }
    }

    pub(super) fn finish(self, result: Result<Report, dlx_retry::Error>) -> Outcome {
        let mut report = result.clone().unwrap_or_default();
        report.done = self.bar.position();
        let took = words::span(self.bar.elapsed().as_secs());
        self.bar.finish_and_clear();
        let (ending, exit) = match result {
            Ok(_) => self.ending(&report),
            Err(error) => ("failed", Some(Exit::from(error))),
        };
        let printed = if self.json {
            terminal::print_json(&self.change.result(self.count, &report, ending))
        } else {
            let part = if report.done == self.count {
                String::new()
            } else {
                format!("{} of ", words::number(report.done))
            };
            let (done, all) = (self.verb.done, words::messages(self.count));
            terminal::print(format!("{done} {part}{all} in {took}."))
        };
        if exit.is_none() && report.newly_parked > 0 {
            let parked = words::number(report.newly_parked);
            terminal::tell(format!("Newly parked meanwhile: {parked}."));
        }
        exit.map_or(printed, Err)
    }

    fn ending(&self, report: &Report) -> (&'static str, Option<Exit>) {
        let gone = self.count.saturating_sub(report.done + report.left);
        let (ending, why) = match report.ending {
            Ending::Finished if report.too_large > 0 => (
                "finished",
                format!(
                    "left {} unsent, {} of them over the broker's max_message_size; raise that, or \
                     shorten them in an export for `dlx replay --from`",
                    words::messages(report.left),
                    words::number(report.too_large)
                ),
            ),
            Ending::Finished if report.left > 0 => (
                "finished",
                format!(
                    "left {} parked that cannot be sent unchanged; see `dlx list {}`, and mend an \
                 export for `dlx replay --from`",
                    words::messages(report.left),
                    words::shell(&self.change.queue)
                ),
            ),
            Ending::Finished if gone > 0 => (
                "finished",
                format!(
                    "{} left the parking lot by other means",
                    words::messages(gone)
                ),
            ),
            Ending::Finished => return ("finished", None),
            Ending::ParkedAgain => (
                "parked_again",
                format!(
                    "{} were parked meanwhile, so the replayed ones are probably failing again, \
                     or expiring, or a policy is pushing them out. The rest are still parked; --keep-going replays them regardless",
                    words::messages(report.newly_parked)
                ),
            ),
            Ending::Stalled => (
                "stalled",
                format!(
                    "no consumer of {} has room for a message, so the rest were not sent. See to \
                     the workers and replay again, with a longer --patience if their jobs are slow",
                    self.change.queue
                ),
            ),
            Ending::InDoubt => (
                "in_doubt",
                format!(
                    "no consumer was seen to take a copy from {}, which may have dropped it. It \
                     counts as not replayed, though it may have been handled, and the rest were \
                     not sent. Give the account read permission on the queue. If it has a single \
                     active consumer, use a --rate that the consumer keeps up with, or lift the \
                     queue's limits. With none, --management or --assume-safe gives full speed",
                    self.change.queue
                ),
            ),
            _ => ("interrupted", "interrupted; the rest are untouched".into()),
        };
        (ending, Some(Code::Unfinished.because(why)))
    }
}

/// What an operator should hear of between one report and the next.
fn news(last: &Report, now: &Report) -> impl Iterator<Item = &'static str> {
    let notes = [
        (
            now.paced && !last.paced,
            "The queue may drop what waits in it, so this goes only as fast as it is consumed.",
        ),
        (
            now.waiting && !last.waiting,
            "Waiting for a consumer to have room for the next message.",
        ),
        (
            now.blocked && !last.blocked,
            "The broker has a memory or disk alarm; waiting for it to end.",
        ),
    ];
    notes
        .into_iter()
        .filter(|(new, _)| *new)
        .map(|(_, note)| note)
}
