//! Reads a queue's arguments over AMQP, which has no request for them.
//!
//! A declare with wrong arguments is refused, and the refusal gives the right value of one of them.
//! So a guess is corrected until the broker accepts it. Policies stay out of sight.

use std::collections::BTreeMap;

use lapin::types::{AMQPValue, FieldTable, ShortString};

use crate::format::headers::{as_integer, as_text, from_text};
use crate::format::topology::{Names, QueuePart, Topology};
use crate::model::{Current, Error, ErrorKind, Policy, Refusal};
use crate::transport::{Lifetime, Link, Request};

pub(super) const DEAD_LETTER_EXCHANGE: &str = "x-dead-letter-exchange";
const QUEUE_TYPE: &str = "x-queue-type";
/// The broker checks this argument of streams only when it creates a queue, and then refuses it.
const NEVER_CREATE: (&str, &str) = ("x-max-age", "dlx-retry only looks");
/// More than the arguments that the broker compares.
const MAX_GUESSES: usize = 32;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Arguments {
    pub(super) transient: bool,
    pub(super) auto_delete: bool,
    pub(super) values: BTreeMap<String, AMQPValue>,
}

impl Arguments {
    /// The work queue's. It needs configure permission, and never creates the queue.
    ///
    /// Each wrong guess is an error in the broker's log, so the first is a worker's own default.
    pub(super) async fn read(link: &Link, names: &Names) -> Result<Self, Error> {
        (Self::of_default_queue(names)?.correct(link, &names.work)).await
    }

    /// The same for a queue that is most likely a plain classic one.
    pub(super) async fn of_any_queue(link: &Link, queue: &str) -> Result<Self, Error> {
        let guess = Self {
            values: [(QUEUE_TYPE.into(), from_text("classic"))].into(),
            ..Self::default()
        };
        guess.correct(link, queue).await
    }

    async fn correct(self, link: &Link, queue: &str) -> Result<Self, Error> {
        let mut guess = self;
        for _ in 0..MAX_GUESSES {
            let Err(refusal) = guess.declare(link, queue).await else {
                return Ok(guess);
            };
            match refusal.refusal().and_then(|why| guess.corrected(why)) {
                // A stream would refuse every guess, for the argument that keeps it from being made.
                Some(better) if better.is_a("stream") => return Ok(better),
                Some(better) if better != guess => guess = better,
                _ => return Err(refusal),
            }
        }
        Err(Error::new(ErrorKind::Conflict, "they keep changing"))
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        as_text(self.values.get(name)?)
    }

    pub(super) fn number(&self, name: &str) -> Option<i64> {
        as_integer(self.values.get(name)?)
    }

    pub(super) fn is_a(&self, kind: &str) -> bool {
        self.text(QUEUE_TYPE) == Some(kind)
    }

    /// Whether it has a length limit, a TTL or an expiry, or is auto-delete.
    pub(super) fn has_a_limit(&self) -> bool {
        let limits = [
            "x-max-length",
            "x-max-length-bytes",
            "x-message-ttl",
            "x-expires",
        ];
        self.auto_delete || limits.iter().any(|name| self.number(name).is_some())
    }

    pub(super) fn is_set(&self, name: &str) -> bool {
        self.values.get(name) == Some(&AMQPValue::Boolean(true))
    }

    pub(super) fn of_default_queue(names: &Names) -> Result<Self, Error> {
        let queue = Topology::new(&names.work, &Policy::default())?.work_queue();
        let values = queue.iter().flat_map(|queue| &queue.arguments);
        Ok(Self {
            values: values
                .map(|(name, value)| (name.to_string(), value.clone()))
                .collect(),
            ..Self::default()
        })
    }

    async fn declare(&self, link: &Link, queue: &str) -> Result<(), Error> {
        let lifetime = Lifetime {
            transient: self.transient,
            auto_delete: self.auto_delete,
            exclusive: false,
        };
        let mut arguments = FieldTable::default();
        for (name, value) in &self.values {
            arguments.insert(ShortString::truncated(name), value.clone());
        }
        arguments.insert(NEVER_CREATE.0.into(), from_text(NEVER_CREATE.1));
        let name = queue.into();
        let declare = Request::DeclareQueue(&QueuePart { name, arguments }, lifetime);
        link.connection().await?.ask(declare).await.map(drop)
    }

    /// `None` if the refusal names no difference, or the broker has cut its text short. A value
    /// that is misread does no harm, because the broker then refuses the next guess too.
    fn corrected(&self, refusal: &Refusal) -> Option<Self> {
        let Refusal::Differs { argument, current } = refusal else {
            return None;
        };
        let (name, current) = match current {
            Current::Unset => (argument.as_str(), None),
            Current::Value(value) => (argument.as_str(), Some(value.as_str())),
            Current::Cut(_) => return None,
        };
        let mut next = self.clone();
        if name == DEAD_LETTER_EXCHANGE {
            // Someone else declared it, so the rest of our default is probably wrong too.
            let ours = ["x-overflow", "x-dead-letter-strategy", "x-delivery-limit"];
            next.values.retain(|name, _| !ours.contains(&name.as_str()));
        }
        match (name, current) {
            ("durable", _) => next.transient = current == Some("false"),
            ("auto_delete", _) => next.auto_delete = current == Some("true"),
            // With no type, a declare would be given the vhost's default.
            (QUEUE_TYPE, None) => drop(next.values.insert(name.into(), from_text("classic"))),
            (_, None) => drop(next.values.remove(name)),
            (_, Some(value)) => drop(next.values.insert(name.into(), typed(name, value))),
        }
        Some(next)
    }
}

fn typed(name: &str, value: &str) -> AMQPValue {
    let number = value.parse().map(AMQPValue::LongLongInt).ok();
    let flag = value.parse().map(AMQPValue::Boolean).ok();
    let is_a_name = name.starts_with("x-dead-letter-");
    (number.or(flag).filter(|_| !is_a_name)).unwrap_or_else(|| from_text(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn corrected(name: &str, current: &str) -> Option<Arguments> {
        let text = format!(
            "PRECONDITION_FAILED - inequivalent arg '{name}' for queue 'it's' in vhost '/': \
             received none but current is {current}"
        );
        Arguments::default().corrected(&Refusal::read(406, &text))
    }

    #[test]
    fn a_refusal_gives_the_value_with_its_type() {
        let ttl = corrected("x-message-ttl", "the value '50' of type 'signedint'");
        assert_eq!(ttl.unwrap().number("x-message-ttl"), Some(50));
        let exchange = corrected(DEAD_LETTER_EXCHANGE, "'7'").unwrap();
        assert_eq!(exchange.text(DEAD_LETTER_EXCHANGE), Some("7"));
        assert!(corrected("durable", "'false'").unwrap().transient);
    }

    #[test]
    fn a_refusal_that_was_cut_short_gives_nothing() {
        assert_eq!(corrected("x-message-ttl", "the value '50' of ty..."), None);
    }
}
