//! Options' values, as people type them.

use std::time::{Duration, SystemTime};

use dlx_retry::Reason;
use dlx_retry_syntax::parse_duration;

use crate::work::groups::GroupId;

const REASONS: [Reason; 14] = [
    Reason::Exhausted,
    Reason::Permanent,
    Reason::Undecodable,
    Reason::Unrouted,
    Reason::Crash,
    Reason::TooOld,
    Reason::Unmovable,
    Reason::Unreadable,
    Reason::Federated,
    Reason::Rejected,
    Reason::Expired,
    Reason::MaxLength,
    Reason::DeliveryLimit,
    Reason::Unknown,
];

pub(crate) fn reason(text: &str) -> Result<Reason, String> {
    let word = text.to_ascii_lowercase().replace('-', "_");
    let known = REASONS.into_iter().find(|reason| reason.as_str() == word);
    known.ok_or_else(|| format!("the reasons are {}", REASONS.map(Reason::as_str).join(", ")))
}

pub(crate) fn group(text: &str) -> Result<GroupId, String> {
    GroupId::parse(text).ok_or("a group is the 8 hex digits that `dlx list` shows".into())
}

pub(crate) fn header(text: &str) -> Result<(String, String), String> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    let (name, value) = pair.ok_or("write a name and a value, such as tenant=acme")?;
    Ok((name.into(), value.into()))
}

/// Messages a second.
pub(crate) fn rate(text: &str) -> Result<f64, String> {
    let (count, unit) = text.split_once('/').unwrap_or((text, "s"));
    let seconds = match unit.trim() {
        "s" | "sec" | "second" => Some(1.0),
        "m" | "min" | "minute" => Some(60.0),
        "h" | "hour" => Some(3600.0),
        _ => None,
    };
    match count.trim().parse::<f64>().ok().zip(seconds) {
        Some((count, seconds)) if count.is_finite() && count * 60.0 >= seconds => {
            Ok(count / seconds)
        }
        Some((count, _)) if count.is_finite() => Err("the lowest rate is 1/m".into()),
        _ => Err("write a rate such as 50, 50/s or 600/m".into()),
    }
}

/// A time with no offset is refused: the operator's zone and the server's often differ.
pub(crate) fn time(text: &str) -> Result<SystemTime, String> {
    if let Ok(moment) = text.parse::<jiff::Timestamp>() {
        return SystemTime::try_from(moment).map_err(|error| error.to_string());
    }
    let age: Option<Duration> = parse_duration(text.trim_end_matches(" ago")).ok();
    age.and_then(|age| SystemTime::now().checked_sub(age))
        .ok_or_else(|| {
            "write an age such as 90m, or a time with its offset, such as 2026-03-01T09:30Z \
             or 2026-03-01T09:30+01:00"
                .into()
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_per_second_unless_it_says_otherwise() {
        let rates = ["50", "50/s", "600 / min", "0.5", "1/m"].map(|text| rate(text).unwrap());
        assert_eq!(rates, [50.0, 50.0, 10.0, 0.5, 1.0 / 60.0]);
        for text in ["0", "-1", "1/h", "inf", "NaN", "1,000", "5/d", ""] {
            assert!(rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_time_needs_its_offset() {
        let expected = SystemTime::UNIX_EPOCH + Duration::from_secs(86_400);
        for text in ["1970-01-02T00:00Z", "1970-01-02 01:00:00+01:00"] {
            assert_eq!(time(text), Ok(expected));
        }
        for text in ["1970-01-02", "1970-01-02T00:00:00", "01/02/1970", "90"] {
            assert!(time(text).is_err(), "{text}");
        }
        assert!(time("2h").unwrap() < time("1h ago").unwrap());
    }
}
