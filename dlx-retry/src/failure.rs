//! How a handler says what should become of a message.

use std::any::Any;
use std::error::Error as StdError;
use std::fmt;
use std::time::Duration;

use tower::BoxError;

/// An error that also says what should become of the message.
///
/// Any other error is retried on the policy's schedule. A `Failure` is found wherever it is in the
/// error: boxed, inside an `anyhow::Error`, or down a `source()` chain.
///
/// ```
/// use std::time::Duration;
/// use dlx_retry::Failure;
///
/// fn check(status: u16) -> anyhow::Result<()> {
///     match status {
///         200 => Ok(()),
///         400 => Err(Failure::permanent("the request is malformed").into()),
///         429 => Err(Failure::retry_after(Duration::from_secs(60), "slow down").kind("http").into()),
///         _ => anyhow::bail!("status {status}"),
///     }
/// }
/// ```
#[derive(Debug)]
pub struct Failure(Mark);

/// Boxing an `anyhow::Error` hides its top error from downcasts, but not that error's source. So
/// the decision lives in the source.
#[derive(Debug)]
struct Mark {
    decision: Decision,
    error: BoxError,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Decision {
    pub(crate) wish: Wish,
    pub(crate) kind: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Wish {
    #[default]
    Retry,
    RetryAfter(Duration),
    Postpone(Duration),
    Permanent,
    Undecodable,
    Discard,
}

impl Failure {
    /// Retries on the policy's schedule, as any error does. Use it to add a [`kind`](Self::kind).
    pub fn retry(error: impl Into<BoxError> + 'static) -> Self {
        Self::new(Wish::Retry, error)
    }

    /// Parks the message now, whatever retries are left.
    pub fn permanent(error: impl Into<BoxError> + 'static) -> Self {
        Self::new(Wish::Permanent, error)
    }

    /// Retries after this delay instead of the policy's. It uses up a retry.
    ///
    /// The retry is never early. It is at most 25% late, or for a delay under a second, comes
    /// within the second. A delay far past the limit of 30 days parks the message.
    pub fn retry_after(delay: Duration, error: impl Into<BoxError> + 'static) -> Self {
        Self::new(Wish::RetryAfter(delay), error)
    }

    /// Tries again after this delay, at no cost in retries: the message is not ready yet.
    ///
    /// Once it is older than [`Policy::max_age`](crate::Policy::max_age) it is parked instead. The
    /// delay is rounded as for [`retry_after`](Self::retry_after).
    pub fn postpone(delay: Duration, why: impl Into<BoxError> + 'static) -> Self {
        Self::new(Wish::Postpone(delay), why)
    }

    /// Drops the message on purpose. That is logged and counted, and no copy is kept.
    pub fn discard(why: impl Into<BoxError> + 'static) -> Self {
        Self::new(Wish::Discard, why)
    }

    /// Labels the failure on the parked copy, in the metrics and in `dlx list`.
    ///
    /// It is `'static` so that the number of labels stays bounded.
    #[must_use]
    pub fn kind(mut self, kind: &'static str) -> Self {
        self.0.decision.kind = Some(kind);
        self
    }

    pub(crate) fn new(wish: Wish, error: impl Into<BoxError> + 'static) -> Self {
        Self::decided(Decision { wish, kind: None }, boxed(error))
    }

    pub(crate) fn decided(decision: Decision, error: BoxError) -> Self {
        Self(Mark { decision, error })
    }

    pub(crate) fn decision(&self) -> Decision {
        self.0.decision
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.error.fmt(f)
    }
}

impl StdError for Failure {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&self.0)
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.decision.wish {
            Wish::Retry => f.write_str("to be retried"),
            Wish::RetryAfter(delay) => write!(f, "to be retried after {delay:?}"),
            Wish::Postpone(delay) => write!(f, "postponed by {delay:?}"),
            Wish::Permanent | Wish::Undecodable => f.write_str("not to be retried"),
            Wish::Discard => f.write_str("to be discarded"),
        }
    }
}

impl StdError for Mark {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.error.source()
    }
}

/// Boxes an error so that a classifier can still downcast it, even from inside anyhow.
pub(crate) fn boxed<E: Into<BoxError> + 'static>(error: E) -> BoxError {
    let mut slot = Some(error);
    let as_anyhow = (&mut slot as &mut dyn Any).downcast_mut::<Option<anyhow::Error>>();
    match as_anyhow.and_then(Option::take) {
        Some(error) => error.reallocate_into_boxed_dyn_error_without_backtrace(),
        None => slot.expect("only an anyhow error is taken").into(),
    }
}

/// The error and its sources, cut short in case they form a ring.
pub(crate) fn chain(error: &BoxError) -> impl Iterator<Item = &(dyn StdError + 'static)> {
    let top: &(dyn StdError + 'static) = error.as_ref();
    std::iter::successors(Some(top), |&error| {
        // `io::Error` skips the error that it wraps, and gives that error's source.
        match error
            .downcast_ref::<std::io::Error>()
            .and_then(|io| io.get_ref())
        {
            Some(wrapped) => Some(wrapped),
            None => error.source(),
        }
    })
    .take(64)
}

/// The outermost decision in the error.
pub(crate) fn decision_in(error: &BoxError) -> Option<Decision> {
    chain(error).find_map(|error| Some(error.downcast_ref::<Mark>()?.decision))
}

/// The whole chain on one line, leaving out what an outer error already says.
pub(crate) fn describe(error: &BoxError) -> String {
    let mut line = String::new();
    for text in chain(error)
        .filter(|error| !error.is::<Mark>())
        .map(ToString::to_string)
    {
        if line.is_empty() {
            line = text;
        } else if line != text && !line.ends_with(&format!(": {text}")) {
            line = format!("{line}: {text}");
        }
    }
    line
}

/// Takes the text of any JSON error out of `line`, since it quotes the values that it rejects.
pub(crate) fn without_json(error: &BoxError, line: String) -> String {
    let marked =
        chain(error).filter_map(|error| error.downcast_ref::<Mark>()?.error.downcast_ref());
    let plain = chain(error).filter_map(|error| error.downcast_ref::<serde_json::Error>());
    plain
        .chain(marked)
        .filter(|json| json.is_data())
        .fold(line, |line, json| {
            let place = format!(
                "unexpected JSON at line {} column {}",
                json.line(),
                json.column()
            );
            line.replace(&json.to_string(), &place)
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_json_error_is_logged_without_the_value_that_it_quotes() {
        let json = || serde_json::from_str::<u32>(r#""4111""#).unwrap_err();
        let errors: [BoxError; 3] = [
            json().into(),
            Failure::discard(json()).into(),
            boxed(anyhow::Error::from(json()).context("reading")),
        ];
        for error in errors {
            let logged = without_json(&error, describe(&error));
            assert!(
                logged.ends_with("unexpected JSON at line 1 column 6") && !logged.contains("4111"),
                "{logged}"
            );
        }
    }

    #[test]
    fn a_failure_is_found_however_it_is_wrapped() {
        let failure = || Failure::permanent("declined").kind("card");
        let wrapped: [BoxError; 5] = [
            failure().into(),
            anyhow::Error::from(failure()).into(),
            boxed(anyhow::Error::from(failure())),
            anyhow::Error::from(failure()).context("charging").into(),
            std::io::Error::other(failure()).into(),
        ];
        for error in &wrapped {
            let expected = Decision {
                wish: Wish::Permanent,
                kind: Some("card"),
            };
            assert_eq!(decision_in(error), Some(expected), "{error:?}");
        }
        let lines = wrapped.each_ref().map(describe);
        assert_eq!(
            lines,
            [
                "declined",
                "declined",
                "declined",
                "charging: declined",
                "declined"
            ]
        );
    }

    #[test]
    fn the_top_of_an_anyhow_error_can_be_downcast() {
        assert!(boxed(anyhow::Error::from(fmt::Error)).is::<fmt::Error>());
    }
}
