//! `dlx replay`

mod from_file;

use std::path::PathBuf;

use self::from_file::Missing;
use super::change::{Change, Task, Verb};
use crate::broker::Broker;
use crate::exit::{Code, Outcome};
use crate::work::choice::{Goal, Way, destinations};
use crate::work::groups::Groups;
use crate::work::lot::Lot;
use crate::work::pacing::Pacing;
use crate::work::session::Session;
use crate::{terminal, words};

const REPLAY: Verb = Verb {
    plain: "replay",
    doing: "Replaying",
    done: "Replayed",
};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// With --dlq: send to this queue [default: to the one that each message died in]
    #[arg(long, value_name = "QUEUE", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    to: Option<String>,

    /// Send the messages in this export, each in place of the parked one with its id
    #[arg(long, value_name = "FILE", conflicts_with = "all")]
    from: Option<PathBuf>,

    /// What to do with the export's messages that are no longer parked [default: send, unless
    /// others still are]
    #[arg(long, value_name = "WHAT", requires = "from")]
    missing: Option<Missing>,

    #[command(flatten)]
    pacing: Pacing,

    #[command(flatten)]
    change: Change,
}

pub(crate) async fn run(mut args: Args, broker: &Broker, json: bool) -> Outcome {
    let lots = args.change.lots.resolve(broker)?;
    args.change.check(args.from.is_some())?;
    if args.to.is_some() && !lots.iter().all(Lot::is_foreign) {
        let message = "--to is only for --dlq; a parking lot is replayed to its own work queue";
        return Err(Code::Usage.because(message));
    }
    if let Some(note) = args.pacing.read_policies(broker) {
        terminal::tell(words::safe(&note));
    }
    broker
        .with_session(async |session| match &args.from {
            Some(path) => from_file::run(session, &lots, &args, path, json).await,
            None => from_lots(session, &lots, &args, json).await,
        })
        .await
}

async fn from_lots(session: &mut Session, lots: &[Lot], args: &Args, json: bool) -> Outcome {
    let choice = args.change.choose(session, lots, args.goal()).await?;
    if let Some(note) = choice.groups.unreadable_note() {
        terminal::tell(note);
    }
    let counts = Vec::from_iter(choice.parts.iter().map(|(way, it)| (way, it.len())));
    let Some(mut task) = args.propose(&counts, &choice.groups, json)? else {
        return Ok(());
    };
    for (way, selection) in choice.parts {
        task.take(session, &way, selection.len(), async |lot, step| {
            (lot.replay(selection, args.pacing.apply(&way, step.run()))).await
        })
        .await;
    }
    task.finish()
}

impl Args {
    fn goal(&self) -> Goal<'_> {
        Goal::Replay(self.to.as_deref())
    }

    fn propose(
        &self,
        parts: &[(&Way, u64)],
        groups: &Groups,
        json: bool,
    ) -> Outcome<Option<Task<'_>>> {
        let pace = (self.pacing).describe(parts.iter().map(|(_, count)| count).sum());
        let how = format!(" to {} {pace}", destinations(parts.iter().copied()));
        self.change.propose(&REPLAY, parts, groups, &how, json)
    }
}
