//! A policy, as the management API lists it.

use std::fmt;

use serde::Deserialize;
use serde_json::Value;

pub(crate) type Definition = serde_json::Map<String, Value>;

/// The broker picks one policy from each layer, and merges the two. Priorities count only within
/// a layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Layer {
    #[default]
    User,
    Operator,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Policy {
    #[serde(skip)]
    pub(crate) layer: Layer,
    pub(crate) name: String,
    pub(crate) pattern: String,
    #[serde(rename = "apply-to")]
    pub(crate) apply_to: String,
    /// The broker takes any number, whole or not.
    pub(crate) priority: f64,
    pub(crate) definition: Definition,
}

impl Layer {
    pub(crate) const BOTH: [Self; 2] = [Self::User, Self::Operator];

    pub(super) fn path(self) -> &'static str {
        match self {
            Self::User => "policies",
            Self::Operator => "operator-policies",
        }
    }
}

impl Policy {
    /// Equal, but for the half rank by which another `--fix` raises its policy for a moment.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let rounded = |policy: &Self| Self {
            priority: policy.priority.floor(),
            ..policy.clone()
        };
        self.name == other.name && rounded(self) == rounded(other)
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.layer {
            Layer::User => write!(f, "the policy '{}'", self.name),
            Layer::Operator => write!(f, "the operator policy '{}'", self.name),
        }
    }
}
