//! A policy, as the management API lists it.

use std::fmt;

use serde::Deserialize;
use serde_json::Value;

const PLACEHOLDER_PREFIX: &str = "dlx-retry-placeholder-";
const NO_NAME: &str = "^$";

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
    /// One that matches no queue. Its name is random, so that two at once are two changes.
    pub(super) fn placeholder() -> Self {
        Self {
            name: format!("{PLACEHOLDER_PREFIX}{:08x}", fastrand::u32(..)),
            pattern: NO_NAME.into(),
            apply_to: "queues".into(),
            definition: [("overflow".into(), "reject-publish".into())]
                .into_iter()
                .collect(),
            ..Self::default()
        }
    }

    pub(super) fn is_placeholder(&self) -> bool {
        self.name.starts_with(PLACEHOLDER_PREFIX) && self.pattern == NO_NAME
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
