//! Numbers, times and others' text, for people to read.

use std::time::SystemTime;

/// Escapes whatever a terminal would obey.
pub(crate) fn safe(text: &str) -> String {
    dlx_retry::text::printable(text, usize::MAX)
}

pub(crate) fn number(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// `unknown` stands for a count that there isn't.
pub(crate) fn count(count: Option<u64>, unknown: &str) -> String {
    count.map_or(unknown.into(), number)
}

pub(crate) fn change(change: i64) -> String {
    let sign = ["-", "±", "+"][(change.signum() + 1) as usize];
    format!("{sign}{}", number(change.unsigned_abs()))
}

pub(crate) fn messages(count: u64) -> String {
    let plural = if count == 1 { "" } else { "s" };
    format!("{} message{plural}", number(count))
}

pub(crate) fn age(time: SystemTime, now: SystemTime) -> String {
    span(now.duration_since(time).unwrap_or_default().as_secs())
}

pub(crate) fn span(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}

pub(crate) fn time(time: SystemTime, now: SystemTime) -> String {
    match jiff::Timestamp::try_from(time) {
        Ok(stamp) => format!("{stamp:.0} ({} ago)", age(time, now)),
        Err(_) => "out of range".into(),
    }
}

/// A name, quoted if need be, for a command that the reader may paste.
pub(crate) fn shell(name: &str) -> String {
    let plain = |character: char| character.is_alphanumeric() || "._-:/".contains(character);
    if name.chars().all(plain) {
        name.into()
    } else {
        format!("'{}'", safe(name).replace('\'', r"'\''"))
    }
}
