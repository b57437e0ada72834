//! Commands for the reader to paste.

use crate::management::{Layer, Policy};
use crate::words;

pub(super) fn set_policy(vhost: &str, policy: &Policy) -> String {
    let verb = match policy.layer {
        Layer::User => "set_policy",
        Layer::Operator => "set_operator_policy",
    };
    let definition = serde_json::Value::Object(policy.definition.clone()).to_string();
    let definition = ascii_json(&definition);
    let [vhost, name, pattern, definition] =
        [vhost, &policy.name, &policy.pattern, &definition].map(quote);
    // With `=`, a value that starts with a dash is not taken for an option.
    format!(
        "rabbitmqctl {verb} --vhost={vhost} --apply-to={} --priority={} {name} {pattern} {definition}",
        policy.apply_to, policy.priority as i64
    )
}

/// `rabbitmqctl` garbles anything else unless its locale is UTF-8.
fn ascii_json(json: &str) -> String {
    let escaped = json.encode_utf16().map(|unit| match u8::try_from(unit) {
        Ok(plain @ b' '..=b'~') => char::from(plain).into(),
        _ => format!(r"\u{unit:04x}"),
    });
    escaped.collect()
}

/// One word that a shell reads as exactly this text, even where that cannot be printed.
pub(super) fn quote(text: &str) -> String {
    if words::safe(text) == text {
        return words::shell(text);
    }
    let bytes: Vec<_> = text.bytes().map(|byte| format!(r"\{byte:03o}")).collect();
    format!("$'{}'", bytes.concat())
}
