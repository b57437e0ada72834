//! Reads each frame from the broker before lapin does. It does no I/O.
//!
//! AMQP's short strings are bytes, and lapin wants UTF-8. One binary correlation id would fail the
//! connection on every delivery, and take the messages around it along. So the bad bytes become
//! `?`, and the message gains headers that say so and hold the original, for it to be parked.

mod cursor;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use lapin::BasicProperties;
use lapin::protocol::basic::{gen_properties, parse_properties};
use lapin::protocol::constants::{FRAME_BODY, FRAME_END, FRAME_HEADER, FRAME_METHOD};
use lapin::types::{AMQPValue, parsing::parse_field_table};

use self::cursor::Cursor;
use super::returns::Returned;
use crate::format::headers::{self, from_text};
use crate::transport::server::Server;

/// A frame's type, channel and size.
const FRAME_START: usize = 7;
/// A content header's class, weight and body size.
const PROPERTIES_START: usize = 12;
/// lapin refuses a larger frame, so there is no use in waiting for one.
const MAX_FRAME: usize = 16 << 20;
const BUFFER: usize = 128 << 10;

#[derive(Debug, PartialEq)]
pub(super) enum Sighting {
    Server(Server),
    Return(Returned),
}

#[derive(Default)]
pub(super) struct Screen {
    buffer: Vec<u8>,
    /// Bytes before this have been taken.
    start: usize,
    /// Bytes before this may be taken. Inside a body frame it lies beyond `end`.
    cleared: usize,
    end: usize,
    /// For each channel, the route of a delivery whose properties are still to come.
    unreadable_routes: HashMap<u16, Vec<u8>>,
    /// For each channel, a message that is being returned, and how much of its body is to come.
    returning: HashMap<u16, (Returned, u64)>,
}

impl Screen {
    /// Moves screened bytes to `out`, and says how many.
    pub(super) fn take(&mut self, out: &mut [u8]) -> usize {
        let length = (self.cleared.min(self.end) - self.start).min(out.len());
        out[..length].copy_from_slice(&self.buffer[self.start..][..length]);
        self.start += length;
        length
    }

    /// Room for more bytes from the socket.
    pub(super) fn space(&mut self) -> &mut [u8] {
        self.buffer.copy_within(self.start..self.end, 0);
        self.cleared -= self.start;
        self.end -= self.start;
        self.start = 0;
        if self.end == self.buffer.len() {
            self.buffer.resize(BUFFER.max(self.end * 2), 0);
        }
        &mut self.buffer[self.end..]
    }

    /// Screens the frames that `length` more bytes in [`space`](Self::space) complete.
    pub(super) fn filled(&mut self, length: usize, note: &mut impl FnMut(Sighting)) {
        self.end += length;
        while let Some(&[kind, high, low, a, b, c, d, ..]) = self.buffer.get(self.cleared..self.end)
        {
            let size = u32::from_be_bytes([a, b, c, d]) as usize;
            let channel = u16::from_be_bytes([high, low]);
            let is_returned = matches!(kind, FRAME_HEADER | FRAME_BODY)
                && !self.returning.is_empty()
                && self.returning.contains_key(&channel);
            if !(matches!(kind, FRAME_METHOD | FRAME_HEADER) || is_returned) || size > MAX_FRAME {
                self.cleared = self
                    .cleared
                    .saturating_add(size)
                    .saturating_add(FRAME_START + 1);
                continue;
            }
            let payload = self.cleared + FRAME_START..self.cleared + FRAME_START + size;
            if payload.end >= self.end {
                return;
            }
            let mut frame_end = payload.end + 1;
            if is_returned {
                self.returned_content(channel, kind, payload.clone(), note);
            }
            if kind == FRAME_METHOD {
                self.method(channel, payload, note);
            } else if kind == FRAME_HEADER
                && let Some(frame) = self.content_header(channel, payload)
            {
                let mended_end = self.cleared + frame.len();
                self.buffer.splice(self.cleared..frame_end, frame);
                self.end = self.end - frame_end + mended_end;
                frame_end = mended_end;
            }
            self.cleared = frame_end;
        }
    }

    fn method(
        &mut self,
        channel: u16,
        payload: std::ops::Range<usize>,
        note: &mut impl FnMut(Sighting),
    ) -> Option<()> {
        let payload = &mut self.buffer[payload];
        let mut cursor = Cursor::new(payload);
        let mut route = None;
        match (cursor.u16()?, cursor.u16()?) {
            // connection.start
            (10, 10) => {
                let (_, properties) = parse_field_table(payload.get(6..)?).ok()?;
                note(Sighting::Server(Server::read(&properties)));
            }
            // connection.close and channel.close, whose text the broker may cut inside a character
            (10, 50) | (20, 40) => drop(cursor.skip(2)?.short_string("")),
            // basic.return
            (60, 50) => {
                cursor.skip(2)?.short_string("")?;
                let returned = Returned::by(cursor.short_string("")?, cursor.short_string("")?);
                self.returning.insert(channel, (returned, 0));
            }
            // basic.deliver and basic.get-ok
            (60, method @ (60 | 71)) => {
                if method == 60 {
                    cursor.short_string("")?;
                }
                route = Some((cursor.skip(9)?.short_string("")?, cursor.short_string("")?));
            }
            _ => {}
        }
        let flaws = cursor.into_flaws();
        if let (Some((exchange, routing_key)), false) = (route, flaws.is_empty()) {
            self.unreadable_routes
                .insert(channel, [exchange, b" ", routing_key].concat());
        }
        flaws.mend(payload);
        Some(())
    }

    fn returned_content(
        &mut self,
        channel: u16,
        kind: u8,
        payload: std::ops::Range<usize>,
        note: &mut impl FnMut(Sighting),
    ) -> Option<()> {
        let (payload, (returned, left)) =
            (&self.buffer[payload], self.returning.get_mut(&channel)?);
        if kind == FRAME_HEADER {
            *left = u64::from_be_bytes(payload.get(4..PROPERTIES_START)?.try_into().ok()?);
        } else {
            *left = left.saturating_sub(payload.len() as u64);
            *returned = returned.with(payload);
        }
        if *left == 0 {
            note(Sighting::Return(self.returning.remove(&channel)?.0));
        }
        Some(())
    }

    /// A frame to put in this one's place, if lapin could not parse it or its delivery.
    fn content_header(&mut self, channel: u16, payload: std::ops::Range<usize>) -> Option<Vec<u8>> {
        let (start, raw) = self.buffer[payload].split_at_checked(PROPERTIES_START)?;
        let mut cursor = Cursor::new(raw);
        let well_formed = cursor.properties().is_some();
        let flaws = cursor.into_flaws();
        let route = (!self.unreadable_routes.is_empty())
            .then(|| self.unreadable_routes.remove(&channel))
            .flatten();
        if well_formed && flaws.is_empty() && route.is_none() {
            return None;
        }

        let mut mended = raw.to_vec();
        flaws.mend(&mut mended);
        let properties = parse_properties(mended.as_slice()).map(|(_, properties)| properties);
        let cause = match flaws.first() {
            _ if !well_formed => "the headers are nested too deeply or malformed".into(),
            Some(field) => format!("{field} is not valid UTF-8"),
            None => "the exchange or routing key is not valid UTF-8".into(),
        };
        let marked = |properties: BasicProperties| {
            let mut table = properties.headers().clone().unwrap_or_default();
            table.insert(headers::UNREADABLE.into(), from_text(cause.as_str()));
            if (!well_formed || !flaws.is_empty()) && raw.len() < MAX_FRAME / 4 {
                table.insert(
                    headers::UNREADABLE_PROPERTIES.into(),
                    AMQPValue::ByteArray(raw.into()),
                );
            }
            if let Some(route) = route.as_deref() {
                table.insert(
                    headers::UNREADABLE_ROUTE.into(),
                    AMQPValue::ByteArray(route.into()),
                );
            }
            let properties = properties.with_headers(table);
            gen_properties(&properties)(Vec::new().into())
                .ok()
                .map(|written| written.write)
        };
        let properties = properties
            .ok()
            .and_then(marked)
            .or_else(|| marked(BasicProperties::default()))?;
        let size = (start.len() + properties.len()) as u32;
        Some(
            [
                &[FRAME_HEADER][..],
                &channel.to_be_bytes(),
                &size.to_be_bytes(),
                start,
                &properties,
                &[FRAME_END],
            ]
            .concat(),
        )
    }
}
