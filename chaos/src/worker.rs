//! A worker process: the library with its default settings, and a handler that follows tickets.

use std::io::{Read, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use dlx_retry::{Consumer, Json, Message, Policy, Queue, Reason, Worker};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::ledger::Entry;
use crate::ticket::{Script, Ticket};
use crate::{QUEUE, RETRIES};

#[derive(clap::Args)]
pub(crate) struct Settings {
    #[arg(long)]
    existing: bool,
    #[arg(long)]
    backoff: String,
    urls: Vec<String>,
}

pub(crate) async fn run(settings: Settings) -> Result<()> {
    tracing_subscriber::fmt()
        .with_ansi(false)
        .with_writer(std::io::stderr)
        .init();
    // Panics and aborts are routine here: no backtraces and no core files.
    std::panic::set_hook(Box::new(|panic| eprintln!("{panic}")));
    setrlimit(
        Resource::Core,
        Rlimit {
            current: Some(0),
            maximum: Some(0),
        },
    )?;
    // Input closes when the run ends, however it ends.
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(1);
    });

    let queue = if settings.existing {
        Queue::existing(QUEUE)
    } else {
        Queue::new(QUEUE)
    };
    let policy = Policy::default()
        .backoff(settings.backoff.parse()?)
        .retries(RETRIES);
    Worker::new(settings.urls)
        .consume(Consumer::new(queue, policy, handle))
        .run()
        .await?;
    Ok(())
}

async fn handle(Json(ticket): Json<Ticket>, message: Message) -> Result<()> {
    let (number, attempt) = (ticket.number, message.attempt().number());
    let nacked = message
        .deaths()
        .iter()
        .any(|death| death.reason == Reason::Rejected);
    report(&Entry::Began {
        number,
        attempt,
        nacked,
    });
    // Some work, for faults to interrupt.
    tokio::time::sleep(Duration::from_millis(u64::from(number % 8))).await;
    match ticket.script {
        Script::SucceedAfter(failures) if attempt > failures => {
            report(&Entry::Succeeded { number });
            Ok(())
        }
        Script::SucceedAfter(_) | Script::Fail => bail!("message {number} fails"),
        Script::Panic => panic!("message {number} panics"),
        Script::Abort => std::process::abort(),
    }
}

/// One short write to a pipe is atomic, and is the ledger's even if we are killed straight after.
fn report(entry: &Entry) {
    let line = serde_json::to_string(entry).expect("an entry is plain data") + "\n";
    if std::io::stdout().write_all(line.as_bytes()).is_err() {
        std::process::exit(1);
    }
}
