//! Measures what one worker with 300 idle consumers costs, on Linux. See `docs/performance.md`.

use std::time::Duration;

use anyhow::{Context, Result};
use dlx_retry::testing::Broker;
use dlx_retry::{Attempt, Failure, Worker, dead_letter};
use dlx_retry_tests::proxy::Proxy;
use dlx_retry_tests::scene::Scene;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::time::sleep;

const CONSUMERS: usize = 300;
/// For the rounds that the last deliveries brought about.
const SETTLING: Duration = Duration::from_secs(100);
/// The consumers take turns at keeping their empty queues in use, and a quarter have theirs in this.
const WINDOW: Duration = Duration::from_secs(300);

/// Each message is retried once by a move, so that every consumer has published.
#[dead_letter]
async fn handle(attempt: Attempt) -> Result<(), Failure> {
    match attempt.number() {
        1 => Err(Failure::retry_after(Duration::from_secs(4), "once")),
        _ => Ok(()),
    }
}

fn queues() -> impl Iterator<Item = String> {
    (0..CONSUMERS).map(|number| format!("q{number}"))
}

#[tokio::main]
async fn main() -> Result<()> {
    match std::env::args().nth(1) {
        Some(url) => work(url).await,
        None => measure().await,
    }
}

async fn work(url: String) -> Result<()> {
    let worker = queues()
        .map(handle::on)
        .fold(Worker::new(url), Worker::consume);
    let health = worker.health();
    tokio::spawn(async move { println!("{}", health.ready().await) });
    Ok(worker.run().await?)
}

async fn measure() -> Result<()> {
    let builder = Broker::builder().config("collect_statistics_interval = 60000");
    let scene = Scene::on(builder.stock_timers().start().await?).await;
    let proxy = Proxy::to(scene.broker.port()).await;
    let mut command = Command::new(std::env::current_exe()?);
    command
        .arg(proxy.url())
        .stdout(std::process::Stdio::piped());
    let mut worker = command.kill_on_drop(true).spawn()?;
    let said = BufReader::new(worker.stdout.take().context("no output")?);
    anyhow::ensure!(said.lines().next_line().await?.as_deref() == Some("true"));
    for queue in queues() {
        scene.publish_to("", &queue, b"", Default::default()).await;
    }
    sleep(SETTLING).await;

    let (before, mut connections) = (proxy.requests(), 0);
    for _ in 0..WINDOW.as_secs() * 10 {
        sleep(Duration::from_millis(100)).await;
        connections = connections.max(proxy.open_connections());
    }
    let requests = (proxy.requests() - before) as f64 / WINDOW.as_secs_f64();
    println!("Connections, at most: {connections}\nRequests a second: {requests:.1}");
    let status = format!("/proc/{}/status", worker.id().context("the worker ended")?);
    for line in std::fs::read_to_string(status)?.lines() {
        if line.starts_with("Threads") || line.starts_with("VmRSS") {
            println!("{line}");
        }
    }
    Ok(())
}
