//! Frees parked messages from the deadlines that a `message-ttl` policy gave them.

use std::time::{Duration, Instant};

use crate::audit::{Finding, Level};
use crate::broker::Broker;
use crate::exit::Code;
use crate::work::lot::Lot;

/// How long it waits for another reader, such as a second `--fix`.
const PATIENCE: Duration = Duration::from_secs(30);

/// Gives a finding of this `level` if some messages keep their deadline.
pub(super) async fn run(broker: &Broker, queue: &str, level: Level) -> Option<Finding> {
    let (began, lot) = (Instant::now(), Lot::Ours(queue.into()));
    let exit = loop {
        let renewed = broker.with_session(async |it| Ok(it.open(&lot).await?.renew().await?));
        // It is busy only after a wait of its own.
        match renewed.await.err()? {
            exit if exit.code == Code::Busy && began.elapsed() < PATIENCE => {}
            exit => break exit,
        }
    };
    Some(Finding {
        level,
        subject: format!("{queue}.parked"),
        problem: format!(
            "whatever was parked under a message-ttl still expires, since it could not be renewed: {}",
            exit.message
        ),
        remedy: "mend that, and run --fix again soon; or replay or export those messages".into(),
    })
}
