//! Which route a message takes.

use std::borrow::Cow;

use lapin::types::AMQPValue;

use super::pattern::Pattern;
use crate::format::headers;
use crate::format::record::Received;
use crate::model::Error;

/// The part of a message that the patterns are for.
#[derive(Debug)]
pub(super) enum Subject {
    RoutingKey,
    Type,
    Header(String),
}

#[derive(Debug)]
pub(crate) struct Selector {
    subject: Subject,
    patterns: Vec<Pattern>,
    has_fallback: bool,
}

impl Selector {
    pub(super) fn new<'a>(
        subject: Subject,
        patterns: impl Iterator<Item = &'a str>,
        has_fallback: bool,
    ) -> Self {
        Self {
            subject,
            patterns: patterns.map(Pattern::new).collect(),
            has_fallback,
        }
    }

    /// The route's number. The fallback comes after the last pattern.
    pub(crate) fn select(&self, message: &Received) -> Option<usize> {
        let matching = |value: Cow<'_, str>| self.patterns.iter().position(|it| it.matches(&value));
        (self.value(message).and_then(matching))
            .or(self.has_fallback.then_some(self.patterns.len()))
    }

    /// The error on the parked copy of a message that has no route.
    pub(crate) fn why_unrouted(&self, message: &Received) -> String {
        let subject = match &self.subject {
            Subject::RoutingKey => "routing key".into(),
            Subject::Type => "type".into(),
            Subject::Header(name) => format!("header `{name}`"),
        };
        match self.value(message) {
            Some(value) => format!("no route matches its {subject}, {value}"),
            None => format!("it has no {subject} that a route could match"),
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.patterns.is_empty() && !self.has_fallback {
            let text = "the router has no route; add one with `.route()`";
            return Err(Error::invalid(text));
        }
        for (index, pattern) in self.patterns.iter().enumerate() {
            let text = &pattern.text;
            if let Some(word) = pattern.partial_wildcard() {
                return Err(Error::invalid(format!(
                    "the route '{text}' has `*` inside the word '{word}'; a wildcard is a whole \
                     word between dots, as in 'order.*'"
                )));
            }
            if let Some(earlier) = self.patterns[..index].iter().find(|it| it.covers(pattern)) {
                return Err(Error::invalid(format!(
                    "the route '{text}' can never match, since '{}' comes first and takes all its \
                     messages; put the narrower route first, or remove one",
                    earlier.text
                )));
            }
        }
        Ok(())
    }

    fn value<'a>(&self, message: &'a Received) -> Option<Cow<'a, str>> {
        Some(match &self.subject {
            Subject::RoutingKey => message.route().1.into(),
            Subject::Type => message.properties().kind().as_ref()?.as_str().into(),
            Subject::Header(name) => match headers::get(message.properties(), name)? {
                AMQPValue::Boolean(switch) => switch.to_string().into(),
                AMQPValue::ByteArray(bytes) => str::from_utf8(bytes.as_slice()).ok()?.into(),
                value => match headers::as_text(value) {
                    Some(text) => text.into(),
                    None => headers::as_integer(value)?.to_string().into(),
                },
            },
        })
    }
}
