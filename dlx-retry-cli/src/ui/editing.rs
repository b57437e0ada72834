//! Which bodies can be edited in a browser, so that only what was typed changes. It does no I/O.

use dlx_retry::parking_lot::Parked;
use serde::de::IgnoredAny;

const LONGEST: usize = 256 << 10;

/// Its body, or why a text field could not give that back unchanged.
pub(super) fn text_of(message: &Parked) -> Result<&str, &'static str> {
    if !message.is_readable() {
        return Err("it cannot be read whole");
    }
    if message.body.len() > LONGEST {
        return Err("its body is over 256 KiB");
    }
    let is_as_stored = |text: &&str| message.text().is_ok_and(|decoded| decoded == *text);
    let text = str::from_utf8(&message.body).ok().filter(is_as_stored);
    let text = text.filter(|text| !text.contains('\0'));
    let text = text.ok_or("its body is not stored as plain UTF-8 text")?;
    let through_a_browser = text.replace("\r\n", "\n").replace('\r', "\n");
    match with_line_breaks_of(text, &through_a_browser) == text {
        true => Ok(text),
        false => Err("its body mixes kinds of line break"),
    }
}

/// `None` if the edit cannot stand in its place.
pub(super) fn apply(mut message: Parked, edited: &str) -> Option<Parked> {
    message.body = with_line_breaks_of(text_of(&message).ok()?, edited).into();
    // A charset label would have a handler misread what is new.
    (message.text().is_ok_and(|text| text == message.body)).then_some(message)
}

pub(super) fn json_fault(text: &str) -> Option<String> {
    (serde_json::from_str::<IgnoredAny>(text).err()).map(|error| error.to_string())
}

/// A browser sends every line break as CRLF.
fn with_line_breaks_of(original: &str, edited: &str) -> String {
    let plain = edited.replace("\r\n", "\n");
    match original.contains("\r\n") {
        true => plain.replace('\n', "\r\n"),
        false => plain,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn edited(content_type: &str, body: &str, typed: &str) -> Option<String> {
        let line = json!({
            "format": 1, "id": "0000000000000001", "queue": "q", "exchange": "", "routing_key": "",
            "properties": { "content_type": content_type }, "body": body,
        });
        let message = apply(Parked::from_json(&line.to_string()).unwrap(), typed)?;
        Some(String::from_utf8(message.body.into()).unwrap())
    }

    #[test]
    fn line_breaks_stay_as_they_were() {
        assert_eq!(edited("", "a\nb", "a\r\nc\r\n").unwrap(), "a\nc\n");
        assert_eq!(edited("", "a\r\nb", "a\r\nc").unwrap(), "a\r\nc");
        for body in ["a\r\nb\nc", "a\rb", "a\0"] {
            assert_eq!(edited("", body, "a"), None);
        }
    }

    #[test]
    fn an_edit_that_a_charset_would_garble_is_refused() {
        let latin = "text/plain; charset=iso-8859-1";
        assert_eq!(edited(latin, "cafe", "tea").unwrap(), "tea");
        assert_eq!(edited(latin, "cafe", "café"), None);
    }
}
