//! Waiting for a condition.

use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep};

const LIMIT: Duration = Duration::from_secs(120);

/// Polls until `check` gives `true`. An error counts as "not yet": nodes come and go.
pub async fn until<F>(what: &str, mut check: impl FnMut() -> F) -> Result<()>
where
    F: Future<Output = Result<bool>>,
{
    let began = Instant::now();
    loop {
        match check().await {
            Ok(true) => return Ok(()),
            last if began.elapsed() > LIMIT => {
                bail!("waited {LIMIT:?} until {what}; last saw {last:?}")
            }
            _ => sleep(Duration::from_millis(250)).await,
        }
    }
}
