//! The few AMQP 1.0 frames that an idle link needs. It does no I/O.

use crate::model::{Error, ErrorKind};

pub(super) const SASL_GREETING: [u8; 8] = *b"AMQP\x03\x01\x00\x00";
pub(super) const GREETING: [u8; 8] = *b"AMQP\x00\x01\x00\x00";

// The descriptors, from the specification.
pub(super) const OPEN: u8 = 0x10;
const BEGIN: u8 = 0x11;
pub(super) const ATTACH: u8 = 0x12;
const DETACH: u8 = 0x16;
pub(super) const END: u8 = 0x17;
pub(super) const CLOSE: u8 = 0x18;
const ERROR: u8 = 0x1d;
const SOURCE: u8 = 0x28;
const TARGET: u8 = 0x29;
pub(super) const SASL_MECHANISMS: u8 = 0x40;
pub(super) const SASL_INIT: u8 = 0x41;
const SASL_OUTCOME: u8 = 0x44;

/// Goes before a descriptor.
const DESCRIBED: [u8; 2] = [0x00, 0x53];

#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Null,
    True,
    Number(u32),
    Binary(&'a [u8]),
    Text(&'a str),
    Symbol(&'a str),
    Described(u8, &'a [Value<'a>]),
}

impl Value<'_> {
    fn encode(self) -> Vec<u8> {
        let sized = |code: u8, bytes: &[u8]| {
            [&[code][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()
        };
        match self {
            Self::Null => vec![0x40],
            Self::True => vec![0x41],
            Self::Number(number) => [&[0x70][..], &number.to_be_bytes()].concat(),
            Self::Binary(bytes) => sized(0xb0, bytes),
            Self::Text(text) => sized(0xb1, text.as_bytes()),
            Self::Symbol(text) => sized(0xb3, text.as_bytes()),
            Self::Described(descriptor, fields) => {
                let mut list = (fields.len() as u32).to_be_bytes().to_vec();
                list.extend(fields.iter().flat_map(|field| field.encode()));
                [&DESCRIBED[..], &[descriptor], &sized(0xd0, &list)].concat()
            }
        }
    }
}

/// A whole frame, on channel 0.
pub(super) fn frame(kind: u8, fields: &[Value<'_>]) -> Vec<u8> {
    let body = Value::Described(kind, fields).encode();
    let size = (body.len() as u32 + 8).to_be_bytes();
    let (words_before_body, is_sasl) = (2, u8::from(kind == SASL_INIT));
    [&size[..], &[words_before_body, is_sasl, 0, 0], &body].concat()
}

pub(super) fn bare(kind: u8) -> Vec<u8> {
    frame(kind, &[])
}

pub(super) fn begin() -> Vec<u8> {
    let (remote_channel, next_id, window) = (Value::Null, Value::Number(0), Value::Number(1));
    frame(BEGIN, &[remote_channel, next_id, window, window])
}

pub(super) fn attach_receiver(address: &str) -> Vec<u8> {
    let (name, handle, receives) = (Value::Text("lease"), Value::Number(0), Value::True);
    let (default_mode, address) = (Value::Null, [Value::Text(address)]);
    let source = Value::Described(SOURCE, &address);
    let target = Value::Described(TARGET, &[]);
    let fields = [
        name,
        handle,
        receives,
        default_mode,
        default_mode,
        source,
        target,
    ];
    frame(ATTACH, &fields)
}

/// The body of a frame from the broker, which is empty in a heartbeat.
pub(super) struct Frame(Vec<u8>);

impl Frame {
    pub(super) fn after_size(mut rest: Vec<u8>) -> Self {
        let words = usize::from(rest.first().copied().unwrap_or(0));
        rest.drain(..(words * 4).saturating_sub(4).min(rest.len()));
        Self(rest)
    }

    pub(super) fn kind(&self) -> Option<u8> {
        self.0.strip_prefix(&DESCRIBED)?.first().copied()
    }

    pub(super) fn is_login_accepted(&self) -> bool {
        const CODE_OK: [u8; 2] = [0x50, 0];
        fields_of(SASL_OUTCOME, &self.0).is_some_and(|fields| fields.starts_with(&CODE_OK))
    }

    /// The error with which the broker ends a link, a session or the connection.
    pub(super) fn refusal(&self) -> Option<Error> {
        self.kind()
            .filter(|kind| [DETACH, END, CLOSE].contains(kind))?;
        let fields = (0..self.0.len()).find_map(|at| fields_of(ERROR, &self.0[at..]))?;
        let (condition, rest) = text(fields)?;
        let kind = match condition {
            b"amqp:unauthorized-access" => ErrorKind::Permission,
            b"amqp:not-found" => ErrorKind::NotFound,
            _ => ErrorKind::Refused,
        };
        let description = text(rest).map_or(condition, |(description, _)| description);
        Some(Error::new(kind, String::from_utf8_lossy(description)))
    }
}

/// What follows the start of a list with this descriptor.
fn fields_of(descriptor: u8, bytes: &[u8]) -> Option<&[u8]> {
    match bytes
        .strip_prefix(&DESCRIBED)?
        .strip_prefix(&[descriptor])?
    {
        [0xc0, rest @ ..] => rest.get(2..),
        [0xd0, rest @ ..] => rest.get(8..),
        _ => None,
    }
}

/// A string or a symbol, and what follows it.
fn text(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    match bytes {
        [0xa1 | 0xa3, size, rest @ ..] => rest.split_at_checked(usize::from(*size)),
        [0xb1 | 0xb3, rest @ ..] => {
            let (size, rest) = rest.split_first_chunk()?;
            rest.split_at_checked(u32::from_be_bytes(*size) as usize)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::support::seeded;

    fn refusing_end() -> Vec<u8> {
        let error = [Value::Symbol("amqp:not-found"), Value::Text("no queue")];
        frame(END, &[Value::Described(ERROR, &error)]).split_off(4)
    }

    #[test]
    fn a_refusal_is_read_with_its_kind_and_words() {
        let expected = Error::new(ErrorKind::NotFound, "no queue");
        assert_eq!(Frame::after_size(refusing_end()).refusal(), Some(expected));
        assert_eq!(Frame::after_size(bare(END).split_off(4)).refusal(), None);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_damaged_frame_is_never_a_login(at in 0..40usize, byte: u8, length in 0..60usize) {
            let mut bytes = refusing_end();
            bytes[at] = byte;
            bytes.truncate(length);
            let frame = Frame::after_size(bytes);
            prop_assert!(!frame.is_login_accepted());
            prop_assert!(frame.refusal().is_none() || frame.kind().is_some());
        }
    }
}
