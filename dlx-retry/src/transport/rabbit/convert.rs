//! From lapin's types to ours, and back.

use lapin::Acker;
use lapin::types::ShortString;

use crate::format::record::Delivery;
use crate::model::{Error, ErrorKind, Refusal};

pub(crate) fn split_delivery(delivery: lapin::message::Delivery) -> (Delivery, Acker) {
    let ours = Delivery {
        tag: delivery.delivery_tag,
        redelivered: delivery.redelivered,
        exchange: delivery.exchange,
        routing_key: delivery.routing_key,
        properties: delivery.properties,
        body: delivery.data.into(),
    };
    (ours, delivery.acker)
}

/// Classifies by reply code, since lapin calls every protocol error recoverable.
pub(super) fn error(error: lapin::Error) -> Error {
    let lapin::ErrorKind::ProtocolError(reply) = error.kind() else {
        return Error::from_source(ErrorKind::Unreachable, error);
    };
    let text = reply.get_message().as_str();
    Error::refused(Refusal::read(reply.get_id(), text), text).with_source(error)
}

/// While a connection opens, the codes mean other things.
pub(super) fn error_at_login(cause: lapin::Error) -> Error {
    let error = error(cause);
    match error.refusal() {
        Some(Refusal::Forbidden) => error.with_kind(ErrorKind::Credentials),
        Some(Refusal::NotAllowed) => error.with_kind(ErrorKind::Vhost),
        _ => error,
    }
}

/// For names whose length has been checked, where `ShortString::from` could only panic.
pub(super) fn short(name: &str) -> ShortString {
    ShortString::truncated(name)
}
