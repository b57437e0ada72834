//! The handler: each kind of reply becomes a decision.

use std::time::Duration;

use dlx_retry::{Failure, Json, State, dead_letter};
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::{Client, Response, StatusCode};

#[derive(serde::Deserialize)]
pub(crate) struct Webhook {
    url: String,
    event: serde_json::Value,
}

// The first delay is short for the demo's sake.
#[dead_letter(
    retries = 8,
    backoff = "1s, 30s, 5m, 1h",
    jitter = "20%",
    timeout = "30s"
)]
pub(crate) async fn deliver(
    Json(webhook): Json<Webhook>,
    State(client): State<Client>,
) -> anyhow::Result<()> {
    let request = client
        .post(&webhook.url)
        .header(CONTENT_TYPE, "application/json");
    let response = request.body(webhook.event.to_string()).send().await?;
    let status = response.status();
    let error = format!("{} answered {status}", response.url().path());
    let failure = match status {
        _ if status.is_success() => return Ok(()),
        StatusCode::TOO_MANY_REQUESTS => {
            Failure::retry_after(asked_delay(&response), error).kind("rate_limited")
        }
        StatusCode::REQUEST_TIMEOUT => Failure::retry(error).kind("server"),
        _ if status.is_client_error() => Failure::permanent(error).kind("rejected"),
        _ => Failure::retry(error).kind("server"),
    };
    Err(failure.into())
}

/// The customer chooses, within reason.
fn asked_delay(response: &Response) -> Duration {
    let seconds = response
        .headers()
        .get(RETRY_AFTER)
        .and_then(|value| value.to_str().ok()?.parse().ok());
    Duration::from_secs(seconds.unwrap_or(60).min(3600))
}
