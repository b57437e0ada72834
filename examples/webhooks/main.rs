//! A webhook sender, with an HTTP API, a health check and Prometheus metrics. `alerts.yml` has its
//! alert rules.

mod api;
mod customer;
mod sender;

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use dlx_retry::{Failure, Health, Worker};
use dlx_retry_examples::Stage;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use serde_json::json;

const QUEUE: &str = "dlx-webhooks";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let stage = Stage::set().await?;
    // The spans are for a tracing backend, and would crowd the terminal.
    tracing_subscriber::fmt()
        .with_env_filter("dlx_retry=info,dlx_retry::telemetry=off")
        .with_target(false)
        .without_time()
        .init();
    // Before the worker runs, which is when it registers its metrics.
    let metrics = PrometheusBuilder::new().install_recorder()?;
    // The demo talks only to itself.
    let client = reqwest::Client::builder()
        .no_proxy()
        .timeout(Duration::from_secs(10))
        .build()?;

    let consumer = sender::deliver::on(QUEUE)
        .state(client.clone())
        .concurrency(64)
        .classify(|_: &reqwest::Error| Some(Failure::retry("no answer").kind("network")));
    let worker = Worker::new(&stage.url).name("webhooks").consume(consumer);
    let admin = serve(admin_routes(worker.health(), metrics)).await?;
    let api = serve(api::routes(&worker.publisher())).await?;
    let customer = serve(customer::routes()).await?;

    let script = async {
        let at_once = ["fine", "busy", "flaky", "picky"].map(|path| (path, "webhooks"));
        for (path, endpoint) in at_once.into_iter().chain([("fine", "webhooks/after/2")]) {
            let webhook =
                json!({ "url": format!("http://{customer}/{path}"), "event": { "order": 7 } });
            let request = client.post(format!("http://{api}/{endpoint}"));
            request
                .body(webhook.to_string())
                .send()
                .await?
                .error_for_status()?;
        }
        let get = async |path| {
            client
                .get(format!("http://{admin}/{path}"))
                .send()
                .await?
                .error_for_status()?
                .text()
                .await
        };
        let delivered = format!("dlx_retry_handled_total{{queue=\"{QUEUE}\"}} 4");
        while !get("metrics").await?.contains(&delivered) {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        stage.show_parked(QUEUE).await?;
        println!("\nGET /ready\n  {}\n\nGET /metrics", get("ready").await?);
        let page = get("metrics").await?;
        page.lines()
            .filter(|line| line.contains("_total{"))
            .for_each(|line| println!("  {line}"));
        Ok(())
    };
    stage.run(worker, script).await
}

fn admin_routes(health: Health, metrics: PrometheusHandle) -> Router {
    let check = |passes: fn(&Health) -> bool| {
        let health = health.clone();
        get(async move || {
            let status = if passes(&health) {
                StatusCode::OK
            } else {
                StatusCode::SERVICE_UNAVAILABLE
            };
            (status, format!("{:?}", health.consumers()))
        })
    };
    Router::new()
        .route("/live", check(Health::is_live))
        .route("/ready", check(Health::is_ready))
        .route("/metrics", get(async move || metrics.render()))
}

async fn serve(routes: Router) -> anyhow::Result<SocketAddr> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(address)
}
