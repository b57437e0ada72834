//! What can go wrong between this library and the broker.

use std::fmt;

use crate::text::printable;

/// A fault in the settings, the connection or the broker. It never holds a password.
///
/// A handler's errors are not of this type: see [`Failure`](crate::Failure).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    queue: Option<String>,
    message: String,
    reply_code: Option<u16>,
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
        let message = printable(&message.to_string(), 2048);
        Self {
            kind,
            queue: None,
            message,
            reply_code: None,
        }
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// Classifies by reply code, since lapin calls every protocol error recoverable.
    pub(crate) fn amqp(error: &lapin::Error) -> Self {
        let lapin::ErrorKind::ProtocolError(reply) = error.kind() else {
            return Self::new(ErrorKind::Unreachable, error);
        };
        let text = reply.get_message().as_str();
        let says = |words: &[&str]| words.iter().any(|words| text.contains(words));
        let kind = match reply.get_id() {
            403 if says(&["Login was refused"]) => ErrorKind::Credentials,
            403 if says(&["in exclusive use"]) => ErrorKind::Refused,
            403 => ErrorKind::Permission,
            // A queue whose node is down is a 404 too, and comes back by itself.
            404 if says(&["- no queue", "- no exchange"]) => ErrorKind::NotFound,
            405 => ErrorKind::Conflict,
            406 if says(&["inequivalent arg"]) => ErrorKind::Conflict,
            406 => ErrorKind::Refused,
            530 if says(&["vhost"]) && !says(&["connection limit"]) => ErrorKind::Vhost,
            _ => ErrorKind::Unreachable,
        };
        Self {
            reply_code: Some(reply.get_id()),
            ..Self::new(kind, text)
        }
    }

    /// Puts what we were doing before the cause.
    pub(crate) fn context(mut self, doing: impl fmt::Display) -> Self {
        self.message = format!("{}: {}", printable(&doing.to_string(), 1024), self.message);
        self
    }

    /// Puts a remedy after the cause.
    pub(crate) fn advise(mut self, remedy: &str) -> Self {
        self.message = format!("{}; {remedy}", self.message);
        self
    }

    pub(crate) fn on_queue(mut self, queue: &str) -> Self {
        self.queue = Some(queue.into());
        self
    }

    pub(crate) fn message(&self) -> &str {
        &self.message
    }

    /// The AMQP reply code, such as 403, if the broker closed a channel or connection with one.
    pub(crate) fn reply_code(&self) -> Option<u16> {
        self.reply_code
    }

    /// Whether waiting may mend it.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self.kind, ErrorKind::Unreachable | ErrorKind::Blocked)
    }

    /// What kind of fault this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The work queue that it concerns, if any.
    pub fn queue(&self) -> Option<&str> {
        self.queue.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(queue) = &self.queue {
            write!(f, "queue '{}': ", printable(queue, 300))?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
