//! Results go to standard output. Notes, questions and progress go to standard error.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::stream::{Stream, StreamExt, poll_fn};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio_util::sync::CancellationToken;

use crate::exit::{Code, Outcome};
use crate::work::reading::Progress;

/// What a shell reports for a process that Ctrl-C ended.
const INTERRUPTED: i32 = 130;
/// Time for an interrupted scan to put its messages back.
const SCAN_GRACE: Duration = Duration::from_secs(20);

pub(crate) fn print(text: impl Display) -> Outcome {
    writeln!(io::stdout().lock(), "{text}").map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Code::PipeClosed.because(error),
        _ => Code::Failed.because(format!("cannot write the output: {error}")),
    })
}

pub(crate) fn print_json(value: &serde_json::Value) -> Outcome {
    print(dlx_retry::text::safe_json(value.to_string()))
}

/// Prints a verdict, whose exit code matters more than a reader that has left.
pub(crate) fn despite_closed_pipe(printed: Outcome) -> Outcome {
    match printed {
        Err(exit) if exit.code == Code::PipeClosed => Ok(()),
        printed => printed,
    }
}

pub(crate) fn tell(text: impl Display) {
    let _ = writeln!(io::stderr().lock(), "{text}");
}

pub(crate) fn can_ask() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

pub(crate) fn confirm(question: &str) -> Outcome {
    let _ = write!(io::stderr(), "{question} [y/N] ");
    let mut answer = String::new();
    let _ = io::stdin().read_line(&mut answer);
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Code::Unfinished.because("nothing was changed")),
    }
}

/// It is drawn only on a terminal, and cleared when dropped.
pub(crate) fn progress(doing: &'static str, total: u64) -> ProgressBar {
    let template = "{prefix} [{bar:30}] {human_pos}/{human_len}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::new(total)
        .with_style(style.progress_chars("=> "))
        .with_prefix(doing)
        .with_finish(ProgressFinish::AndClear)
}

/// From now on Ctrl-C or SIGTERM cancels the token, and only a second one ends the process.
pub(crate) fn catch_interrupt() -> Outcome<CancellationToken> {
    let token = CancellationToken::new();
    let mut catching = catching();
    if !catching.listens {
        let signals = signals()
            .map_err(|error| Code::Failed.because(format!("cannot listen for Ctrl-C: {error}")))?;
        tokio::spawn(signals.for_each(async |()| on_interrupt()));
    }
    *catching = Catching {
        listens: true,
        token: Some(token.clone()),
    };
    Ok(token)
}

/// Runs a scan, which is to break once the token is cancelled. Ending the process in the middle of
/// one could leave messages parked twice.
pub(crate) async fn scanning<T>(
    doing: &'static str,
    scan: impl AsyncFnOnce(&Progress) -> Outcome<T>,
) -> Outcome<T> {
    let stop = catch_interrupt()?;
    let stopped = stop.clone().cancelled_owned();
    // The scan may be stuck on output that nobody reads.
    tokio::spawn(async {
        stopped.await;
        tokio::time::sleep(SCAN_GRACE).await;
        std::process::exit(INTERRUPTED);
    });
    let (bar, scanning) = (progress(doing, 0), stop.clone());
    let outcome = scan(&Progress {
        bar,
        stop: scanning,
    })
    .await;
    catching().token = None;
    match outcome {
        Ok(_) if stop.is_cancelled() => Err(Code::Unfinished.because("interrupted")),
        outcome => outcome,
    }
}

/// A signal's handler cannot be removed, so one listener serves the whole process.
struct Catching {
    listens: bool,
    /// What the next signal cancels. With none, it ends the process.
    token: Option<CancellationToken>,
}

fn catching() -> MutexGuard<'static, Catching> {
    static CATCHING: Mutex<Catching> = Mutex::new(Catching {
        listens: false,
        token: None,
    });
    CATCHING.lock().unwrap_or_else(PoisonError::into_inner)
}

fn on_interrupt() {
    let Some(token) = catching().token.take() else {
        std::process::exit(INTERRUPTED);
    };
    token.cancel();
    tell("\nFinishing the messages under way. Ctrl-C again stops at once, and may repeat them.");
}

#[cfg(unix)]
fn signals() -> io::Result<impl Stream<Item = ()> + Send + Unpin> {
    use tokio::signal::unix::{SignalKind, signal};
    let listen = |kind| signal(kind).map(|mut signal| poll_fn(move |cx| signal.poll_recv(cx)));
    Ok(futures_util::stream::select(
        listen(SignalKind::interrupt())?,
        listen(SignalKind::terminate())?,
    ))
}

#[cfg(windows)]
fn signals() -> io::Result<impl Stream<Item = ()> + Send + Unpin> {
    let mut signal = tokio::signal::windows::ctrl_c()?;
    Ok(poll_fn(move |cx| signal.poll_recv(cx)))
}
