//! `dlx purge`

use std::path::PathBuf;

use super::change::{Change, Verb};
use crate::broker::Broker;
use crate::exit::Outcome;
use crate::export_file::Archive;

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
    change.check(false)?;
    save.as_deref().map(Archive::check_is_new).transpose()?;
    let how = match &save {
        Some(path) => format!(
            " from {}.parked, saved first to {}",
            change.queue,
            path.display()
        ),
        None => format!(" from {}.parked, for good", change.queue),
    };
    broker
        .with_lot(&change.queue, async |lot| {
            // By id even for --all, so that only what was counted can be deleted.
            let (selection, groups) = change.select(lot).await?;
            let Some(task) = change.propose(&DELETE, selection.len(), &groups, &how, json)? else {
                return Ok(());
            };
            let mut archive = save.as_deref().map(Archive::create).transpose()?;
            let purged = lot.purge(selection, task.run(), |batch| match &mut archive {
                Some(archive) => archive.append(batch),
                None => Ok(()),
            });
            let purged = purged.await;
            task.finish(purged)
        })
        .await
}
