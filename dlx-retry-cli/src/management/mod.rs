//! RabbitMQ's management API. Only `dlx check --fix` writes to it.

mod client;
mod objects;
mod policy;

use std::collections::HashMap;

use dlx_retry::Role;
use serde::Deserialize;
use serde_json::{Value, json};

use self::client::Client;
pub(crate) use self::objects::{Binding, Exchange, Queue, Snapshot};
pub(crate) use self::policy::{Definition, Layer, Policy};
use crate::broker::Broker;
use crate::exit::{Code, Outcome};

/// Where statistics are off, the broker counts messages only if it is asked to.
const QUEUE_COLUMNS: &str = "?enable_queue_totals=true&columns=name,type,durable,auto_delete,exclusive,arguments,policy,\
    effective_policy_definition,operator_policy,consumers,messages,messages_ready,\
    messages_unacknowledged,messages_dlx,messages_delayed";

pub(crate) struct Management {
    client: Client,
}

impl Management {
    /// `None` without `--management`.
    pub(crate) fn new(broker: &Broker) -> Outcome<Option<Self>> {
        let client = broker
            .management
            .as_deref()
            .map(|url| Client::new(url, broker));
        Ok(client.transpose()?.map(|client| Self { client }))
    }

    pub(crate) fn queues(&self) -> Outcome<Vec<Queue>> {
        self.client.list("queues", QUEUE_COLUMNS)
    }

    pub(crate) fn require<'a>(&self, queues: &'a [Queue], name: &str) -> Outcome<&'a Queue> {
        let found = queues.iter().find(|queue| queue.name == name);
        found.ok_or_else(|| self.unknown(queues, name))
    }

    /// Looks at this vhost, not at the one in `--url`.
    pub(crate) fn in_vhost(mut self, vhost: &str) -> Self {
        self.client.vhost = vhost.into();
        self
    }

    /// Everything that an audit of `work` needs. Refuses a name that none of the queues has.
    pub(crate) fn snapshot_of(&self, work: &str) -> Outcome<Snapshot> {
        let snapshot = self.snapshot()?;
        if family(&snapshot.queues, work).is_empty() {
            return Err(self.unknown(&snapshot.queues, work));
        }
        Ok(snapshot)
    }

    pub(crate) fn snapshot(&self) -> Outcome<Snapshot> {
        let client = &self.client;
        let mut queues = self.queues()?;
        let overview: Value = client.get("overview", "?columns=rabbitmq_version")?;
        let version = overview["rabbitmq_version"].as_str().unwrap_or_default();
        let mut numbers = version.split('.').map_while(|number| number.parse().ok());
        let version = numbers.next().zip(numbers.next());
        let mut policies = Vec::new();
        for layer in Layer::BOTH {
            let listed = client.list(layer.path(), "")?.into_iter();
            policies.extend(listed.map(|policy| Policy { layer, ..policy }));
        }
        policies.retain(|policy| !policy.is_placeholder());
        let mut applied = self.applied_policies("queues")?;
        for queue in &mut queues {
            queue.applied_policy = applied.remove(&queue.name);
            if queue.applied_policy.as_ref() != Some(&queue.policy) {
                // Its statistics are from before the last change.
                queue.effective_policy_definition = Value::Null;
            }
        }
        let mut exchanges: Vec<Exchange> =
            client.list("exchanges", "?columns=name,type,internal,arguments")?;
        let mut applied = self.applied_policies("exchanges")?;
        for exchange in &mut exchanges {
            exchange.applied_policy = applied.remove(&exchange.name);
        }
        Ok(Snapshot {
            vhost: client.vhost.clone(),
            version,
            queues,
            exchanges,
            bindings: client.list("bindings", "")?,
            policies,
            // Older versions show these only to an administrator, and have none that matter here.
            feature_flags: if version >= Some((3, 13)) {
                client.get("feature-flags", "")?
            } else {
                Vec::new()
            },
        })
    }

    /// By the name of the queue or exchange. Asked for without statistics, it is never late.
    fn applied_policies(&self, objects: &str) -> Outcome<HashMap<String, Option<String>>> {
        #[derive(Deserialize)]
        struct Object {
            name: String,
            policy: Option<String>,
            state: Option<String>,
        }
        let query = "?disable_stats=true&columns=name,policy,state";
        let mut listed: Vec<Object> = self.client.list(objects, query)?;
        // A queue that is down is listed without its policy.
        listed.retain(|it| it.state.as_deref() != Some("down"));
        Ok(listed.into_iter().map(|it| (it.name, it.policy)).collect())
    }

    /// The broker does that after any change, so this sets a policy that matches nothing, and
    /// deletes it.
    pub(crate) fn apply_all_again(&self) -> Outcome {
        let placeholder = Policy::placeholder();
        self.set(&placeholder)?;
        (self.client).delete(Layer::User.path(), &placeholder.name, "policymaker")
    }

    pub(crate) fn set(&self, policy: &Policy) -> Outcome {
        let tag = match policy.layer {
            Layer::User => "policymaker",
            Layer::Operator => "administrator",
        };
        let body = json!({
            "pattern": policy.pattern, "apply-to": policy.apply_to,
            "priority": policy.priority as i64, "definition": policy.definition,
        });
        self.client
            .put(policy.layer.path(), &policy.name, &body, tag)
    }

    fn unknown(&self, queues: &[Queue], name: &str) -> crate::exit::Exit {
        let known = match &work_queues(queues)[..] {
            [] => "no queue there has a parking lot".into(),
            names if names.len() > 10 => "`dlx status` lists the work queues".into(),
            names => format!("these have a parking lot: {}", names.join(", ")),
        };
        let vhost = &self.client.vhost;
        Code::NotFound.because(format!(
            "there is no queue '{name}' in the vhost '{vhost}'; {known}"
        ))
    }
}

/// Other tools name queues `.parked` too, but don't put `.suspects` beside them.
pub(crate) fn work_queues(queues: &[Queue]) -> Vec<&str> {
    let before = |suffix| {
        let names = queues
            .iter()
            .filter_map(|queue| queue.name.strip_suffix(suffix));
        names.collect::<std::collections::BTreeSet<_>>()
    };
    before(".parked")
        .intersection(&before(".suspects"))
        .copied()
        .collect()
}

/// The work queue and the queues beside it, in order.
pub(crate) fn family<'a>(queues: &'a [Queue], work: &str) -> Vec<(Role, &'a Queue)> {
    let mut family: Vec<_> = queues
        .iter()
        .filter_map(|queue| Some((Role::of(work, &queue.name)?, queue)))
        .collect();
    family.sort_by_key(|(role, _)| *role);
    family
}
