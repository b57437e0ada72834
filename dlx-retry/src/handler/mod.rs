//! The user's side: what a handler is given, and what it can answer.

mod context;
mod extract;
mod failure;
mod function;
mod message;
mod needs;
mod outbox;
mod quick_retry;
mod router;
mod span;

pub(crate) use self::context::Context;
pub use self::extract::{Batch, Cancellation, FromMessage, Json, Publisher, State, StateType};
pub(crate) use self::extract::{ItemFailure, Items};
pub use self::failure::Failure;
pub(crate) use self::failure::{boxed, decision_in, describe, without_json};
pub use self::function::{Handler, HandlerResult, HandlerService};
pub(crate) use self::function::{Inner, ProgramFault, erase, unready};
pub(crate) use self::message::Start;
pub use self::message::{Attempt, Message};
pub(crate) use self::needs::Needs;
pub use self::outbox::Outgoing;
pub(crate) use self::outbox::{Addressee, Outbox, Sending};
pub use self::quick_retry::{QuickRetry, QuickRetryLayer};
pub use self::router::{Route, Router};
pub(crate) use self::router::{RouteSettings, Selector};
pub(crate) use self::span::{attempt_span, record_failure};
