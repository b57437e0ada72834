//! A message in a queue, and the counts and headers that the broker keeps on it.

use std::time::SystemTime;

use lapin::types::{AMQPValue, FieldTable};

use crate::format::headers::{self, as_count, as_text, field, from_text};
use crate::format::record::Delivery;
use crate::model::Reason;
use crate::transport::server::Version;

const FIRST_WITH_LAST_DEATH: Version = Version([3, 13, 0]);
const FIRST_TO_COUNT_TRIPS: Version = Version([4, 0, 0]);
const FIRST_WITH_ACQUIRED_COUNT: Version = Version([4, 3, 0]);

#[derive(Clone, Debug)]
pub(super) struct Stored {
    pub(super) message: Delivery,
    pub(super) expires: Option<SystemTime>,
    /// How often this queue has had it back since it last arrived there.
    returns: u32,
    /// How often any queue has had it back from a closed channel.
    interruptions: u32,
    /// How often any quorum queue has had it rejected, or back from a closed channel.
    failed_deliveries: u32,
}

impl From<Delivery> for Stored {
    fn from(message: Delivery) -> Self {
        Self {
            message,
            expires: None,
            returns: 0,
            interruptions: 0,
            failed_deliveries: 0,
        }
    }
}

impl Stored {
    pub(super) fn note_return(&mut self, channel_closed: bool) {
        self.returns += 1;
        self.interruptions += u32::from(channel_closed);
        self.failed_deliveries += u32::from(channel_closed);
    }

    /// The count that a delivery limit is on.
    pub(super) fn delivery_count(&self, version: Version) -> u32 {
        match self.returns {
            _ if version >= FIRST_WITH_ACQUIRED_COUNT => self.interruptions,
            0 if version >= FIRST_TO_COUNT_TRIPS => self.failed_deliveries,
            returns => returns,
        }
    }

    pub(super) fn delivered(&self, tag: u64, is_quorum: bool, version: Version) -> Delivery {
        let mut delivery = self.message.clone();
        let count = self.delivery_count(version) * u32::from(is_quorum);
        let acquired = match self.returns {
            _ if !is_quorum || version < FIRST_WITH_ACQUIRED_COUNT => 0,
            0 => count,
            returns => returns,
        };
        for (name, count) in [
            (headers::DELIVERY_COUNT, count),
            (headers::ACQUIRED_COUNT, acquired),
        ] {
            if count > 0 {
                let mut table = delivery.properties.headers().clone().unwrap_or_default();
                table.insert(name.into(), i64::from(count).into());
                delivery.properties = delivery.properties.with_headers(table);
            }
        }
        (delivery.tag, delivery.redelivered) = (tag, count > 0 || self.returns > 0);
        delivery
    }

    /// Records a death in the headers. The caller gives it its new route.
    pub(super) fn die(&mut self, queue: &str, reason: Reason, now: SystemTime, version: Version) {
        (self.returns, self.expires) = (0, None);
        self.failed_deliveries += u32::from(reason == Reason::Rejected);
        let message = &mut self.message;
        let mut table = message.properties.headers().clone().unwrap_or_default();
        let deaths = field(&table, headers::DEATH).and_then(AMQPValue::as_array);
        let deaths = deaths
            .into_iter()
            .flatten()
            .filter_map(AMQPValue::as_field_table);
        let (mut same, others): (Vec<_>, Vec<_>) = deaths.cloned().partition(|death| {
            let text = |name| field(death, name).and_then(as_text);
            (text("queue"), text("reason")) == (Some(queue), Some(reason.as_str()))
        });
        let exchange = message.exchange.as_str();
        let place = [
            ("queue", queue),
            ("reason", reason.as_str()),
            ("exchange", exchange),
        ];
        let mut death = same.pop().unwrap_or_else(|| {
            let mut death = FieldTable::default();
            for (name, value) in place {
                death.insert(name.into(), from_text(value));
            }
            let keys = vec![from_text(message.routing_key.as_str())];
            death.insert("routing-keys".into(), AMQPValue::FieldArray(keys.into()));
            let since_1970 = now
                .duration_since(SystemTime::UNIX_EPOCH)
                .unwrap_or_default();
            death.insert("time".into(), AMQPValue::Timestamp(since_1970.as_secs()));
            death
        });
        let count = field(&death, "count").and_then(as_count).unwrap_or(0);
        death.insert("count".into(), (i64::from(count) + 1).into());
        for (name, value) in place {
            if others.is_empty() && count == 0 {
                table.insert(format!("x-first-death-{name}").into(), from_text(value));
            }
            if version >= FIRST_WITH_LAST_DEATH {
                table.insert(format!("x-last-death-{name}").into(), from_text(value));
            }
        }
        let deaths = Vec::from_iter([death].into_iter().chain(others).map(AMQPValue::FieldTable));
        table.insert(headers::DEATH.into(), AMQPValue::FieldArray(deaths.into()));
        message.properties = std::mem::take(&mut message.properties).with_headers(table);
    }
}
