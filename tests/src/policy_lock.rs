//! Lets the tests that share a vhost change its policies one at a time.
//!
//! RabbitMQ reads all of a vhost's policies after each change, and then puts them on its queues.
//! Of two changes at once, the one that read first can write last, and take the other's policy off
//! its queue. 3.13 does that often.

use std::fs::{File, TryLockError};
use std::time::Duration;

use dlx_retry::testing::Broker;

/// Waits for the lock of a percent-encoded vhost, which is held until the file is dropped.
///
/// The wait can be long, so a test that races a deadline needs a vhost of its own. The lock is a
/// file because nextest gives each test its own process.
pub async fn acquire(broker: &Broker, vhost: &str) -> File {
    let name = format!("policies-{}-{}.lock", broker.port(), vhost.to_lowercase());
    let file = File::create(std::env::current_exe().unwrap().with_file_name(name)).unwrap();
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(20)).await,
            locked => return locked.map(|()| file).unwrap(),
        }
    }
}

/// The same, if this path of the management API is a policy's.
pub async fn acquire_for(broker: &Broker, path: &str) -> Option<File> {
    let (vhost, _name) = path.split_once("policies/")?.1.split_once('/')?;
    Some(acquire(broker, vhost).await)
}
