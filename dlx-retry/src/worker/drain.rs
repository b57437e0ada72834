//! The end of a subscription that has been cancelled: its jobs finish, and the broker applies their acks.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::DropGuard;
use tokio_util::task::TaskTracker;

use super::settler::Settler;
use super::subscription::Subscription;
use crate::Error;
use crate::amqp::{Connection, short};
use crate::managed::Declarer;
use crate::pipeline::Line;

/// The broker reports no consumers for a quorum queue that takes longer than this to answer.
pub(super) const BROKERS_PATIENCE: Duration = Duration::from_millis(250);
/// How long a shutdown waits for a quorum queue to apply the last acks.
const ACKS_PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Drain {
    pub(super) subscription: Subscription,
    pub(super) settler: Settler,
    pub(super) jobs: TaskTracker,
    /// The signals of the subscription's jobs, and those of the whole worker.
    pub(super) line: Arc<Line>,
    pub(super) worker_line: Arc<Line>,
    /// The queue's count of consumers before the cancel, if the acks need waiting for.
    pub(super) consumers_before: Option<u32>,
    /// Tells the jobs that the channel is lost, if this ends before they do.
    pub(super) lost: DropGuard,
}

impl Drain {
    /// It fails if the connection is lost before the jobs have finished.
    pub(super) async fn run(self) -> Result<(), Error> {
        let (subscription, _lost) = (self.subscription, self.lost);
        let connection = &subscription.connection;
        let pass_on_shutdown = async {
            self.worker_line.shutdown.cancelled().await;
            self.line.shutdown.cancel();
            connection.lost().await
        };
        tokio::select! {
            biased;
            error = pass_on_shutdown => return Err(error),
            error = connection.lost() => return Err(error),
            () = self.jobs.wait() => {}
        }

        // The settler ends once it has written what the last job sent.
        drop(self.line);
        let give_up = &self.worker_line.give_up;
        subscription
            .within_grace(give_up, self.settler.finish())
            .await;
        if let Some(before) = self.consumers_before {
            let queue = subscription.deliveries.queue();
            let applied = timeout(
                ACKS_PATIENCE,
                acks_applied(connection, queue.as_str(), before),
            );
            subscription.within_grace(give_up, applied).await;
        }
        let closed = subscription.channel.close(200, short("done"));
        subscription.within_grace(give_up, closed).await;
        Ok(())
    }
}

/// A quorum queue counts a cancelled consumer until its last ack is applied. AMQP gives no other
/// sign, so if another worker subscribes meanwhile, this lasts until the caller's deadline.
async fn acks_applied(connection: &Arc<Connection>, queue: &str, consumers_before: u32) {
    while counts(connection, queue)
        .await
        .is_some_and(|now| now.consumer_count() >= consumers_before)
    {
        sleep(Duration::from_millis(20)).await;
    }
}

/// Asks until the queue itself answers. Gives `None` if we may not look.
pub(super) async fn counts(connection: &Arc<Connection>, queue: &str) -> Option<lapin::Queue> {
    let mut declarer = Declarer::new(connection.clone());
    loop {
        let asked = Instant::now();
        let found = declarer.find_queue(queue).await.ok()?;
        if found.consumer_count() > 0 || asked.elapsed() < BROKERS_PATIENCE {
            return Some(found);
        }
    }
}
