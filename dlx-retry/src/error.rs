//! What can go wrong between this library and the broker.

use std::fmt;

use crate::text::printable;

/// RabbitMQ also answers 404 for a queue that exists, and will come back by itself.
const QUEUE_IS_DOWN: [&str; 4] = [
    "- home node '",
    "- failed to perform operation on",
    "process is stopped by supervisor",
    "has crashed and failed to restart",
];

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

    /// Classifies by reply code, since lapin calls every protocol error recoverable. The text
    /// differs between servers, so RabbitMQ's wording only picks out the exceptions.
    pub(crate) fn amqp(error: &lapin::Error) -> Self {
        match error.kind() {
            lapin::ErrorKind::ProtocolError(reply) => {
                Self::reply(reply.get_id(), reply.get_message().as_str())
            }
            _ => Self::new(ErrorKind::Unreachable, error),
        }
    }

    /// As [`amqp`](Self::amqp), while a connection opens, when the codes mean other things.
    pub(crate) fn at_login(error: &lapin::Error) -> Self {
        let error = Self::amqp(error);
        match error.reply_code {
            Some(403) => error.with_kind(ErrorKind::Credentials),
            Some(402 | 530) if !error.message.contains("connection limit") => {
                error.with_kind(ErrorKind::Vhost)
            }
            _ => error,
        }
    }

    fn reply(code: u16, text: &str) -> Self {
        let says = |words: &[&str]| words.iter().any(|words| text.contains(words));
        let kind = match code {
            403 if says(&["in exclusive use"]) => ErrorKind::Refused,
            403 => ErrorKind::Permission,
            404 if says(&QUEUE_IS_DOWN) => ErrorKind::Unreachable,
            404 => ErrorKind::NotFound,
            405 => ErrorKind::Conflict,
            406 if says(&["inequivalent arg"]) => ErrorKind::Conflict,
            406 | 540 => ErrorKind::Refused,
            _ => ErrorKind::Unreachable,
        };
        Self {
            reply_code: Some(code),
            ..Self::new(kind, text)
        }
    }

    /// For a caller that knows better what the reply means.
    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.kind = kind;
        self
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reply_code_decides_and_rabbitmqs_wording_picks_out_the_exceptions() {
        for (code, text, kind) in [
            (
                404,
                "NOT_FOUND - no queue 'q' in vhost '/'",
                ErrorKind::NotFound,
            ),
            (
                404,
                "NOT_FOUND - Queue 'q' doesn't exist",
                ErrorKind::NotFound,
            ),
            (404, "", ErrorKind::NotFound),
            (
                404,
                "NOT_FOUND - home node 'a@b' of durable queue",
                ErrorKind::Unreachable,
            ),
            (
                404,
                "NOT_FOUND - queue 'q' has crashed and failed to restart",
                ErrorKind::Unreachable,
            ),
            (403, "", ErrorKind::Permission),
            (405, "", ErrorKind::Conflict),
            (406, "", ErrorKind::Refused),
            (320, "", ErrorKind::Unreachable),
        ] {
            let error = Error::reply(code, text)
                .context("a")
                .advise("b")
                .on_queue("q");
            assert_eq!(
                (error.kind(), error.reply_code()),
                (kind, Some(code)),
                "{text}"
            );
        }
    }
}
