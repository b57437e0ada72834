//! A parked message as one line of JSON. People keep these, so a change needs a new [`FORMAT`].

use std::io::{self, BufRead, Seek};
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Parked;
use super::fields::{Properties, short};
use super::line::Measure;
use crate::format::record::Death;
use crate::model::{Error, Reason};
use crate::support::text::safe_json;

const FORMAT: u64 = 1;
/// How much of a line is measured between two checks of its size.
const PART: usize = 64 << 10;
/// Windows editors begin a file with a byte order mark, and files get joined.
const MARK: &str = "\u{feff}";

/// A misspelt field would be an edit that silently had no effect, so it is refused.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    format: u64,
    id: String,
    queue: String,
    #[serde(default)]
    reason: String,
    kind: Option<String>,
    #[serde(default)]
    error: String,
    #[serde(default)]
    attempts: u32,
    first_failure: Option<String>,
    parked_at: Option<String>,
    handler: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    route: Option<String>,
    host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    dropped_headers: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    deaths: Vec<DeathLine>,
    exchange: String,
    routing_key: String,
    properties: Properties,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct DeathLine {
    queue: String,
    reason: String,
    count: u32,
    time: Option<String>,
    exchange: String,
    routing_keys: Vec<String>,
    original_expiration: Option<String>,
}

#[derive(Deserialize)]
struct Version {
    format: u64,
}

impl Parked {
    /// The whole message as one line of JSON, with no control characters.
    /// [`from_json`](Self::from_json) reads it back.
    pub fn to_json(&self) -> String {
        let mut line = self.line();
        match str::from_utf8(&self.body) {
            Ok(text) => line.body = Some(text.into()),
            Err(_) => line.body_base64 = Some(BASE64_STANDARD.encode(&self.body)),
        }
        line.to_json()
    }

    /// As [`to_json`](Self::to_json), without the body.
    pub fn to_json_without_body(&self) -> String {
        self.line().to_json()
    }

    /// Reads one line of an export.
    ///
    /// The body may be up to 512 MiB, which is the most that RabbitMQ takes, and the rest of the
    /// line up to 16 MiB. Headers may nest 64 levels deep.
    ///
    /// ```
    /// use dlx_retry::parking_lot::Parked;
    ///
    /// let message = Parked::from_json(
    ///     r#"{"format": 1, "id": "00c0ffee00c0ffee", "queue": "orders", "exchange": "",
    ///         "routing_key": "orders", "properties": {"priority": 9}, "body": "hello"}"#,
    /// )?;
    /// assert_eq!(message.body, "hello");
    /// # Ok::<(), dlx_retry::Error>(())
    /// ```
    pub fn from_json(json: &str) -> Result<Self, Error> {
        let mut measure = Measure::default();
        let mut parts = json.as_bytes().chunks(PART);
        (parts.try_for_each(|part| measure.feed(part))).map_err(Error::invalid)?;
        Self::from_measured_json(json)
    }

    /// Reads the next line of an export file, as [`from_json`](Self::from_json) does, and gives
    /// `None` for a blank one or at the end. A line over the limits is refused without being kept
    /// in memory, and so is one that there isn't the memory to parse. A message that was
    /// pretty-printed counts as one line.
    ///
    /// ```
    /// use std::io::{BufRead, Cursor};
    /// use dlx_retry::parking_lot::Parked;
    ///
    /// let mut file = Cursor::new("\r\n");
    /// while !file.fill_buf()?.is_empty() {
    ///     if let Some(message) = Parked::read_line(&mut file)? {
    ///         println!("{}", message.id);
    ///     }
    /// }
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn read_line(file: &mut (impl BufRead + Seek)) -> io::Result<Option<Self>> {
        let measure = measure_line(file)?;
        // An allocation that fails in the parser would abort the process.
        let needed = measure.memory_needed();
        Vec::<u8>::new().try_reserve_exact(needed).map_err(|_| {
            let cause = format!("reading it takes {} MiB of memory", needed >> 20);
            io::Error::new(io::ErrorKind::OutOfMemory, cause)
        })?;
        let mut line = vec![0; measure.length];
        file.seek_relative(-(measure.length as i64))?;
        file.read_exact(&mut line)?;
        let line = str::from_utf8(&line)
            .map_err(|_| invalid_data("it is not UTF-8; save the file as UTF-8".into()))?;
        match line.trim_start_matches(MARK).trim() {
            "" => Ok(None),
            json => Self::from_measured_json(json)
                .map(Some)
                .map_err(|error| invalid_data(error.to_string())),
        }
    }

    fn from_measured_json(json: &str) -> Result<Self, Error> {
        let line = parse::<Line>(json);
        // Another format may have other fields, and is then the better explanation.
        let format = match &line {
            Ok(line) => line.format,
            Err(_) => parse(json).map_or(FORMAT, |Version { format }| format),
        };
        if format != FORMAT {
            return Err(Error::invalid(format!(
                "it is in format {format}, and this version reads format {FORMAT}"
            )));
        }
        // The caller knows which line of its file this is.
        let line = line.map_err(|error| error.replace("at line 1 column", "at column"));
        line.and_then(Line::into_parked).map_err(Error::invalid)
    }

    fn line(&self) -> Line {
        let death = |death: &Death| DeathLine {
            queue: death.queue.clone(),
            reason: death.reason.to_string(),
            count: death.count,
            time: write_time(death.time),
            exchange: death.exchange.clone(),
            routing_keys: death.routing_keys.clone(),
            original_expiration: death.original_expiration.clone(),
        };
        Line {
            format: FORMAT,
            id: self.id.to_string(),
            queue: self.queue.clone(),
            reason: self.reason.to_string(),
            kind: self.kind.clone(),
            error: self.error.clone(),
            attempts: self.attempts,
            first_failure: write_time(self.first_failure),
            parked_at: write_time(self.parked_at),
            handler: self.handler.clone(),
            route: self.route.clone(),
            host: self.host.clone(),
            dropped_headers: self.dropped_headers.clone(),
            deaths: self.deaths.iter().map(death).collect(),
            exchange: self.exchange.clone(),
            routing_key: self.routing_key.clone(),
            properties: (&self.properties).into(),
            body: None,
            body_base64: None,
        }
    }
}

impl Line {
    fn to_json(&self) -> String {
        safe_json(serde_json::to_string(self).expect("strings and numbers under string keys"))
    }

    fn into_parked(self) -> Result<Parked, String> {
        let body = match (self.body, self.body_base64) {
            (Some(text), None) => text.into_bytes(),
            (None, Some(encoded)) => BASE64_STANDARD
                .decode(encoded)
                .map_err(|error| format!("body_base64 is not base64: {error}"))?,
            (None, None) => return Err("it has no body; export with --bodies".into()),
            (Some(_), Some(_)) => return Err("it has both body and body_base64".into()),
        };
        short("exchange", &self.exchange)?;
        short("routing_key", &self.routing_key)?;
        let deaths = self.deaths.into_iter().map(|death| {
            Ok(Death {
                queue: death.queue,
                reason: Reason::named(&death.reason),
                count: death.count,
                time: read_time("a death's time", death.time)?,
                exchange: death.exchange,
                routing_keys: death.routing_keys,
                original_expiration: death.original_expiration,
            })
        });
        Ok(Parked {
            id: self.id.parse().map_err(|error: Error| error.to_string())?,
            queue: self.queue,
            reason: Reason::named(&self.reason),
            kind: self.kind,
            error: self.error,
            attempts: self.attempts,
            first_failure: read_time("first_failure", self.first_failure)?,
            parked_at: read_time("parked_at", self.parked_at)?,
            handler: self.handler,
            route: self.route,
            host: self.host,
            dropped_headers: self.dropped_headers,
            deaths: deaths.collect::<Result<_, String>>()?,
            exchange: self.exchange,
            routing_key: self.routing_key,
            properties: self.properties.try_into()?,
            body: body.into(),
        })
    }
}

/// Reads past one line and its line break, or past a whole message that was pretty-printed.
fn measure_line(file: &mut impl BufRead) -> io::Result<Measure> {
    let (mut measure, mut part) = (Measure::default(), Vec::new());
    let mut is_pretty = None;
    loop {
        part.clear();
        io::Read::take(&mut *file, PART as u64).read_until(b'\n', &mut part)?;
        let is_pretty = *is_pretty.get_or_insert_with(|| {
            part.strip_prefix(MARK.as_bytes())
                .unwrap_or(&part)
                .trim_ascii()
                == b"{"
        });
        measure.feed(&part).map_err(invalid_data)?;
        match part.last() {
            Some(b'\n') if !(is_pretty && measure.is_inside_a_value()) => return Ok(measure),
            None => return Ok(measure),
            Some(_) => {}
        }
    }
}

fn invalid_data(cause: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

/// The deepest headers pass the parser's own limit, so the line's [`Measure`] guards the stack.
fn parse<T: DeserializeOwned>(json: &str) -> Result<T, String> {
    if json.trim_start().starts_with('[') {
        return Err("it is an array; write one message a line, as `jq -c '.[]'` does".into());
    }
    let mut parser = serde_json::Deserializer::from_str(json);
    parser.disable_recursion_limit();
    let value = serde_path_to_error::deserialize(&mut parser).map_err(|error| {
        match (error.path().to_string().as_str(), error.inner()) {
            // Writing it out again could round its numbers.
            ("body", cause) if cause.is_data() => {
                "body is not a string; JSON goes inside one, as `jq '.body |= tojson'` puts it"
                    .into()
            }
            ("." | "?", cause) => cause.to_string(),
            (field, cause) => format!("{field}: {cause}"),
        }
    })?;
    parser.end().map_err(|error| error.to_string())?;
    Ok(value)
}

/// A time outside the years 1970 to 9999 is left out.
fn write_time(time: Option<SystemTime>) -> Option<String> {
    use std::fmt::Write;
    let time = time.filter(|time| *time >= SystemTime::UNIX_EPOCH)?;
    let mut text = String::new();
    write!(text, "{}", humantime::format_rfc3339_millis(time)).ok()?;
    Some(text)
}

fn read_time(field: &str, text: Option<String>) -> Result<Option<SystemTime>, String> {
    let read = |text: String| {
        parse_time(&text).ok_or_else(|| {
            format!("{field} is '{text}', not a time with its offset, such as 2026-03-01T09:30:00Z")
        })
    };
    text.map(read).transpose()
}

pub(super) fn parse_time(text: &str) -> Option<SystemTime> {
    // Only the first reads the last day of the year 9999, which an export may hold.
    let as_written = humantime::parse_rfc3339(text).ok();
    as_written.or_else(|| text.parse::<jiff::Timestamp>().ok()?.try_into().ok())
}
