//! Shields: policies that outrank a harmful one on our queues alone, and keep its harmless keys.
//!
//! The broker applies only the highest policy of a layer, so a key that a shield leaves out is
//! gone. A shield never replaces or deletes a policy of someone else's.

use std::hash::Hasher;

use dlx_retry::Role;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::ours::NO_LIMIT;
use super::pattern::{Pattern, literal};
use super::target::{self, Object, Target};
use super::{harm, shell};
use crate::management::{Definition, Layer, Policy, Snapshot};
use crate::words;

const NAME_PREFIX: &str = "dlx-retry-";
/// For when the policies in force are not known. Those written by hand are seldom above 100.
const HIGH_PRIORITY: f64 = 1000.0;

#[derive(Debug)]
pub(crate) struct Shield {
    pub(crate) policy: Policy,
    vhost: String,
    /// The policies that it takes the place of.
    outranks: Vec<Policy>,
    /// Set if messages that are already parked may expire in spite of it.
    pub(crate) caution: Option<String>,
}

/// The targets that one shield covers, and its definition.
struct Group<'a> {
    layer: Layer,
    definition: Definition,
    members: Vec<&'a Target<'a>>,
}

/// Whether a policy is a shield, of this work queue or of another.
pub(super) fn is_one(policy: &Policy) -> bool {
    policy.name.starts_with(NAME_PREFIX)
}

/// `work_queue_keys` are those that the work queue's policy should gain.
pub(super) fn needed(
    snapshot: &Snapshot,
    work: &str,
    targets: &[Target],
    work_queue_keys: &Definition,
) -> Vec<Shield> {
    let mut groups = Vec::new();
    for layer in Layer::BOTH {
        for target in targets {
            let gains = target.is_work_queue() && layer == Layer::User;
            let gains = Some(work_queue_keys).filter(|keys| gains && !keys.is_empty());
            if gains.is_some() || is_exposed(target, layer, targets) {
                let mut definition = harmless_keys(target, layer);
                definition.extend(gains.cloned().unwrap_or_default());
                join(&mut groups, layer, target, definition);
            }
        }
    }
    let shields = groups.iter().map(|group| {
        let priority = group.priority(snapshot);
        group.shield(snapshot, work, priority)
    });
    shields.collect()
}

/// Whether a policy on `target` harms it, or harms one of the others that it is shielded with.
fn is_exposed(target: &Target, layer: Layer, targets: &[Target]) -> bool {
    let mut harmful = Vec::new();
    for other in targets.iter().filter(|other| can_share(target, other)) {
        let policies = other.in_force(layer).into_iter();
        let policies = policies.filter(|policy| !harm::all(other, policy).is_empty());
        harmful.extend(policies.map(|policy| (other, policy)));
    }
    let in_force = target.in_force(layer);
    let holds = |it: &Target| matches!(it.object, Object::Queue(Role::Step(..) | Role::Wait(_), _));
    harmful.iter().any(|(harmed, policy)| {
        // A pattern that misses our example of a later holding queue may still match a real one.
        let may_follow = target.later.is_some() && holds(target) && holds(harmed);
        in_force.contains(policy) || (may_follow && in_force.is_empty())
    })
}

fn can_share(one: &Target, other: &Target) -> bool {
    one.object.apply_to() == other.object.apply_to() && one.is_work_queue() == other.is_work_queue()
}

fn harmless_keys(target: &Target, layer: Layer) -> Definition {
    let Some(policy) = target.in_force(layer).first().copied() else {
        return Definition::new();
    };
    let mut keys = policy.definition.clone();
    let is_limited = |keys: &Definition| keys.keys().any(|key| key.starts_with("max-length"));
    keys.retain(|key, value| !harm::is_unwanted(target, policy, key, value));
    if is_limited(&policy.definition) && !is_limited(&keys) {
        // RabbitMQ 3 lets those that a full queue has refused go on only if its limit is raised,
        // and not if it is removed. That would hold up the queues that dead-letter into it.
        keys.insert("max-length".into(), json!(NO_LIMIT));
    }
    keys
}

fn join<'a>(
    groups: &mut Vec<Group<'a>>,
    layer: Layer,
    target: &'a Target<'a>,
    mut definition: Definition,
) {
    if definition.is_empty() {
        let (key, value) = idle_key(target, layer);
        definition.insert(key.into(), value);
    }
    let fitting = groups.iter_mut().find(|group| {
        (group.layer, &group.definition) == (layer, &definition)
            && can_share(group.members[0], target)
    });
    match fitting {
        Some(group) => group.members.push(target),
        None => groups.push(Group {
            layer,
            definition,
            members: vec![target],
        }),
    }
}

/// A key that changes nothing, since the broker refuses a policy with none.
fn idle_key(target: &Target, layer: Layer) -> (&'static str, Value) {
    let dead_letters = target.argument("dead-letter-exchange");
    match (layer, target.is_work_queue(), dead_letters) {
        // Our queues have this argument, and it means nothing to an exchange.
        (Layer::User, false, _) => ("overflow", json!("reject-publish")),
        (Layer::Operator, false, _) => ("delivery-limit", json!(NO_LIMIT)),
        (Layer::User, true, Some(exchange)) => ("dead-letter-exchange", exchange.clone()),
        (_, true, _) => ("max-length", json!(NO_LIMIT)),
    }
}

impl Group<'_> {
    /// Above the whole layer, since any policy might match a later holding queue. Other shields
    /// cannot, so they count only where they match. An idle one counts too, since the broker ignores
    /// a policy that is set again unchanged.
    fn priority(&self, snapshot: &Snapshot) -> f64 {
        let policies = snapshot.policies.iter().filter(|policy| {
            let matches = self.members.iter().any(|it| {
                let mut idle = it.mismatch.iter().flat_map(|it| &it.idle_shields);
                it.policies.contains(policy) || idle.any(|shield| shield == policy)
            });
            policy.layer == self.layer && (matches || !is_one(policy))
        });
        let highest = policies.map(|policy| policy.priority).fold(0.0, f64::max);
        highest.floor() + 1.0
    }

    fn pattern(&self, snapshot: &Snapshot, work: &str) -> String {
        let start = format!("^{}", literal(work));
        if self.members[0].is_work_queue() {
            return start + "$";
        }
        let suffix = |name: &str| Some(name.strip_prefix(work)?.strip_prefix('.')?.to_owned());
        let later: Vec<_> = self.members.iter().filter_map(|it| it.later).collect();
        let as_later = Pattern::new(&format!("^({})$", later.join("|")));
        let is_like_later = |suffix: &str| as_later.matches(suffix) == Some(true);

        let members = self.members.iter().filter(|it| it.later.is_none());
        let members: Vec<_> = members.filter_map(|it| suffix(&it.name)).collect();
        let named = members.iter().filter(|it| !is_like_later(it));
        let mut choices: Vec<_> = named.map(|it| literal(it)).collect();
        choices.extend(later.into_iter().map(String::from));

        // These have another policy's keys to keep, or are someone else's.
        let existing: Vec<_> = match self.members[0].object {
            Object::Queue(..) => snapshot.queues.iter().map(|it| &it.name).collect(),
            Object::Exchange { .. } => snapshot.exchanges.iter().map(|it| &it.name).collect(),
        };
        let others = existing.into_iter().filter_map(|name| suffix(name));
        let others = others.filter(|it| is_like_later(it) && !members.contains(it));
        let except = match others.map(|it| literal(&it)).collect::<Vec<_>>()[..] {
            [] => String::new(),
            ref others => format!("(?!({})$)", others.join("|")),
        };
        format!(r"{start}\.{except}({})$", choices.join("|"))
    }

    fn shield(&self, snapshot: &Snapshot, work: &str, priority: f64) -> Shield {
        let (pattern, apply_to) = (
            self.pattern(snapshot, work),
            self.members[0].object.apply_to(),
        );
        // Named after what it covers, so setting one never uncovers what an earlier one shields.
        let mut hasher = fnv::FnvHasher::default();
        hasher.write(format!("{apply_to}{pattern}").as_bytes());
        let label = work.replace(
            |it: char| !it.is_ascii_alphanumeric() && !".-".contains(it),
            "_",
        );
        let mut outranks = Vec::new();
        for policy in self.members.iter().flat_map(|it| it.in_force(self.layer)) {
            if !outranks.contains(policy) {
                outranks.push(policy.clone());
            }
        }
        Shield {
            policy: Policy {
                layer: self.layer,
                name: format!("{NAME_PREFIX}{label}-{:08x}", hasher.finish() as u32),
                pattern,
                apply_to: apply_to.into(),
                priority,
                definition: self.definition.clone(),
            },
            vhost: snapshot.vhost.clone(),
            outranks,
            caution: self.caution(work),
        }
    }

    /// A quorum queue fixes each message's deadline as it arrives.
    fn caution(&self, work: &str) -> Option<String> {
        let mut members = self.members.iter();
        let lot = members.find(|it| matches!(it.object, Object::Queue(Role::ParkingLot, _)))?;
        lot.by_layer(self.layer, "message-ttl")?;
        Some(format!(
            "What was parked under the message-ttl keeps its deadline until it is copied, which \
             `dlx check {} --fix` does, even after this command.",
            shell::quote(work)
        ))
    }
}

impl Shield {
    /// For everything beside the work queue, where the policies in force are not known.
    pub(crate) fn against_any_policy(snapshot: &Snapshot, work: &str) -> Vec<Self> {
        let (targets, mut groups) = (target::all(snapshot, work), Vec::new());
        for target in targets.iter().filter(|target| !target.is_work_queue()) {
            join(&mut groups, Layer::User, target, Definition::new());
        }
        let shields = groups.iter();
        shields
            .map(|it| it.shield(snapshot, work, HIGH_PRIORITY))
            .collect()
    }

    /// The commands that set them, with comments.
    pub(crate) fn script(shields: &[Self]) -> String {
        let mut lines = Vec::new();
        for shield in shields {
            let outranked: Vec<_> = shield.outranks.iter().map(Policy::to_string).collect();
            let replaces = (!outranked.is_empty()).then(|| {
                format!(
                    "In place of {}, with a copy of the harmless keys:",
                    outranked.join(" and ")
                )
            });
            let comments = shield.caution.iter().chain(&replaces);
            lines.extend(comments.map(|comment| format!("# {}", words::safe(comment))));
            lines.push(shell::set_policy(&shield.vhost, &shield.policy));
        }
        lines.join("\n")
    }
}

impl Serialize for Shield {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let policy = &self.policy;
        let outranks: Vec<_> = self.outranks.iter().map(|policy| &policy.name).collect();
        json!({
            "vhost": self.vhost, "name": policy.name, "operator": policy.layer == Layer::Operator,
            "pattern": policy.pattern, "apply-to": policy.apply_to,
            "priority": policy.priority as i64, "definition": policy.definition,
            "outranks": outranks, "caution": self.caution,
            "command": shell::set_policy(&self.vhost, policy),
        })
        .serialize(serializer)
    }
}
