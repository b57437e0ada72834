//! Notices a node that is cut off from its cluster, which keeps our connection alive and delivers
//! nothing.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::sleep;

use super::activity::Rounds;
use crate::model::{Error, ErrorKind};
use crate::transport::Connection;

/// How often the broker is asked whether it still knows of any consumer.
const INTERVAL: Duration = Duration::from_secs(4);
/// A quorum queue that is slow to answer is reported to have none, so one such report proves nothing.
const MISSES: u32 = 4;

/// Resolves if the node has lost our consumer. Each delivery sets `delivered`.
pub(crate) async fn forgotten(
    connection: &Connection,
    queue: &str,
    delivered: &AtomicBool,
    mut rounds: Rounds<'_>,
) -> Error {
    let (retired, mut misses) = (connection.retired(), 0);
    while misses < MISSES {
        if misses > 0 {
            sleep(INTERVAL).await;
        } else if retired.is_cancelled() {
            rounds.after(INTERVAL).await;
        } else {
            // If another consumer gives up on the node, an idle one looks at once too.
            retired.run_until_cancelled(rounds.after(INTERVAL)).await;
        }
        if delivered.swap(false, Ordering::Relaxed) {
            misses = 0;
            continue;
        }
        misses = match connection.find_queue(queue).await {
            Ok(found) if found.consumers > 0 => 0,
            // RabbitMQ 4.2.6 and 4.3.0 want configure permission even to look.
            Err(error) if error.kind() == ErrorKind::Permission => std::future::pending().await,
            Err(error) if error.refusal().is_none() && retired.is_cancelled() => MISSES,
            _ => misses + 1,
        };
    }
    connection.retire();
    let text = format!("{} no longer knows of our consumer", connection.peer().node);
    Error::new(ErrorKind::Unreachable, text)
}
