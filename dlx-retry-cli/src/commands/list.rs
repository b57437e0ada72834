//! `dlx list`

use std::io::{self, IsTerminal};
use std::ops::ControlFlow;
use std::time::SystemTime;

use dlx_retry::ParkingLot;
use indicatif::ProgressBar;
use tokio_util::sync::CancellationToken;

use crate::broker::Broker;
use crate::exit::Outcome;
use crate::filter::Filter;
use crate::groups::Groups;
use crate::{terminal, words};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The work queue
    queue: String,

    /// Read every message, not a sample
    #[arg(long)]
    all: bool,

    /// How many messages to read, from the front
    #[arg(long, value_name = "N", default_value_t = 1000, conflicts_with_all = ["all", "bodies"])]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    sample: u64,

    /// Export whole messages, for `dlx replay --from`; implies --json and --all
    #[arg(long)]
    bodies: bool,

    #[command(flatten)]
    filter: Filter,
}

pub(super) const HIDDEN: &str = "More may be parked: a `delayed-retry-type` policy hides a message for a \
    while after it is requeued, as it is by a look that cannot copy it. `dlx check` names any such policy.";

pub(crate) async fn run(args: Args, broker: &Broker, json: bool) -> Outcome {
    let json = json || args.bodies;
    let (parked, read, groups) = broker
        .with_lot(&args.queue, async |lot| {
            let found = terminal::scanning(async |stop| read(lot, &args, json, stop).await).await?;
            if lot.may_hide_messages().await? {
                terminal::tell(HIDDEN);
            }
            Ok(found)
        })
        .await?;
    let coverage = coverage(&args, parked, read, groups.total);
    if json {
        if read < parked {
            terminal::tell(coverage);
        }
        return Ok(());
    }
    terminal::print(coverage)?;
    if groups.total > 0 {
        terminal::print(format!("\n{}", groups.table(SystemTime::now())))?;
    }
    match groups.unreadable_note(&args.queue) {
        Some(note) => terminal::print(format!("\n{note}")),
        None => Ok(()),
    }
}

/// Gives how many messages are parked, how many were read, and the groups of those that match.
async fn read(
    lot: &mut ParkingLot,
    args: &Args,
    json: bool,
    stop: &CancellationToken,
) -> Outcome<(u64, u64, Groups)> {
    let parked = lot.depth().await?;
    let limit = (!args.all && !args.bodies).then_some(args.sample);
    let bar = if json && io::stdout().is_terminal() {
        ProgressBar::hidden()
    } else {
        terminal::progress("Reading", parked.min(limit.unwrap_or(parked)))
    };
    let (mut groups, mut printed) = (Groups::default(), Ok(()));
    lot.scan(|message| {
        bar.inc(1);
        if args.filter.matches(&message) {
            groups.add(&message);
            if args.bodies {
                printed = terminal::print(message.to_json());
            } else if json {
                printed = terminal::print(message.to_json_without_body());
            }
        }
        if printed.is_err() || stop.is_cancelled() || Some(bar.position()) == limit {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    })
    .await?;
    printed.map(|()| (parked, bar.position(), groups))
}

fn coverage(args: &Args, parked: u64, read: u64, matched: u64) -> String {
    let mut text = format!("{}.parked holds {}.", args.queue, words::messages(parked));
    if read < parked {
        let read = words::number(read);
        text += &format!(" This is a sample of the first {read}; --all reads them all.");
    }
    if !args.filter.is_empty() {
        text += &format!(" The filters match {}.", words::number(matched));
    }
    words::safe(&text)
}
