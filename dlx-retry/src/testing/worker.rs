//! A real worker on a real broker, with its delays shortened.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;
use tower::{BoxError, Service};
use tracing::Instrument;

use crate::amqp::{AddressSource, Link, Publish, Sender};
use crate::pipeline::Fault;
use crate::{Address, Consumer, Error, ErrorKind, Message, Outcome, Outgoing, Worker, lock};

/// How long the sped-up schedule takes.
const WHOLE_SCHEDULE: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(60);

/// Runs a consumer with every delay divided by one factor, so that its whole schedule takes about
/// a second. Timeouts stay as they are. Dropping it stops the worker.
///
/// Use it on a throwaway broker only: it puts its shortened schedule in force for the queue.
///
/// ```no_run
/// use dlx_retry::testing::{Broker, TestWorker, unique_name};
/// use dlx_retry::{Outcome, Reason, dead_letter};
///
/// #[dead_letter(retries = 3, backoff = "5s,30s,5m")]
/// async fn charge(order: String) -> anyhow::Result<()> {
///     anyhow::bail!("{order} was declined")
/// }
///
/// # async fn test() -> anyhow::Result<()> {
/// let broker = Broker::shared().await?;
/// let worker = TestWorker::start(broker.url(), charge::on(unique_name("orders"))).await?;
///
/// let report = worker.send("order 7").await?;
/// assert_eq!(report.outcome, Outcome::Parked(Reason::Exhausted));
/// assert_eq!(report.errors, ["order 7 was declined"; 4]);
/// # Ok(()) }
/// ```
pub struct TestWorker {
    queue: String,
    sender: Sender,
    awaited: Arc<Mutex<Vec<Awaited>>>,
    _worker: AbortOnDropHandle<Result<(), Error>>,
}

/// How a message ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// `Handled`, `Parked` or `Discarded`.
    pub outcome: Outcome,
    /// The number of its last attempt.
    pub attempts: u32,
    /// What each call that didn't succeed returned, in order.
    pub errors: Vec<String>,
}

struct Awaited {
    sent: Outgoing,
    errors: Vec<String>,
    report: oneshot::Sender<Report>,
}

impl TestWorker {
    /// Starts the worker, and waits until it consumes.
    pub async fn start<S>(address: impl Into<Address>, consumer: Consumer<S>) -> Result<Self, Error>
    where
        S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
    {
        let policy = &consumer.plan.policy;
        policy.check()?;
        let delays = policy.backoff.delays();
        let delay = |retry: usize| delays[retry.min(delays.len() - 1)];
        let total: Duration = (0..policy.retry_limit() as usize).map(delay).sum();
        Self::start_at_speed(
            address,
            consumer,
            total.div_duration_f64(WHOLE_SCHEDULE) as u32,
        )
        .await
    }

    /// As [`start`](Self::start), dividing every delay by `speed`. Use it when the handler chooses
    /// delays far longer than its policy's.
    pub async fn start_at_speed<S>(
        address: impl Into<Address>,
        mut consumer: Consumer<S>,
        speed: u32,
    ) -> Result<Self, Error>
    where
        S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
    {
        let address = address.into();
        let queue = consumer.plan.queue.name().to_owned();
        let awaited = Arc::<Mutex<Vec<Awaited>>>::default();
        let observed = awaited.clone();
        consumer.plan.policy.speed = speed.max(1);
        consumer.plan.settings.observer = Some(Arc::new(move |message, outcome, fault| {
            observe(&mut lock(&observed), message, outcome, fault);
        }));
        let worker = Worker::new(address.clone()).consume(consumer);
        let health = worker.health();
        let run = worker
            .run_until(std::future::pending::<()>())
            .in_current_span();
        let worker = AbortOnDropHandle::new(tokio::spawn(run));
        if !in_time("the worker did not start", health.ready()).await? {
            let error = worker.await.ok().and_then(Result::err);
            return Err(
                error.unwrap_or_else(|| Error::new(ErrorKind::Service, "the worker stopped"))
            );
        }
        let link = Link::new(AddressSource::fixed(address), "dlx-retry test".into());
        Ok(Self {
            queue,
            sender: Sender::new(Arc::new(link)),
            awaited,
            _worker: worker,
        })
    }

    /// Publishes straight to the queue, and waits up to a minute for the message's end.
    pub async fn send(&self, message: impl Into<Outgoing>) -> Result<Report, Error> {
        self.send_to("", &self.queue, message).await
    }

    /// As [`send`](Self::send), through an exchange that the queue is bound to.
    ///
    /// Messages in flight together are told apart by body and `message_id`.
    pub async fn send_to(
        &self,
        exchange: &str,
        routing_key: &str,
        message: impl Into<Outgoing>,
    ) -> Result<Report, Error> {
        let message: Outgoing = message.into();
        let (report, reported) = oneshot::channel();
        lock(&self.awaited).push(Awaited {
            sent: message.clone(),
            errors: Vec::new(),
            report,
        });
        let Outgoing { body, properties } = &message;
        self.sender
            .send(Publish {
                exchange,
                routing_key,
                body,
                properties,
                mandatory: true,
            })
            .await?;
        let reported = in_time("the message did not end", reported).await?;
        reported.map_err(|error| Error::new(ErrorKind::Service, error))
    }
}

fn observe(awaited: &mut Vec<Awaited>, message: &Message, outcome: Outcome, fault: Option<&Fault>) {
    awaited.retain(|one| !one.report.is_closed());
    let same = |one: &Awaited| {
        one.sent.body == message.body()
            && one.sent.properties.message_id() == message.properties().message_id()
    };
    let Some(index) = awaited.iter().position(same) else {
        return;
    };
    awaited[index]
        .errors
        .extend(fault.map(|fault| fault.text.clone()));
    if matches!(
        outcome,
        Outcome::Handled | Outcome::Parked(_) | Outcome::Discarded
    ) {
        let Awaited { errors, report, .. } = awaited.remove(index);
        let _ = report.send(Report {
            outcome,
            attempts: message.attempt().number(),
            errors,
        });
    }
}

async fn in_time<T>(otherwise: &str, wait: impl Future<Output = T>) -> Result<T, Error> {
    let late = |_| {
        Error::new(
            ErrorKind::Unreachable,
            format!("{otherwise} within {DEADLINE:?}"),
        )
    };
    tokio::time::timeout(DEADLINE, wait).await.map_err(late)
}

impl std::fmt::Debug for TestWorker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("TestWorker").field(&self.queue).finish()
    }
}
