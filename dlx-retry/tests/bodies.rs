//! Bodies as other ecosystems label them.
//!
//! `python_bodies.jsonl` has what pika and kombu sent through RabbitMQ 4.2.5, all for one value.

use std::io::Write;

use base64::prelude::*;
use dlx_retry::lapin::BasicProperties;
use dlx_retry::lapin::types::{AMQPValue, FieldTable};
use dlx_retry::testing::{MessageBuilder, simulate};
use dlx_retry::{Consumer, Json, Message, Outcome, Outgoing, Policy, Reason};
use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use serde_json::{Value, json};

const LIMIT: usize = 32 << 20;

fn labelled(body: impl Into<Vec<u8>>, content_type: &str, encoding: &str) -> Outgoing {
    let properties = BasicProperties::default().with_content_type(content_type.into());
    Outgoing {
        body: body.into().into(),
        properties: properties.with_content_encoding(encoding.into()),
    }
}

fn message(outgoing: Outgoing) -> Message {
    MessageBuilder::new(outgoing).build()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zlib(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// The errors of `String` and `Json`, each of which must park it.
fn errors(message: &Message) -> [String; 2] {
    let failures = [
        message.extract::<String>().err(),
        message.extract::<Json<Value>>().err(),
    ];
    failures.map(|failure| failure.filter(|it| it.is_permanent()).unwrap().to_string())
}

#[test]
fn what_pika_and_kombu_sent_reads_as_the_value_and_stays_as_it_was() {
    let value = json!({"name": "Zoë", "city": "Málaga"});
    for line in include_str!("python_bodies.jsonl").lines() {
        let sent: Value = line.parse().unwrap();
        let field = |name: &str| sent[name].as_str().unwrap_or_default();
        let body = BASE64_STANDARD.decode(field("body")).unwrap();
        let mut outgoing = labelled(
            body.clone(),
            field("content_type"),
            field("content_encoding"),
        );
        if let Some(compression) = sent["compression"].as_str() {
            let mut headers = FieldTable::default();
            headers.insert(
                "compression".into(),
                AMQPValue::LongString(compression.into()),
            );
            outgoing.properties = outgoing.properties.with_headers(headers);
        }
        let (message, by) = (message(outgoing), field("by"));
        assert_eq!(message.body(), &body);
        if by.contains("bzip2") {
            let errors = errors(&message);
            assert!(errors.iter().all(|it| it.contains("x-bz2")), "{errors:?}");
            continue;
        }
        assert_eq!(message.extract::<Json<Value>>().expect(by).0, value, "{by}");
        let text = message.extract::<String>().expect(by);
        assert_eq!(text.parse::<Value>().expect(by), value, "{by}");
    }
}

#[test]
fn a_label_reads_however_it_is_written_and_an_unknown_one_changes_nothing() {
    let (utf8, latin1, utf16) = ("é".as_bytes(), &b"\xe9"[..], &b"\xe9\0"[..]);
    for (body, content_type, encoding) in [
        (gzip(utf8), "", " GZIP "),
        (gzip(utf8), "", "x-gzip"),
        (gzip(latin1), "", "gzip:ISO-8859-1"),
        ([gzip(&utf8[..1]), gzip(&utf8[1..])].concat(), "", "gzip"),
        (gzip(&zlib(utf8)), "", "deflate, gzip"),
        (
            latin1.into(),
            "text/plain ; format=flowed; charset = 'Latin_1' ",
            "UTF-8",
        ),
        (utf16.into(), "", "UTF_16_LE"),
        (b"\xfe\xff\0\xe9".into(), "text/plain;charset=UTF-16", ""),
        (b"\xff\xfe\xe9\0".into(), "", ""),
        (b"\xef\xbb\xbf\xc3\xa9".into(), "", "utf-8-sig"),
        (utf8.into(), "text/plain; charset=klingon", "identity"),
        (utf8.into(), "application/octet-stream", "binary"),
    ] {
        let text = message(labelled(body, content_type, encoding)).extract::<String>();
        assert_eq!(text.unwrap(), "é", "{content_type} {encoding}");
    }
}

#[test]
fn a_body_that_is_not_what_it_says_is_parked_with_its_label_named() {
    let json = br#"{"card": "4111 1111 1111 1111"}"#;
    let cut = |mut bytes: Vec<u8>| bytes.drain(..bytes.len() - 2).collect::<Vec<_>>();
    for (body, content_type, encoding, named) in [
        (json.to_vec(), "", "gzip", "content encoding 'gzip'"),
        (cut(gzip(json)), "", "gzip", "'gzip'"),
        (cut(zlib(json)), "", "deflate", "'deflate'"),
        (zlib(json).repeat(2), "", "deflate", "after the end"),
        ([&gzip(json), &json[..]].concat(), "", "gzip", "'gzip'"),
        (gzip(json), "application/json", "br", "'br'"),
        (
            b"\0\xd8x".into(),
            "a/json; charset=utf-16le",
            "",
            "not valid UTF-16LE",
        ),
        (
            b"\xff\xfe\0\0{\0\0\0".into(),
            "a/json; charset=utf-32",
            "",
            "utf-32",
        ),
        (b"\xff\xfe\0\0{\0\0\0".into(), "", "utf-32", "utf-32"),
        (vec![0xff], "image/png\u{1b}[2J", "", "image/png"),
    ] {
        for error in errors(&message(labelled(body, content_type, encoding))) {
            assert!(error.contains(named), "{error}");
            assert!(
                !error.contains("4111") && !error.contains('\u{1b}'),
                "{error}"
            );
        }
    }
    let mut value = Outgoing::from(&b"\0Sw\xa1\x027 "[..]);
    value.properties = value.properties.with_type("amqp-1.0".into());
    assert!(
        errors(&message(value))
            .iter()
            .all(|it| it.contains("type 'amqp-1.0'"))
    );
}

#[test]
fn an_error_in_plain_json_is_still_serdes_own() {
    let message = message(labelled("{]", "application/json", "utf-8"));
    let read = message.extract::<Result<Json<Value>, serde_json::Error>>();
    assert!(read.unwrap().unwrap_err().is_syntax());
}

#[tokio::test]
async fn a_body_may_decompress_to_the_limit_and_is_parked_past_it() {
    let member = gzip(&vec![b' '; 1 << 20]);
    let at_limit = member.repeat(LIMIT >> 20);
    let text = message(labelled(at_limit.clone(), "", "gzip")).extract::<String>();
    assert_eq!(text.unwrap().len(), LIMIT);

    // The second would be 100 GiB, if it were read to its end.
    let one_more = labelled([at_limit, gzip(b"7")].concat(), "", "gzip");
    let nested = labelled(gzip(&member.repeat(1024)).repeat(100), "", "gzip, gzip");
    for outgoing in [one_more, nested] {
        let handler = async |_: Json<u8>| anyhow::Ok(());
        let report = simulate(Consumer::new("q", Policy::default(), handler), outgoing);
        let report = report.await.unwrap();
        assert_eq!(report.outcome, Outcome::Parked(Reason::Undecodable));
        assert!(report.errors[0].contains("more than 32 MiB"), "{report:?}");
    }
}
