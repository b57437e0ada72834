//! `dlx purge`

use std::path::PathBuf;

use super::change::{Change, Verb};
use crate::broker::Broker;
use crate::exit::Outcome;
use crate::work::choice::Goal;
use crate::work::export_file::Archive;
use crate::work::lot::describe;

const DELETE: Verb = Verb {
    plain: "delete",
    doing: "Deleting",
    done: "Deleted",
};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Write each message to this new file before deleting it, for `dlx replay --from`
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,

    #[command(flatten)]
    change: Change,
}

pub(crate) async fn run(Args { save, change }: Args, broker: &Broker, json: bool) -> Outcome {
    let lots = change.lots.resolve(broker)?;
    change.check(false)?;
    save.as_deref().map(Archive::check_is_new).transpose()?;
    let how = match &save {
        Some(path) => format!(
            " from {}, saved first to {}",
            describe(&lots),
            path.display()
        ),
        None => format!(" from {}, for good", describe(&lots)),
    };
    broker
        .with_session(async |session| {
            // By id even for --all, so that only what was counted can be deleted.
            let choice = change.choose(session, &lots, Goal::Purge).await?;
            let counts = Vec::from_iter(choice.parts.iter().map(|(way, it)| (way, it.len())));
            let Some(mut task) = change.propose(&DELETE, &counts, &choice.groups, &how, json)?
            else {
                return Ok(());
            };
            let mut archive = save.as_deref().map(Archive::create).transpose()?;
            for (way, selection) in choice.parts {
                let count = selection.len();
                task.take(session, &way, count, async |lot, step| {
                    let save = |batch: &[_]| archive.as_mut().map_or(Ok(()), |it| it.append(batch));
                    lot.purge(selection, step.run(), save).await
                })
                .await;
            }
            task.finish()
        })
        .await
}
