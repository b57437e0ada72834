//! Retries in the process, before the broker is involved.

use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tower::{BoxError, Layer, Service, ServiceExt};

use super::failure::{boxed, decision_in};
use crate::handler::Message;
use crate::model::Disposition;

/// Calls the handler again at once or after a short pause, for faults that pass in milliseconds.
///
/// All the calls together are one attempt, under one timeout, and hold the delivery meanwhile. An
/// error is not retried here if it is a [`Failure`](crate::Failure) other than `Failure::retry`.
///
/// ```
/// use std::time::Duration;
/// use dlx_retry::{QuickRetryLayer, dead_letter};
/// # #[dead_letter] async fn charge() -> anyhow::Result<()> { Ok(()) }
///
/// let consumer = charge::on("orders").layer(QuickRetryLayer::new(2, Duration::from_millis(50)));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct QuickRetryLayer {
    retries: u32,
    pause: Duration,
}

impl QuickRetryLayer {
    /// Up to `retries` further calls, each after `pause`.
    pub fn new(retries: u32, pause: Duration) -> Self {
        Self { retries, pause }
    }
}

impl<S> Layer<S> for QuickRetryLayer {
    type Service = QuickRetry<S>;

    fn layer(&self, inner: S) -> QuickRetry<S> {
        QuickRetry {
            inner,
            settings: *self,
        }
    }
}

/// The service that [`QuickRetryLayer`] makes.
#[derive(Clone, Debug)]
pub struct QuickRetry<S> {
    inner: S,
    settings: QuickRetryLayer,
}

impl<S> Service<Message> for QuickRetry<S>
where
    S: Service<Message, Response: Send, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(boxed)
    }

    fn call(&mut self, message: Message) -> Self::Future {
        let mut call = self.inner.call(message.clone());
        let mut inner = self.inner.clone();
        let QuickRetryLayer { mut retries, pause } = self.settings;
        Box::pin(async move {
            loop {
                let error = match call.await.map_err(boxed) {
                    Ok(response) => return Ok(response),
                    Err(error) => message.context().classify(error),
                };
                if retries == 0
                    || decision_in(&error).unwrap_or_default().disposition != Disposition::Retry
                {
                    return Err(error);
                }
                retries -= 1;
                tokio::time::sleep(pause).await;
                if message.is_cancelled() {
                    return Err(error);
                }
                call = inner.ready().await.map_err(boxed)?.call(message.clone());
            }
        })
    }
}
