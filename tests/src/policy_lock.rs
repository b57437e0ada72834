//! Lets the tests that share a broker change its policies one at a time.
//!
//! RabbitMQ reads all of a vhost's policies after each change, and then puts them on its queues.
//! Of two changes at once, the one that read first can write last, and take the other's policy off
//! its queue. 3.13 does that often.

use std::fs::{File, TryLockError};

use dlx_retry::testing::Broker;

use crate::wait::until;

/// Waits for the lock, which is held until the file is dropped.
///
/// It is a file because nextest gives each test a process of its own.
pub async fn acquire(broker: &Broker) -> File {
    let name = format!("policies-{}.lock", broker.port());
    let file = File::create(std::env::current_exe().unwrap().with_file_name(name)).unwrap();
    until("another test's change of a policy", || async {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => None,
            locked => Some(locked),
        }
    })
    .await
    .unwrap();
    file
}
