//! Spans and metrics. Neither ever holds a body.

mod metrics;
mod span;

pub(crate) use self::metrics::Metrics;
pub(crate) use self::span::{attempt_span, propagate, record_failure};
