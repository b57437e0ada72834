//! Tools for testing your handlers.
//!
//! | to | use | needs |
//! |---|---|---|
//! | call a handler as a function | [`MessageBuilder`], and the accessors of [`Failure`](crate::Failure) | nothing |
//! | run its whole schedule, with no waiting | [`simulate`] | nothing |
//! | run it on a real RabbitMQ | `Broker` and `TestWorker` | the `testing` feature |

mod message;
mod published;
mod report;
mod simulate;
#[cfg(test)]
mod simulation;
#[cfg(feature = "testing")]
mod worker;

#[cfg(all(feature = "testing", unix))]
#[doc(hidden)]
pub use dlx_retry_broker::Node;
#[cfg(feature = "testing")]
pub use dlx_retry_broker::{Broker, BrokerBuilder, BrokerError};

pub use self::message::MessageBuilder;
pub use self::published::{Published, published};
pub use self::report::Report;
pub use self::simulate::simulate;
#[cfg(feature = "testing")]
pub use self::worker::TestWorker;
use crate::support::random_id;

/// `prefix` and a random suffix, so that tests on one broker don't share a queue.
pub fn unique_name(prefix: &str) -> String {
    format!("{prefix}-{:012x}", random_id() >> 16)
}
