//! `dlx list`

use std::io::{self, IsTerminal};
use std::ops::ControlFlow;
use std::time::SystemTime;

use console::{style, truncate_str};
use dlx_retry::parking_lot::Parked;
use indicatif::ProgressDrawTarget;

use crate::broker::Broker;
use crate::exit::Outcome;
use crate::work::filter::Filter;
use crate::work::groups::Groups;
use crate::work::lot::{Lot, Lots, describe};
use crate::work::reading::{self, Coverage, Extent, HIDDEN};
use crate::{group_table, terminal, words};

/// The most of an error that one line of `--each` shows.
const ERROR_WIDTH: usize = 160;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    lots: Lots,

    /// Read every message, even of more than 50,000; a filter implies it
    #[arg(long)]
    all: bool,

    /// Read only this many of each queue, from the front
    #[arg(long, value_name = "N", conflicts_with_all = ["all", "bodies"])]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    sample: Option<u64>,

    /// One line for each message, not for each group; implies --all
    #[arg(long)]
    each: bool,

    /// Export whole messages, for `dlx replay --from`; implies --json and --all
    #[arg(long)]
    bodies: bool,

    #[command(flatten)]
    filter: Filter,
}

pub(crate) async fn run(args: Args, broker: &Broker, json: bool) -> Outcome {
    let (lots, json) = (args.lots.resolve(broker)?, json || args.bodies);
    let extent = match args.sample {
        Some(count) => Extent::First(count),
        None if args.all || args.bodies || args.each || !args.filter.is_empty() => Extent::All,
        None => Extent::AllIfQuick,
    };
    let (mut groups, mut printed, mut each) = (Groups::default(), Ok(()), Each::new(&lots));
    let visit = |lot: &Lot, message: Parked| {
        if args.filter.matches(&message) {
            groups.add(lot, &message);
            if args.bodies {
                printed = terminal::print(message.to_json());
            } else if json {
                printed = terminal::print(message.to_json_without_body());
            } else if args.each {
                printed = terminal::print(each.line(&message));
            }
        }
        match printed {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        }
    };
    let read = broker.with_session(async |session| {
        terminal::scanning("Reading", async |progress| {
            if (json || args.each) && io::stdout().is_terminal() {
                progress.bar.set_draw_target(ProgressDrawTarget::hidden());
            }
            reading::read(session, &lots, extent, progress, visit).await
        })
        .await
    });
    let coverage = read.await?;
    printed?;
    if coverage.may_hide_messages {
        terminal::tell(HIDDEN);
    }
    let summary = summary(&args, &lots, coverage, groups.total);
    if json || args.each {
        if coverage.is_a_sample() || !json {
            terminal::tell(summary);
        }
        return Ok(());
    }
    terminal::print(summary)?;
    if groups.total > 0 {
        let table = group_table::text(&groups, coverage.is_a_sample(), SystemTime::now());
        terminal::print(format!("\n{table}"))?;
    }
    match groups.unreadable_note() {
        Some(note) => terminal::print(format!("\n{note}")),
        None => Ok(()),
    }
}

fn summary(args: &Args, lots: &[Lot], coverage: Coverage, matched: u64) -> String {
    let verb = if lots.len() == 1 { "holds" } else { "hold" };
    let (queues, messages) = (describe(lots), words::messages(coverage.parked));
    let mut text = format!("{queues} {verb} {messages}.");
    if coverage.is_a_sample() {
        let read = words::number(coverage.read);
        text += &match lots.len() {
            1 => format!(" This is a sample of the first {read}; --all reads them all."),
            _ => format!(" This is a sample of {read}, from the fronts; --all reads them all."),
        };
    }
    if !args.filter.is_empty() {
        text += &format!(" The filters match {}.", words::number(matched));
    }
    words::safe(&text)
}

/// Lines that are printed as they come, so their widths are fixed beforehand.
struct Each {
    /// Zero if every message is of the one queue that was named.
    queue_width: usize,
    has_heading: bool,
}

impl Each {
    fn new(lots: &[Lot]) -> Self {
        let widths = lots.iter().map(|lot| lot.name().chars().count().max(5) + 2);
        let is_plain = matches!(lots, [Lot::Ours(_)]);
        Self {
            queue_width: widths.max().filter(|_| !is_plain).unwrap_or(0),
            has_heading: false,
        }
    }

    fn line(&mut self, message: &Parked) -> String {
        let width = self.queue_width;
        let columns = |[id, age, reason, queue, key, error]: [&str; 6]| {
            let queue = if width == 0 {
                String::new()
            } else {
                format!("{queue}  ")
            };
            words::safe(&format!(
                "{id:16}  {age:>4}  {reason:14}  {queue:width$}{key:20}  {error}"
            ))
        };
        let age = (message.parked_at).map_or("?".into(), |at| words::age(at, SystemTime::now()));
        let line = columns([
            &message.id.to_string(),
            &age,
            message.reason.as_str(),
            &message.queue,
            &message.routing_key,
            &truncate_str(&words::safe(&message.error), ERROR_WIDTH, "…"),
        ]);
        if std::mem::replace(&mut self.has_heading, true) {
            return line;
        }
        let heading = columns(["ID", "AGE", "REASON", "QUEUE", "ROUTING KEY", "ERROR"]);
        format!("{}\n{line}", style(heading).bold())
    }
}
