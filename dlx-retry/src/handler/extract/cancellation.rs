use std::convert::Infallible;

use tokio_util::sync::CancellationToken;

use crate::handler::{FromMessage, Message};

/// Tells a long job to stop, so that it doesn't run beside its own retry.
///
/// It fires when the attempt times out, the worker begins to shut down, or the channel is lost.
/// After a timeout, a handler that takes it has five more seconds before it is dropped, and the
/// attempt has failed whatever it returns.
///
/// Return an error when you stop early. During a shutdown `Ok` acks the message, and an error costs
/// no attempt.
///
/// ```
/// use dlx_retry::{Cancellation, dead_letter};
/// # async fn transcode(_: &str) -> anyhow::Result<()> { Ok(()) }
///
/// #[dead_letter(timeout = "2h")]
/// async fn encode(path: String, cancellation: Cancellation) -> anyhow::Result<()> {
///     tokio::select! {
///         result = transcode(&path) => result,
///         () = cancellation.cancelled() => anyhow::bail!("stopped early"),
///     }
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Cancellation(CancellationToken);

impl Cancellation {
    /// Resolves when the job should stop.
    pub async fn cancelled(&self) {
        self.0.cancelled().await;
    }

    /// Whether the job should stop. A blocking thread can poll this.
    pub fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }
}

impl FromMessage for Cancellation {
    type Rejection = Infallible;

    const IS_SHARED: bool = true;

    fn from_message(message: &Message) -> Result<Self, Infallible> {
        Ok(Self(message.take_cancellation()))
    }
}
