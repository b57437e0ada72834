//! Metrics, spans and logs. Each test's runtime is one thread, which its recorder is local to.

use std::collections::BTreeMap;
use std::sync::Mutex;

use metrics_exporter_prometheus::PrometheusBuilder;
use opentelemetry::trace::TraceContextExt;
use opentelemetry::trace::{SpanKind, TracerProvider};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use tracing::Instrument;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::layer::SubscriberExt;

use crate::prelude::*;

#[tokio::test]
async fn every_outcome_is_counted() {
    let scene = Scene::new().await;
    let recorder = PrometheusBuilder::new().build_recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let consumer = Calls::default().consumer(&scene.queue, quick(), |message| async move {
        match body(&message).as_str() {
            "good" => Ok(()),
            "spam" => Err(Failure::discard("spam").into()),
            _ => Err(Failure::retry("timed out").kind("db").into()),
        }
    });
    let worker = TestWorker::start(scene.broker.url(), consumer)
        .await
        .unwrap();
    for body in ["good", "good", "spam", "secret body"] {
        worker.send(body).await.unwrap();
    }

    let page = recorder.handle().render().replace(&scene.queue, "q");
    let path = if scene.has_ladder() { "nack" } else { "move" };
    for line in [
        r#"dlx_retry_handled_total{queue="q"} 2"#,
        r#"dlx_retry_failures_total{queue="q",kind="db"} 4"#,
        &format!(r#"dlx_retry_retries_total{{queue="q",path="{path}"}} 3"#),
        r#"dlx_retry_parked_total{queue="q",reason="exhausted",kind="db"} 1"#,
        r#"dlx_retry_discarded_total{queue="q",kind="none"} 1"#,
        r#"dlx_retry_attempt_duration_seconds_count{queue="q"} 7"#,
    ] {
        assert!(
            page.lines().any(|found| found == line),
            "{line} is not in\n{page}"
        );
    }
    assert_eq!(
        (
            scene.logs("attempt failed").len(),
            scene.logs("secret body").len()
        ),
        (4, 0)
    );
    let id = note(&scene.parked().await, "id");
    assert_eq!(scene.logs(&format!("id=\"{id}\"")).len(), 1);
}

#[derive(Clone, Debug, Default)]
struct Spans(Arc<Mutex<Vec<SpanData>>>);

impl SpanExporter for Spans {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.0.lock().unwrap().extend(
            batch
                .into_iter()
                .filter(|span| span.name.starts_with("process")),
        );
        Ok(())
    }
}

#[tokio::test]
async fn each_attempt_is_a_span_linked_to_the_publishers() {
    const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
    let (scene, spans) = (Scene::new().await, Spans::default());
    let tracer = SdkTracerProvider::builder()
        .with_simple_exporter(spans.clone())
        .build()
        .tracer("test");
    let subscriber =
        tracing_subscriber::registry().with(tracing_opentelemetry::layer().with_tracer(tracer));
    let _local = tracing::subscriber::set_default(subscriber);
    let out = scene.listener("out", "", "").await;
    let consumer = Consumer::new(
        &scene.queue,
        quick(),
        |attempt: Attempt, publisher: Publisher| async move {
            ensure!(attempt.number() > 1, Failure::retry("timed out").kind("db"));
            Ok(publisher.reply("done").await?)
        },
    );
    let worker = TestWorker::start(scene.broker.url(), consumer)
        .await
        .unwrap();
    let properties = with_headers([(
        "traceparent",
        text(&format!("00-{TRACE}-00f067aa0ba902b7-01")),
    )]);
    let properties = properties
        .with_message_id("id-1".into())
        .with_reply_to(out.as_str().into());
    worker
        .send(Outgoing {
            body: "order".into(),
            properties,
        })
        .await
        .unwrap();

    until_true("two spans", || spans.0.lock().unwrap().len() == 2).await;
    let spans = spans.0.lock().unwrap().clone();
    for (span, (attempt, error)) in spans.iter().zip([("1", Some("db")), ("2", None)]) {
        let attributes = BTreeMap::from_iter(
            span.attributes
                .iter()
                .map(|pair| (pair.key.as_str(), pair.value.to_string())),
        );
        let names = [
            "messaging.system",
            "messaging.operation.type",
            "messaging.destination.name",
            "messaging.message.id",
            "dlx_retry.attempt",
        ];
        assert_eq!(
            names.map(|name| attributes[name].as_str()),
            ["rabbitmq", "process", &scene.queue, "id-1", attempt]
        );
        assert_eq!(attributes.get("error.type").map(String::as_str), error);
        assert_eq!(
            (&*span.name, &span.span_kind),
            (
                format!("process {}", scene.queue).as_str(),
                &SpanKind::Consumer
            )
        );
        assert_eq!(
            Vec::from_iter(
                span.links
                    .iter()
                    .map(|link| link.span_context.trace_id().to_string())
            ),
            [TRACE]
        );
    }
    let context = &spans[1].span_context;
    let expected = text(&format!(
        "00-{}-{}-01",
        context.trace_id(),
        context.span_id()
    ));
    assert_eq!(
        raw_header(&scene.take(&out).await, "traceparent"),
        Some(&expected)
    );
}

#[tokio::test]
async fn a_publisher_outside_a_handler_passes_the_trace_on_through_a_delay() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let tracer = SdkTracerProvider::builder().build().tracer("test");
    let subscriber =
        tracing_subscriber::registry().with(tracing_opentelemetry::layer().with_tracer(tracer));
    let _local = tracing::subscriber::set_default(subscriber);
    let running = scene.start(calls.failing(&scene.queue, quick())).await;
    let publisher = Publisher::connect(scene.broker.url()).await.unwrap();
    let request = tracing::info_span!("request");
    let sent = publisher.send_after(ms(100), &scene.queue, "", "good");
    sent.instrument(request.clone()).await.unwrap();
    calls.reach(1).await;
    scene.finish(running).await;

    let context = request.context().span().span_context().clone();
    let expected = format!("00-{}-{}-01", context.trace_id(), context.span_id());
    let headers = calls.messages()[0].properties().headers().clone();
    assert_eq!(headers, Some(table([("traceparent", text(&expected))])));
}
