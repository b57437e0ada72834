//! The options that choose messages.

use std::time::SystemTime;

use dlx_retry::Reason;
use dlx_retry::parking_lot::{Id, Parked};

use crate::groups::GroupId;
use crate::values;

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Filters (a message must pass all; repeat one for alternatives)")]
pub(crate) struct Filter {
    /// In this group, as shown by `dlx list`
    #[arg(long, value_parser = values::group, value_delimiter = ',')]
    group: Vec<GroupId>,

    /// With this id
    #[arg(long, value_delimiter = ',')]
    pub(crate) id: Vec<Id>,

    /// Of this kind
    #[arg(long)]
    kind: Vec<String>,

    /// With this text in its error, as written or as folded by `dlx list`
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    error: Vec<String>,

    /// Parked for this reason, such as exhausted, permanent or expired
    #[arg(long, value_parser = values::reason, value_delimiter = ',')]
    reason: Vec<Reason>,

    /// Published with exactly this routing key
    #[arg(long, value_name = "KEY")]
    routing_key: Vec<String>,

    /// Parked by this route of a router, as shown by `dlx list`
    #[arg(long, value_name = "PATTERN")]
    route: Vec<String>,

    /// Parked at or after this: an age such as 90m, or a time such as 2026-03-01T09:30Z
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    since: Option<SystemTime>,

    /// Parked before this
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    until: Option<SystemTime>,
}

impl Filter {
    /// The arguments' names, for rules about all of them.
    pub(crate) const NAMES: [&str; 9] = [
        "group",
        "id",
        "kind",
        "error",
        "reason",
        "routing_key",
        "route",
        "since",
        "until",
    ];

    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn matches(&self, message: &Parked) -> bool {
        let parked_at = message.parked_at;
        allows(&self.id, |id| *id == message.id)
            && allows(&self.kind, |kind| Some(kind) == message.kind.as_ref())
            && allows(&self.reason, |reason| *reason == message.reason)
            && allows(&self.routing_key, |key| *key == message.routing_key)
            && allows(&self.route, |route| Some(route) == message.route.as_ref())
            && allows(self.since.as_slice(), |since| {
                parked_at.is_some_and(|at| at >= *since)
            })
            && allows(self.until.as_slice(), |until| {
                parked_at.is_some_and(|at| at < *until)
            })
            && allows(&self.group, |group| *group == GroupId::of(&message.group()))
            && allows(&self.error, |text| {
                message.error.contains(text) || message.group().contains(text)
            })
    }
}

fn allows<T>(alternatives: &[T], test: impl Fn(&T) -> bool) -> bool {
    alternatives.is_empty() || alternatives.iter().any(test)
}
