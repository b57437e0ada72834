//! AMQP properties as JSON, with every type kept. This is part of the export format.

use std::collections::BTreeMap;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use lapin::BasicProperties;
use lapin::types::{AMQPValue, DecimalValue, FieldTable, MAX_FIELD_NESTING, ShortString};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::line::too_deep;
use crate::format::headers;

/// Tools such as `jq` round a larger number, so it is written as a string.
const LARGEST_EXACT: u64 = 1 << 53;

type Table = BTreeMap<String, Value>;

/// Defines [`Properties`] and both conversions, from one list of the text properties.
macro_rules! properties {
    ($($field:ident $name:literal $set:ident,)*) => {
        #[derive(Debug, Default, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub(super) struct Properties {
            $(
                #[serde(rename = $name, skip_serializing_if = "Option::is_none")]
                $field: Option<String>,
            )*
            #[serde(skip_serializing_if = "Option::is_none")]
            delivery_mode: Option<u8>,
            #[serde(skip_serializing_if = "Option::is_none")]
            priority: Option<u8>,
            #[serde(skip_serializing_if = "Option::is_none")]
            timestamp: Option<Value>,
            #[serde(skip_serializing_if = "Option::is_none")]
            pub(super) headers: Option<Table>,
        }

        impl From<&BasicProperties> for Properties {
            fn from(from: &BasicProperties) -> Self {
                Self {
                    $($field: from.$field().as_ref().map(ToString::to_string),)*
                    delivery_mode: *from.delivery_mode(),
                    priority: *from.priority(),
                    timestamp: from.timestamp().map(|seconds| wide(seconds, seconds)),
                    headers: from.headers().as_ref().map(write_table),
                }
            }
        }

        impl TryFrom<Properties> for BasicProperties {
            type Error = String;

            fn try_from(from: Properties) -> Result<Self, String> {
                let mut to = Self::default();
                $(if let Some(text) = from.$field {
                    to = to.$set(short($name, &text)?);
                })*
                if let Some(mode) = from.delivery_mode {
                    to = to.with_delivery_mode(mode);
                }
                if let Some(priority) = from.priority {
                    to = to.with_priority(priority);
                }
                if let Some(seconds) = from.timestamp {
                    to = to.with_timestamp(number(&seconds).ok_or("timestamp is not a number of seconds")?);
                }
                if let Some(headers) = from.headers {
                    to = to.with_headers(read_table(&headers)?);
                }
                check_nesting(&to).map(|()| to)
            }
        }
    };
}

properties! {
    content_type "content_type" with_content_type,
    content_encoding "content_encoding" with_content_encoding,
    correlation_id "correlation_id" with_correlation_id,
    reply_to "reply_to" with_reply_to,
    expiration "expiration" with_expiration,
    message_id "message_id" with_message_id,
    kind "type" with_type,
    user_id "user_id" with_user_id,
    app_id "app_id" with_app_id,
    cluster_id "cluster_id" with_cluster_id,
}

pub(super) fn short(what: &str, text: &str) -> Result<ShortString, String> {
    if text.len() > 255 {
        return Err(format!("{what} is over AMQP's limit of 255 bytes"));
    }
    Ok(text.into())
}

/// Deeper headers can be neither read nor written. Their own table is the first level.
pub(super) fn check_nesting(properties: &BasicProperties) -> Result<(), String> {
    fn fits(value: &AMQPValue, levels: usize) -> bool {
        let inside = |value| fits(value, levels - 1);
        match value {
            AMQPValue::FieldArray(items) => levels > 0 && items.into_iter().all(inside),
            AMQPValue::FieldTable(table) => levels > 0 && table.inner().values().all(inside),
            _ => true,
        }
    }
    let shallow = headers::all(properties).all(|(_, value)| fits(value, MAX_FIELD_NESTING - 1));
    shallow.then_some(()).ok_or_else(too_deep)
}

fn write_table(table: &FieldTable) -> Table {
    let entries = table.into_iter();
    entries
        .map(|(name, value)| (name.to_string(), write(value)))
        .collect()
}

fn write(value: &AMQPValue) -> Value {
    match value {
        AMQPValue::Void => Value::Null,
        AMQPValue::Boolean(flag) => json!(flag),
        AMQPValue::ShortString(text) => json!(text.as_str()),
        AMQPValue::LongString(text) => match str::from_utf8(text.as_bytes()) {
            Ok(text) => json!(text),
            Err(_) => json!({ "string_base64": BASE64_STANDARD.encode(text.as_bytes()) }),
        },
        AMQPValue::ByteArray(bytes) => json!({ "bytes": BASE64_STANDARD.encode(bytes.as_slice()) }),
        AMQPValue::ShortShortInt(number) => json!({ "i8": number }),
        AMQPValue::ShortShortUInt(number) => json!({ "u8": number }),
        AMQPValue::ShortInt(number) => json!({ "i16": number }),
        AMQPValue::ShortUInt(number) => json!({ "u16": number }),
        AMQPValue::LongInt(number) => json!({ "i32": number }),
        AMQPValue::LongUInt(number) => json!({ "u32": number }),
        AMQPValue::LongLongInt(number) => json!({ "i64": wide(*number, number.unsigned_abs()) }),
        AMQPValue::Timestamp(seconds) => json!({ "timestamp": wide(*seconds, *seconds) }),
        // As strings, since JSON has no infinity and its readers round.
        AMQPValue::Float(number) => json!({ "f32": format!("{number:?}") }),
        AMQPValue::Double(number) => json!({ "f64": format!("{number:?}") }),
        AMQPValue::DecimalValue(decimal) => json!({ "decimal": [decimal.value, decimal.scale] }),
        AMQPValue::FieldArray(items) => items.into_iter().map(write).collect(),
        AMQPValue::FieldTable(table) => json!({ "table": write_table(table) }),
    }
}

fn wide(number: impl Into<Value> + ToString, magnitude: u64) -> Value {
    if magnitude < LARGEST_EXACT {
        number.into()
    } else {
        number.to_string().into()
    }
}

fn read_table<'a>(
    entries: impl IntoIterator<Item = (&'a String, &'a Value)>,
) -> Result<FieldTable, String> {
    let mut table = FieldTable::default();
    for (name, value) in entries {
        let value = read(value).ok_or_else(|| {
            format!(
                "the header '{name}' has no valid type; write one such as \"text\", true or {{\"i64\": 7}}"
            )
        })?;
        table.insert(short("a header's name", name)?, value);
    }
    Ok(table)
}

fn read(value: &Value) -> Option<AMQPValue> {
    let (tag, value) = match value {
        Value::Null => return Some(AMQPValue::Void),
        Value::Bool(flag) => return Some((*flag).into()),
        Value::String(text) => return Some(AMQPValue::LongString(text.as_str().into())),
        Value::Number(number) => return number.as_i64().map(AMQPValue::LongLongInt),
        Value::Array(items) => {
            let items: Option<Vec<_>> = items.iter().map(read).collect();
            return Some(AMQPValue::FieldArray(items?.into()));
        }
        Value::Object(tagged) => tagged.iter().next().filter(|_| tagged.len() == 1)?,
    };
    let bytes = || BASE64_STANDARD.decode(value.as_str()?).ok();
    Some(match tag.as_str() {
        "string_base64" => AMQPValue::LongString(bytes()?.into()),
        "bytes" => AMQPValue::ByteArray(bytes()?.into()),
        "i8" => AMQPValue::ShortShortInt(number(value)?),
        "u8" => AMQPValue::ShortShortUInt(number(value)?),
        "i16" => AMQPValue::ShortInt(number(value)?),
        "u16" => AMQPValue::ShortUInt(number(value)?),
        "i32" => AMQPValue::LongInt(number(value)?),
        "u32" => AMQPValue::LongUInt(number(value)?),
        "i64" => AMQPValue::LongLongInt(number(value)?),
        "timestamp" => AMQPValue::Timestamp(number(value)?),
        "f32" => AMQPValue::Float(number(value)?),
        "f64" => AMQPValue::Double(number(value)?),
        "decimal" => {
            let (value, scale) = Deserialize::deserialize(value).ok()?;
            AMQPValue::DecimalValue(DecimalValue { scale, value })
        }
        "table" => AMQPValue::FieldTable(read_table(value.as_object()?).ok()?),
        _ => return None,
    })
}

fn number<Number: FromStr>(value: &Value) -> Option<Number> {
    match value {
        Value::String(text) => text.parse().ok(),
        Value::Number(number) => number.to_string().parse().ok(),
        _ => None,
    }
}
