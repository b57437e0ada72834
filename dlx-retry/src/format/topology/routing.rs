//! Whether a user's binding means what it says on an exchange of a given type.

use crate::format::headers::as_text;
use crate::model::Inlet;

/// The types whose routing is known. A plugin's may give any meaning to a binding.
pub(crate) const EXCHANGE_TYPES: [&str; 4] = ["direct", "topic", "fanout", "headers"];

/// The messages that a binding asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted {
    Everything,
    /// Those with exactly this key.
    Key,
    /// Those whose key fits a pattern.
    Pattern,
    /// Those with certain headers.
    Headers,
    /// Whatever the exchange makes of a plain key.
    AnyUseOfKey,
    /// Whatever the exchange gives to a binding with no key.
    Unspecified,
}

impl Inlet {
    /// Why the binding would not do what it says on an exchange of this type, if it wouldn't.
    pub(crate) fn misfit(&self, exchange_type: &str) -> Option<String> {
        let wanted = self.wanted();
        let everything = wanted == Wanted::Everything;
        let effect = match exchange_type {
            _ if wanted == Wanted::Unspecified => return None,
            "direct" | "topic" | "fanout" if wanted == Wanted::Headers => "ignores headers",
            "direct" if everything || wanted == Wanted::Pattern => "routes only that exact key",
            "topic" if everything && self.key != "#" => "routes only the keys that fit",
            "topic" if wanted == Wanted::Key && self.has_wildcard() => "reads the key as a pattern",
            "fanout" if matches!(wanted, Wanted::Key | Wanted::Pattern) => {
                "ignores the key and routes everything"
            }
            "headers" if !everything && wanted != Wanted::Headers => "ignores the key",
            _ => return None,
        };
        let remedy = match exchange_type {
            "headers" => "name the headers with `Queue::bind_with`".into(),
            other => format!("describe it as `Exchange::{other}`, and bind it to suit"),
        };
        Some(format!(
            "'{}' is a {exchange_type} exchange, which {effect}, so the binding with key '{}' \
             cannot mean what it says; {remedy}, or use another exchange",
            self.exchange.name, self.key
        ))
    }

    /// The type that the binding was most likely written for.
    pub(crate) fn likely_type(&self) -> &'static str {
        self.exchange.kind.unwrap_or(match self.wanted() {
            Wanted::Headers => "headers",
            _ if self.has_wildcard() || self.key.contains('.') => "topic",
            _ => "direct",
        })
    }

    /// An argument that a headers exchange would skip, and so route more than was asked.
    pub(super) fn skipped_argument(&self) -> Option<&str> {
        let mode = self.arguments.iter().find(|(name, _)| name == "x-match");
        let mode = mode.and_then(|(_, mode)| as_text(mode));
        let skips = !mode.is_some_and(|mode| mode.ends_with("-with-x"))
            && (mode.is_some() || self.exchange.kind == Some("headers"));
        let mut names = self.argument_names();
        names.find(|name| skips && name.starts_with("x-") && *name != "x-match")
    }

    pub(super) fn selects_by_headers(&self) -> bool {
        // The other `x-` arguments are for plugins.
        self.argument_names()
            .any(|name| name == "x-match" || !name.starts_with("x-"))
    }

    fn wanted(&self) -> Wanted {
        match self.exchange.kind {
            _ if self.selects_by_headers() => Wanted::Headers,
            Some("fanout") => Wanted::Everything,
            Some("headers") if self.key.is_empty() => Wanted::Everything,
            _ if self.key.is_empty() => Wanted::Unspecified,
            Some("direct") => Wanted::Key,
            _ if self.key == "#" => Wanted::Everything,
            _ if self.has_wildcard() => Wanted::Pattern,
            Some(_) => Wanted::Key,
            None => Wanted::AnyUseOfKey,
        }
    }

    fn has_wildcard(&self) -> bool {
        self.key.split('.').any(|word| matches!(word, "*" | "#"))
    }

    fn argument_names(&self) -> impl Iterator<Item = &str> {
        self.arguments.iter().map(|(name, _)| name.as_str())
    }
}

/// The type of an exchange that the broker provides.
pub(super) fn built_in_type(name: &str) -> Option<&'static str> {
    match name.strip_prefix("amq.")? {
        "direct" => Some("direct"),
        "fanout" => Some("fanout"),
        "headers" | "match" => Some("headers"),
        "topic" | "rabbitmq.trace" | "rabbitmq.log" | "rabbitmq.event" => Some("topic"),
        _ => None,
    }
}
