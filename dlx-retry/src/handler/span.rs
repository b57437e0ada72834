//! One span for each attempt, with OpenTelemetry's messaging attributes.

use lapin::BasicProperties;
use lapin::types::ShortString;
use tracing::field::Empty;
use tracing::{Span, info_span};

use crate::format::headers;
use crate::handler::Message;
use crate::support::text::printable;

const TRACEPARENT: &str = "traceparent";

pub(crate) fn attempt_span(queue: &str, route: Option<&str>, message: &Message) -> Span {
    let shown = |text: &str| printable(text, 255);
    let id = |id: &Option<ShortString>| id.as_ref().map(|id| shown(id.as_str()));
    let traceparent = || headers::text(message.properties(), TRACEPARENT);
    let span = info_span!(
        "process",
        otel.name = format!("process {queue}"),
        otel.kind = "consumer",
        otel.status_code = Empty,
        messaging.system = "rabbitmq",
        messaging.operation.name = "process",
        "messaging.operation.type" = "process",
        messaging.destination.name = queue,
        messaging.rabbitmq.destination.routing_key = shown(message.routing_key()),
        messaging.message.id = id(message.properties().message_id()),
        messaging.message.conversation_id = id(message.properties().correlation_id()),
        messaging.message.body.size = message.body().len() as i64,
        messaging.batch.message_count = Empty,
        dlx_retry.route = route,
        dlx_retry.attempt = i64::from(message.attempt().number()),
        traceparent = traceparent().map(shown),
        "error.type" = Empty,
    );
    #[cfg(feature = "opentelemetry")]
    if !span.is_disabled()
        && let Some(publisher) = traceparent().and_then(w3c::parse)
    {
        tracing_opentelemetry::OpenTelemetrySpanExt::add_link(&span, publisher);
    }
    span
}

pub(crate) fn record_failure(span: &Span, kind: Option<&str>) {
    span.record("otel.status_code", "error");
    span.record("error.type", kind.unwrap_or("_OTHER"));
}

/// Adds the current span's `traceparent` to an outgoing message that has none.
pub(crate) fn propagate(properties: BasicProperties) -> BasicProperties {
    #[cfg(feature = "opentelemetry")]
    if headers::get(&properties, TRACEPARENT).is_none()
        && let Some(traceparent) = w3c::current()
    {
        let mut table = properties.headers().clone().unwrap_or_default();
        table.insert(TRACEPARENT.into(), headers::from_text(traceparent));
        return properties.with_headers(table);
    }
    properties
}

/// The header's one format. The SDK's propagator would bring in the whole SDK.
#[cfg(feature = "opentelemetry")]
mod w3c {
    use opentelemetry::trace::{
        SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState,
    };
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    pub(super) fn parse(traceparent: &str) -> Option<SpanContext> {
        let mut parts = traceparent.trim().split('-').skip(1);
        let trace = TraceId::from_hex(parts.next()?).ok()?;
        let span = SpanId::from_hex(parts.next()?).ok()?;
        let flags = TraceFlags::new(u8::from_str_radix(parts.next()?, 16).ok()?);
        Some(SpanContext::new(trace, span, flags, true, TraceState::NONE))
            .filter(SpanContext::is_valid)
    }

    pub(super) fn current() -> Option<String> {
        let context = tracing::Span::current()
            .context()
            .span()
            .span_context()
            .clone();
        let (trace, span, flags) = (context.trace_id(), context.span_id(), context.trace_flags());
        context
            .is_valid()
            .then(|| format!("00-{trace}-{span}-{flags:02x}"))
    }
}
