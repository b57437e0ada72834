//! Walks over AMQP's encoding and notes each short string that isn't UTF-8, without allocating
//! for one that is. A method gives `None` where the bytes run out or make no sense.

use std::ops::Range;

use lapin::types::MAX_FIELD_NESTING;

pub(super) struct Cursor<'a> {
    bytes: &'a [u8],
    at: usize,
    flaws: Flaws,
}

/// Where the bad strings are, and what each is called.
#[derive(Default)]
pub(super) struct Flaws(Vec<(Range<usize>, &'static str)>);

impl Flaws {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn first(&self) -> Option<&'static str> {
        self.0.first().map(|(_, name)| *name)
    }

    /// Makes each bad string printable ASCII of the same length.
    pub(super) fn mend(&self, bytes: &mut [u8]) {
        for (range, _) in &self.0 {
            let unprintable = bytes[range.clone()]
                .iter_mut()
                .filter(|byte| !matches!(byte, b' '..=b'~'));
            unprintable.for_each(|byte| *byte = b'?');
        }
    }
}

enum Property {
    Text(&'static str),
    Number(usize),
    Headers,
}

/// In the order of their flags, from the highest bit.
const PROPERTIES: [Property; 14] = [
    Property::Text("the content type"),
    Property::Text("the content encoding"),
    Property::Headers,
    Property::Number(1),
    Property::Number(1),
    Property::Text("the correlation id"),
    Property::Text("the reply-to"),
    Property::Text("the expiration"),
    Property::Text("the message id"),
    Property::Number(8),
    Property::Text("the type"),
    Property::Text("the user id"),
    Property::Text("the app id"),
    Property::Text("the cluster id"),
];

impl<'a> Cursor<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self {
            bytes,
            at: 0,
            flaws: Flaws::default(),
        }
    }

    pub(super) fn into_flaws(self) -> Flaws {
        self.flaws
    }

    pub(super) fn skip(&mut self, length: usize) -> Option<&mut Self> {
        self.take(length)?;
        Some(self)
    }

    pub(super) fn u16(&mut self) -> Option<u16> {
        Some(u16::from_be_bytes(self.take(2)?.try_into().ok()?))
    }

    pub(super) fn short_string(&mut self, name: &'static str) -> Option<&'a [u8]> {
        let length = usize::from(self.take(1)?[0]);
        let text = self.take(length)?;
        if str::from_utf8(text).is_err() {
            self.flaws.0.push((self.at - length..self.at, name));
        }
        Some(text)
    }

    pub(super) fn properties(&mut self) -> Option<()> {
        let flags = self.u16()?;
        for (index, property) in PROPERTIES.iter().enumerate() {
            match property {
                _ if flags & (0x8000 >> index) == 0 => {}
                Property::Text(name) => _ = self.short_string(name)?,
                Property::Number(length) => _ = self.take(*length)?,
                Property::Headers => self.collection(true, 0)?,
            }
        }
        Some(())
    }

    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        let taken = self.bytes.get(self.at..)?.get(..length)?;
        self.at += length;
        Some(taken)
    }

    fn length(&mut self) -> Option<usize> {
        Some(u32::from_be_bytes(self.take(4)?.try_into().ok()?) as usize)
    }

    /// A table if its values have names, and otherwise an array.
    fn collection(&mut self, named: bool, depth: usize) -> Option<()> {
        let end = self
            .length()?
            .checked_add(self.at)
            .filter(|_| depth < MAX_FIELD_NESTING)?;
        while self.at < end {
            if named {
                self.short_string("a header's name")?;
            }
            let length = match self.take(1)?[0] {
                b'V' => 0,
                b't' | b'b' | b'B' => 1,
                b's' | b'U' | b'u' => 2,
                b'I' | b'i' | b'f' => 4,
                b'D' => 5,
                b'L' | b'l' | b'd' | b'T' => 8,
                b'S' | b'x' => self.length()?,
                kind @ (b'A' | b'F') => self.collection(kind == b'F', depth + 1).map(|()| 0)?,
                _ => return None,
            };
            self.take(length)?;
        }
        (self.at == end).then_some(())
    }
}
