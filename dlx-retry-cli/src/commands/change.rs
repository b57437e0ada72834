//! What `replay` and `purge` share: choose, ask, run and report.

use std::time::{Duration, SystemTime};

use dlx_retry::ParkingLot;
use dlx_retry::parking_lot::{Report, Run};
use dlx_retry_syntax::parse_duration;
use indicatif::ProgressBar;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::exit::{Code, Exit, Outcome};
use crate::work::choice::{self, Choice, Goal, Way};
use crate::work::ending::{self, Ended};
use crate::work::filter::Filter;
use crate::work::groups::Groups;
use crate::work::lot::{Lot, Lots};
use crate::work::session::Session;
use crate::{group_table, terminal, words};

#[derive(clap::Args)]
pub(super) struct Change {
    #[command(flatten)]
    pub(super) lots: Lots,

    /// Every parked message
    #[arg(long, conflicts_with_all = Filter::NAMES)]
    pub(super) all: bool,

    /// At most this many in all, from the front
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

/// A change that has been agreed to.
pub(super) struct Task<'a> {
    change: &'a Change,
    verb: &'static Verb,
    json: bool,
    has_several_parts: bool,
    stop: CancellationToken,
    /// The first failure, which gives the exit code. The other parts are still tried.
    outcome: Outcome,
}

/// The work on one part of it.
pub(super) struct Step {
    hold: Option<Duration>,
    stop: CancellationToken,
    bar: ProgressBar,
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

    pub(super) async fn choose(
        &self,
        session: &mut Session,
        lots: &[Lot],
        goal: Goal<'_>,
    ) -> Outcome<Choice> {
        terminal::scanning("Counting", async |progress| {
            choice::choose(session, lots, (&self.filter, self.limit), goal, progress).await
        })
        .await
    }

    /// Shows what was chosen and asks. Gives `None` if there is nothing more to do.
    pub(super) fn propose(
        &self,
        verb: &'static Verb,
        parts: &[(&Way, u64)],
        groups: &Groups,
        how: &str,
        json: bool,
    ) -> Outcome<Option<Task<'_>>> {
        let count = parts.iter().map(|(_, count)| count).sum();
        let what = words::safe(&format!("{} {}{how}", verb.plain, words::messages(count)));
        let table = || group_table::text(groups, false, SystemTime::now()) + "\n\n";
        let table = (groups.total > 0).then(table).unwrap_or_default();
        if self.dry_run || count == 0 {
            let print_json = |(way, count): &(&Way, u64)| {
                terminal::print_json(&self.result(way, *count, &Ended::default()))
            };
            let printed = if json {
                parts.iter().try_for_each(print_json)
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
            json,
            has_several_parts: parts.len() > 1,
            stop: terminal::catch_interrupt()?,
            outcome: Ok(()),
        }))
    }

    fn result(&self, way: &Way, selected: u64, ended: &Ended) -> serde_json::Value {
        let report = &ended.report;
        let mut result = json!({
            "queue": way.lot.name(), "dry_run": self.dry_run, "selected": selected,
            "done": report.done, "left": report.left, "too_large": report.too_large,
            "newly_parked": report.newly_parked, "paced": report.paced, "ending": ended.word,
        });
        if way.lot.is_foreign() {
            result["to"] = json!(way.to);
        }
        result
    }
}

impl Task<'_> {
    /// Has `act` deal with one part, and reports on it.
    pub(super) async fn take(
        &mut self,
        session: &mut Session,
        way: &Way,
        count: u64,
        act: impl AsyncFnOnce(&mut ParkingLot, &Step) -> Result<Report, dlx_retry::Error>,
    ) {
        let step = Step {
            hold: self.change.hold,
            stop: self.stop.clone(),
            bar: terminal::progress(self.verb.doing, count),
        };
        let ended = if count == 0 {
            Ended::default()
        } else if self.stop.is_cancelled() {
            Ended::before_it_began()
        } else {
            let result = async { Ok(act(session.open(&way.lot).await?, &step).await?) };
            Ended::of(result.await, way, count, step.bar.position())
        };
        let took = words::span(step.bar.elapsed().as_secs());
        drop(step);
        let printed = self.report(way, count, &ended, &took);
        let outcome = match ended.exit {
            Some(mut exit) if self.has_several_parts => {
                exit.message = format!("{}: {}", ending::name_of(way), exit.message);
                if exit.code == Code::Usage {
                    // That code promises that nothing was changed.
                    exit.code = Code::Failed;
                }
                Err(exit)
            }
            exit => exit.map_or(printed, Err),
        };
        self.note(outcome);
    }

    pub(super) fn finish(self) -> Outcome {
        self.outcome
    }

    fn note(&mut self, outcome: Outcome) {
        let Err(exit) = outcome else { return };
        match &self.outcome {
            Ok(())
            | Err(Exit {
                code: Code::PipeClosed,
                ..
            }) => self.outcome = Err(exit),
            Err(_) if self.stop.is_cancelled() && exit.code == Code::Unfinished => {}
            Err(_) => drop(exit.report()),
        }
    }

    fn report(&self, way: &Way, count: u64, ended: &Ended, took: &str) -> Outcome {
        let report = &ended.report;
        let printed = if self.json {
            terminal::print_json(&self.change.result(way, count, ended))
        } else if count == 0 {
            Ok(())
        } else {
            let name = self.has_several_parts.then(|| ending::name_of(way) + ": ");
            let (name, done) = (name.unwrap_or_default(), self.verb.done);
            let part = ending::part_of(report.done, count);
            terminal::print(words::safe(&format!("{name}{done} {part} in {took}.")))
        };
        if ended.exit.is_none() && report.newly_parked > 0 {
            let parked = words::number(report.newly_parked);
            terminal::tell(format!("Newly parked meanwhile: {parked}."));
        }
        printed
    }
}

impl Step {
    pub(super) fn run(&self) -> Run<'_> {
        let (before, mut last) = (self.bar.position(), Report::default());
        let observe = move |report: &Report| {
            self.bar.set_position(before + report.done);
            let is_news = |note: &&str| !ending::notes(&last).any(|it| it == *note);
            for note in ending::notes(report).filter(is_news) {
                self.bar.suspend(|| terminal::tell(note));
            }
            last = *report;
        };
        let run = Run::default()
            .progress(observe)
            .until(self.stop.cancelled());
        match self.hold {
            Some(hold) => run.hold(hold),
            None => run,
        }
    }
}
