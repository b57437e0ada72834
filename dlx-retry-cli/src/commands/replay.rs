//! `dlx replay`

use std::path::{Path, PathBuf};
use std::time::Duration;

use dlx_retry::ParkingLot;
use dlx_retry::parking_lot::{Ending, Run};
use dlx_retry_syntax::parse_duration;

use super::change::{Change, Task, Verb};
use crate::audit::{self, Limits, Waiting};
use crate::broker::Broker;
use crate::exit::{Code, Outcome};
use crate::export_file::{Export, Lines};
use crate::groups::Groups;
use crate::management::Management;
use crate::{terminal, values, words};

const REPLAY: Verb = Verb {
    plain: "replay",
    doing: "Replaying",
    done: "Replayed",
};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// At most this many a second, or as in 600/m [default: no limit]
    #[arg(long, value_parser = values::rate)]
    rate: Option<f64>,

    /// Send the messages in this export, each in place of the parked one with its id
    #[arg(long, value_name = "FILE", conflicts_with = "all")]
    from: Option<PathBuf>,

    /// What to do with the export's messages that are no longer parked [default: send, unless
    /// others still are]
    #[arg(long, value_name = "WHAT", requires = "from")]
    missing: Option<Missing>,

    /// Don't stop when messages are being parked again
    #[arg(long)]
    keep_going: bool,

    /// The queue has no TTL, expiry, or length limit that drops messages: go at full speed, even
    /// with no worker. If that is wrong, messages are lost [default: into a queue that isn't known
    /// to be safe, go only as fast as it is consumed]
    #[arg(long)]
    assume_safe: bool,

    /// How long to wait for a consumer to take a message, before stopping [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    patience: Option<Duration>,

    #[command(flatten)]
    change: Change,

    #[arg(skip = Waiting::Undecided)]
    waiting: Waiting,

    #[arg(skip)]
    limits: Limits,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Missing {
    /// They were purged
    Send,
    /// They have been replayed already
    Skip,
}

pub(crate) async fn run(mut args: Args, broker: &Broker, json: bool) -> Outcome {
    args.change.check(args.from.is_some())?;
    (args.waiting, args.limits) = what_is_known(&args, broker);
    broker
        .with_lot(&args.change.queue, async |lot| match &args.from {
            Some(path) => from_file(lot, &args, path, json).await,
            None => from_lot(lot, &args, json).await,
        })
        .await
}

/// What the operator, or else the management API, knows of the work queue.
fn what_is_known(args: &Args, broker: &Broker) -> (Waiting, Limits) {
    if args.assume_safe {
        return (Waiting::Safe, Limits::default());
    }
    let snapshot = Management::new(broker).and_then(|api| api.map(|it| it.snapshot()).transpose());
    match snapshot {
        Ok(Some(snapshot)) => {
            let work = &args.change.queue;
            return (
                audit::waiting(&snapshot, work),
                audit::limits(&snapshot, work),
            );
        }
        Ok(None) => {}
        // The URL may be set for other commands, and a replay can do without it.
        Err(exit) => {
            let note = format!("Going on without the queue's policies: {}.", exit.message);
            terminal::tell(words::safe(&note));
        }
    }
    (Waiting::Undecided, Limits::default())
}

async fn from_lot(lot: &mut ParkingLot, args: &Args, json: bool) -> Outcome {
    let change = &args.change;
    let (selection, groups) = change.select(lot).await?;
    if let Some(note) = groups.unreadable_note(&change.queue) {
        terminal::tell(note);
    }
    let count = selection.len();
    let Some(task) = change.propose(&REPLAY, count, &groups, &args.how(count), json)? else {
        return Ok(());
    };
    let replayed = lot.replay(selection, args.run(&task)).await;
    task.finish(replayed)
}

async fn from_file(lot: &mut ParkingLot, args: &Args, path: &Path, json: bool) -> Outcome {
    let change = &args.change;
    let mut export = Export::open(path)?;
    let mut groups = Groups::default();
    let mut missing = export.index(|message| {
        let wanted = change.filter.matches(message) && change.limit != Some(groups.total);
        if wanted {
            lot.check(message)?;
            groups.add(message);
        }
        Ok(wanted)
    })?;

    let mut parked = Lines::default();
    let bar = terminal::progress("Counting", lot.depth().await?);
    let selecting = super::change::select(lot, Some(missing.len()), |message| {
        bar.inc(1);
        let line = missing.take(message.id);
        line.map(|line| parked.insert(line)).is_some()
    });
    let selection = selecting.await?;
    drop(bar);

    if missing.len() > 0 {
        let gone = format!(
            "no longer parked: {} of {} in {}",
            words::number(missing.len()),
            words::messages(groups.total),
            path.display()
        );
        match args.missing {
            // That is how a file looks after half a replay.
            None if parked.len() > 0 => {
                return Err(Code::Usage.because(format!(
                    "{gone}. Add `--missing skip` if those were replayed, or `--missing send` if \
                     they were purged. Nothing was sent"
                )));
            }
            Some(Missing::Skip) => {
                terminal::tell(words::safe(&format!("Skipping what is {gone}.")));
                (missing, groups) = Default::default();
            }
            _ => terminal::tell(words::safe(&format!(
                "Including what is {gone}. Any that were replayed before will run twice."
            ))),
        }
    }

    let count = parked.len() + missing.len();
    let Some(task) = change.propose(&REPLAY, count, &groups, &args.how(count), json)? else {
        return Ok(());
    };
    let mut result = lot
        .replay_edited(selection, args.run(&task), |original| {
            let line = parked.take(original.id);
            line.map(|line| export.read(line)).transpose()
        })
        .await;
    if let Ok(replaced) = result
        && replaced.ending == Ending::Finished
        && missing.len() > 0
    {
        let lines = missing.in_file_order().into_iter();
        let messages = lines.map(|line| export.read(line));
        let restored = lot.restore(messages, args.run(&task)).await;
        result = restored.map(|mut report| {
            report.left += replaced.left;
            report.too_large += replaced.too_large;
            report.newly_parked += replaced.newly_parked;
            report
        });
    }
    task.finish(result)
}

impl Args {
    fn run<'a>(&self, task: &'a Task<'_>) -> Run<'a> {
        let mut run = task.run();
        if let Some(rate) = self.rate {
            run = run.rate(rate);
        }
        if self.keep_going {
            run = run.keep_going();
        }
        if let Some(patience) = self.patience {
            run = run.patience(patience);
        }
        if let Some(ttl) = self.limits.ttl {
            run = run.assume_ttl(ttl);
        }
        if let Some(bytes) = self.limits.bytes {
            run = run.assume_max_length_bytes(bytes);
        }
        match self.waiting {
            Waiting::Safe => run.assume_safe(),
            Waiting::Unsafe => run.assume_unsafe(),
            Waiting::Undecided => run,
        }
    }

    fn how(&self, count: u64) -> String {
        let pace = self.rate.map_or("as fast as is safe".into(), |rate| {
            let span = words::span((count as f64 / rate) as u64);
            let rate = (rate * 1000.0).round() / 1000.0;
            format!("at {rate} a second (about {span})")
        });
        format!(" to {} {pace}", self.change.queue)
    }
}
