//! Keeps one queue subscribed and feeds its deliveries to the service, whatever befalls the
//! connection or the queue.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::standby::Standby;
use super::subscription::Subscription;
use crate::engine::Source;
use crate::model::{Error, ErrorKind, Refusal};
use crate::service::{DeadLetter, HealthSender, LogOnce, OurTurn, Status};
use crate::transport::{Connection, pause_after};

/// A subscription that ends sooner than this doesn't reset the pause between tries.
const STEADY: Duration = Duration::from_secs(2);
/// How long a subscription that is being made may hold up a shutdown.
const LAST_PATIENCE: Duration = Duration::from_secs(2);

/// A consumer with an aside queue has two, which share its service.
pub(super) struct Feed {
    pub(super) service: DeadLetter,
    /// `WorkQueue` or `AsideQueue`.
    pub(super) source: Source,
    pub(super) standby: Arc<Standby>,
    pub(super) health: HealthSender,
}

impl Feed {
    /// Runs until the service stops. It fails only at start-up, for what waiting cannot mend.
    pub(super) async fn run(&self) -> Result<(), Error> {
        let driver = self.service.driver();
        let log = match self.source {
            Source::WorkQueue => LogOnce::new(self.queue_name(), "the broker answers again"),
            _ => LogOnce::new(self.queue_name(), "the aside queue can be read again"),
        };
        let mut has_consumed = self.source == Source::AsideQueue;
        let (mut failures, mut is_in_trouble) = (0, false);
        // The broker deletes an auto-delete queue when its last consumer leaves. So a subscription
        // whose prefetch has to change ends only once there is another.
        let mut outgoing: Option<Subscription> = None;
        let result = loop {
            let subscribed = self.subscribe(outgoing.is_some(), &mut is_in_trouble);
            let error = match Box::pin(subscribed).await {
                None => break Ok(()),
                Some(Err(error)) if !has_consumed && !error.is_transient() => break Err(error),
                Some(Err(error)) => {
                    self.standby.has_started(self.source);
                    outgoing.take_if(|outgoing| !outgoing.channel.is_open());
                    if self.source == Source::AsideQueue && error.kind() == ErrorKind::NotFound {
                        driver.queue.request_repair();
                    }
                    driver.queue.control.renew_after(&error).await;
                    error
                }
                Some(Ok(mut subscription)) => {
                    has_consumed = true;
                    log.over();
                    self.show(Status::Consuming);
                    outgoing.take().into_iter().for_each(Subscription::end);
                    let began = Instant::now();
                    let Err(error) = Box::pin(subscription.feed(&self.standby)).await else {
                        match self.is_wanted() {
                            true => outgoing = Some(subscription),
                            false => subscription.end(),
                        }
                        continue;
                    };
                    is_in_trouble = subscription.channel.connection.is_open();
                    // The broker was there a moment ago, so even a flapping link waits under a second.
                    failures = if began.elapsed() > STEADY {
                        0
                    } else {
                        failures.min(3)
                    };
                    self.note_interruption(&error);
                    error
                }
            };
            log.report("not consuming, and will keep trying", &error);
            let pause = sleep(pause_after(failures));
            driver.stop.run_until_cancelled(pause).await;
            failures += 1;
        };
        self.standby.has_started(self.source);
        outgoing.into_iter().for_each(Subscription::end);
        result.map_err(|error| error.on_queue(driver.queue.name()))
    }

    pub(super) fn queue_name(&self) -> &str {
        let names = &self.service.driver().queue.topology.names;
        match self.source {
            Source::WorkQueue => &names.work,
            _ => &names.aside,
        }
    }

    fn is_wanted(&self) -> bool {
        self.source == Source::WorkQueue || self.standby.is_active()
    }

    /// Gives `None` if the service stops first.
    async fn subscribe(
        &self,
        replaces: bool,
        is_in_trouble: &mut bool,
    ) -> Option<Result<Subscription, Error>> {
        let stop = &self.service.driver().stop;
        let ready = stop.run_until_cancelled(self.get_ready(replaces, *is_in_trouble));
        let (connection, turn) = match ready.await? {
            Ok(ready) => ready,
            Err(error) => return Some(Err(error)),
        };
        let opened = Subscription::open(
            &self.service,
            self.source,
            self.queue_name(),
            &connection,
            turn,
        );
        // Dropping it halfway would give its deliveries back, and a delivery limit may delete them.
        let too_late = async {
            stop.cancelled().await;
            sleep(LAST_PATIENCE).await;
        };
        let opened = tokio::select! {
            biased;
            opened = opened => opened,
            () = too_late => return None,
        };
        Some(opened.inspect_err(|error| {
            // Any other fault is the connection's, and the spare one may have run out of channels.
            *is_in_trouble = error.refusal().is_some() || connection.retired().is_cancelled();
        }))
    }

    /// Gives the connection to subscribe on. It declares or repairs what is needed first, unless
    /// this only `replaces` a subscription.
    async fn get_ready(
        &self,
        replaces: bool,
        is_in_trouble: bool,
    ) -> Result<(Arc<Connection>, Option<OurTurn>), Error> {
        let queue = &self.service.driver().queue;
        if self.source == Source::AsideQueue && !replaces {
            self.standby.until_active(true).await;
        }
        let mut connection = match self.source == Source::WorkQueue && !replaces {
            true => self.prepare().await?,
            false => queue.control.connection().await?,
        };
        let ordering = self.service.driver().ordering.as_ref();
        if let Some(ordering) = ordering.filter(|_| self.source == Source::WorkQueue) {
            let show = |status| {
                self.standby.has_started(self.source);
                self.show(status);
            };
            let turn = ordering.our_turn(show).await?;
            return Ok((turn.connection.clone(), Some(turn)));
        }
        // If the broker allows no further connection, the shared one has to do.
        if let Some(spare) = queue.group.spare_link().filter(|_| is_in_trouble) {
            connection = spare.connection().await.unwrap_or(connection);
        }
        Ok((connection, None))
    }

    async fn prepare(&self) -> Result<Arc<Connection>, Error> {
        let queue = &self.service.driver().queue;
        let connection = queue.ensure().await?;
        if !queue.capabilities().counts_deliveries {
            // Such a queue may delete a message at its delivery limit, so a redelivery must be
            // movable at once: on a flapping link, there may never be time to connect first.
            queue.moves.prepare(&queue.topology.names.moves).await;
        }
        Ok(connection)
    }

    fn note_interruption(&self, error: &Error) {
        let driver = self.service.driver();
        if self.source == Source::WorkQueue {
            self.standby.work_queue_lost();
        }
        driver.queue.metrics.interrupted();
        self.show(Status::Reconnecting);
        // Before 4.3, the broker names its timeout when it closes the channel.
        if let Some(&Refusal::ConsumerTimeout(timeout)) = error.refusal() {
            driver.fit_timeout_within(timeout);
        }
    }

    fn show(&self, status: Status) {
        if self.source == Source::WorkQueue && !self.service.driver().draining.is_cancelled() {
            self.health.set(self.queue_name(), status);
        }
    }
}
