//! Which policies are in force on each of our queues and exchanges.
//!
//! The broker reports that only for what exists, and an operator policy only among its statistics,
//! which are late or switched off. So it is worked out here from the policies themselves, by the
//! broker's rules, and then compared with the report.

use std::time::Duration;

use dlx_retry::Role;
use dlx_retry_syntax::limits::MAX_DELAY;
use serde_json::Value;

use super::applied::{self, Mismatch};
use super::ours;
use super::pattern::Pattern;
use crate::management::{Exchange, Layer, Policy, Queue, Snapshot};

/// A queue or exchange of ours, and the policies on it.
#[derive(Clone)]
pub(super) struct Target<'a> {
    pub(super) name: String,
    pub(super) object: Object<'a>,
    /// For one that stands for all that workers may declare later: a pattern for the part of
    /// their names that follows the work queue's name and a dot.
    pub(super) later: Option<&'static str>,
    /// Every policy that applies to it. The highest priority is first.
    pub(super) policies: Vec<&'a Policy>,
    /// The policies whose patterns could not be tried on its name.
    pub(super) untried: Vec<&'a Policy>,
    pub(super) mismatch: Option<Mismatch<'a>>,
}

#[derive(Clone, Copy)]
pub(super) enum Object<'a> {
    /// A queue that is not declared yet has only a role.
    Queue(Role, Option<&'a Queue>),
    Exchange {
        internal: bool,
        has_alternate: bool,
        /// `None` if it is not declared yet.
        reported: Option<&'a Exchange>,
    },
}

/// The work queue first, and those that are declared later last.
pub(super) fn all<'a>(snapshot: &'a Snapshot, work: &str) -> Vec<Target<'a>> {
    let queues = ours::queues(snapshot, work).into_iter();
    let queues = queues.map(|(role, it)| (it.name.clone(), Object::Queue(role, Some(it)), None));
    let exchanges = ours::exchanges(snapshot, work).into_iter().map(|it| {
        let object = Object::Exchange {
            internal: it.internal,
            has_alternate: it.alternate().is_some(),
            reported: Some(it),
        };
        (it.name.clone(), object, None)
    });
    let later = later(MAX_DELAY)
        .map(|(example, pattern, object)| (format!("{work}.{example}"), object, Some(pattern)));
    let policies = snapshot.policies.iter();
    let mut policies: Vec<_> = policies.map(|it| (it, Pattern::new(&it.pattern))).collect();
    policies.sort_by(|(one, _), (other, _)| other.priority.total_cmp(&one.priority));

    let targets = queues.chain(exchanges).chain(later);
    let targets = targets.map(|(name, object, later)| {
        let (mut applying, mut untried) = (Vec::new(), Vec::new());
        for (policy, pattern) in &policies {
            match object
                .can_have(policy, snapshot)
                .then(|| pattern.matches(&name))
            {
                Some(Some(true)) => applying.push(*policy),
                Some(None) if object.is_reported_with(policy) => applying.push(*policy),
                Some(None) => untried.push(*policy),
                _ => {}
            }
        }
        let mut target = Target {
            name,
            object,
            later,
            policies: applying,
            untried,
            mismatch: None,
        };
        applied::compare(&mut target);
        target
    });
    targets.collect()
}

/// For each sort of name that workers add over time: an example, a pattern, and what it names.
fn later(delay: Duration) -> [(String, &'static str, Object<'static>); 4] {
    let text = dlx_retry_syntax::format_duration(delay);
    let exchange = Object::Exchange {
        internal: false,
        has_alternate: true,
        reported: None,
    };
    let [step, wait] = [Role::Step(1, delay), Role::Wait(delay)].map(|it| Object::Queue(it, None));
    [
        (
            format!("retry.1.{text}"),
            r"retry\.[0-9]+\.([0-9]+(ms|[dhms]))+(\.aside)?",
            step,
        ),
        (
            format!("wait.{text}"),
            r"wait\.(([0-9]+(ms|[dhms]))+(\.aside)?|aside)",
            wait,
        ),
        ("steps.00000000".into(), r"steps\.[0-9a-f]{8}", exchange),
        ("first.00000000".into(), r"first\.[0-9a-f]{8}", exchange),
    ]
}

impl<'a> Target<'a> {
    pub(super) fn is_work_queue(&self) -> bool {
        matches!(self.object, Object::Queue(Role::Work, _))
    }

    pub(super) fn queue(&self) -> Option<&'a Queue> {
        match self.object {
            Object::Queue(_, queue) => queue,
            Object::Exchange { .. } => None,
        }
    }

    /// The policies of a layer that share its highest priority. The broker may pick any of them at
    /// any time. The one that it last reported is first.
    pub(super) fn in_force(&self, layer: Layer) -> Vec<&'a Policy> {
        let mut found = self.policies.clone();
        found.retain(|policy| policy.layer == layer);
        let highest = found.first().map(|policy| policy.priority);
        found.retain(|policy| Some(policy.priority) == highest);
        found.sort_by_key(|policy| !self.object.is_reported_with(policy));
        found
    }

    /// With only the first of the user policies in force, whose keys a shield would keep.
    pub(super) fn without_ties(&self) -> Self {
        let (mut target, tied) = (self.clone(), self.in_force(Layer::User));
        (target.policies).retain(|policy| !tied.iter().skip(1).any(|it| it == policy));
        target
    }

    pub(super) fn argument(&self, key: &str) -> Option<&'a Value> {
        self.queue()?.argument(key)
    }

    pub(super) fn by_layer(&self, layer: Layer, key: &str) -> Option<&'a Value> {
        let mut policies = self.in_force(layer).into_iter();
        policies.find_map(|policy| policy.definition.get(key))
    }

    /// The operator's value first. That is the one in force unless it is a number.
    pub(super) fn by_policy(&self, key: &str) -> Option<&'a Value> {
        let by_operator = self.by_layer(Layer::Operator, key);
        by_operator.or_else(|| self.by_layer(Layer::User, key))
    }

    /// Each number that its argument or a policy gives for this key.
    pub(super) fn numbers(&self, key: &str) -> impl Iterator<Item = i64> + use<'a> {
        let [user, operator] = Layer::BOTH.map(|layer| self.by_layer(layer, key));
        let values = [self.argument(key), user, operator].into_iter();
        values.filter_map(|value| value?.as_i64())
    }

    pub(super) fn has_length_limit(&self) -> bool {
        self.numbers("max-length")
            .any(|limit| limit < ours::NO_LIMIT)
            || self.numbers("max-length-bytes").next().is_some()
    }
}

impl<'a> Object<'a> {
    pub(super) fn apply_to(self) -> &'static str {
        match self {
            Self::Queue(..) => "queues",
            Self::Exchange { .. } => "exchanges",
        }
    }

    /// The name of the user policy that the broker has applied, if any. `None` if it didn't say.
    pub(super) fn applied_policy(self) -> Option<Option<&'a str>> {
        let applied = match self {
            Self::Queue(_, queue) => &queue?.applied_policy,
            Self::Exchange { reported, .. } => &reported?.applied_policy,
        };
        applied.as_ref().map(Option::as_deref)
    }

    fn is_reported_with(self, policy: &Policy) -> bool {
        let name = match (self, policy.layer) {
            (_, Layer::User) => self.applied_policy().flatten(),
            (Self::Queue(_, Some(queue)), Layer::Operator) => queue.operator_policy.as_deref(),
            _ => None,
        };
        name == Some(&policy.name)
    }

    /// The broker passes over a whole policy if one of its keys is for another type of queue.
    fn can_have(self, policy: &Policy, snapshot: &Snapshot) -> bool {
        let for_all = ["all", "", self.apply_to()].contains(&policy.apply_to.as_str());
        let Self::Queue(_, queue) = self else {
            return for_all && policy.layer == Layer::User;
        };
        let kind = queue.map_or("quorum", |queue| &queue.kind);
        let is_for_others = |key: &String| match key.as_str() {
            "max-age" | "stream-max-segment-size-bytes" | "initial-cluster-size" => true,
            "queue-mode"
            | "queue-master-locator"
            | "ha-mode"
            | "ha-params"
            | "ha-sync-mode"
            | "ha-promote-on-shutdown"
            | "ha-promote-on-failure" => kind == "quorum",
            "delivery-limit" | "dead-letter-strategy" | "target-group-size" => kind == "classic",
            "max-in-memory-length" | "max-in-memory-bytes" => {
                kind == "classic" && !snapshot.is_before((3, 12))
            }
            "queue-leader-locator" => kind == "classic" && snapshot.is_before((4, 0)),
            _ => false,
        };
        (for_all || policy.apply_to == format!("{kind}_queues"))
            && !policy.definition.keys().any(is_for_others)
    }
}
