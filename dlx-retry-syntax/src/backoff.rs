//! A schedule of delays, and the jitter on it.

use std::time::Duration;

use crate::limits::{MAX_DELAYS, check_delays, check_jitter};
use crate::{Mistake, parse_duration, quoted, refuse};

/// A schedule that is within the limits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delays {
    /// The delay before each retry.
    pub delays: Vec<Duration>,
    /// Whether each was written out, as opposed to following from a formula.
    pub listed: bool,
}

const EXPONENTIAL: &str = "\"exponential(1s, 2x, 5m)\"";

/// Reads `5s, 30s, 5m` or `exponential(1s, 2x, 5m)`.
pub fn parse_backoff(text: &str) -> Result<Delays, Mistake> {
    let text = text.trim();
    let (delays, listed) = match text.split_once('(') {
        Some((name, arguments)) if name.trim().eq_ignore_ascii_case("exponential") => {
            (exponential(arguments)?, false)
        }
        Some(_) => refuse!(
            "{} is not a known formula; write {EXPONENTIAL}",
            quoted(text)
        ),
        None => {
            let delays = items(text).take(MAX_DELAYS + 1).map(delay);
            (delays.collect::<Result<_, _>>()?, true)
        }
    };
    check_delays(&delays)?;
    Ok(Delays { delays, listed })
}

/// Reads `25%` or `0.25`.
pub fn parse_jitter(text: &str) -> Result<f64, Mistake> {
    let (number, whole) = match text.trim().strip_suffix('%') {
        Some(percent) => (percent, 100.0),
        None => (text, 1.0),
    };
    let jitter = number.trim().parse().unwrap_or(f64::NAN) / whole;
    check_jitter(jitter).map(|()| jitter)
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.trim().split_terminator([',', ';']).map(str::trim)
}

fn delay(item: &str) -> Result<Duration, Mistake> {
    if item.is_empty() {
        refuse!("a comma has no delay before it; remove it, or write a delay such as \"5s\"");
    }
    parse_duration(item)
}

fn exponential(arguments: &str) -> Result<Vec<Duration>, Mistake> {
    let arguments: Vec<_> = arguments
        .strip_suffix(')')
        .into_iter()
        .flat_map(items)
        .collect();
    let [first, factor, longest] = arguments[..] else {
        refuse!("write the first delay, the factor and the longest delay, as in {EXPONENTIAL}");
    };
    let (first, longest) = (delay(first)?, delay(longest)?);
    check_delays(&[first, longest])?;
    if longest < first {
        refuse!("the longest delay is shorter than the first; it comes last, as in {EXPONENTIAL}");
    }
    let growth = match factor.trim_matches(['x', 'X', '×', ' ']).parse::<f64>() {
        Ok(growth) if growth > 1.0 && growth.is_finite() => growth,
        _ => refuse!(
            "{} is not a factor above 1; write one such as `2x`",
            quoted(factor)
        ),
    };
    let mut delays = Vec::new();
    let mut millis = first.as_millis() as f64;
    while millis.round() < longest.as_millis() as f64 {
        if delays.len() + 1 == MAX_DELAYS {
            refuse!(
                "this takes more than {MAX_DELAYS} delays to reach the longest, and each needs \
                 a queue; raise the factor or the first delay"
            );
        }
        delays.push(Duration::from_millis(millis.round() as u64));
        millis *= growth;
    }
    delays.push(longest);
    Ok(delays)
}
