//! A worker process: the library with its default settings, and a handler that follows tickets.

use std::io::{Read, Write};
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use dlx_retry::{Batch, Consumer, Failure, Json, Message, Policy, Queue, Reason, Worker};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::ledger::Entry;
use crate::ticket::{Script, Ticket};
use crate::{QUEUE, RETRIES, Shape};

#[derive(clap::Args)]
pub(crate) struct Settings {
    #[arg(long)]
    existing: bool,
    #[arg(long)]
    backoff: String,
    #[command(flatten)]
    shape: Shape,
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
    let shape = settings.shape;
    let mut consumer = match shape.batch {
        Some(size) => {
            let policy = policy.batch(size).linger(Duration::from_millis(20));
            Consumer::new(queue, policy, handle_batch).concurrency(16)
        }
        None => Consumer::new(queue, policy, handle),
    };
    if shape.keys.is_some() {
        consumer = consumer.ordered_by(move |message| shape.key_of(ticket(message).number));
    }
    Ok(Worker::new(settings.urls).consume(consumer).run().await?)
}

fn ticket(message: &Message) -> Ticket {
    let Json(ticket) = message.extract().expect("only tickets are sent");
    ticket
}

async fn handle(message: Message) -> Result<()> {
    begin(std::slice::from_ref(&message)).await;
    follow(&message)?;
    report_success(&message);
    Ok(())
}

/// Every other batch says which items failed. The rest fail whole, as a transaction does.
async fn handle_batch(batch: Batch<Message>) -> Result<()> {
    begin(&batch).await;
    let names_failures = ticket(&batch[0]).number.is_multiple_of(2);
    let mut succeeded = Vec::new();
    for (index, message) in batch.iter().enumerate() {
        match follow(message) {
            Ok(()) => succeeded.push(message),
            Err(error) if names_failures => batch.fail(index, error),
            Err(error) => return Err(error),
        }
    }
    succeeded.into_iter().for_each(report_success);
    Ok(())
}

async fn begin(messages: &[Message]) {
    for message in messages {
        let Ticket { number, due, .. } = ticket(message);
        // The broker's clock is in whole milliseconds.
        if due.is_some_and(|due| SystemTime::now() + Duration::from_millis(2) < due) {
            report(&Entry::Early { number });
        }
        report(&Entry::Began {
            number,
            attempt: message.attempt().number(),
            nacked: (message.deaths().iter()).any(|death| death.reason == Reason::Rejected),
        });
    }
    // Some work, for faults to interrupt.
    let millis = ticket(&messages[0]).number % 8;
    tokio::time::sleep(Duration::from_millis(millis.into())).await;
}

fn follow(message: &Message) -> Result<()> {
    let Ticket { number, script, .. } = ticket(message);
    match script {
        Script::SucceedAfter(failures) if message.attempt().number() > failures => Ok(()),
        Script::SucceedAfter(_) if number.is_multiple_of(10) => {
            Err(Failure::retry_after(Duration::from_millis(1900), "in two waits").into())
        }
        Script::SucceedAfter(_) | Script::Fail => bail!("message {number} fails"),
        Script::Panic => panic!("message {number} panics"),
        Script::Abort => std::process::abort(),
    }
}

fn report_success(message: &Message) {
    report(&Entry::Succeeded {
        number: ticket(message).number,
        at: SystemTime::now(),
    });
}

/// One short write to a pipe is atomic, and is the ledger's even if we are killed straight after.
fn report(entry: &Entry) {
    let line = serde_json::to_string(entry).expect("an entry is plain data") + "\n";
    if std::io::stdout().write_all(line.as_bytes()).is_err() {
        std::process::exit(1);
    }
}
