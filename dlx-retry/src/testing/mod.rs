//! Tools for testing your handlers, behind the `testing` feature.
//!
//! - [`MessageBuilder`] makes a message for a unit test.
//! - [`Broker`] is a throwaway RabbitMQ.
//! - [`TestWorker`] runs a real schedule on it in about a second.

mod broker;
mod message;
mod worker;

#[cfg(unix)]
#[doc(hidden)]
pub use self::broker::Node;
pub use self::broker::{Broker, BrokerBuilder, BrokerError};
pub use self::message::{MessageBuilder, Published, published};
pub use self::worker::{Report, TestWorker};

/// `prefix` and a random suffix, so that tests on one broker don't share a queue.
pub fn unique_name(prefix: &str) -> String {
    format!("{prefix}-{:012x}", crate::random_id() >> 16)
}
