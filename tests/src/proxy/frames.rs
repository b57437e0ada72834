//! Finding requests and publishes in the bytes that an AMQP client sends.

pub(super) enum Event {
    /// A method other than a publish, or one write in another protocol.
    Request,
    PublishBegins,
    ContentEnds,
}

#[derive(Default)]
pub(super) struct Frames {
    stage: Stage,
    /// The start of a frame that has not all arrived.
    pending: Vec<u8>,
    /// The channel of the latest publish, and how much of its body is still to come.
    content: ([u8; 2], u64),
}

#[derive(Default, PartialEq)]
enum Stage {
    #[default]
    Greeting,
    Amqp,
    /// TLS or anything else, which passes through unread.
    Opaque,
}

const GREETING: &[u8] = b"AMQP\0\0\x09\x01";
const BASIC_PUBLISH: [u8; 4] = [0, 60, 0, 40];
const METHOD: u8 = 1;
const HEADER: u8 = 2;
const BODY: u8 = 3;

impl Frames {
    /// Returns the events that `bytes` complete, each with the offset just past its frame.
    pub(super) fn feed(&mut self, bytes: &[u8]) -> Vec<(Event, usize)> {
        let mut events = Vec::new();
        if self.stage == Stage::Opaque {
            return vec![(Event::Request, bytes.len())];
        }
        let mut buffer = std::mem::take(&mut self.pending);
        let earlier = buffer.len();
        buffer.extend_from_slice(bytes);

        let mut at = 0;
        if self.stage == Stage::Greeting && buffer.len() >= GREETING.len() {
            if !buffer.starts_with(GREETING) {
                self.stage = Stage::Opaque;
                return events;
            }
            (self.stage, at) = (Stage::Amqp, GREETING.len());
        }
        // A frame is its type, channel, size, payload and one closing byte.
        while let Some((&[kind, c0, c1, size @ ..], rest)) = buffer[at..].split_first_chunk::<7>() {
            let size = u32::from_be_bytes(size) as usize;
            if rest.len() <= size {
                break;
            }
            at += size + 8;
            let event = self.frame(kind, [c0, c1], &rest[..size]);
            events.extend(event.map(|event| (event, at - earlier)));
        }
        buffer.drain(..at);
        self.pending = buffer;
        events
    }

    fn frame(&mut self, kind: u8, channel: [u8; 2], payload: &[u8]) -> Option<Event> {
        let (publishing, left) = &mut self.content;
        match kind {
            METHOD if payload.starts_with(&BASIC_PUBLISH) => {
                *publishing = channel;
                return Some(Event::PublishBegins);
            }
            METHOD => return Some(Event::Request),
            HEADER if channel == *publishing => {
                *left = u64::from_be_bytes(*payload.get(4..)?.first_chunk()?);
            }
            BODY if channel == *publishing => *left = left.saturating_sub(payload.len() as u64),
            _ => return None,
        }
        (*left == 0).then_some(Event::ContentEnds)
    }
}
