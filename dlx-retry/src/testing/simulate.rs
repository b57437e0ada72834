//! A real worker on a broker in memory.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::SetOnce;
use tower::{BoxError, Service};

use super::message::MessageBuilder;
use super::published::Recorder;
use super::report::{Journey, Report};
use crate::format::topology::Names;
use crate::handler::Message;
use crate::model::{Error, ErrorKind, Queue};
use crate::service::{ConnectOptions, Consumer};
use crate::support::lock;
use crate::transport::Version;
use crate::transport::memory::MemoryBroker;
use crate::worker::Worker;

/// Runs one message through a consumer's whole schedule, with no broker and no waiting.
///
/// It runs a real [`Worker`] on a broker in memory whose clock skips every delay, so the consumer's
/// layers, states, classifiers and hooks all take part. Timeouts and the handler's own sleeps take
/// their time, unless the test has paused tokio's clock. What the handler publishes is kept in the
/// report. The queue's bindings and limits are checked, and otherwise play no part.
///
/// Each call of the handler is really made, so for one that postpones again and again by a second,
/// give the policy a short [`max_age`](crate::Policy::max_age).
///
/// The message is a body, an [`Outgoing`](crate::Outgoing) or a [`MessageBuilder`]. It fails for
/// settings that would keep a worker from starting.
///
/// ```
/// use dlx_retry::testing::simulate;
/// use dlx_retry::{Outcome, Reason, dead_letter};
///
/// #[dead_letter(retries = 3, backoff = "5s,30s,5m")]
/// async fn charge(order: String) -> anyhow::Result<()> {
///     anyhow::bail!("{order} was declined")
/// }
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let report = simulate(charge::on("orders"), "order 7").await?;
/// assert_eq!(report.outcome, Outcome::Parked(Reason::Exhausted));
/// assert_eq!(report.errors, ["order 7 was declined"; 4]);
/// assert_eq!(report.delays, [5, 30, 300].map(std::time::Duration::from_secs));
/// # Ok(()) }
/// ```
pub async fn simulate<S>(
    mut consumer: Consumer<S>,
    message: impl Into<MessageBuilder>,
) -> Result<Report, Error>
where
    S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
{
    let names: Names = consumer.topology()?.names;
    let (delivery, states) = message.into().into_delivery(&names)?;
    consumer.queue = Queue::new(&names.work);
    for route in &mut consumer.settings.routes {
        // No other message will come to fill a batch.
        if route.batch_size().is_some() {
            route.policy = route.policy.clone().linger(Duration::from_millis(1));
        }
    }
    consumer.settings.context.states.extend(states);
    consumer.settings.context.outbox = Some(Arc::new(Recorder::default()));
    let report = Arc::new(SetOnce::new());
    let (journey, ended) = (Mutex::new(Journey::default()), report.clone());
    let consumer = consumer.on_outcome(move |message, outcome, error| {
        if let Some(report) = lock(&journey).note(message, outcome, error) {
            let _ = ended.set(report);
        }
    });

    let broker = MemoryBroker::new(Version([4, 2, 5]));
    let options = ConnectOptions {
        // Nothing here can crash, so real consumers in this process needn't hold it back.
        process: Arc::default(),
        ..ConnectOptions::new(Arc::new(broker.clone()))
    };
    let worker = Worker::with_options(options).consume(consumer);
    let health = worker.health();
    let until_it_ends = async {
        health.ready().await;
        broker.put(&names.work, delivery);
        tokio::select! {
            _ = report.wait() => {}
            never = broker.expire_at_once() => never,
        }
    };
    Box::pin(worker.run_until(until_it_ends)).await?;
    let report = report.get().cloned();
    report.ok_or_else(|| Error::new(ErrorKind::Service, "the worker stopped"))
}
