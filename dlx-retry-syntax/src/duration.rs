//! One length of time, such as `1m30s`.

use std::time::Duration;

use crate::{Mistake, quoted, refuse};

/// Milliseconds and spellings, longest unit first. The first spelling is the one we write.
const UNITS: [(u64, &[&str]); 5] = [
    (86_400_000, &["d", "day", "days"]),
    (3_600_000, &["h", "hr", "hrs", "hour", "hours"]),
    (60_000, &["m", "min", "mins", "minute", "minutes"]),
    (1_000, &["s", "sec", "secs", "second", "seconds"]),
    (
        1,
        &[
            "ms",
            "msec",
            "msecs",
            "millis",
            "millisecond",
            "milliseconds",
        ],
    ),
];

/// Reads `500ms`, `1m30s`, `2 min`, `1.5s` or `1d`. Zero is left for the caller to refuse.
pub fn parse_duration(text: &str) -> Result<Duration, Mistake> {
    let text = text.trim();
    let shown = quoted(text);
    let mut rest = text;
    let mut total = 0u64;
    let mut previous_unit = u64::MAX;
    loop {
        let (number, after) = split_while(rest, |c| c.is_ascii_digit() || c == '.' || c == '_');
        let (word, after) = split_while(after.trim_start(), char::is_alphabetic);
        if !number.contains(|c: char| c.is_ascii_digit()) {
            refuse!("{shown} is not a length of time; write a number and a unit, such as \"5s\"");
        }
        let unit = unit(word, number, &shown)?;
        if unit >= previous_unit {
            refuse!(
                "{shown} is not one length of time; put commas between delays, \
                 and the larger unit first within one, as in \"1m30s\""
            );
        }
        total = total.saturating_add(scale(number, unit, &shown)?);
        previous_unit = unit;
        rest = after.trim_start();
        if rest.is_empty() {
            return Ok(Duration::from_millis(total));
        }
    }
}

/// Writes the one spelling that queue names use: `5s`, `1m30s`, `1s500ms`.
pub fn format_duration(duration: Duration) -> String {
    let mut rest = duration.as_millis();
    let mut text = String::new();
    for (unit, spellings) in UNITS {
        let count = rest / u128::from(unit);
        rest %= u128::from(unit);
        if count > 0 {
            text += &format!("{count}{}", spellings[0]);
        }
    }
    if text.is_empty() { "0s".into() } else { text }
}

fn split_while(text: &str, keep: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !keep(c)).unwrap_or(text.len()))
}

fn unit(word: &str, number: &str, shown: &str) -> Result<u64, Mistake> {
    let number: String = number.chars().take(20).collect();
    if word.is_empty() {
        refuse!("{shown} needs a unit; write \"{number}ms\", \"{number}s\" or \"{number}m\"");
    }
    if word == "M" {
        refuse!(
            "{shown} could be minutes or months; write the unit as in \"{number}m\" or \"{number}min\""
        );
    }
    let word = word.to_lowercase();
    match UNITS
        .iter()
        .find(|(_, spellings)| spellings.contains(&word.as_str()))
    {
        Some((unit, _)) => Ok(*unit),
        None => refuse!("{} is not a unit; use ms, s, m, h or d", quoted(&word)),
    }
}

/// Multiplies in integers, since `1.1s` is not 1,100 ms in floating point.
fn scale(number: &str, unit: u64, shown: &str) -> Result<u64, Mistake> {
    let number = number.replace('_', "");
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    if fraction.contains('.') {
        refuse!("{shown} has two decimal points; put commas between delays");
    }
    let value = |digits: &str| {
        digits.bytes().fold(0u64, |sum, digit| {
            sum.saturating_mul(10)
                .saturating_add(u64::from(digit - b'0'))
        })
    };
    let fraction = fraction.trim_end_matches('0');
    let part = value(fraction).saturating_mul(unit);
    match fraction.len() {
        places @ 0..=10 if part.is_multiple_of(10u64.pow(places as u32)) => {
            let part = part / 10u64.pow(places as u32);
            Ok(value(whole).saturating_mul(unit).saturating_add(part))
        }
        _ => refuse!("{shown} is finer than the broker's timers; use whole milliseconds"),
    }
}
