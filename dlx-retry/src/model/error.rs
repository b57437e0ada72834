//! What can go wrong between this library and the broker.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

use tower::BoxError;

use super::Refusal;
use crate::support::text::printable;

/// A fault in the settings, the connection or the broker. It never holds a password.
///
/// A handler's errors are not of this type: see [`Failure`](crate::Failure).
///
/// Its text is complete by itself. [`source`](StdError::source) gives the error underneath, if
/// there is one: lapin's, a tower layer's, or that of your `connect_with` function.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    queue: Option<String>,
    message: String,
    refusal: Option<Refusal>,
    /// For a publish: whether the message may have arrived all the same.
    is_in_doubt: bool,
    source: Option<Arc<dyn StdError + Send + Sync>>,
}

/// The kind of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An address, name, setting or message that cannot work.
    Invalid,
    /// The broker cannot be reached, or stopped answering.
    Unreachable,
    /// The broker takes no publishes for now, because of a memory or disk alarm.
    Blocked,
    /// The broker refused the user name or password.
    Credentials,
    /// The virtual host doesn't exist, or the account may not use it.
    Vhost,
    /// The TLS handshake failed.
    Certificate,
    /// The account lacks a permission.
    Permission,
    /// A queue or exchange doesn't exist, or a message reached no queue.
    NotFound,
    /// A queue or exchange exists, and is not what it has to be.
    Conflict,
    /// The broker refused a request, or a full queue refused a message.
    Refused,
    /// Someone else is reading the parking lot.
    Busy,
    /// The wrapped service failed in `poll_ready`, which in tower means that it is finished.
    Service,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Details {
            kind,
            queue: None,
            message: printable(&message.to_string(), 2048),
            refusal: None,
            is_in_doubt: false,
            source: None,
        }))
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// One that says what `source` says.
    pub(crate) fn from_source(kind: ErrorKind, source: impl Into<BoxError>) -> Self {
        let source = source.into();
        Self::new(kind, &source).with_source(source)
    }

    pub(crate) fn refused(refusal: Refusal, message: impl fmt::Display) -> Self {
        use Refusal::*;
        let kind = match refusal {
            Forbidden => ErrorKind::Permission,
            Missing | Unroutable => ErrorKind::NotFound,
            Locked | Differs { .. } => ErrorKind::Conflict,
            InExclusiveUse | TooLarge(_) | ConsumerTimeout(_) | Impossible | Unexplained | Full => {
                ErrorKind::Refused
            }
            QueueIsDown | ConnectionLimit | NotAllowed | Unworded | Closed => {
                ErrorKind::Unreachable
            }
        };
        let mut error = Self::new(kind, message);
        error.0.refusal = Some(refusal);
        error
    }

    pub(crate) fn with_source(mut self, source: impl Into<BoxError>) -> Self {
        self.0.source = Some(source.into().into());
        self
    }

    pub(crate) fn with_source_of(mut self, other: Self) -> Self {
        self.0.source = other.0.source;
        self
    }

    /// For a caller that knows better what the reply means.
    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// Puts what we were doing before the cause.
    pub(crate) fn context(mut self, doing: impl fmt::Display) -> Self {
        self.0.message = format!(
            "{}: {}",
            printable(&doing.to_string(), 1024),
            self.0.message
        );
        self
    }

    /// Puts a remedy after the cause.
    pub(crate) fn advise(mut self, remedy: &str) -> Self {
        self.0.message = format!("{}; {remedy}", self.0.message);
        self
    }

    pub(crate) fn in_doubt(mut self) -> Self {
        self.0.is_in_doubt = true;
        self.advise("the message may have arrived")
    }

    pub(crate) fn is_in_doubt(&self) -> bool {
        self.0.is_in_doubt
    }

    pub(crate) fn on_queue(mut self, queue: &str) -> Self {
        self.0.queue = Some(queue.into());
        self
    }

    pub(crate) fn message(&self) -> &str {
        &self.0.message
    }

    /// Why the broker said no, if it did.
    pub(crate) fn refusal(&self) -> Option<&Refusal> {
        self.0.refusal.as_ref()
    }

    pub(crate) fn is(&self, refusal: Refusal) -> bool {
        self.0.refusal == Some(refusal)
    }

    /// Whether the broker closed a channel or connection over it, which is an error in its log.
    pub(crate) fn closed_the_channel(&self) -> bool {
        self.refusal().is_some_and(Refusal::closes_the_channel)
    }

    /// Whether a publish failed for its size, and so would fail on any route.
    pub(crate) fn is_too_large(&self) -> bool {
        matches!(self.refusal(), Some(Refusal::TooLarge(_)))
    }

    /// Whether waiting may mend it.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self.0.kind, ErrorKind::Unreachable | ErrorKind::Blocked)
    }

    /// What kind of fault this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The work queue that it concerns, if any.
    pub fn queue(&self) -> Option<&str> {
        self.0.queue.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(queue) = &self.0.queue {
            write!(f, "queue '{}': ", printable(queue, 300))?;
        }
        f.write_str(&self.0.message)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

/// Sources cannot be compared, and the text says what they do.
impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind(), self.queue(), self.message())
            == (other.kind(), other.queue(), other.message())
    }
}

impl Eq for Error {}
