//! A real worker on a real broker, with its delays shortened.

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;
use tower::util::BoxService;
use tower::{BoxError, Service};
use tracing::Instrument;

use super::report::{Journey, Report};
use crate::handler::{Failure, Inner, Message, Outgoing, RouteSettings, decision_in};
use crate::model::{Backoff, Disposition, Error, ErrorKind};
use crate::service::Consumer;
use crate::support::lock;
use crate::transport::rabbit::{Address, Rabbit};
use crate::transport::{Link, Publish, Sender};
use crate::worker::Worker;

/// How long the sped-up schedule takes.
const WHOLE_SCHEDULE: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(60);

/// Runs a consumer with every delay divided by one factor, so that its whole schedule takes about
/// a second. Timeouts and `send_after` stay as they are. Dropping it stops the worker.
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

struct Awaited {
    sent: Outgoing,
    journey: Journey,
    report: oneshot::Sender<Report>,
}

impl TestWorker {
    /// Starts the worker, and waits until it consumes.
    pub async fn start<S>(address: impl Into<Address>, consumer: Consumer<S>) -> Result<Self, Error>
    where
        S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
    {
        consumer.topology()?;
        let whole_schedule = |route: &RouteSettings| -> Duration {
            let delays = route.policy.backoff.delays();
            let delay = |retry: usize| delays[retry.min(delays.len() - 1)];
            (0..route.policy.retry_limit() as usize).map(delay).sum()
        };
        let routes = consumer.settings.routes.iter();
        let total = routes.map(whole_schedule).max().unwrap_or_default();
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
        consumer: Consumer<S>,
        speed: u32,
    ) -> Result<Self, Error>
    where
        S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
    {
        let address = address.into();
        let queue = consumer.queue.name().to_owned();
        let awaited = Arc::<Mutex<Vec<Awaited>>>::default();
        let observed = awaited.clone();
        let consumer = sped_up(consumer.erased(), speed.max(1));
        let consumer = consumer.on_outcome(move |message, outcome, error| {
            let awaited = &mut *lock(&observed);
            awaited.retain(|one| !one.report.is_closed());
            if let Some(index) = awaited.iter().position(|one| one.is(message))
                && let Some(report) = awaited[index].journey.note(message, outcome, error)
            {
                let _ = awaited.remove(index).report.send(report);
            }
        });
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
        let link = Link::new(Rabbit::at(address), "dlx-retry test".into());
        Ok(Self {
            queue,
            sender: Sender::new(link),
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
            journey: Journey::default(),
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

impl Awaited {
    fn is(&self, message: &Message) -> bool {
        self.sent.body == message.body()
            && self.sent.properties.message_id() == message.properties().message_id()
    }
}

fn sped_up(mut consumer: Consumer<Inner>, speed: u32) -> Consumer<Inner> {
    for RouteSettings { policy, .. } in &mut consumer.settings.routes {
        let delays = policy.backoff.delays().iter();
        policy.backoff = Backoff::new(delays.map(|delay| shortened(*delay, speed)));
        policy.max_age = shortened(policy.max_age, speed);
    }
    if let Some(outage) = &mut consumer.settings.outage {
        outage.first_wait = shortened(outage.first_wait, speed);
        outage.longest_wait = shortened(outage.longest_wait, speed);
    }
    consumer.layer(tower::layer::layer_fn(|inner: Inner| {
        BoxService::new(ShortenDelays { inner, speed })
    }))
}

/// Shortens the delays that the handler chooses.
struct ShortenDelays {
    inner: Inner,
    speed: u32,
}

impl Service<Message> for ShortenDelays {
    type Response = ();
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<(), BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, message: Message) -> Self::Future {
        let (call, speed) = (self.inner.call(message.clone()), self.speed);
        Box::pin(call.map_err(move |error| {
            let error = message.context().classify(error);
            let mut decision = decision_in(&error).unwrap_or_default();
            match &mut decision.disposition {
                Disposition::RetryAfter(delay) | Disposition::Postpone(delay) => {
                    *delay = shortened(*delay, speed);
                    Failure::decided(decision, error).into()
                }
                _ => error,
            }
        }))
    }
}

/// Rounded up to a millisecond, which is the least that a queue can hold a message.
fn shortened(delay: Duration, speed: u32) -> Duration {
    let millis = delay.as_nanos().div_ceil(u128::from(speed) * 1_000_000);
    Duration::from_millis(millis.try_into().unwrap_or(u64::MAX))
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
