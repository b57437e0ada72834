//! Queues, exchanges and bindings as plain values.

use lapin::types::{AMQPValue, FieldTable, ShortString};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct QueuePart {
    pub(crate) name: String,
    pub(crate) arguments: FieldTable,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ExchangePart {
    pub(crate) name: String,
    pub(crate) kind: &'static str,
    pub(crate) internal: bool,
    pub(crate) alternate: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Binding {
    pub(crate) source: String,
    pub(crate) destination: String,
    pub(crate) to_exchange: bool,
    pub(crate) key: String,
    pub(crate) arguments: FieldTable,
}

/// Pieces that are declared together: exchanges, then queues, then bindings.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Parts {
    pub(crate) exchanges: Vec<ExchangePart>,
    pub(crate) queues: Vec<QueuePart>,
    pub(crate) bindings: Vec<Binding>,
}

impl Parts {
    /// Its exchanges and queues, and its bindings.
    pub(crate) fn bindings_apart(mut self) -> (Self, Self) {
        let bindings = Self {
            bindings: std::mem::take(&mut self.bindings),
            ..Self::default()
        };
        (self, bindings)
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.exchanges.extend(other.exchanges);
        self.queues.extend(other.queues);
        self.bindings.extend(other.bindings);
    }
}

impl ExchangePart {
    pub(crate) fn new(name: &str, kind: &'static str, alternate: Option<&str>) -> Self {
        Self {
            name: name.into(),
            kind,
            internal: false,
            alternate: alternate.map(Into::into),
        }
    }

    /// Tells it from a user's exchange of the same name, which we must not use or replace.
    pub(super) fn internal(self) -> Self {
        Self {
            internal: true,
            ..self
        }
    }

    pub(crate) fn arguments(&self) -> FieldTable {
        table(
            self.alternate
                .as_deref()
                .map(|name| ("alternate-exchange", text(name))),
        )
    }
}

impl Binding {
    pub(crate) fn new(source: &str, queue: &str, key: &str) -> Self {
        Self {
            source: source.into(),
            destination: queue.into(),
            to_exchange: false,
            key: key.into(),
            arguments: FieldTable::default(),
        }
    }
}

pub(super) fn text(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

pub(super) fn table<'a>(entries: impl IntoIterator<Item = (&'a str, AMQPValue)>) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in entries {
        table.insert(ShortString::truncated(name), value);
    }
    table
}
