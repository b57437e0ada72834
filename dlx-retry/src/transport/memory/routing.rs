//! Exchanges and bindings.

use std::collections::{BTreeMap, BTreeSet};

use crate::format::headers::{self, as_text, field};
use crate::format::record::Delivery;
use crate::format::topology::{Binding, ExchangePart};
use crate::model::{Current, Error, Refusal};

/// By name, each with the bindings that lead from it.
#[derive(Default)]
pub(super) struct Exchanges(BTreeMap<String, (ExchangePart, Vec<Binding>)>);

impl Exchanges {
    pub(super) fn find(&self, name: &str) -> Result<(), Error> {
        let exists = name.is_empty() || self.0.contains_key(name);
        exists
            .then_some(())
            .ok_or_else(|| missing("exchange", name))
    }

    pub(super) fn declare(&mut self, wanted: &ExchangePart) -> Result<(), Error> {
        let Some((current, _)) = self.0.get(&wanted.name) else {
            (self.0).insert(wanted.name.clone(), (wanted.clone(), Vec::new()));
            return Ok(());
        };
        if current.kind != wanted.kind {
            Err(differs("type", Some(current.kind.into())))
        } else if current.internal != wanted.internal {
            Err(differs("internal", Some(current.internal.to_string())))
        } else if current.alternate != wanted.alternate {
            Err(differs("alternate-exchange", current.alternate.clone()))
        } else {
            Ok(())
        }
    }

    pub(super) fn delete(&mut self, name: &str, if_unused: bool) -> Result<(), Error> {
        if if_unused && self.0.get(name).is_some_and(|(_, from)| !from.is_empty()) {
            let text = format!("exchange '{name}' is in use");
            return Err(Error::refused(Refusal::Unexplained, text));
        }
        self.0.remove(name);
        self.unbind_where(|binding| binding.to_exchange && binding.destination == name);
        Ok(())
    }

    pub(super) fn bind(&mut self, binding: &Binding) -> Result<(), Error> {
        let source = self.0.get_mut(&binding.source);
        let (_, bindings) = source.ok_or_else(|| missing("exchange", &binding.source))?;
        if !bindings.contains(binding) {
            bindings.push(binding.clone());
        }
        Ok(())
    }

    pub(super) fn unbind(&mut self, binding: &Binding) {
        if let Some((_, bindings)) = self.0.get_mut(&binding.source) {
            bindings.retain(|other| other != binding);
        }
    }

    pub(super) fn unbind_where(&mut self, is_gone: impl Fn(&Binding) -> bool) {
        for (_, bindings) in self.0.values_mut() {
            bindings.retain(|binding| !is_gone(binding));
        }
    }

    /// The queues that the message's own exchange and routing key lead to.
    pub(super) fn route(&self, message: &Delivery) -> BTreeSet<String> {
        if message.exchange.as_str().is_empty() {
            return [message.routing_key.to_string()].into();
        }
        let (mut queues, mut seen) = (BTreeSet::new(), BTreeSet::new());
        let mut next = vec![message.exchange.as_str()];
        while let Some(name) = next.pop() {
            let Some((exchange, bindings)) = self.0.get(name).filter(|_| seen.insert(name)) else {
                continue;
            };
            let mut matching = bindings
                .iter()
                .filter(|it| matches(exchange.kind, it, message))
                .peekable();
            if matching.peek().is_none() {
                next.extend(exchange.alternate.as_deref());
            }
            for binding in matching {
                match binding.to_exchange {
                    true => next.push(&binding.destination),
                    false => drop(queues.insert(binding.destination.clone())),
                }
            }
        }
        queues
    }
}

fn matches(kind: &str, binding: &Binding, message: &Delivery) -> bool {
    match kind {
        "fanout" => true,
        "headers" => {
            let with_x =
                field(&binding.arguments, "x-match").and_then(as_text) == Some("all-with-x");
            (&binding.arguments).into_iter().all(|(name, value)| {
                let name = name.as_str();
                let is_skipped = name == "x-match" || (name.starts_with("x-") && !with_x);
                is_skipped || headers::get(&message.properties, name) == Some(value)
            })
        }
        _ => binding.key == message.routing_key.as_str(),
    }
}

pub(super) fn missing(what: &str, name: &str) -> Error {
    Error::refused(Refusal::Missing, format!("no {what} '{name}'"))
}

pub(super) fn differs(argument: &str, current: Option<String>) -> Error {
    let refusal = Refusal::Differs {
        argument: argument.into(),
        current: current.map_or(Current::Unset, Current::Value),
    };
    Error::refused(refusal, format!("it exists with another '{argument}'"))
}
