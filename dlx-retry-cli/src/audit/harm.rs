//! What each key of a policy does to a queue or exchange of ours.

use dlx_retry::Role;
use serde_json::Value;

use super::Level::{self, Danger, Warning};
use super::ours::NO_LIMIT;
use super::target::{Object, Target};
use crate::management::{Layer, Policy};

/// The broker's own consumer timeout, in milliseconds, unless it is configured otherwise.
const USUAL_CONSUMER_TIMEOUT: i64 = 30 * 60 * 1000;

const EXPIRES: Harm = (
    Danger,
    "the queue is deleted, with its messages, when it is unused",
);
const AT_MOST_ONCE: Harm = (
    Danger,
    "dead-lettering is at most once, and a broker crash can lose retries",
);

/// How grave it is, and what happens.
pub(super) type Harm = (Level, &'static str);

/// Each key of `policy` that harms `target`, and how.
pub(super) fn all<'a>(target: &Target, policy: &'a Policy) -> Vec<(&'a str, &'a Value, Harm)> {
    let harms = policy.definition.iter().filter_map(|(key, value)| {
        let harm = match target.object {
            Object::Queue(Role::Work, _) => to_work_queue(target, key, value),
            Object::Queue(role, _) => to_side_queue(target, role, key, value),
            Object::Exchange {
                internal,
                has_alternate,
                ..
            } => to_exchange(internal, has_alternate, key),
        };
        Some((key.as_str(), value, harm?))
    });
    harms.collect()
}

/// Whether a policy that replaces `policy` on `target` should leave this key out.
///
/// The work queue is the user's, and loses only what harms it. The queues beside it also lose
/// what harms only one of the others, so that a single policy can serve them all.
pub(super) fn is_unwanted(target: &Target, policy: &Policy, key: &str, value: &Value) -> bool {
    match target.object {
        Object::Queue(Role::Work, _) => all(target, policy).iter().any(|(it, ..)| *it == key),
        Object::Queue(..) => match key {
            "message-ttl" | "expires" | "max-length" | "max-length-bytes" => true,
            "consumer-timeout" | "federation-upstream" | "federation-upstream-set" => true,
            "delivery-limit" => is_below(value, NO_LIMIT),
            "overflow" => value != "reject-publish",
            _ => key.starts_with("delayed-retry-"),
        },
        Object::Exchange { .. } => to_exchange(false, false, key).is_some(),
    }
}

/// Of a policy's number and an argument the broker takes the lower, but a negative one is none.
fn is_below(value: &Value, limit: i64) -> bool {
    value.as_i64().is_some_and(|it| (0..limit).contains(&it))
}

fn shortens_timeout(target: &Target, value: &Value) -> bool {
    let declared = target.argument("consumer-timeout").and_then(Value::as_i64);
    is_below(value, declared.unwrap_or(USUAL_CONSUMER_TIMEOUT))
}

/// Whether the policies, taken together, leave this word in force.
fn prevails(target: &Target, key: &str, value: &Value) -> bool {
    let by_operator = target.by_layer(Layer::Operator, key);
    by_operator.is_none_or(|word| word == value)
}

/// Its limits are not here: `work_queue` asks where the messages that they push out go.
fn to_work_queue(target: &Target, key: &str, value: &Value) -> Option<Harm> {
    let declares = |key, word: &str| target.argument(key).is_some_and(|it| it == word);
    let declared_by_us = declares("dead-letter-exchange", &format!("{}.dlx", target.name));
    let ladder = declared_by_us
        && declares("dead-letter-strategy", "at-least-once")
        && declares("overflow", "reject-publish");
    let limit = target.argument("delivery-limit").and_then(Value::as_i64);
    Some(match key {
        "expires" => EXPIRES,
        "overflow" if ladder && value != "reject-publish" && prevails(target, key, value) => {
            AT_MOST_ONCE
        }
        "delivery-limit" if declared_by_us && limit.is_some_and(|it| is_below(value, it)) => (
            Danger,
            "the broker parks messages early, without their error",
        ),
        "dead-letter-routing-key" if ladder && target.argument(key).is_none() => (
            Warning,
            "a nacked message goes to the first delay, whatever its step; a worker that sees \
             this retries by move instead",
        ),
        "consumer-timeout" if shortens_timeout(target, value) => (
            Warning,
            "the broker takes a message back from a handler that runs longer, whatever the \
             handler's own timeout",
        ),
        _ => return None,
    })
}

fn to_side_queue(target: &Target, role: Role, key: &str, value: &Value) -> Option<Harm> {
    // A quorum queue takes `reject-publish-dlx`, which it lacks, for `drop-head`.
    let drops_head = target
        .by_policy("overflow")
        .is_some_and(|it| it != "reject-publish");
    let delay = role.delay().map(|delay| delay.as_millis() as i64);
    let removed = |problem| match role {
        Role::Aside => (
            Danger,
            "it sends messages on to the work queue, whether or not that has room for them",
        ),
        Role::Ordered => (
            Danger,
            "it parks messages that were only waiting, and their keys go on without them",
        ),
        _ => (Danger, problem),
    };
    Some(match (key, delay) {
        ("expires", _) => EXPIRES,
        ("max-length", _) if !is_below(value, NO_LIMIT) => return None,
        ("overflow", Some(_)) if value != "reject-publish" && prevails(target, key, value) => {
            AT_MOST_ONCE
        }
        ("overflow", None)
            if value != "reject-publish"
                && prevails(target, key, value)
                && target.has_length_limit() =>
        {
            removed("its oldest messages are dropped when it is full")
        }
        ("max-length" | "max-length-bytes", Some(_)) if drops_head => {
            (Danger, "its delay is cut short when it is full")
        }
        ("max-length" | "max-length-bytes", _) if !drops_head => (
            Warning,
            "it refuses messages when it is full, which can stall the workers",
        ),
        ("message-ttl", Some(delay)) if is_below(value, delay) => {
            (Danger, "its delay is cut short")
        }
        ("message-ttl", None) => removed("its messages are dropped at that age"),
        // The rest act on a queue that is read, which a holding queue never is.
        (_, Some(_)) => return None,
        ("delivery-limit", _) if is_below(value, NO_LIMIT) => removed(
            "a message is dropped once it has been put back that often, by a reader that is \
             killed or by another tool",
        ),
        ("delayed-retry-type", _)
            if value != "disabled"
                && prevails(target, key, value)
                && target.numbers("delayed-retry-min").any(|least| least > 0) =>
        {
            (
                Danger,
                "a message that is looked at and put back is hidden for a time, even from counts",
            )
        }
        ("consumer-timeout", _) if shortens_timeout(target, value) => (
            Warning,
            "the broker takes its messages back from a reader that holds them longer",
        ),
        ("federation-upstream" | "federation-upstream-set", _) => (
            Danger,
            "reading it takes messages from another site's queue of the same name",
        ),
        _ => return None,
    })
}

fn to_exchange(internal: bool, has_alternate: bool, key: &str) -> Option<Harm> {
    Some(match key {
        "alternate-exchange" if !has_alternate && internal => (
            Warning,
            "retries that return while the work queue is missing go astray",
        ),
        // A copy that an alternate exchange takes is confirmed, though it never reached its queue.
        "alternate-exchange" if !has_alternate => (
            Danger,
            "that gives it an alternate exchange, and a copy for a missing queue goes astray \
             unnoticed",
        ),
        "federation-upstream" | "federation-upstream-set" if !internal => (
            Danger,
            "copies of another site's retries and parked messages arrive here, where a worker \
             parks them as federated",
        ),
        _ => return None,
    })
}
