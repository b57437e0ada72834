//! From a body to its text, by the labels that its publisher put on it. Nothing is guessed.

use std::borrow::Cow;
use std::fmt;
use std::io::Read;

use encoding_rs::{Encoding, UTF_8};
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use lapin::BasicProperties;
use lapin::types::ShortString;

use super::headers;
use crate::support::text::printable;

/// The most that one body may decompress to.
const MAX_MIB: usize = 32;
/// Where kombu, and so Celery, names its compression.
const KOMBU_COMPRESSION: &str = "compression";
/// The `type` that RabbitMQ gives a message whose body is an AMQP 1.0 value, and not plain bytes.
const AMQP_1_0: &str = "amqp-1.0";

/// Why a body is not text. It names the labels that the body has, and quotes none of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BodyError(String);

#[derive(Clone, Copy)]
enum Compression {
    Gzip,
    /// HTTP and Java call it `deflate`.
    Zlib,
}

/// A body with its properties.
#[derive(Clone, Copy)]
pub(crate) struct Body<'a>(pub(crate) &'a [u8], pub(crate) &'a BasicProperties);

impl<'a> Body<'a> {
    pub(crate) fn text(self) -> Result<String, BodyError> {
        let text = String::from_utf8(self.as_utf8()?.into_owned());
        text.map_err(|error| self.error(error.utf8_error()))
    }

    /// What was UTF-8 already is not checked, which leaves that to a parser.
    pub(crate) fn as_utf8(self) -> Result<Cow<'a, [u8]>, BodyError> {
        let bytes = self.decompressed()?;
        // UTF-32, which we don't know, can begin with the mark of UTF-16.
        let marked = Encoding::for_bom(&bytes).filter(|_| !bytes.starts_with(b"\xff\xfe\0\0"));
        let (charset, mark) = marked.unwrap_or((self.charset().unwrap_or(UTF_8), 0));
        if charset == UTF_8 {
            return Ok(match bytes {
                Cow::Borrowed(bytes) => bytes[mark..].into(),
                Cow::Owned(mut bytes) => bytes.split_off(mark).into(),
            });
        }
        let text = charset.decode_without_bom_handling_and_without_replacement(&bytes[mark..]);
        let text = text.ok_or_else(|| self.error(format!("it is not valid {}", charset.name())))?;
        Ok(text.into_owned().into_bytes().into())
    }

    /// Whether a label may explain why it isn't JSON.
    pub(crate) fn is_labelled_other_than_json(self) -> bool {
        let is_json = |kind: &str| kind.to_ascii_lowercase().contains("json");
        let is_utf8 = |label| charset_named(label) == Some(UTF_8);
        !(self.content_type().is_none_or(is_json) && self.encodings().all(is_utf8))
            || self.charset() != Some(UTF_8)
            || self.kombu_compression().or(self.amqp_1_0()).is_some()
    }

    pub(crate) fn error(self, cause: impl fmt::Display) -> BodyError {
        let labels = [
            ("content type", self.content_type()),
            ("content encoding", text_of(self.1.content_encoding())),
            ("compression", self.kombu_compression()),
            ("type", self.amqp_1_0()),
        ];
        let shown =
            |(name, label): (_, Option<_>)| Some(format!("{name} '{}'", printable(label?, 255)));
        let labels = Vec::from_iter(labels.into_iter().filter_map(shown));
        BodyError(match labels.is_empty() {
            true => cause.to_string(),
            false => format!("cannot read a body with {}: {cause}", labels.join(", ")),
        })
    }

    fn decompressed(self) -> Result<Cow<'a, [u8]>, BodyError> {
        let declared = self.encodings().filter_map(Compression::named);
        // kombu's "gzip" is zlib's format.
        let by_kombu = self.kombu_compression();
        let by_kombu = (by_kombu == Some("application/x-gzip")).then_some(Compression::Zlib);
        let (mut bytes, mut room) = (Cow::Borrowed(self.0), MAX_MIB << 20);
        for compression in declared.chain(by_kombu).rev() {
            let mut unread = &*bytes;
            let reader: &mut dyn Read = match compression {
                Compression::Gzip => &mut MultiGzDecoder::new(&mut unread),
                Compression::Zlib => &mut ZlibDecoder::new(&mut unread),
            };
            let mut plain = Vec::new();
            let read = reader.take(room as u64 + 1).read_to_end(&mut plain);
            let length = read.map_err(|error| self.error(error))?;
            let too_large = || self.error(format!("it decompresses to more than {MAX_MIB} MiB"));
            room = room.checked_sub(length).ok_or_else(too_large)?;
            if !unread.is_empty() {
                return Err(self.error("it goes on after the end of the compressed data"));
            }
            bytes = plain.into();
        }
        Ok(bytes)
    }

    /// `None` if the content type names one that we don't know.
    fn charset(self) -> Option<&'static Encoding> {
        let parameters = self.content_type().into_iter().flat_map(|it| it.split(';'));
        let mut parameters = parameters.filter_map(|parameter| parameter.split_once('='));
        match parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("charset")) {
            Some((_, label)) => charset_named(label.trim().trim_matches(['"', '\''])),
            None => self.encodings().find_map(charset_named).or(Some(UTF_8)),
        }
    }

    /// Spring writes a compression and a charset together, as `gzip, UTF-8` or `gzip:UTF-8`.
    fn encodings(self) -> impl DoubleEndedIterator<Item = &'a str> {
        let encoding = text_of(self.1.content_encoding()).into_iter();
        encoding.flat_map(|it| it.split([',', ':'])).map(str::trim)
    }

    fn content_type(self) -> Option<&'a str> {
        text_of(self.1.content_type())
    }

    fn kombu_compression(self) -> Option<&'a str> {
        headers::text(self.1, KOMBU_COMPRESSION)
    }

    fn amqp_1_0(self) -> Option<&'a str> {
        text_of(self.1.kind()).filter(|kind| *kind == AMQP_1_0)
    }
}

impl Compression {
    fn named(label: &str) -> Option<Self> {
        let is = |name| label.eq_ignore_ascii_case(name);
        match () {
            () if is("gzip") || is("x-gzip") => Some(Self::Gzip),
            () => is("deflate").then_some(Self::Zlib),
        }
    }
}

/// The web's names, which Python also writes as `latin-1`, `utf_8` and `utf-16-le`.
fn charset_named(label: &str) -> Option<&'static Encoding> {
    let named = |label: &str| Encoding::for_label_no_replacement(label.as_bytes());
    named(label).or_else(|| {
        let (family, variant) = label.rsplit_once(['-', '_'])?;
        let family = family.replace('_', "-");
        named(&format!("{family}{variant}")).or_else(|| named(&format!("{family}-{variant}")))
    })
}

fn text_of(property: &Option<ShortString>) -> Option<&str> {
    (property.as_ref().map(ShortString::as_str)).filter(|text| !text.is_empty())
}

impl fmt::Display for BodyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BodyError {}
