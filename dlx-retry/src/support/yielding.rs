//! Keeps our tasks from being stranded on a thread that a handler blocks.
//!
//! Tokio's other threads can steal neither a task in `yield_now` nor the task that was woken last.

use std::future::poll_fn;
use std::task::Poll;

/// Goes to the back of this thread's queue, from where any thread can take the task.
pub(crate) async fn step_aside() {
    let mut has_waited = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
