//! Connections, and publishing with confirms. Nothing here knows about retries.

mod address;
mod connection;
mod cooldown;
mod idle_link;
mod link;
mod link_frames;
mod reactor;
mod screen;
mod sender;
mod server;
mod size_limit;
mod visitor;
mod wire;

use std::time::Duration;

use lapin::types::ShortString;

pub use self::address::Address;
pub(crate) use self::address::AddressSource;
pub(crate) use self::connection::Connection;
pub(crate) use self::cooldown::Cooldown;
pub(crate) use self::link::Link;
pub(crate) use self::sender::{Publish, Sender};
pub(crate) use self::server::{Server, Version};
pub(crate) use self::size_limit::is_too_large;
pub(crate) use self::visitor::Visitor;

/// For names that have passed `Topology`'s checks, where `ShortString::from` could only panic.
pub(crate) fn short(name: &str) -> ShortString {
    ShortString::truncated(name)
}

/// How long to wait after the `failures`th failure in a row to reach the broker: from 100 ms to
/// 5 s, and jittered so that workers that failed together don't return together.
pub(crate) fn pause_after(failures: u32) -> Duration {
    let longest = Duration::from_millis(100 << failures.min(6)).min(Duration::from_secs(5));
    longest.mul_f64(0.5 + fastrand::f64() / 2.0)
}
