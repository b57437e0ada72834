//! The delays between attempts.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use dlx_retry_syntax::limits::MAX_DELAYS;
use dlx_retry_syntax::{format_duration, parse_backoff};

use crate::model::Error;

/// The delay before each retry: at most 32 delays, each from 1 ms to 30 days.
///
/// It reads the same text as the attribute, with `parse` or serde, which also takes a list.
///
/// ```
/// use dlx_retry::Backoff;
///
/// let listed: Backoff = "500ms, 1.5s, 2 min".parse()?;
/// assert_eq!(listed.to_string(), "500ms,1s500ms,2m");
///
/// let growing: Backoff = "exponential(1s, 2x, 5s)".parse()?;
/// assert_eq!(growing.to_string(), "1s,2s,4s,5s");
/// # Ok::<(), dlx_retry::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backoff {
    delays: Vec<Duration>,
}

impl Backoff {
    /// These delays, rounded up to whole milliseconds. The limits are checked at start-up.
    pub fn new(delays: impl IntoIterator<Item = Duration>) -> Self {
        let whole = |delay: Duration| {
            let millis = delay.as_nanos().div_ceil(1_000_000);
            Duration::from_millis(millis.try_into().unwrap_or(u64::MAX))
        };
        // One too many is enough to refuse, and ends an endless iterator.
        let delays = delays.into_iter().take(MAX_DELAYS + 1);
        Self {
            delays: delays.map(whole).collect(),
        }
    }

    /// The delays, in order.
    pub fn delays(&self) -> &[Duration] {
        &self.delays
    }
}

/// `5s,30s,5m`
impl Default for Backoff {
    fn default() -> Self {
        Self::new([5, 30, 300].map(Duration::from_secs))
    }
}

impl FromStr for Backoff {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parsed = parse_backoff(text).map_err(Error::invalid)?;
        Ok(Self {
            delays: parsed.delays,
        })
    }
}

impl fmt::Display for Backoff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let delays: Vec<_> = self.delays.iter().copied().map(format_duration).collect();
        f.pad(&delays.join(","))
    }
}

impl serde::Serialize for Backoff {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
