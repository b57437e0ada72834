//! Refuses a description of a work queue that cannot work, or that could lose messages.

use super::names::{check_key, check_name};
use super::routing::built_in_type;
use crate::model::Inlet;
use crate::model::{Error, Overflow, Queue};

const OWN_ARGUMENTS: [(&str, &str); 8] = [
    ("x-dead-letter-exchange", "use `park_to`"),
    ("x-dead-letter-routing-key", "use `park_to_key`"),
    (
        "x-dead-letter-strategy",
        "it is at-least-once wherever the broker allows",
    ),
    ("x-queue-type", "use `classic`"),
    ("x-overflow", "use `overflow`"),
    ("x-delivery-limit", "use the policy's `crashes`"),
    ("x-consumer-timeout", "use the policy's `timeout`"),
    (
        "x-expires",
        "a queue that expires takes its messages with it",
    ),
];

pub(super) fn check(queue: &Queue) -> Result<(), Error> {
    if queue.existing && (queue.classic || queue.overflow.is_some() || !queue.arguments.is_empty())
    {
        return Err(Error::invalid(
            "`Queue::existing` is never declared, so its settings would have no effect; \
             remove them, or use `Queue::new`",
        ));
    }
    if queue.overflow == Some(Overflow::RejectPublishDlx) && !queue.classic {
        return Err(Error::invalid(
            "`Overflow::RejectPublishDlx` needs a classic queue",
        ));
    }
    for (name, _) in &queue.arguments {
        check_name("an argument's name", name, 255)?;
        if let Some((_, instead)) = OWN_ARGUMENTS.iter().find(|(own, _)| own == name) {
            return Err(Error::invalid(format!(
                "the argument {name} cannot be set: {instead}"
            )));
        }
    }
    queue.bindings.iter().try_for_each(check_binding)?;
    if let Some((exchange, key)) = &queue.park_to {
        check_name(
            "the name of the exchange for parked messages",
            &exchange.name,
            255,
        )?;
        check_key(
            "the routing key for parked messages",
            key.as_deref().unwrap_or_default(),
            255,
        )?;
        let leads_back = queue.bindings.iter().any(|inlet| {
            inlet.exchange.name == exchange.name
                && key.as_ref().is_none_or(|key| match inlet.exchange.kind {
                    // A parked message keeps the headers that brought it here.
                    _ if inlet.selects_by_headers() => true,
                    Some("fanout" | "headers") => true,
                    Some("direct") => *key == inlet.key,
                    _ => topic_matches(&inlet.key, key),
                })
        });
        if leads_back {
            return Err(Error::invalid(
                "parked messages would be routed back to this queue; park them to another exchange or key",
            ));
        }
    }
    Ok(())
}

fn check_binding(inlet: &Inlet) -> Result<(), Error> {
    check_name("an exchange's name", &inlet.exchange.name, 255)?;
    check_key("a binding's routing key", &inlet.key, 255)?;
    for (name, _) in &inlet.arguments {
        check_name("the name of a binding's argument", name, 255)?;
    }
    if let Some(name) = inlet.skipped_argument() {
        return Err(Error::invalid(format!(
            "a headers exchange skips the argument {name}, unless x-match is all-with-x or any-with-x"
        )));
    }
    let known_type = built_in_type(&inlet.exchange.name).or(inlet.exchange.kind);
    known_type
        .and_then(|known_type| inlet.misfit(known_type))
        .map_or(Ok(()), |misfit| Err(Error::invalid(misfit)))
}

fn topic_matches(pattern: &str, key: &str) -> bool {
    let words: Vec<_> = key.split('.').collect();
    // `reached[n]` says that the pattern so far matches the first n words.
    let mut reached: Vec<_> = (0..=words.len()).map(|n| n == 0).collect();
    for part in pattern.split('.') {
        reached = (0..=words.len())
            .map(|n| match part {
                "#" => reached[..=n].contains(&true),
                _ => n > 0 && reached[n - 1] && (part == "*" || part == words[n - 1]),
            })
            .collect();
    }
    reached[words.len()]
}
