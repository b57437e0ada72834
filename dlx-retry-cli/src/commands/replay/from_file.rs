//! `dlx replay --from`

use std::collections::BTreeMap;
use std::path::Path;

use dlx_retry::ParkingLot;
use dlx_retry::parking_lot::{Ending, Parked, Report, Run};

use super::Args;
use crate::exit::{Code, Outcome};
use crate::work::choice::{self, Way};
use crate::work::export_file::{Export, Lines};
use crate::work::groups::Groups;
use crate::work::lot::Lot;
use crate::work::session::Session;
use crate::{terminal, words};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Missing {
    /// They were purged
    Send,
    /// They have been replayed already
    Skip,
}

/// The lines that go one way.
#[derive(Default)]
struct Part {
    parked: Lines,
    missing: Lines,
}

type Parts = BTreeMap<Way, Part>;

pub(super) async fn run(
    session: &mut Session,
    lots: &[Lot],
    args: &Args,
    path: &Path,
    json: bool,
) -> Outcome {
    if lots.len() > 1 && lots.iter().any(Lot::is_foreign) {
        let message = "a line doesn't say which --dlq it is from, so name only one with --from";
        return Err(Code::Usage.because(message));
    }
    let mut export = Export::open(path)?;
    let (mut parts, mut groups) = index(&mut export, session.open(&lots[0]).await?, lots, args)?;
    find_parked(session, lots, &mut parts).await?;

    let missing: u64 = parts.values().map(|part| part.missing.len()).sum();
    if missing > 0 {
        let (count, all) = (words::number(missing), words::messages(groups.total));
        let gone = format!("no longer parked: {count} of {all} in {}", path.display());
        match args.missing {
            // That is how a file looks after half a replay.
            None if missing < groups.total => {
                return Err(Code::Usage.because(format!(
                    "{gone}. Add `--missing skip` if those were replayed, or `--missing send` if \
                     they were purged. Nothing was sent"
                )));
            }
            Some(Missing::Skip) => {
                terminal::tell(words::safe(&format!("Skipping what is {gone}.")));
                (parts.values_mut()).for_each(|part| part.missing = Lines::default());
                groups = Groups::default();
            }
            _ => terminal::tell(words::safe(&format!(
                "Including what is {gone}. Any that were replayed before will run twice."
            ))),
        }
    }

    let counts = Vec::from_iter(parts.iter().map(|(way, part)| (way, part.len())));
    let Some(mut task) = args.propose(&counts, &groups, json)? else {
        return Ok(());
    };
    for (way, part) in parts {
        task.take(session, &way, part.len(), async |lot, step| {
            let run = || args.pacing.apply(&way, step.run());
            part.send(lot, &mut export, run).await
        })
        .await;
    }
    task.finish()
}

/// Checks every line, and takes those that are wanted as missing. `first` is the first lot.
fn index(
    export: &mut Export,
    first: &ParkingLot,
    lots: &[Lot],
    args: &Args,
) -> Outcome<(Parts, Groups)> {
    let (mut parts, mut groups, mut lost) = (Parts::new(), Groups::default(), 0);
    export.index(|message, line| {
        if !args.change.filter.matches(message) || args.change.limit == Some(groups.total) {
            return Ok(());
        }
        let own = (lots.iter()).find(|lot| lot.is_foreign() || lot.name() == message.queue);
        // One lot can check the sizes for all, and refuses a line of any other queue.
        let mut checked = message.clone();
        checked.queue = own.map_or(checked.queue, |_| lots[0].name().into());
        first.check(&checked)?;
        let lot = own.unwrap_or(&lots[0]);
        groups.add(lot, message);
        match args.goal().way(lot, message) {
            Some(way) => parts.entry(way).or_default().missing.insert(line),
            None => lost += 1,
        }
        Ok(())
    })?;
    if lost > 0 {
        return Err(choice::without_a_queue(lost));
    }
    if parts.is_empty() {
        parts.insert(args.goal().way_for_none(&lots[0]), Part::default());
    }
    Ok((parts, groups))
}

async fn find_parked(session: &mut Session, lots: &[Lot], parts: &mut Parts) -> Outcome {
    terminal::scanning("Counting", async |progress| {
        for lot in lots {
            let own = parts.iter_mut().filter(|(way, _)| way.lot == *lot);
            let mut own = Vec::from_iter(own.map(|(_, part)| part));
            let limit = own.iter().map(|part| part.len()).sum();
            let take = |message: &Parked| {
                own.iter_mut().any(|part| {
                    let line = part.missing.take(message.id);
                    line.map(|line| part.parked.insert(line)).is_some()
                })
            };
            choice::select(session, lot, Some(limit), progress, take).await?;
        }
        Ok(())
    })
    .await
}

impl Part {
    fn len(&self) -> u64 {
        self.parked.len() + self.missing.len()
    }

    async fn send<'a>(
        mut self,
        lot: &mut ParkingLot,
        export: &mut Export,
        run: impl Fn() -> Run<'a>,
    ) -> Result<Report, dlx_retry::Error> {
        let replaced = lot.replay_edited(self.parked.ids().collect(), run(), |original| {
            let line = self.parked.take(original.id);
            line.map(|line| export.read(line)).transpose()
        });
        let replaced = replaced.await?;
        if replaced.ending != Ending::Finished || self.missing.len() == 0 {
            return Ok(replaced);
        }
        let lines = self.missing.in_file_order().into_iter();
        let mut report = (lot.restore(lines.map(|line| export.read(line)), run())).await?;
        report.left += replaced.left;
        report.too_large += replaced.too_large;
        report.newly_parked += replaced.newly_parked;
        Ok(report)
    }
}
