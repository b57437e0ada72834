//! A body as lines of JSON, text or hex.

use dlx_retry::parking_lot::Parked;
use serde::de::IgnoredAny;

use crate::words;

/// A title, and the lines. It is decoded as for a handler, and is otherwise shown as it is stored.
pub(crate) fn describe(message: &Parked, hex: bool, limit: usize) -> (String, Vec<String>) {
    let size = |bytes: &[u8]| words::number(bytes.len() as u64);
    let text = (!hex).then(|| message.text().ok()).flatten();
    let shown = text.as_ref().map_or(&message.body[..], String::as_bytes);
    let (form, lines) = render(shown, hex, limit);
    let origin = match shown == message.body {
        true => String::new(),
        false => format!(", decoded from {}", size(&message.body)),
    };
    let title = format!("Body ({form}, {} bytes{origin})", size(shown));
    (title, lines)
}

/// The form's name, and the lines for about the first `limit` bytes.
fn render(body: &[u8], hex: bool, limit: usize) -> (&'static str, Vec<String>) {
    let text = str::from_utf8(body).ok();
    let (form, mut lines) = match text.filter(|text| !hex && !text.contains('\0')) {
        Some(text) => {
            let shown = &text[..text.floor_char_boundary(limit)];
            match serde_json::from_str::<IgnoredAny>(text) {
                Ok(_) => ("JSON", indent(shown).lines().map(Into::into).collect()),
                Err(_) => ("text", shown.lines().map(Into::into).collect()),
            }
        }
        None => ("hex", dump(&body[..body.len().min(limit)])),
    };
    if body.len() > limit {
        let rest = words::number((body.len() - limit) as u64);
        lines.push(format!("… and {rest} more bytes; --full shows them"));
    }
    (form, lines)
}

/// Changes only white space. Parsing would round large amounts, and hide repeated keys.
fn indent(json: &str) -> String {
    const DEEPEST: usize = 32;
    let mut shown = String::new();
    let (mut depth, mut in_string, mut escaped) = (0usize, false, false);
    let mut previous = ' ';
    for character in json.chars() {
        if in_string {
            in_string = escaped || character != '"';
            escaped = !escaped && character == '\\';
            shown.push(character);
            continue;
        }
        if character.is_ascii_whitespace() {
            continue;
        }
        let (opened, closes) = (
            matches!(previous, '{' | '['),
            matches!(character, '}' | ']'),
        );
        depth = (depth + usize::from(opened)).saturating_sub(usize::from(closes));
        if previous == ',' || opened != closes {
            shown.push('\n');
            shown.push_str(&"  ".repeat(depth.min(DEEPEST)));
        } else if previous == ':' {
            shown.push(' ');
        }
        shown.push(character);
        (in_string, previous) = (character == '"', character);
    }
    shown
}

fn dump(bytes: &[u8]) -> Vec<String> {
    let line = |(index, row): (usize, &[u8])| {
        let hex: Vec<_> = row.iter().map(|byte| format!("{byte:02x}")).collect();
        let legible = |byte: &u8| match byte {
            b' '..=b'~' => char::from(*byte),
            _ => '.',
        };
        let text: String = row.iter().map(legible).collect();
        format!("{:08x}  {:47}  {text}", index * 16, hex.join(" "))
    };
    bytes.chunks(16).enumerate().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::render;

    #[test]
    fn json_is_indented_and_otherwise_unchanged() {
        let body = br#"{"z":10.10,"a":[],"s":"{\",\\","n":{"big":123456789012345678901}}"#;
        let expected = r#"{
  "z": 10.10,
  "a": [],
  "s": "{\",\\",
  "n": {
    "big": 123456789012345678901
  }
}"#;
        let (form, lines) = render(body, false, 1000);
        assert_eq!((form, lines.join("\n").as_str()), ("JSON", expected));
    }

    #[test]
    fn bytes_are_hex_and_a_long_body_is_cut() {
        let (form, lines) = render(b"\xffAB", false, 2);
        assert_eq!(form, "hex");
        assert_eq!(lines[0], format!("00000000  {:47}  .A", "ff 41"));
        assert!(lines[1].contains("--full"));
        assert_eq!(render("éé".as_bytes(), false, 3).1[0], "é");
    }
}
