//! Small helpers that know nothing of brokers or messages.

pub mod text;
mod yielding;

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

pub(crate) use self::yielding::step_aside;

/// Nothing that we lock is left half-changed by a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The time by tokio's clock, which a test can pause, in the type that the engine takes.
pub(crate) fn now() -> std::time::Instant {
    tokio::time::Instant::now().into_std()
}

pub(crate) fn host() -> &'static str {
    static HOST: LazyLock<String> =
        LazyLock::new(|| gethostname::gethostname().to_string_lossy().into_owned());
    &HOST
}

/// From the system's randomness: `fastrand` can start alike in two containers.
pub(crate) fn random_id() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(())
}

#[cfg(test)]
pub(crate) fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::with_cases(512)
    }
}
