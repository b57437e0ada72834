//! A customer's server, with an endpoint for each way to fail.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use axum::Router;
use axum::http::StatusCode;
use axum::routing::{MethodRouter, post};

pub(crate) fn routes() -> Router {
    Router::new()
        .route("/fine", fails(0, StatusCode::OK))
        .route("/busy", fails(1, StatusCode::TOO_MANY_REQUESTS))
        .route("/flaky", fails(1, StatusCode::INTERNAL_SERVER_ERROR))
        .route("/picky", fails(u32::MAX, StatusCode::BAD_REQUEST))
}

/// Answers with `status` this many times, and then with 200.
fn fails(times: u32, status: StatusCode) -> MethodRouter {
    let calls = Arc::new(AtomicU32::new(0));
    post(async move || {
        let failing = calls.fetch_add(1, Ordering::Relaxed) < times;
        (
            if failing { status } else { StatusCode::OK },
            [("retry-after", "2")],
        )
    })
}
