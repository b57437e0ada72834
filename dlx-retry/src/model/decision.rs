//! What a handler's error asks for.

use std::time::Duration;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Decision {
    pub(crate) disposition: Disposition,
    /// The label for the parked copy and the metrics.
    pub(crate) kind: Option<&'static str>,
}

/// What is to become of the message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Disposition {
    #[default]
    Retry,
    RetryAfter(Duration),
    Postpone(Duration),
    Permanent,
    Undecodable,
    Discard,
}
