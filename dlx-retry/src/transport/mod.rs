//! The way to a broker: declare, fetch, publish and settle. Nothing here knows about retries.
//!
//! [`Transport`] is all that a broker has to provide, and `rabbit` and `memory` each do. The rest
//! adds deadlines, reconnecting and confirms on top, in the same way for both.

pub(crate) mod api;
pub(crate) mod batching;
#[cfg(test)]
mod conformance;
mod connection;
mod cooldown;
mod counts;
mod doubt;
mod link;
pub(crate) mod memory;
pub(crate) mod rabbit;
mod sender;
mod server;
mod size_limit;

pub(crate) use self::api::{Consume, Deliveries, Lifetime, Publish, Request, Transport, Visitor};
pub(crate) use self::connection::{Channel, Connection};
pub(crate) use self::cooldown::{Cooldown, pause_after, pause_after_refusals};
pub(crate) use self::counts::{ACKS_PATIENCE, BROKERS_ACK_WINDOW, BROKERS_PATIENCE, true_counts};
pub(crate) use self::doubt::Doubt;
pub(crate) use self::link::{Link, Pool};
pub(crate) use self::sender::{OneChannel, Sender};
pub(crate) use self::server::{Server, Version};
