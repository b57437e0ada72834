//! Results go to standard output. Notes, questions and progress go to standard error.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use futures_util::stream::{Stream, StreamExt, poll_fn};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio_util::sync::CancellationToken;

use crate::exit::{Code, Outcome};

/// What a shell reports for a process that Ctrl-C ended.
const INTERRUPTED: i32 = 130;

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
    let mut interrupted = signals()
        .map_err(|error| Code::Failed.because(format!("cannot listen for Ctrl-C: {error}")))?;
    let token = CancellationToken::new();
    let stop = token.clone();
    tokio::spawn(async move {
        interrupted.next().await;
        stop.cancel();
        tell(
            "\nFinishing the messages under way. Ctrl-C again stops at once, and may repeat them.",
        );
        interrupted.next().await;
        std::process::exit(INTERRUPTED);
    });
    Ok(token)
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
