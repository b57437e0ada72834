//! A lock between processes.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::Duration;

use super::error::{BrokerError, Context};

/// Waits for the lock at `path`, which is held until the file is dropped or its process dies.
///
/// It polls, because a thread blocked on the lock would keep a test's runtime from shutting down.
pub(super) async fn acquire(path: &Path) -> Result<File, BrokerError> {
    let action = format!("lock {}", path.display());
    let file = File::create(path).cannot(&action)?;
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(20)).await,
            result => return result.map(|()| file).cannot(&action),
        }
    }
}
