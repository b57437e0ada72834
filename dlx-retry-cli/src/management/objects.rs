//! What the management API says of queues, exchanges, bindings and policies.

use serde::Deserialize;
use serde_json::Value;

/// One vhost. It reads a definitions file too.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Snapshot {
    pub(crate) vhost: String,
    pub(crate) queues: Vec<Queue>,
    pub(crate) exchanges: Vec<Exchange>,
    pub(crate) bindings: Vec<Binding>,
    /// `None` if the account may not see them.
    pub(crate) policies: Option<Vec<Policy>>,
}

/// Tables are `Value`s, because some versions write an empty one as `[]`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Queue {
    pub(crate) name: String,
    #[serde(rename = "type")]
    pub(crate) kind: String,
    pub(crate) durable: bool,
    pub(crate) auto_delete: bool,
    pub(crate) exclusive: bool,
    pub(crate) arguments: Value,
    pub(crate) policy: Option<String>,
    pub(crate) operator_policy: Option<String>,
    pub(crate) effective_policy_definition: Value,
    pub(crate) consumers: Option<u64>,
    pub(crate) messages: Option<u64>,
    pub(crate) messages_ready: Option<u64>,
    pub(crate) messages_unacknowledged: Option<u64>,
    pub(crate) messages_dlx: Option<u64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Exchange {
    pub(crate) name: String,
    pub(crate) arguments: Value,
    pub(crate) policy: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Binding {
    pub(crate) source: String,
    pub(crate) destination: String,
    pub(crate) routing_key: String,
    pub(crate) arguments: Value,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Policy {
    pub(crate) name: String,
    pub(crate) definition: Value,
}

impl Snapshot {
    pub(crate) fn queue(&self, name: &str) -> Option<&Queue> {
        self.queues.iter().find(|queue| queue.name == name)
    }

    pub(crate) fn exchange(&self, name: &str) -> Option<&Exchange> {
        self.exchanges.iter().find(|exchange| exchange.name == name)
    }

    pub(crate) fn bindings_from<'a>(
        &'a self,
        source: &'a str,
    ) -> impl Iterator<Item = &'a Binding> {
        self.bindings
            .iter()
            .filter(move |binding| binding.source == source)
    }
}

impl Queue {
    /// Dead letters that it keeps until their next queue confirms them.
    pub(crate) fn held(&self) -> Option<u64> {
        self.messages_dlx.or_else(|| {
            let counted = self
                .messages_ready?
                .saturating_add(self.messages_unacknowledged?);
            Some(self.messages?.saturating_sub(counted))
        })
    }

    pub(crate) fn policy_is_known(&self) -> bool {
        !self.effective_policy_definition.is_null()
    }

    pub(crate) fn argument(&self, key: &str) -> Option<&Value> {
        self.arguments.get(format!("x-{key}"))
    }

    pub(crate) fn by_policy(&self, key: &str) -> Option<&Value> {
        self.effective_policy_definition.get(key)
    }

    pub(crate) fn setting(&self, key: &str) -> Option<&Value> {
        self.argument(key).or(self.by_policy(key))
    }
}

impl Exchange {
    pub(crate) fn alternate(&self) -> Option<&str> {
        self.arguments.get("alternate-exchange")?.as_str()
    }
}
