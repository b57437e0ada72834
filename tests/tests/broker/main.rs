//! The library against a real broker. Each test has a queue of its own.

/// Makes two tests of a function that takes a `Host`.
macro_rules! on_both_hosts {
    (@$flavor:literal $(#[$doc:meta])* async fn $name:ident $($rest:tt)*) => {
        $(#[$doc])* async fn $name $($rest)*

        mod $name {
            #[tokio::test(flavor = $flavor)]
            async fn worker() {
                super::$name(super::Host::Worker).await;
            }

            #[tokio::test(flavor = $flavor)]
            async fn service() {
                super::$name(super::Host::Layer).await;
            }
        }
    };
    ($($test:tt)*) => { on_both_hosts!(@"current_thread" $($test)*); };
}

macro_rules! on_both_hosts_with_threads {
    ($($test:tt)*) => { on_both_hosts!(@"multi_thread" $($test)*); };
}

mod access;
mod alarms;
mod batches;
mod bindings;
mod connections;
mod counting;
mod crashes;
mod dead_letters;
mod delays;
mod delivery_limits;
mod deploys;
mod existing_queues;
mod failures;
mod federation;
#[cfg(unix)]
mod fleet;
mod layer;
mod leases;
mod moving;
mod names;
mod observability;
mod order;
mod other_servers;
mod outages;
mod publisher;
mod publishing;
mod rejected;
mod repair;
mod returning;
mod router;
mod routing_policies;
mod sharing;
mod shutdown;
mod slow_broker;
mod stalls;
mod subscribing;
mod timeouts;
mod tls;
mod tokens;
mod worker;

mod prelude {
    pub(crate) use std::sync::Arc;
    pub(crate) use std::sync::atomic::Ordering::SeqCst;
    pub(crate) use std::sync::atomic::{AtomicBool, AtomicUsize};
    pub(crate) use std::time::Duration;

    pub(crate) use anyhow::{bail, ensure};
    pub(crate) use dlx_retry::testing::{Broker, TestWorker};
    pub(crate) use dlx_retry::*;
    pub(crate) use dlx_retry_tests::calls::{Calls, body};
    pub(crate) use dlx_retry_tests::hosts::{Host, Hosted};
    pub(crate) use dlx_retry_tests::proxy::Proxy;
    pub(crate) use dlx_retry_tests::scene::*;
    pub(crate) use dlx_retry_tests::wait::{until, until_true, within};
    pub(crate) use lapin::types::AMQPValue;
    pub(crate) use lapin::{BasicProperties, ExchangeKind};
    pub(crate) use macro_rules_attribute::apply;
    pub(crate) use serde_json::json;
    pub(crate) use tokio::sync::Semaphore;

    /// A queue on each path: one that retries by nack, where the broker can, and one by move.
    pub(crate) fn both_paths(scene: &Scene) -> [Queue; 2] {
        [
            Queue::new(scene.name("quorum")),
            Queue::new(scene.name("classic")).classic(),
        ]
    }

    pub(crate) fn parking_lot(queue: &Queue) -> String {
        format!("{}.parked", queue.name())
    }

    pub(crate) fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
        items.sort();
        items
    }

    /// The broker's clock is in whole milliseconds, and a busy machine only makes a retry later.
    pub(crate) fn assert_waited(gap: Duration, delay: Duration) {
        assert!(
            gap + ms(2) >= delay && gap < delay + ms(5_000),
            "waited {gap:?} for {delay:?}"
        );
    }
}
