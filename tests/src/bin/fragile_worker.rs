//! A worker that tests run as a process: `fragile_worker URL QUEUE quorum|classic|existing JOURNAL`.
//!
//! It aborts on the body `abort`, never finishes `slow`, and writes what it does to the journal.

use std::fs::OpenOptions;
use std::io::Write;
use std::time::Duration;

use dlx_retry::{Cancellation, Queue, State, Worker, dead_letter};

#[dead_letter(retries = 3, backoff = "50ms")]
async fn handle(
    body: String,
    State(journal): State<String>,
    cancellation: Cancellation,
) -> anyhow::Result<()> {
    let mut journal = OpenOptions::new().create(true).append(true).open(journal)?;
    journal.write_all(format!("began {body}\n").as_bytes())?;
    if body == "slow" {
        cancellation.cancelled().await;
        journal.write_all(b"told to stop\n")?;
        std::future::pending::<()>().await;
    }
    tokio::time::sleep(Duration::from_millis(10)).await;
    if body == "abort" {
        std::process::abort();
    }
    Ok(journal.write_all(format!("handled {body}\n").as_bytes())?)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let [_, url, queue, kind, journal] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: fragile_worker URL QUEUE quorum|classic|existing JOURNAL");
    };
    let queue = match kind.as_str() {
        "classic" => Queue::new(queue).classic(),
        "existing" => Queue::existing(queue),
        _ => Queue::new(queue),
    };
    let consumer = handle::on(queue).state(journal.clone()).concurrency(32);
    Ok(Worker::new(url).consume(consumer).run().await?)
}
