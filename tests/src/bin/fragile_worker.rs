//! A worker that tests run as a process: `fragile_worker URL QUEUE quorum|classic|existing JOURNAL`.
//! The kind `layer` is `existing` in a lapin loop. The kinds `two-queues`, `two-workers` and
//! `two-services` also consume `QUEUE-other`. The kind `ordered` is `existing` with `ordered_by` on a
//! body's last character, and `batch` is `quorum` with batches.
//!
//! It aborts on a body that starts with `abort`, and at once on `now`, takes a second for `job`, never finishes `slow`,
//! and writes what it does to the journal.

use std::fs::OpenOptions;
use std::io::Write;
use std::time::Duration;

use dlx_retry::{Batch, Cancellation, DeadLetterLayer, Message, Queue, State, Worker, dead_letter};
use dlx_retry_tests::hosts::start_loop;
use dlx_retry_tests::scene::Running;
use tower::{Layer, service_fn};

#[dead_letter(retries = 3, backoff = "50ms")]
async fn handle(
    body: String,
    State(journal): State<String>,
    cancellation: Cancellation,
) -> anyhow::Result<()> {
    let mut journal = OpenOptions::new().create(true).append(true).open(journal)?;
    journal.write_all(format!("began {body}\n").as_bytes())?;
    if body.starts_with("now") {
        std::process::abort();
    }
    if body == "slow" {
        cancellation.cancelled().await;
        journal.write_all(b"told to stop\n")?;
        std::future::pending::<()>().await;
    }
    tokio::time::sleep(Duration::from_millis(if body.starts_with("job") {
        1000
    } else {
        10
    }))
    .await;
    if body.starts_with("abort") {
        std::process::abort();
    }
    Ok(journal.write_all(format!("handled {body}\n").as_bytes())?)
}

#[dead_letter(batch = 100, backoff = "50ms")]
async fn insert(rows: Batch<String>, State(journal): State<String>) -> anyhow::Result<()> {
    let mut journal = OpenOptions::new().create(true).append(true).open(journal)?;
    if rows.iter().any(|row| row.starts_with("abort")) {
        std::process::abort();
    }
    let lines = String::from_iter(rows.iter().map(|row| format!("handled {row}\n")));
    Ok(journal.write_all(lines.as_bytes())?)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let [_, url, queue, kind, journal] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: fragile_worker URL QUEUE quorum|classic|existing JOURNAL");
    };
    if kind == "layer" {
        let layer = DeadLetterLayer::declare(url, Queue::existing(queue), handle::policy()).await?;
        let journal = journal.clone();
        let service = layer.layer(service_fn(move |message: Message| {
            let body = String::from_utf8_lossy(message.body()).into_owned();
            let cancellation = message.extract().expect("it cannot fail");
            handle(body, State(journal.clone()), cancellation)
        }));
        let never = std::future::pending::<()>();
        return Ok(start_loop(url, queue.clone(), 32, service, never)
            .await
            .await??);
    }
    if kind.starts_with("two-") {
        let queues = [queue.clone(), format!("{queue}-other")];
        let [one, other] = queues.map(|queue| handle::on(queue).state(journal.clone()));
        let worker = |consumer| Worker::new(url).consume(consumer);
        match kind.as_str() {
            "two-queues" => worker(one).consume(other).run().await?,
            "two-workers" => drop(tokio::try_join!(worker(one).run(), worker(other).run())?),
            _ => {
                let _running =
                    tokio::join!(Running::service(url, one), Running::service(url, other));
                std::future::pending().await
            }
        }
        return Ok(());
    }
    let queue = match kind.as_str() {
        "classic" => Queue::new(queue).classic(),
        "existing" | "ordered" => Queue::existing(queue),
        _ => Queue::new(queue),
    };
    let consumer = match kind.as_str() {
        "batch" => insert::on(queue),
        "ordered" => handle::on(queue).ordered_by(|message| message.body().last().copied()),
        _ => handle::on(queue).concurrency(32),
    };
    let consumer = consumer.state(journal.clone());
    Ok(Worker::new(url).consume(consumer).run().await?)
}
