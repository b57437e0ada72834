//! Keeps a message from the aside queue behind those that the work queue had when it fell due.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use tokio::time::sleep;

use crate::engine::Source;
use crate::model::Error;
use crate::service::driver::Driver;
use crate::transport::true_counts;

/// Between looks, and ample for a delivery that is on its way to reach the service.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
const COUNT_TRIES: u32 = 5;

/// How the work queue's deliveries are reaching the service.
#[derive(Default)]
pub(in crate::service) struct Intake {
    taken: AtomicU64,
    /// How often a user's loop has had to wait for the service, perhaps with deliveries in hand.
    loop_waits: AtomicU64,
    /// Each such wait has a clone while it lasts.
    loop_is_waiting: Arc<()>,
}

/// For one subscription to the aside queue, whose messages are known by their delivery tags.
pub(super) struct Backlog<'a> {
    driver: &'a Driver,
    intake: &'a Intake,
    last_tag: &'a AtomicU64,
    /// The messages up to this tag have nothing ahead of them any more.
    clear_up_to: u64,
    looks: VecDeque<Look>,
}

struct Look {
    /// The tag that the aside queue's last message had, or was going to get.
    last_tag: u64,
    /// Once this many have been taken, so has all that the work queue had.
    taken: u64,
}

impl Intake {
    pub(in crate::service) fn note_arrival(&self, source: Source) {
        (self.taken).fetch_add(u64::from(source == Source::WorkQueue), SeqCst);
    }

    /// Keep the result until the service is ready.
    pub(in crate::service) fn note_waiting_loop(&self) -> Arc<()> {
        let waiting = self.loop_is_waiting.clone();
        self.loop_waits.fetch_add(1, SeqCst);
        waiting
    }

    /// Waits for one interval. If the loop never had to wait in it, it has given us all that it had.
    async fn stays_open(&self) -> bool {
        let waits = self.loop_waits.load(SeqCst);
        let was_open = Arc::strong_count(&self.loop_is_waiting) == 1;
        sleep(LOOK_INTERVAL).await;
        was_open && self.loop_waits.load(SeqCst) == waits
    }
}

impl<'a> Backlog<'a> {
    /// The caller keeps `last_tag` at that of the latest delivery.
    pub(super) fn new(driver: &'a Driver, last_tag: &'a AtomicU64) -> Self {
        let ordering = driver.ordering.as_ref().expect("the consumer is ordered");
        Self {
            driver,
            intake: &ordering.intake,
            last_tag,
            clear_up_to: 0,
            looks: VecDeque::new(),
        }
    }

    /// Waits until the messages that are ahead of this one have joined their lines.
    pub(super) async fn wait_behind(&mut self, tag: u64) -> Result<(), Error> {
        while tag > self.clear_up_to {
            let names = &self.driver.queue.topology.names;
            let last_tag = self.last_tag.load(SeqCst) + self.ready_in(&names.aside).await?;
            let backlog = self.ready_in(&names.work).await?;
            // The count leaves out those that are on their way to us, or in the user's loop.
            let unseen = backlog + self.driver.settings.prefetch() as u64;
            let taken = self.intake.taken.load(SeqCst) + unseen;
            if self.looks.back().is_none_or(|it| it.last_tag < last_tag) {
                self.looks.push_back(Look { last_tag, taken });
            }
            let is_empty = self.intake.stays_open().await && backlog == 0;
            let taken = self.intake.taken.load(SeqCst);
            let is_past = |look: &&Look| is_empty || look.taken <= taken;
            while let Some(look) = self.looks.front().filter(is_past) {
                self.clear_up_to = look.last_tag;
                self.looks.pop_front();
            }
        }
        Ok(())
    }

    async fn ready_in(&self, queue: &str) -> Result<u64, Error> {
        let counts = true_counts(COUNT_TRIES, || self.driver.queue.counts(queue)).await?;
        Ok(counts.ready.into())
    }
}
