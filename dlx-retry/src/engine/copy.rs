//! The copy that a move publishes, and why it is parked if it is.

use std::time::{Duration, SystemTime};

use super::verdict::{Destination, Move};
use crate::format::headers;
use crate::format::record::Received;
use crate::format::record::copy::{Copy, MAX_ERROR, ParkedStamp, Purpose, Stamp, copy};
use crate::model::{Cause, Decision, Policy, Reason};
use crate::support::text::printable;

/// A failed attempt.
#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub(crate) decision: Decision,
    /// One printable line.
    pub(crate) text: String,
    /// The same without what may quote the body.
    pub(crate) logged: String,
    /// Whether it was a whole batch's, and so may be another item's.
    pub(crate) is_shared: bool,
}

/// Who makes a copy, and when.
pub(crate) struct Author<'a> {
    pub(crate) queue: &'a str,
    pub(crate) policy: &'a Policy,
    pub(crate) handler: &'a str,
    pub(crate) route: Option<&'a str>,
    /// Set if the message matches no route.
    pub(crate) why_unrouted: Option<&'a str>,
    pub(crate) is_from_ordered_queue: bool,
    pub(crate) host: &'a str,
    pub(crate) frame_max: usize,
    pub(crate) time: SystemTime,
    /// Any random number. It becomes a parked message's id.
    pub(crate) id: u64,
}

pub(crate) fn copy_for(
    plan: Move,
    message: &Received,
    fault: Option<&Fault>,
    author: &Author<'_>,
) -> (Copy, Option<Cause>) {
    let cause = match plan.to {
        Destination::ParkingLot(reason) => Some(Cause {
            reason,
            error: match fault {
                Some(fault) => fault.text.clone(),
                None => why_it_was_not_run(message, reason, author),
            },
            kind: fault.and_then(|fault| fault.decision.kind),
            attempts: plan.failures,
        }),
        _ => None,
    };
    let (time, failed) = (author.time, fault.is_some() || cause.is_some());
    // A time in the future would let a message be postponed for ever.
    let first_failure = message.history.first_failure.map(|first| first.min(time));
    let (exchange, routing_key) = message.route();
    let stamp = Stamp {
        queue: author.queue,
        exchange,
        routing_key,
        failures: plan.failures,
        interruptions: plan.interruptions,
        first_failure: first_failure.or(failed.then_some(time)),
        purpose: match (&cause, plan.to) {
            (Some(cause), _) => Purpose::Parked(ParkedStamp {
                id: author.id,
                cause,
                kind: cause.kind.or_else(|| recorded(message, headers::KIND)),
                time,
                handler: author.handler,
                route: author.route,
                host: author.host,
            }),
            (_, Destination::Ordered { place, delay }) => Purpose::Ordered {
                place,
                due: match delay {
                    // The header is cut to whole milliseconds, and a retry must not be early.
                    Some(delay) => Some(time + delay + Duration::from_millis(1)),
                    None if author.is_from_ordered_queue => {
                        headers::time(&message.delivery.properties, headers::DUE)
                    }
                    None => None,
                },
            },
            (_, Destination::ActiveWorker) => Purpose::Suspect,
            (_, Destination::Holding(_)) => plan.rest.map_or(Purpose::Plain, Purpose::Waiting),
            _ => Purpose::Plain,
        },
    };
    // Federation reads its header to keep the copy from travelling back to the other site.
    let hops = headers::get(&message.delivery.properties, headers::RECEIVED_FROM)
        .filter(|_| plan.to == Destination::ParkingLot(Reason::Federated));
    let with_hops = hops.map(|hops| {
        let mut table = message.properties().headers().clone().unwrap_or_default();
        table.insert(headers::RECEIVED_FROM.into(), hops.clone());
        message.properties().clone().with_headers(table)
    });
    let properties = with_hops.as_ref().unwrap_or(message.properties());
    (copy(properties, stamp, author.frame_max), cause)
}

fn why_it_was_not_run(message: &Received, reason: Reason, author: &Author<'_>) -> String {
    if let Some(error) = recorded(message, headers::ERROR) {
        return printable(error, MAX_ERROR);
    }
    match reason {
        Reason::Federated => {
            "it is a copy of another site's retry; a policy federates the exchanges that \
             retries go through, and `dlx check` has the remedy"
                .into()
        }
        Reason::Crash => format!(
            "the process ended {} times while running only this message",
            author.policy.crashes
        ),
        Reason::Unrouted => printable(author.why_unrouted.unwrap_or_default(), 1024),
        Reason::Undecodable => "the key function of `ordered_by` panicked".into(),
        Reason::Exhausted => "it came back with its retries already spent".into(),
        Reason::Unmovable => "its headers are too large to be published again".into(),
        Reason::Unreadable => {
            let cause = headers::text(&message.delivery.properties, headers::UNREADABLE);
            printable(cause.unwrap_or_default(), 255)
        }
        reason => format!("dead-lettered by the broker: {reason}"),
    }
}

/// A header of the copy that the parking lot had no room for, if this is such a copy.
fn recorded<'a>(message: &'a Received, name: &str) -> Option<&'a str> {
    message.history.to_be_parked?;
    headers::text(&message.delivery.properties, name)
}
