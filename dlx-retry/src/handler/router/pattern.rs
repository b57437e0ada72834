//! Patterns as a topic exchange reads them.

#[derive(Debug)]
pub(super) struct Pattern {
    pub(super) text: String,
    has_wildcard: bool,
}

/// As for the broker, an empty key has no words, and not one empty word.
fn words(text: &str) -> impl Iterator<Item = &str> + Clone {
    text.split('.').skip(usize::from(text.is_empty()))
}

impl Pattern {
    pub(super) fn new(text: &str) -> Self {
        Self {
            text: text.into(),
            has_wildcard: words(text).any(|word| matches!(word, "*" | "#")),
        }
    }

    pub(super) fn matches(&self, key: &str) -> bool {
        match self.has_wildcard {
            true => self.fits(key, |_| true),
            false => self.text == key,
        }
    }

    /// Whether it matches every key that `other` does. It may miss a case, but is never wrong.
    pub(super) fn covers(&self, other: &Self) -> bool {
        self.fits(&other.text, |word| word != "#")
    }

    /// A word such as `order*`, in which the star is only a character.
    pub(super) fn partial_wildcard(&self) -> Option<&str> {
        words(&self.text).find(|word| *word != "*" && word.contains('*'))
    }

    /// On a mismatch only the last `#` takes one more word, so no key can make this slow.
    fn fits(&self, key: &str, star_takes: impl Fn(&str) -> bool) -> bool {
        let (mut wanted, mut given) = (words(&self.text), words(key));
        let mut after_hash = None;
        loop {
            let next = wanted.next();
            if next == Some("#") {
                after_hash = Some((wanted.clone(), given.clone()));
                continue;
            }
            match (next, given.next()) {
                (None, None) => return true,
                (Some("*"), Some(word)) if star_takes(word) => continue,
                (Some(next), Some(word)) if next == word => continue,
                _ => {}
            }
            let Some((rest, untaken)) = &mut after_hash else {
                return false;
            };
            if untaken.next().is_none() {
                return false;
            }
            (wanted, given) = (rest.clone(), untaken.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::support::seeded;

    fn by_definition(pattern: &[&str], key: &[&str]) -> bool {
        match (pattern, key) {
            (["#", rest @ ..], _) => (0..=key.len()).any(|at| by_definition(rest, &key[at..])),
            ([next, rest @ ..], [word, key @ ..]) => {
                (*next == "*" || next == word) && by_definition(rest, key)
            }
            _ => pattern.is_empty() && key.is_empty(),
        }
    }

    fn of(words: &'static [&'static str]) -> impl Strategy<Value = Vec<&'static str>> {
        prop::collection::vec(select(words), 0..6)
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_star_is_one_word_and_a_hash_any_number(
            pattern in of(&["a", "b", "*", "#"]), key in of(&["a", "b", "#"])
        ) {
            let matches = Pattern::new(&pattern.join(".")).matches(&key.join("."));
            prop_assert_eq!(matches, by_definition(&pattern, &key));
        }

        #[test]
        fn a_pattern_that_covers_another_matches_all_its_keys(
            wide in of(&["a", "*", "#", "#"]), narrow in of(&["a", "*", "#"]), key in of(&["a", "b"])
        ) {
            let [wide, narrow] = [wide, narrow].map(|words| Pattern::new(&words.join(".")));
            let key = key.join(".");
            prop_assert!(!wide.covers(&narrow) || !narrow.matches(&key) || wide.matches(&key));
        }
    }

    #[test]
    fn many_hashes_and_a_long_key_end_soon() {
        let pattern = Pattern::new(&format!("{}b", "#.a.".repeat(30)));
        assert!(!pattern.matches(&"a.".repeat(5000)));
    }
}
