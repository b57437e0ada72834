//! What the management API says of queues, exchanges, bindings and feature flags.

use dlx_retry::Topology;
use serde::Deserialize;
use serde_json::Value;

use super::Policy;

/// One vhost. It reads a definitions file too.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Snapshot {
    pub(crate) vhost: String,
    /// RabbitMQ's major and minor version.
    pub(crate) version: Option<(u32, u32)>,
    pub(crate) queues: Vec<Queue>,
    pub(crate) exchanges: Vec<Exchange>,
    pub(crate) bindings: Vec<Binding>,
    /// Those of both layers.
    pub(crate) policies: Vec<Policy>,
    pub(crate) feature_flags: Vec<FeatureFlag>,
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
    /// It is null where `management.enable_queue_totals` is set.
    pub(crate) exclusive: Option<bool>,
    pub(crate) arguments: Value,
    /// The user policy that the broker has applied, if any. `None` if it didn't say.
    #[serde(skip)]
    pub(crate) applied_policy: Option<Option<String>>,
    /// This and all below are statistics, which come seconds late, or never.
    pub(crate) policy: Option<String>,
    /// The keys of both layers, merged.
    pub(crate) effective_policy_definition: Value,
    pub(crate) operator_policy: Option<String>,
    pub(crate) consumers: Option<u64>,
    pub(crate) messages: Option<u64>,
    pub(crate) messages_ready: Option<u64>,
    pub(crate) messages_unacknowledged: Option<u64>,
    pub(crate) messages_dlx: Option<u64>,
    pub(crate) messages_delayed: Option<u64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Exchange {
    pub(crate) name: String,
    #[serde(rename = "type")]
    pub(crate) kind: String,
    pub(crate) internal: bool,
    pub(crate) arguments: Value,
    /// As for a queue.
    #[serde(skip)]
    pub(crate) applied_policy: Option<Option<String>>,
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
pub(crate) struct FeatureFlag {
    pub(crate) name: String,
    pub(crate) state: String,
}

impl Snapshot {
    /// A vhost that has this topology and nothing else.
    pub(crate) fn planned(topology: &Topology) -> Self {
        let mut planned: Self =
            serde_json::from_str(&topology.definitions("/")).unwrap_or_default();
        for queue in &mut planned.queues {
            let kind = queue.argument("queue-type").and_then(Value::as_str);
            queue.kind = kind.unwrap_or_default().into();
        }
        planned
    }

    /// Adds the queues and exchanges of `other` that are not there yet.
    pub(crate) fn add_missing(&mut self, mut other: Self) {
        other.queues.retain(|it| self.queue(&it.name).is_none());
        other
            .exchanges
            .retain(|it| self.exchange(&it.name).is_none());
        self.queues.append(&mut other.queues);
        self.exchanges.append(&mut other.exchanges);
    }

    /// For just after a change, of which the statistics know nothing yet.
    pub(crate) fn forget_reported_definitions(&mut self) {
        for queue in &mut self.queues {
            queue.effective_policy_definition = Value::Null;
        }
    }

    pub(crate) fn is_before(&self, version: (u32, u32)) -> bool {
        self.version.is_some_and(|running| running < version)
    }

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

    pub(crate) fn argument(&self, key: &str) -> Option<&Value> {
        self.arguments.get(format!("x-{key}"))
    }
}

impl Exchange {
    pub(crate) fn alternate(&self) -> Option<&str> {
        self.arguments.get("alternate-exchange")?.as_str()
    }
}
