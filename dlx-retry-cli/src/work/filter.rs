//! The options that choose messages.

use std::time::SystemTime;

use clap::builder::NonEmptyStringValueParser;
use dlx_retry::Reason;
use dlx_retry::lapin::types::{AMQPValue, ShortString};
use dlx_retry::parking_lot::{Id, Parked};

use super::groups::GroupId;
use crate::values;

#[derive(clap::Args, Clone, Default, PartialEq)]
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
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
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

    /// With exactly this message id, as its publisher set it
    #[arg(long, value_name = "ID")]
    message_id: Vec<String>,

    /// With exactly this correlation id
    #[arg(long, value_name = "ID")]
    correlation_id: Vec<String>,

    /// With this header, as in tenant=acme; those with different names must all match
    #[arg(long, value_name = "NAME=VALUE", value_parser = values::header)]
    header: Vec<(String, String)>,

    /// With this text in its body, as `dlx show` decodes it
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    body: Vec<String>,

    /// From this queue, where a --dlq serves several
    #[arg(long, value_name = "QUEUE")]
    died_in: Vec<String>,

    /// Parked at or after this: an age such as 90m, or a time such as 2026-03-01T09:30Z
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    since: Option<SystemTime>,

    /// Parked before this
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    until: Option<SystemTime>,
}

impl Filter {
    /// The arguments' names, for rules about all of them.
    pub(crate) const NAMES: [&str; 14] = [
        "group",
        "id",
        "kind",
        "error",
        "reason",
        "routing_key",
        "route",
        "message_id",
        "correlation_id",
        "header",
        "body",
        "died_in",
        "since",
        "until",
    ];

    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn matches(&self, message: &Parked) -> bool {
        let (parked_at, properties) = (message.parked_at, &message.properties);
        let is = |property: &Option<ShortString>, wanted: &String| {
            property.as_ref().is_some_and(|it| it.as_str() == wanted)
        };
        allows(&self.id, |id| *id == message.id)
            && allows(&self.kind, |kind| Some(kind) == message.kind.as_ref())
            && allows(&self.reason, |reason| *reason == message.reason)
            && allows(&self.routing_key, |key| *key == message.routing_key)
            && allows(&self.route, |route| Some(route) == message.route.as_ref())
            && allows(&self.message_id, |id| is(properties.message_id(), id))
            && allows(&self.correlation_id, |id| {
                is(properties.correlation_id(), id)
            })
            && allows(&self.died_in, |queue| *queue == message.queue)
            && self.has_headers(message)
            && allows(self.since.as_slice(), |since| {
                parked_at.is_some_and(|at| at >= *since)
            })
            && allows(self.until.as_slice(), |until| {
                parked_at.is_some_and(|at| at < *until)
            })
            && allows(&self.group, |group| *group == GroupId::of(&message.group()))
            && allows(&self.error, |text| {
                message.error.contains(text)
                    || message.group().contains(text)
                    || message.folded_error().contains(text)
            })
            && self.has_body(message)
    }

    fn has_headers(&self, message: &Parked) -> bool {
        let headers = message.properties.headers().as_ref();
        self.header.iter().all(|(name, _)| {
            let found = headers.and_then(|all| as_typed(all.inner().get(name.as_str())?));
            let mut alternatives = self.header.iter().filter(|(other, _)| other == name);
            alternatives.any(|(_, value)| Some(value) == found.as_ref())
        })
    }

    fn has_body(&self, message: &Parked) -> bool {
        if self.body.is_empty() {
            return true;
        }
        // A binary format, such as protobuf, has its strings in it as they are.
        let decoded = message.text();
        let decoded = decoded.unwrap_or_else(|_| String::from_utf8_lossy(&message.body).into());
        self.body.iter().any(|text| decoded.contains(text))
    }
}

fn allows<T>(alternatives: &[T], test: impl Fn(&T) -> bool) -> bool {
    alternatives.is_empty() || alternatives.iter().any(test)
}

/// A header's value as an operator would type it. A table or an array has no such form.
fn as_typed(value: &AMQPValue) -> Option<String> {
    Some(match value {
        AMQPValue::LongString(text) => String::from_utf8_lossy(text.as_bytes()).into(),
        AMQPValue::ByteArray(bytes) => String::from_utf8_lossy(bytes.as_slice()).into(),
        AMQPValue::ShortString(text) => text.to_string(),
        AMQPValue::Boolean(flag) => flag.to_string(),
        AMQPValue::ShortShortInt(number) => number.to_string(),
        AMQPValue::ShortShortUInt(number) => number.to_string(),
        AMQPValue::ShortInt(number) => number.to_string(),
        AMQPValue::ShortUInt(number) => number.to_string(),
        AMQPValue::LongInt(number) => number.to_string(),
        AMQPValue::LongUInt(number) => number.to_string(),
        AMQPValue::LongLongInt(number) => number.to_string(),
        AMQPValue::Timestamp(number) => number.to_string(),
        AMQPValue::Float(number) => number.to_string(),
        AMQPValue::Double(number) => number.to_string(),
        _ => return None,
    })
}
