//! Measures a line of an export as it goes by, so that one that is too large or too deep is refused
//! before it is in memory. It does no I/O, and leaves other faults for the parser to name.
//!
//! A line's length alone cannot be the limit: JSON writes a control character as six bytes, so the
//! largest message can take 3 GiB.

use lapin::types::MAX_FIELD_NESTING;

const MIB: usize = 1 << 20;
/// RabbitMQ cannot be set to take a larger message.
const MAX_BODY: usize = 512 * MIB;
const MAX_BODY_BASE64: usize = MAX_BODY.div_ceil(3) * 4;
/// For all but the body. Properties travel in one frame, by default of 128 KiB.
const MAX_REST: usize = 16 * MIB;
/// A table takes two levels of JSON, and a few more lie outside the headers or inside a value.
const MAX_DEPTH: usize = 2 * MAX_FIELD_NESTING + 3;
/// Enough of a field's name to tell the body's from any other.
const NAME_KEPT: usize = 16;

#[derive(Debug, Default)]
pub(super) struct Measure {
    /// Bytes so far.
    pub(super) length: usize,
    /// The body's size, with each escape counted as one byte.
    body: usize,
    rest: usize,
    depth: usize,
    place: Place,
    /// The start of the last string that was a field's name or value.
    name: Vec<u8>,
    /// How many bytes of an escape are still to come.
    escaped: u8,
    after_backslash: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Place {
    #[default]
    Structure,
    /// Between the body's name and its value, which may be this long.
    BeforeBody(usize),
    Body(usize),
    Text,
}

impl Measure {
    /// Takes the next part of the line, and says which limit it has passed, if any.
    pub(super) fn feed(&mut self, bytes: &[u8]) -> Result<(), String> {
        self.length += bytes.len();
        let is_plain = || !bytes.contains(&b'"') && !bytes.contains(&b'\\');
        let in_escape = self.after_backslash || self.escaped > 0;
        if matches!(self.place, Place::Body(_)) && !in_escape && is_plain() {
            self.body += bytes.len();
        } else {
            bytes.iter().try_for_each(|byte| self.step(*byte))?;
        }
        self.check_size()
    }

    pub(super) fn is_inside_a_value(&self) -> bool {
        self.depth > 0
    }

    /// About the most memory that parsing the line takes.
    pub(super) fn memory_needed(&self) -> usize {
        // The body is copied twice, and two bytes of JSON can become a value of 32, twice.
        let parsed = (self.body.saturating_mul(2)).saturating_add(self.rest * 32);
        self.length.saturating_add(parsed)
    }

    fn step(&mut self, byte: u8) -> Result<(), String> {
        match self.place {
            Place::Body(_) => {
                self.body +=
                    usize::from(!self.after_backslash && self.escaped == 0 && byte != b'"');
                self.inside_string(byte);
                return Ok(());
            }
            Place::Text => {
                if byte != b'"' && self.name.len() < NAME_KEPT {
                    self.name.push(byte);
                }
                self.inside_string(byte);
            }
            _ => self.outside_string(byte)?,
        }
        self.rest += 1;
        Ok(())
    }

    fn inside_string(&mut self, byte: u8) {
        if std::mem::take(&mut self.after_backslash) {
            self.escaped = if byte == b'u' { 4 } else { 0 };
        } else if self.escaped > 0 {
            self.escaped -= 1;
        } else if byte == b'\\' {
            self.after_backslash = true;
        } else if byte == b'"' {
            self.place = Place::Structure;
        }
    }

    fn outside_string(&mut self, byte: u8) -> Result<(), String> {
        self.place = match (byte, self.place, &self.name[..]) {
            (b'"', Place::BeforeBody(limit), _) => Place::Body(limit),
            (b'"', ..) => Place::Text,
            (b':', _, b"body") if self.depth == 1 => Place::BeforeBody(MAX_BODY),
            (b':', _, b"body_base64") if self.depth == 1 => Place::BeforeBody(MAX_BODY_BASE64),
            (_, place, _) if byte.is_ascii_whitespace() => place,
            _ => Place::Structure,
        };
        match byte {
            b'"' => self.name.clear(),
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        if self.depth > MAX_DEPTH {
            return Err(too_deep());
        }
        Ok(())
    }

    fn check_size(&self) -> Result<(), String> {
        let limit = match self.place {
            Place::Body(limit) => limit,
            _ => MAX_BODY_BASE64,
        };
        if self.body > limit {
            let limit = MAX_BODY / MIB;
            Err(format!("its body is over the limit of {limit} MiB"))
        } else if self.rest > MAX_REST {
            let limit = MAX_REST / MIB;
            Err(format!(
                "it is over the limit of {limit} MiB for a line, not counting the body"
            ))
        } else {
            Ok(())
        }
    }
}

pub(super) fn too_deep() -> String {
    format!("its headers are nested over the limit of {MAX_FIELD_NESTING} levels")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measured(start: &str, mebibytes: usize) -> Result<(), String> {
        let (mut measure, filler) = (Measure::default(), vec![b'x'; MIB]);
        measure.feed(start.as_bytes())?;
        (0..mebibytes).try_for_each(|_| measure.feed(&filler))
    }

    #[test]
    fn the_largest_body_is_admitted_and_no_more() {
        assert_eq!(measured(r#"{"id":"body", "body" : ""#, 512), Ok(()));
        assert!(measured(r#"{"body":"x"#, 512).is_err());
        assert_eq!(measured(r#"{"body_base64":""#, 682), Ok(()));
        assert!(measured(r#"{"body_base64":""#, 683).is_err());
    }

    #[test]
    fn a_header_named_body_is_not_the_body() {
        assert!(measured(r#"{"properties":{"headers":{"body":""#, 17).is_err());
    }

    #[test]
    fn an_escape_counts_as_one_byte_wherever_the_line_is_cut() {
        let line = br#"{"error":"\"[","body":"a\u0000\"\\\n[","id":""}"#;
        for size in 1..line.len() {
            let mut measure = Measure::default();
            let fed = line.chunks(size).try_for_each(|part| measure.feed(part));
            assert_eq!((fed, measure.body, measure.depth), (Ok(()), 6, 0));
        }
    }
}
