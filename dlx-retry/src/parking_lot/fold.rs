//! Folds the ids and numbers out of an error's text, so that like failures read alike.

const PLACEHOLDER: char = '*';

pub(super) fn fold(error: &str) -> String {
    // Ids are ASCII, and a script without spaces would otherwise make one word of a sentence.
    let in_word =
        |character: char| character.is_ascii_alphanumeric() || "_-@.+=%".contains(character);
    let mut folded = String::with_capacity(error.len());
    let mut rest = error;
    while let Some(start) = rest.find(|character: char| character.is_ascii_alphanumeric()) {
        let (gap, from_word) = rest.split_at(start);
        let end = from_word.find(|character| !in_word(character));
        let word = from_word[..end.unwrap_or(from_word.len())].trim_end_matches('.');
        rest = &from_word[word.len()..];
        // `order=17` keeps its name.
        let (name, value) = match word.split_once('=') {
            Some((name, value)) if !varies(name) => (&word[..=name.len()], value),
            _ => ("", word),
        };
        if !varies(value) {
            folded.extend([gap, word]);
        } else if !(folded.ends_with(PLACEHOLDER) && name.is_empty() && joins(gap)) {
            folded.extend([gap.strip_suffix('-').unwrap_or(gap), name]);
            folded.push(PLACEHOLDER);
        }
    }
    folded + rest
}

/// Whether this makes one value of its neighbours, as in `10.0.0.1:5432` or `1, 2, 3`.
fn joins(gap: &str) -> bool {
    matches!(gap, ":" | "::" | "/" | "," | ", ")
}

fn varies(word: &str) -> bool {
    let count = |test: fn(&u8) -> bool| word.bytes().filter(test).count();
    let (upper, lower) = (count(u8::is_ascii_uppercase), count(u8::is_ascii_lowercase));
    // Random ids don't always have a digit.
    let hex = word.len() >= 6 && count(u8::is_ascii_hexdigit) == word.len();
    let random_case = word.len() >= 10 && lower > 0 && upper * 4 >= word.len();
    let prefixed = word.rsplit_once('_').is_some_and(|(prefix, tail)| {
        let lower_prefix = !prefix.contains(char::is_uppercase);
        let hex = tail.len() >= 4 && tail.bytes().all(|byte| byte.is_ascii_hexdigit());
        hex || (lower_prefix && tail.len() >= 6 && tail.contains(char::is_uppercase))
    });
    let has_digit = word.contains(|character: char| character.is_ascii_digit());
    has_digit || word.contains('@') || hex || random_case || prefixed
}
