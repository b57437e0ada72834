//! The values that every other module speaks in: settings, results and errors.

mod backoff;
#[cfg(feature = "backoff")]
mod backoff_crate;
mod cause;
mod config;
mod decision;
mod error;
mod outcome;
mod policy;
mod queue;
mod refusal;

pub use self::backoff::Backoff;
pub use self::cause::{Cause, Reason};
pub(crate) use self::decision::{Decision, Disposition};
pub use self::error::{Error, ErrorKind};
pub use self::outcome::Outcome;
pub use self::policy::Policy;
pub(crate) use self::queue::sendable;
pub(crate) use self::queue::{Counts, Inlet};
pub use self::queue::{Exchange, Overflow, Queue};
pub(crate) use self::refusal::{Current, Refusal};
