//! The user's side: what a handler is given, and what it can answer.

mod context;
mod extract;
mod failure;
mod function;
mod message;
mod outbox;
mod quick_retry;
mod span;

pub(crate) use self::context::Context;
pub use self::extract::{Cancellation, FromMessage, Json, Publisher, State, StateType};
pub use self::failure::Failure;
pub(crate) use self::failure::{boxed, chain, decision_in, describe, without_json};
pub(crate) use self::function::MissingState;
pub use self::function::{Handler, HandlerResult, HandlerService};
pub use self::message::{Attempt, Message};
pub use self::outbox::Outgoing;
pub(crate) use self::outbox::{Outbox, Sending};
pub use self::quick_retry::{QuickRetry, QuickRetryLayer};
pub(crate) use self::span::{attempt_span, record_failure};
