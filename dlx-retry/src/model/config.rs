//! Reads a [`Policy`] and a [`Backoff`] from configuration.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use dlx_retry_syntax::{limits, parse_duration, parse_jitter};
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{Backoff, Policy};

/// A misspelt key would silently leave a default in force, so it is refused.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { retries = 3 }")]
struct Written {
    retries: Option<Scalar>,
    backoff: Option<Backoff>,
    jitter: Option<Scalar>,
    timeout: Option<Scalar>,
    crashes: Option<Scalar>,
    #[serde(alias = "max-age")]
    max_age: Option<Scalar>,
    batch: Option<Scalar>,
    linger: Option<Scalar>,
}

/// Taken as text, so that `timeout = 30` is told which units there are. Environment variables give
/// every value as text.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text such as \"30s\", or a number")]
enum Scalar {
    Switch(bool),
    Number(f64),
    Text(String),
}

impl Scalar {
    fn text(self) -> String {
        match self {
            Self::Switch(on) => on.to_string(),
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text,
        }
    }

    fn duration(self, key: &str) -> Result<Duration, String> {
        parse_duration(&self.text()).map_err(|mistake| format!("{key}: {mistake}"))
    }

    fn count<T: FromStr>(self, key: &str) -> Result<T, String> {
        let count = self.text().trim().parse();
        count.map_err(|_| format!("{key}: write a whole number, such as 3"))
    }

    fn jitter(self) -> Result<f64, String> {
        match self.text().trim().to_lowercase().as_str() {
            "true" | "on" | "yes" => Ok(limits::DEFAULT_JITTER),
            "false" | "off" | "no" => Ok(0.0),
            share => parse_jitter(share).map_err(|mistake| mistake.to_string()),
        }
    }
}

impl Written {
    fn into_policy(self) -> Result<Policy, String> {
        let duration = |value: Option<Scalar>, key| value.map(|it| it.duration(key)).transpose();
        let usual = Policy::default();
        let policy = Policy {
            backoff: self.backoff.unwrap_or(usual.backoff),
            retries: self.retries.map(|it| it.count("retries")).transpose()?,
            jitter: self.jitter.map_or(Ok(usual.jitter), Scalar::jitter)?,
            timeout: duration(self.timeout, "timeout")?.unwrap_or(usual.timeout),
            crashes: (self.crashes).map_or(Ok(usual.crashes), |it| it.count("crashes"))?,
            max_age: duration(self.max_age, "max_age")?.unwrap_or(usual.max_age),
            batch: self.batch.map(|it| it.count("batch")).transpose()?,
            linger: duration(self.linger, "linger")?,
        };
        policy.check().map_err(|error| error.to_string())?;
        Ok(policy)
    }
}

impl<'de> Deserialize<'de> for Policy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let written = Written::deserialize(deserializer)?;
        written.into_policy().map_err(de::Error::custom)
    }
}

impl<'de> Deserialize<'de> for Backoff {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match deserializer.is_human_readable() {
            true => deserializer.deserialize_any(Delays),
            // A binary format cannot tell us what comes, and holds the text that we wrote.
            false => deserializer.deserialize_str(Delays),
        }
    }
}

struct Delays;

impl<'de> Visitor<'de> for Delays {
    type Value = Backoff;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("delays with their units, such as \"5s,30s,5m\"")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Backoff, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Backoff, A::Error> {
        let mut delays = Vec::new();
        while let Some(delay) = list.next_element::<Scalar>()? {
            delays.push(delay.text());
        }
        self.visit_str(&delays.join(","))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn a_policy_reads_the_keys_of_the_attribute_however_they_are_written() {
        let wanted = Policy::default()
            .retries(4)
            .backoff("1s,1m".parse().unwrap())
            .jitter(0.25)
            .timeout(Duration::from_secs(30))
            .crashes(2)
            .max_age(Duration::from_secs(7200))
            .batch(50)
            .linger(Duration::from_millis(500));
        for (backoff, jitter) in [
            (json!("1s, 1 min"), json!(0.25)),
            (json!(["1s", "1m"]), json!("25%")),
            (json!("1s,60s"), json!(true)),
            (json!("1s,1m"), json!("On")),
        ] {
            let written = json!({
                "retries": "4", "backoff": backoff, "jitter": jitter, "timeout": "30s",
                "crashes": 2, "max_age": "2h", "batch": 50, "linger": "0.5s",
            });
            assert_eq!(from_value::<Policy>(written).unwrap(), wanted);
        }
        assert_eq!(from_value::<Policy>(json!({})).unwrap(), Policy::default());
    }

    #[test]
    fn a_mistake_is_named_when_it_is_read() {
        let refusal = |written: Value| from_value::<Policy>(written).unwrap_err().to_string();
        for (written, words) in [
            (json!({"retrys": 3}), "unknown field `retrys`"),
            (json!({"timeout": 30}), "timeout: `30` needs a unit"),
            (json!({"backoff": [5, 30]}), "needs a unit"),
            (json!({"backoff": 5}), "delays with their units"),
            (json!({"jitter": 25}), "jitter"),
            (json!({"retries": 1.5}), "retries: write a whole number"),
            (json!({"crashes": 0}), "`crashes` is from 1"),
            (json!({"batch": 0}), "`batch` is from 1"),
        ] {
            let refusal = refusal(written);
            assert!(refusal.contains(words), "{refusal}");
        }
    }
}
