use lapin::types::FieldTable;
use proptest::prelude::*;

use super::*;
use crate::support::seeded;

fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
    [
        &[kind, 0, 1][..],
        &(payload.len() as u32).to_be_bytes(),
        payload,
        &[FRAME_END],
    ]
    .concat()
}

fn short(text: &[u8]) -> Vec<u8> {
    [&[text.len() as u8], text].concat()
}

/// The frames of one delivery.
fn delivery(routing_key: &[u8], properties: &[u8], body: &[u8]) -> Vec<u8> {
    let method = [
        &[0, 60, 0, 60][..],
        &short(b"tag"),
        &[0; 9],
        &short(b"events"),
        &short(routing_key),
    ]
    .concat();
    let header = [
        &[0, 60, 0, 0][..],
        &(body.len() as u64).to_be_bytes(),
        properties,
    ]
    .concat();
    [
        frame(FRAME_METHOD, &method),
        frame(FRAME_HEADER, &header),
        frame(FRAME_BODY, body),
    ]
    .concat()
}

fn encode(properties: &BasicProperties) -> Vec<u8> {
    gen_properties(properties)(Vec::new().into()).unwrap().write
}

/// Passes the bytes through, as a socket that gives `chunk` at a time would.
fn screened(mut input: &[u8], chunk: usize, note: &mut impl FnMut(Sighting)) -> Vec<u8> {
    let (mut screen, mut output, mut out) = (Screen::default(), Vec::new(), [0; 1000]);
    loop {
        let taken = screen.take(&mut out);
        output.extend(&out[..taken]);
        if taken > 0 {
            continue;
        }
        let space = screen.space();
        let length = chunk.min(space.len()).min(input.len());
        if length == 0 {
            return output;
        }
        space[..length].copy_from_slice(input.split_off(..length).unwrap());
        screen.filled(length, note);
    }
}

fn payloads(mut bytes: &[u8]) -> Vec<&[u8]> {
    let next = || {
        let size = u32::from_be_bytes(bytes.get(3..7)?.try_into().unwrap()) as usize;
        let frame = bytes.split_off(..size + 8).unwrap();
        assert_eq!(frame.last(), Some(&FRAME_END));
        Some(&frame[7..7 + size])
    };
    std::iter::from_fn(next).collect()
}

fn nested(depth: usize) -> Vec<u8> {
    let table = (1..depth).fold(vec![0; 4], |inner, _| {
        [
            &(inner.len() as u32 + 3).to_be_bytes()[..],
            b"\x01nF",
            &inner,
        ]
        .concat()
    });
    [&[0x20, 0][..], &table].concat()
}

#[test]
fn a_return_is_seen_with_its_route_and_body() {
    let method = [
        &[0, 60, 0, 50, 1, 56][..],
        &short(b"NO_ROUTE"),
        &short(b"q.move"),
        &short(b"q.parked"),
    ]
    .concat();
    for parts in [&[][..], &["order 7"], &["ord", "er", " 7"]] {
        let size = (parts.concat().len() as u64).to_be_bytes();
        let header = [&[0, 60, 0, 0][..], &size, &[0, 0]].concat();
        let mut input = [frame(FRAME_METHOD, &method), frame(FRAME_HEADER, &header)].concat();
        input.extend(parts.iter().flat_map(|it| frame(FRAME_BODY, it.as_bytes())));
        input.extend(delivery(b"key", &[0, 0], b"another"));
        let mut seen = Vec::new();
        assert_eq!(screened(&input, 3, &mut |it| seen.push(it)), input);
        let wanted = Returned::by(b"q.move", b"q.parked").with(parts.concat().as_bytes());
        assert_eq!(seen, [Sighting::Return(wanted)]);
    }
}

#[test]
fn headers_are_set_aside_exactly_when_they_are_too_deep_for_lapin() {
    for depth in 62..68 {
        let input = delivery(b"key", &nested(depth), b"body");
        let output = screened(&input, 4096, &mut |_| {});
        assert_eq!(
            output == input,
            parse_properties(&nested(depth)[..]).is_ok(),
            "{depth}"
        );
        assert!(parse_properties(&payloads(&output)[1][PROPERTIES_START..]).is_ok());
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, ..seeded() })]

    #[test]
    fn readable_deliveries_pass_unchanged(key in "\\PC{0,20}", header in 0..200_000usize, body in 0..200_000usize, chunk in 1_000..300_000usize) {
        let mut table = FieldTable::default();
        table.insert(key.as_str().into(), from_text(vec![0xff; header]));
        let properties = BasicProperties::default().with_headers(table).with_priority(200).with_app_id(key.as_str().into());
        let input = delivery(key.as_bytes(), &encode(&properties), &vec![FRAME_HEADER; body]).repeat(2);
        let output = screened(&input, chunk, &mut |_| {});
        prop_assert!(output == input);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn lapin_can_parse_any_delivery_afterwards(
        key in prop::collection::vec(any::<u8>(), 0..3), damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4), chunk in 1..200usize
    ) {
        let mut table = FieldTable::default();
        table.insert("list".into(), AMQPValue::FieldArray(vec![from_text("a"), 7.into()].into()));
        let mut properties = encode(&BasicProperties::default().with_headers(table).with_correlation_id("correlation".into()));
        for (index, byte) in damage {
            *index.get_mut(&mut properties) = byte;
        }
        let readable = parse_properties(&properties[..]).is_ok() && str::from_utf8(&key).is_ok();
        let good = delivery(b"good", &[0, 0], b"good");
        let output = screened(&[delivery(&key, &properties, b"body"), good.clone()].concat(), chunk, &mut |_| {});

        let frames = payloads(&output);
        prop_assert!(lapin::protocol::parse_class(frames[0]).is_ok());
        let (_, parsed) = parse_properties(&frames[1][PROPERTIES_START..]).unwrap();
        prop_assert_eq!(headers::get(&parsed, headers::UNREADABLE).is_none(), readable);
        prop_assert_eq!(frames[2], b"body");
        prop_assert!(output.ends_with(&good));
    }
}
