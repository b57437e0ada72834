//! Retries with backoff and a parking lot for RabbitMQ consumers, from one attribute.
//!
//! ```no_run
//! use dlx_retry::{Json, Worker, dead_letter};
//!
//! #[dead_letter(retries = 3, backoff = "5s,30s,5m")]
//! async fn charge(Json(cents): Json<u64>) -> anyhow::Result<()> {
//!     anyhow::ensure!(cents < 100_000, "the bank declined");
//!     Ok(())
//! }
//!
//! #[tokio::main]
//! async fn main() -> anyhow::Result<()> {
//!     Worker::new("amqp://localhost:5672/%2f")
//!         .consume(charge::on("orders"))
//!         .run()
//!         .await?;
//!     Ok(())
//! }
//! ```
//!
//! A message that fails is tried again after 5 seconds, 30 seconds and 5 minutes, and then sits in
//! `orders.parked` with its error. The broker does the waiting, and needs no plugin.
//!
//! Delivery is at least once: a fault may repeat an attempt, so handlers must be idempotent.
//! Sixteen handlers run at once and retries reorder messages, so order needs [`Consumer::ordered_by`].
//!
//! | to | see |
//! |---|---|
//! | set retries, delays and timeouts | [`macro@dead_letter`], or [`Policy`] at run time |
//! | take arguments | [`Json`], [`Message`], [`Attempt`], [`State`], [`Publisher`], [`Cancellation`], [`FromMessage`] |
//! | handle several kinds of message on one queue | [`Router`] |
//! | keep each key's messages in order | [`Consumer::ordered_by`] |
//! | handle many messages in one call | [`Batch`] |
//! | park at once, choose a delay, postpone or discard | [`Failure`] |
//! | publish, now or after a delay | [`Publisher`] |
//! | bind, limit or adopt a queue | [`Queue`] |
//! | add layers, hooks or an outage pause | [`Consumer`] |
//! | connect, fail over, check health and shut down | [`Worker`], [`Address`] |
//! | keep a lapin loop of your own | [`Consumer::into_service`], or [`DeadLetterLayer`] around any service |
//! | test a handler with no broker | [`testing`] |
//! | inspect and replay parked messages | [`ParkingLot`], or the `dlx` command |
//! | read `x-death` | [`Death`] |
//!
//! # Features
//!
//! | feature | adds |
//! |---|---|
//! | `rustls` (default) | `amqps://` with rustls, ring and the system's certificates |
//! | `native-tls` | `amqps://` with the platform's TLS instead |
//! | `metrics` | counters and histograms through the `metrics` facade |
//! | `opentelemetry` | a link from each attempt's span to the publisher's |
//! | `backoff` | `Policy::from_backoff`. Off by default, since that crate is flagged unmaintained. |
//! | `testing` | a throwaway broker and a sped-up worker, in the `testing` module |

#![warn(missing_docs, missing_debug_implementations)]

// Each module uses only those that come after it here.
pub mod testing;

mod worker;

mod service;

pub mod parking_lot;

mod handler;

mod transport;

mod engine;

mod format;

mod model;

mod support;

pub use bytes::Bytes;
/// Gives an async function retries and a parking lot.
///
/// ```
/// use dlx_retry::{Json, dead_letter};
///
/// #[dead_letter(retries = 3, backoff = "5s,30s,5m")]
/// async fn charge(Json(cents): Json<u64>) -> anyhow::Result<()> {
///     anyhow::ensure!(cents > 0, "nothing to charge");
///     Ok(())
/// }
///
/// let consumer = charge::on("orders");
/// ```
///
/// | key | default | meaning |
/// |---|---|---|
/// | `backoff` | `"5s,30s,5m"` | The delay before each retry, or `"exponential(1s, 2x, 5m)"`. At most 32 delays, each from 1 ms to 30 days. |
/// | `retries` | one for each delay | Attempts after the first, at most 100,000. The last delay repeats. |
/// | `jitter` | none | The share that may be added to a delay: `0.25`, `"25%"` or `true` for the same. |
/// | `timeout` | `"25m"` | The time for one attempt, at most a day. |
/// | `crashes` | `3` | How often a message may end the process, while running alone, before it is parked. |
/// | `batch` | `100` | For a handler that takes a [`Batch`]: the most items in one, up to 10,000. |
/// | `linger` | `"200ms"` | How long a batch waits to fill, at most 5 minutes. |
///
/// A length of time is written as `500ms`, `1.5s`, `1m30s`, `2 min`, `3h` or `1d`.
///
/// The arguments are [extractors](FromMessage), and the result is a [`HandlerResult`]. The
/// function stays as written, so a unit test can call it. Beside it goes a type of the same name,
/// with `on(queue)`, which gives a [`Consumer`], `route()`, which gives a [`Route`], and `policy()`,
/// which gives the [`Policy`].
///
/// That type clashes with a module of the same name in one scope. With `charge` in `mod charge`,
/// write `charge::charge::on("orders")`, and don't import the function beside the module.
pub use dlx_retry_macros::dead_letter;
pub use lapin;

pub use self::format::body::BodyError;
pub use self::format::record::Death;
pub use self::format::topology::{Role, Topology};
pub use self::handler::{
    Attempt, Batch, Cancellation, Failure, FromMessage, Handler, HandlerResult, HandlerService,
    Json, Message, Outgoing, Publisher, QuickRetry, QuickRetryLayer, Route, Router, State,
    StateType,
};
pub use self::model::{
    Backoff, Cause, Error, ErrorKind, Exchange, Outcome, Overflow, Policy, Queue, Reason,
};
pub use self::parking_lot::ParkingLot;
pub use self::parking_lot::gauge::{Depth, Gauge};
pub use self::service::{Consumer, DeadLetter, DeadLetterLayer, Health, Status};
// Shared with the `dlx` command, which pins this crate's version.
#[doc(hidden)]
pub use self::support::text;
pub use self::transport::rabbit::Address;
pub use self::worker::Worker;
