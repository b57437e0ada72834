//! What a policy may ask for.

use std::time::Duration;

use crate::{Mistake, format_duration, refuse};

/// Each delay is a quorum queue on the broker, so their number is kept small.
pub const MAX_DELAYS: usize = 32;
/// The longest delay.
pub const MAX_DELAY: Duration = Duration::from_secs(30 * 24 * 3600);
/// The most retries.
pub const MAX_RETRIES: u32 = 100_000;
/// The longest timeout. The consumer timeout of the queues that we declare lies above it.
pub const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// The most crashes.
pub const MAX_CRASHES: u32 = 100;
/// The most items in a batch. The prefetch, which is at most 65,535, has to hold several batches.
pub const MAX_BATCH: usize = 10_000;
/// The longest that a batch waits to fill, well inside the broker's consumer timeout.
pub const MAX_LINGER: Duration = Duration::from_secs(300);
/// What `jitter = true` means.
pub const DEFAULT_JITTER: f64 = 0.25;

/// Checks the number and length of delays.
pub fn check_delays(delays: &[Duration]) -> Result<(), Mistake> {
    if delays.is_empty() {
        refuse!("the backoff has no delay; write one, such as \"5s\"");
    }
    if delays.len() > MAX_DELAYS {
        refuse!(
            "the backoff has more than {MAX_DELAYS} delays, and each needs a queue; \
             list fewer and raise `retries`, which repeats the last one"
        );
    }
    delays
        .iter()
        .try_for_each(|delay| check_length("a delay", *delay, MAX_DELAY))
}

/// Checks the time allowed for one attempt.
pub fn check_timeout(timeout: Duration) -> Result<(), Mistake> {
    check_length("a timeout", timeout, MAX_TIMEOUT)
}

/// Checks the number of retries.
pub fn check_retries(retries: u32) -> Result<(), Mistake> {
    if retries > MAX_RETRIES {
        refuse!("`retries` is at most {MAX_RETRIES}");
    }
    Ok(())
}

/// Checks the number of crashes.
pub fn check_crashes(crashes: u32) -> Result<(), Mistake> {
    if !(1..=MAX_CRASHES).contains(&crashes) {
        refuse!("`crashes` is from 1 to {MAX_CRASHES}");
    }
    Ok(())
}

/// Checks the share of a delay that jitter may add.
pub fn check_jitter(jitter: f64) -> Result<(), Mistake> {
    if !(0.0..=1.0).contains(&jitter) {
        refuse!("`jitter` is a share of the delay, from 0 to 1; write `0.25` or \"25%\"");
    }
    Ok(())
}

/// Checks the size of a batch.
pub fn check_batch(size: usize) -> Result<(), Mistake> {
    if !(1..=MAX_BATCH).contains(&size) {
        refuse!("`batch` is from 1 to {MAX_BATCH}");
    }
    Ok(())
}

/// Checks how long a batch waits to fill.
pub fn check_linger(linger: Duration) -> Result<(), Mistake> {
    // Zero takes only those that have already arrived.
    check_length("`linger`", linger.max(Duration::from_millis(1)), MAX_LINGER)
}

fn check_length(what: &str, length: Duration, longest: Duration) -> Result<(), Mistake> {
    if length < Duration::from_millis(1) {
        refuse!("{what} cannot be zero; the shortest is \"1ms\"");
    }
    if length > longest {
        refuse!("{what} is at most \"{}\"", format_duration(longest));
    }
    Ok(())
}
