//! The HTTP side: takes a webhook, and answers once the broker has it.

use std::time::Duration;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::post;
use dlx_retry::{Bytes, ErrorKind, Failure, Publisher};

use crate::QUEUE;

type Answer = (StatusCode, String);

pub(crate) fn routes(publisher: &Publisher) -> Router {
    Router::new()
        .route("/webhooks", post(now))
        .route("/webhooks/after/{seconds}", post(later))
        // An HTTP client would not wait for the default of 30 seconds.
        .with_state(publisher.timeout(Duration::from_secs(5)))
}

async fn now(State(publisher): State<Publisher>, webhook: Bytes) -> Answer {
    answer(publisher.send("", QUEUE, webhook).await)
}

async fn later(
    State(publisher): State<Publisher>,
    Path(seconds): Path<u64>,
    webhook: Bytes,
) -> Answer {
    let delay = Duration::from_secs(seconds);
    answer(publisher.send_after(delay, QUEUE, QUEUE, webhook).await)
}

fn answer(sent: Result<(), Failure>) -> Answer {
    let Err(failure) = sent else {
        return (StatusCode::ACCEPTED, "accepted".into());
    };
    eprintln!("cannot take a webhook: {failure}");
    match failure.broker_error() {
        Some(error) if error.kind() == ErrorKind::Invalid => {
            (StatusCode::BAD_REQUEST, error.to_string())
        }
        _ if failure.may_have_arrived() => (
            StatusCode::GATEWAY_TIMEOUT,
            "it may have been accepted".into(),
        ),
        _ => (
            StatusCode::SERVICE_UNAVAILABLE,
            "not accepted; send it again".into(),
        ),
    }
}
