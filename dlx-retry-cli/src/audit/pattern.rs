//! Policies' regular expressions, which the broker matches byte by byte.

use fancy_regex::Regex;

pub(super) struct Pattern(Option<Regex>);

impl Pattern {
    pub(super) fn new(pattern: &str) -> Self {
        Self(Regex::new(&bytewise(pattern)).ok())
    }

    /// `None` for the few patterns that only the broker's engine can run.
    pub(super) fn matches(&self, name: &str) -> Option<bool> {
        self.0.as_ref()?.is_match(bytewise(name).as_str()).ok()
    }
}

fn bytewise(text: &str) -> String {
    text.bytes().map(char::from).collect()
}

/// A pattern for exactly this text. It is printable ASCII, since `rabbitmqctl` garbles anything
/// else unless its locale is UTF-8.
pub(super) fn literal(text: &str) -> String {
    let escaped = text.bytes().map(|byte| match char::from(byte) {
        special if r"\^$.|?*+()[]{}".contains(special) => format!(r"\{special}"),
        plain @ ' '..='~' => plain.into(),
        _ => format!(r"\x{byte:02x}"),
    });
    escaped.collect()
}
