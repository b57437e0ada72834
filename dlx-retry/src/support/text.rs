//! Users' text, made safe for a log line, a header or a terminal.

/// Escapes control characters, and cuts the result to `limit` bytes at a character boundary.
pub fn printable(text: &str, limit: usize) -> String {
    let mut shown = String::with_capacity(text.len().min(limit));
    for character in text.chars() {
        if shown.len() > limit {
            break;
        }
        if is_unprintable(character) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    cut(shown, limit)
}

/// Escapes what JSON allows raw and a terminal would obey. The JSON must be on one line.
pub fn safe_json(json: String) -> String {
    if !json.contains(is_unprintable) {
        return json;
    }
    let escaped = json.chars().map(|character| match character {
        _ if is_unprintable(character) => format!("\\u{:04x}", u32::from(character)),
        _ => character.into(),
    });
    escaped.collect()
}

fn is_unprintable(character: char) -> bool {
    let reorders = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    character.is_control() || reorders
}

/// Cuts to `limit` bytes at a character boundary, and marks the cut.
pub(crate) fn cut(mut text: String, limit: usize) -> String {
    const MARK: &str = "…";
    if text.len() > limit {
        text.truncate(text.floor_char_boundary(limit.saturating_sub(MARK.len())));
        if limit >= MARK.len() {
            text.push_str(MARK);
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_become_escapes() {
        assert_eq!(
            printable("a\n\x1b[2J\u{202e}é", 100),
            r"a\n\u{1b}[2J\u{202e}é"
        );
    }

    #[test]
    fn a_cut_keeps_whole_characters_and_the_limit() {
        assert_eq!(printable("ééééé", 10), "ééééé");
        assert_eq!(printable("ééééé", 8), "éé…");
        assert_eq!(printable("ééééé", 2), "");
    }
}
