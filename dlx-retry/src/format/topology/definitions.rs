//! A topology in the format of RabbitMQ's definitions files.

use lapin::types::{AMQPValue, FieldTable};
use serde_json::{Value, json};

use super::Topology;
use crate::format::headers::as_integer;

impl Topology {
    /// The topology as JSON for `rabbitmqctl import_definitions` or the management UI.
    pub fn definitions(&self, vhost: &str) -> String {
        let all = self.all();
        let queues = all.queues.iter().map(|queue| {
            json!({
                "name": queue.name, "vhost": vhost, "durable": true, "auto_delete": false,
                "arguments": object(&queue.arguments),
            })
        });
        let exchanges = all.exchanges.iter().map(|exchange| {
            json!({
                "name": exchange.name, "vhost": vhost, "type": exchange.kind, "durable": true,
                "auto_delete": false, "internal": exchange.internal,
                "arguments": object(&exchange.arguments()),
            })
        });
        let bindings = all.bindings.iter().map(|binding| {
            json!({
                "source": binding.source, "vhost": vhost, "destination": binding.destination,
                "destination_type": if binding.to_exchange { "exchange" } else { "queue" },
                "routing_key": binding.key, "arguments": object(&binding.arguments),
            })
        });
        let definitions = json!({
            "queues": Value::from_iter(queues),
            "exchanges": Value::from_iter(exchanges),
            "bindings": Value::from_iter(bindings),
        });
        format!("{definitions:#}")
    }
}

fn object(table: &FieldTable) -> Value {
    table
        .into_iter()
        .map(|(name, field)| (name.as_str(), value(field)))
        .collect()
}

fn value(field: &AMQPValue) -> Value {
    match field {
        AMQPValue::Boolean(flag) => json!(flag),
        AMQPValue::LongString(text) => json!(text.to_string()),
        AMQPValue::ShortString(text) => json!(text.as_str()),
        AMQPValue::Float(number) => json!(number),
        AMQPValue::Double(number) => json!(number),
        AMQPValue::FieldArray(items) => items.into_iter().map(value).collect(),
        AMQPValue::FieldTable(table) => object(table),
        other => json!(as_integer(other)),
    }
}
