//! How often, and how long, a message is tried.

use std::time::Duration;

use dlx_retry_syntax::{Mistake, limits};

use crate::model::{Backoff, Error};

/// The settings of `#[dead_letter]`, as a value. They are checked at start-up.
///
/// ```
/// use std::time::Duration;
/// use dlx_retry::Policy;
///
/// let policy = Policy::default()
///     .backoff("1s, 10s".parse()?)
///     .retries(5)
///     .timeout(Duration::from_secs(30));
/// # Ok::<(), dlx_retry::Error>(())
/// ```
///
/// With serde it reads the attribute's keys and `max_age`, all optional. A bad value is an error at
/// once, and so is an unknown key, unless `#[serde(flatten)]` hides it.
///
/// ```
/// let json = r#"{ "backoff": "1s, 10s", "retries": 5, "timeout": "30s" }"#;
/// let policy: dlx_retry::Policy = serde_json::from_str(json)?;
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Policy {
    pub(crate) backoff: Backoff,
    pub(super) retries: Option<u32>,
    pub(crate) jitter: f64,
    pub(crate) timeout: Duration,
    pub(crate) crashes: u32,
    pub(crate) max_age: Duration,
    pub(super) batch: Option<usize>,
    pub(super) linger: Option<Duration>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            backoff: Backoff::default(),
            retries: None,
            jitter: 0.0,
            timeout: Self::DEFAULT_TIMEOUT,
            crashes: 3,
            max_age: Duration::from_secs(24 * 3600),
            batch: None,
            linger: None,
        }
    }
}

impl Policy {
    /// Just inside the broker's default consumer timeout of 30 minutes.
    pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(25 * 60);

    /// The delays before each retry. The default is `5s,30s,5m`.
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.backoff = backoff;
        self
    }

    /// How many attempts follow the first: by default one for each delay, and at most 100,000.
    ///
    /// With more retries than delays the last delay repeats. With fewer, the rest go unused.
    pub fn retries(mut self, retries: u32) -> Self {
        self.retries = Some(retries);
        self
    }

    /// Lengthens each delay by a random share of up to `share`, from 0 to 1, so that messages
    /// that failed together don't return together. `0.25` adds up to 25%. Off by default.
    ///
    /// Each possible delay is a holding queue, and jittered retries are moves, not nacks.
    pub fn jitter(mut self, share: f64) -> Self {
        self.jitter = share;
        self
    }

    /// How long one attempt may run before it counts as failed: by default 25 minutes, and at
    /// most a day.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How often a message may end the process, while running alone, before it is parked.
    /// The default is 3.
    pub fn crashes(mut self, crashes: u32) -> Self {
        self.crashes = crashes;
        self
    }

    /// How long after it first failed or was postponed a message may still be
    /// [postponed](crate::Failure::postpone). An older one is parked. The default is a day.
    pub fn max_age(mut self, age: Duration) -> Self {
        self.max_age = age;
        self
    }

    /// For a handler that takes a [`Batch`](crate::Batch): the most items in one, by default 100
    /// and at most 10,000.
    pub fn batch(mut self, size: usize) -> Self {
        self.batch = Some(size);
        self
    }

    /// For a handler that takes a [`Batch`](crate::Batch): how long the first item waits for the
    /// batch to fill, by default 200 ms and at most 5 minutes.
    pub fn linger(mut self, linger: Duration) -> Self {
        self.linger = Some(linger);
        self
    }

    pub(crate) fn asks_for_batches(&self) -> bool {
        self.batch.is_some() || self.linger.is_some()
    }

    pub(crate) fn batch_size(&self) -> usize {
        self.batch.unwrap_or(100)
    }

    pub(crate) fn linger_time(&self) -> Duration {
        let linger = self.linger.unwrap_or(Duration::from_millis(200));
        // Deliveries that arrive together still need a moment to join.
        linger.max(Duration::from_millis(1))
    }

    pub(crate) fn retry_limit(&self) -> u32 {
        self.retries.unwrap_or(self.backoff.delays().len() as u32)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let checks = || -> Result<(), Mistake> {
            limits::check_delays(self.backoff.delays())?;
            limits::check_retries(self.retry_limit())?;
            limits::check_jitter(self.jitter)?;
            limits::check_timeout(self.timeout)?;
            limits::check_batch(self.batch_size())?;
            limits::check_linger(self.linger_time())?;
            limits::check_crashes(self.crashes)
        };
        checks().map_err(Error::invalid)
    }
}
