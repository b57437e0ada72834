//! Waiting for a condition, with a deadline that only a real fault reaches.

use std::time::Duration;

const DEADLINE: Duration = Duration::from_secs(60);

/// Polls until `check` gives something.
pub async fn until<T, F: Future<Output = Option<T>>>(
    what: &str,
    mut check: impl FnMut() -> F,
) -> T {
    within(what, async {
        loop {
            match check().await {
                Some(found) => return found,
                None => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    })
    .await
}

/// Polls until `check` holds.
pub async fn until_true(what: &str, check: impl Fn() -> bool) {
    until(what, || std::future::ready(check().then_some(()))).await;
}

/// Awaits `future`, and fails the test if it takes too long.
pub async fn within<T>(what: &str, future: impl Future<Output = T>) -> T {
    let waited = tokio::time::timeout(DEADLINE, future).await;
    waited.unwrap_or_else(|_| panic!("waited {DEADLINE:?} for {what}"))
}
