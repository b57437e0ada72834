//! Why the broker said no. This is the only place that reads the wording of its replies.

use std::time::Duration;

/// RabbitMQ also answers 404 for a queue that exists, and will come back by itself.
const QUEUE_IS_DOWN: [&str; 4] = [
    "- home node '",
    "- failed to perform operation on",
    "process is stopped by supervisor",
    "has crashed and failed to restart",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// The account lacks a permission, or its login has expired.
    Forbidden,
    /// Another consumer has the queue to itself.
    InExclusiveUse,
    Missing,
    QueueIsDown,
    /// The queue is exclusive to another connection.
    Locked,
    /// It exists with other settings. The broker names only the first difference.
    Differs {
        argument: String,
        current: Current,
    },
    /// The message is above the broker's size limit, in bytes.
    TooLarge(usize),
    /// A delivery stayed unacked for longer than this.
    ConsumerTimeout(Duration),
    /// An argument is not valid, a limit has been reached, or the broker cannot do that.
    Impossible,
    /// A precondition failed, and the words don't say which.
    Unexplained,
    ConnectionLimit,
    /// While connecting, this means that the vhost is missing or closed to the account.
    NotAllowed,
    /// The broker failed to send its refusal, and closed the connection instead. It cuts the text
    /// at 255 characters where AMQP allows 255 bytes, so this happens for names that aren't ASCII.
    Unworded,
    /// Any other reply with which the broker closes a channel or connection.
    Closed,
    /// A queue would not take a message, probably because it is full. The channel stays open.
    Full,
    /// A mandatory message reached no queue. The channel stays open.
    Unroutable,
}

/// The value that a setting has on the broker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Current {
    Unset,
    Value(String),
    /// The reply was cut short, and this is what is left of the value, if anything.
    Cut(String),
}

impl Refusal {
    /// The code decides. The text differs between servers, so it only picks out special cases.
    pub(crate) fn read(code: u16, text: &str) -> Self {
        let says = |words: &[&str]| words.iter().any(|words| text.contains(words));
        match code {
            403 if says(&["in exclusive use"]) => Self::InExclusiveUse,
            403 => Self::Forbidden,
            404 if says(&QUEUE_IS_DOWN) => Self::QueueIsDown,
            404 => Self::Missing,
            405 => Self::Locked,
            406 => match difference(text).or_else(|| limit(text)) {
                Some(refusal) => refusal,
                None if says(&["- invalid ", "limit in ", "limit of "]) => Self::Impossible,
                None => Self::Unexplained,
            },
            540 => Self::Impossible,
            530 if says(&["connection limit"]) => Self::ConnectionLimit,
            402 | 530 => Self::NotAllowed,
            541 if text == "INTERNAL_ERROR" => Self::Unworded,
            _ => Self::Closed,
        }
    }

    /// Whether the broker closed the channel or connection to say so.
    pub(crate) fn closes_the_channel(&self) -> bool {
        !matches!(self, Self::Full | Self::Unroutable)
    }

    pub(crate) fn differs_in(&self, name: &str) -> bool {
        matches!(self, Self::Differs { argument, .. } if argument == name)
    }
}

fn difference(text: &str) -> Option<Refusal> {
    let (_, rest) = text.split_once("inequivalent arg '")?;
    let (argument, rest) = rest.split_once('\'').unwrap_or((rest, ""));
    let (_, current) = rest.rsplit_once(" but current is ").unwrap_or_default();
    Some(Refusal::Differs {
        argument: argument.into(),
        current: match (current, unquote(current)) {
            ("none", _) => Current::Unset,
            (_, Some(value)) => Current::Value(value.into()),
            (cut, None) => Current::Cut(cut.into()),
        },
    })
}

/// The broker writes `the value 'V' of type 'T'`, or just `'V'`.
fn unquote(text: &str) -> Option<&str> {
    let text = text.strip_suffix('\'')?;
    match text.strip_prefix("the value '") {
        Some(rest) => Some(rest.rsplit_once("' of type '")?.0),
        None => text.strip_prefix('\''),
    }
}

fn limit(text: &str) -> Option<Refusal> {
    if let Some((_, rest)) = text.split_once("Timeout value used: ") {
        let millis = rest.split_once(" ms")?.0.parse().ok()?;
        return Some(Refusal::ConsumerTimeout(Duration::from_millis(millis)));
    }
    let (_, bytes) = text.rsplit_once(" max size ")?;
    bytes.parse().ok().map(Refusal::TooLarge)
}

#[cfg(test)]
mod tests {
    use super::Refusal::*;
    use super::*;

    #[test]
    fn the_reply_code_decides_and_rabbitmqs_wording_picks_out_special_cases() {
        let timeout = "PRECONDITION_FAILED - delivery acknowledgement on channel 1 timed out. \
                       Timeout value used: 1500 ms. This timeout value can be configured";
        let size = "PRECONDITION_FAILED - message size 9 is larger than configured max size 8";
        for (code, text, refusal) in [
            (404, "NOT_FOUND - no queue 'q' in vhost '/'", Missing),
            (404, "NOT_FOUND - Queue 'q' doesn't exist", Missing),
            (404, "", Missing),
            (404, "NOT_FOUND - home node 'a@b' of queue", QueueIsDown),
            (404, "'q' has crashed and failed to restart", QueueIsDown),
            (403, "", Forbidden),
            (405, "", Locked),
            (406, "", Unexplained),
            (406, timeout, ConsumerTimeout(Duration::from_millis(1500))),
            (406, size, TooLarge(8)),
            (530, "connection limit (0) is reached", ConnectionLimit),
            (541, "INTERNAL_ERROR", Unworded),
            (320, "", Closed),
        ] {
            assert_eq!(Refusal::read(code, text), refusal, "{text}");
        }
    }

    #[test]
    fn a_difference_gives_the_argument_and_as_much_of_its_value_as_there_is() {
        let value = |text: &str| Current::Value(text.into());
        for (shown, current) in [
            ("the value '50' of type 'signedint'", value("50")),
            ("'it's'", value("it's")),
            ("none", Current::Unset),
            ("the value '5...", Current::Cut("the value '5...".into())),
        ] {
            let text = format!(
                "PRECONDITION_FAILED - inequivalent arg 'x-a' for queue 'it's' in vhost '/': \
                 received none but current is {shown}"
            );
            let argument = "x-a".into();
            assert_eq!(Refusal::read(406, &text), Differs { argument, current });
        }
    }
}
