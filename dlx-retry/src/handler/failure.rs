//! How a handler says what should become of a message.

use std::any::Any;
use std::error::Error as StdError;
use std::fmt;
use std::time::Duration;

use tower::BoxError;

use crate::model::{Decision, Disposition, Error, Refusal};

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

impl Failure {
    /// Retries on the policy's schedule, as any error does. Use it to add a [`kind`](Self::kind).
    pub fn retry(error: impl Into<BoxError> + 'static) -> Self {
        Self::new(Disposition::Retry, error)
    }

    /// Parks the message now, whatever retries are left.
    pub fn permanent(error: impl Into<BoxError> + 'static) -> Self {
        Self::new(Disposition::Permanent, error)
    }

    /// Retries after this delay instead of the policy's. It uses up a retry.
    ///
    /// The retry is never early. If a worker is free to take the message meanwhile, it is late by at
    /// most a second or 1%, whichever is more. A delay far past the limit of 30 days parks the message.
    pub fn retry_after(delay: Duration, error: impl Into<BoxError> + 'static) -> Self {
        Self::new(Disposition::RetryAfter(delay), error)
    }

    /// Tries again after this delay, at no cost in retries: the message is not ready yet.
    ///
    /// Once it is older than [`Policy::max_age`](crate::Policy::max_age) it is parked instead. The
    /// delay is as exact as for [`retry_after`](Self::retry_after).
    pub fn postpone(delay: Duration, why: impl Into<BoxError> + 'static) -> Self {
        Self::new(Disposition::Postpone(delay), why)
    }

    /// Drops the message on purpose. That is logged and counted, and no copy is kept.
    pub fn discard(why: impl Into<BoxError> + 'static) -> Self {
        Self::new(Disposition::Discard, why)
    }

    /// Labels the failure on the parked copy, in the metrics and in `dlx list`.
    ///
    /// It is `'static` so that the number of labels stays bounded.
    #[must_use]
    pub fn kind(mut self, kind: &'static str) -> Self {
        self.0.decision.kind = Some(kind);
        self
    }

    /// The failure in an error, however it is wrapped, with its text but not its source, unless
    /// that is this library's [`Error`].
    ///
    /// ```
    /// use dlx_retry::Failure;
    ///
    /// let error = anyhow::Error::from(Failure::permanent("declined").kind("card")).context("charging");
    /// let failure = Failure::find(error.as_ref()).unwrap();
    /// assert!(failure.is_permanent());
    /// assert_eq!(failure.label(), Some("card"));
    /// ```
    pub fn find(error: &(dyn StdError + 'static)) -> Option<Self> {
        let mark = chain_from(error).find_map(|error| error.downcast_ref::<Mark>())?;
        let error = match mark.error.downcast_ref::<Error>() {
            Some(ours) => ours.clone().into(),
            None => mark.error.to_string().into(),
        };
        Some(Self::decided(mark.decision, error))
    }

    /// Whether it uses up a retry, as [`retry`](Self::retry) and [`retry_after`](Self::retry_after) do.
    pub fn is_retry(&self) -> bool {
        use Disposition::{Retry, RetryAfter};
        matches!(self.0.decision.disposition, Retry | RetryAfter(_))
    }

    /// Whether it parks the message at once. A body that cannot be decoded does too.
    pub fn is_permanent(&self) -> bool {
        use Disposition::{Permanent, Undecodable};
        matches!(self.0.decision.disposition, Permanent | Undecodable)
    }

    /// Whether it is from [`postpone`](Self::postpone).
    pub fn is_postpone(&self) -> bool {
        matches!(self.0.decision.disposition, Disposition::Postpone(_))
    }

    /// Whether it is from [`discard`](Self::discard).
    pub fn is_discard(&self) -> bool {
        self.0.decision.disposition == Disposition::Discard
    }

    /// The delay that was given to [`retry_after`](Self::retry_after) or [`postpone`](Self::postpone).
    pub fn delay(&self) -> Option<Duration> {
        match self.0.decision.disposition {
            Disposition::RetryAfter(delay) | Disposition::Postpone(delay) => Some(delay),
            _ => None,
        }
    }

    /// The label that was given to [`kind`](Self::kind).
    pub fn label(&self) -> Option<&'static str> {
        self.0.decision.kind
    }

    /// What went wrong with the broker, if it is from a [`Publisher`](crate::Publisher).
    pub fn broker_error(&self) -> Option<&Error> {
        match self.0.error.downcast_ref::<Self>() {
            Some(wrapped) => wrapped.broker_error(),
            None => self.0.error.downcast_ref(),
        }
    }

    /// Whether it is from [`Publisher::send`](crate::Publisher::send), and the exchange led to no queue.
    pub fn is_no_route(&self) -> bool {
        (self.broker_error()).is_some_and(|error| error.is(Refusal::Unroutable))
    }

    /// Whether it is from a [`Publisher`](crate::Publisher), and the message may have reached a
    /// queue all the same, or still may. If not, sending it again cannot double it.
    pub fn may_have_arrived(&self) -> bool {
        self.broker_error().is_some_and(Error::is_in_doubt)
    }

    pub(crate) fn new(disposition: Disposition, error: impl Into<BoxError> + 'static) -> Self {
        Self::decided(
            Decision {
                disposition,
                kind: None,
            },
            boxed(error),
        )
    }

    /// For an extractor's rejection, which parks the message unless it carries a decision.
    pub(crate) fn from_rejection(rejection: BoxError) -> Self {
        match rejection.downcast::<Self>() {
            Ok(failure) => *failure,
            Err(error) => match decision_in(&error) {
                Some(decision) => Self::decided(decision, error),
                None => Self::new(Disposition::Undecodable, error),
            },
        }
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
        match self.decision.disposition {
            Disposition::Retry => f.write_str("to be retried"),
            Disposition::RetryAfter(delay) => write!(f, "to be retried after {delay:?}"),
            Disposition::Postpone(delay) => write!(f, "postponed by {delay:?}"),
            Disposition::Permanent | Disposition::Undecodable => f.write_str("not to be retried"),
            Disposition::Discard => f.write_str("to be discarded"),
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
    chain_from(error.as_ref())
}

fn chain_from<'a>(
    top: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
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

/// The first error of this type in the chain, even one that a `Failure` wraps.
pub(crate) fn find_in<E: StdError + 'static>(error: &BoxError) -> Option<&E> {
    chain(error).find_map(|mut error| {
        while let Some(mark) = error.downcast_ref::<Mark>() {
            error = match mark.error.downcast_ref::<Failure>() {
                Some(inner) => &inner.0,
                None => mark.error.as_ref(),
            };
        }
        error.downcast_ref()
    })
}

/// The outermost decision in the error.
pub(crate) fn decision_in(error: &BoxError) -> Option<Decision> {
    chain(error).find_map(|error| Some(error.downcast_ref::<Mark>()?.decision))
}

/// The whole chain on one line, leaving out what an outer error already says.
pub(crate) fn describe(error: &BoxError) -> String {
    let mut line = String::new();
    for error in chain(error).filter(|error| !error.is::<Mark>()) {
        let text = error.to_string();
        if line.is_empty() {
            line = text;
        } else if line != text && !line.ends_with(&format!(": {text}")) {
            line = format!("{line}: {text}");
        }
        // Ours includes its sources in its own text.
        if error.is::<Error>() {
            break;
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
                disposition: Disposition::Permanent,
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
