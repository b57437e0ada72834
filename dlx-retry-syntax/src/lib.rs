//! The grammar of delays, and the limits on a policy.
//!
//! `#[dead_letter]` reads it at compile time and `dlx_retry::Backoff` at run time, so the two
//! cannot disagree. Depend on `dlx-retry`; this crate's API is not stable.

#![warn(missing_docs)]

mod backoff;
mod duration;
pub mod limits;

pub use backoff::{Delays, parse_backoff, parse_jitter};
pub use duration::{format_duration, parse_duration};

/// What is wrong with a setting, and how to mend it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mistake(String);

impl std::fmt::Display for Mistake {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Mistake {}

macro_rules! refuse {
    ($($text:tt)*) => { return Err($crate::Mistake(format!($($text)*))) };
}
use refuse;

/// Quotes a user's text, escaped and cut short, for a message.
fn quoted(text: &str) -> String {
    let shown: String = text.chars().take(40).collect();
    let more = if shown.len() < text.len() { "…" } else { "" };
    format!("`{}{more}`", shown.escape_debug())
}
