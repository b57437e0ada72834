//! The chaos run. `docs/chaos.md` says what it does and how it judges.
#![cfg(unix)]

pub mod client;
pub mod cluster;
mod faults;
mod fleet;
mod ledger;
mod plan;
mod publisher;
mod run;
mod settle;
mod ticket;
pub mod wait;
mod worker;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand, ValueEnum};

/// The work queue.
const QUEUE: &str = "chaos";
const RETRIES: u32 = 3;

/// Sends messages through workers on a three-node RabbitMQ cluster while breaking both, and
/// fails unless every message is accounted for.
#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    options: Options,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Subcommand)]
enum Role {
    /// The run starts its workers this way.
    #[command(hide = true)]
    Worker(worker::Settings),
}

#[derive(Args)]
struct Options {
    /// Decides what each message does, and the order, targets and lengths of the faults
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many messages the broker must confirm
    #[arg(long, default_value_t = 3000, value_parser = clap::value_parser!(u32).range(100..))]
    messages: u32,
    /// How many faults to inject. Eleven are one of each kind. With none, a duplicate fails the run
    #[arg(long, default_value_t = 11)]
    faults: u32,
    /// How retries reach the holding queues
    #[arg(long, value_enum, default_value_t = RetryPath::Nack)]
    path: RetryPath,
    #[command(flatten)]
    shape: Shape,
    /// Keep the logs in this directory [default: a temporary one, kept if the run fails]
    #[arg(long)]
    logs: Option<PathBuf>,
}

/// How the workers consume.
#[derive(Args, Clone, Copy, Debug, Default)]
struct Shape {
    /// Keep order by key, with this many keys
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    keys: Option<u32>,
    /// Handle batches of this size
    #[arg(long)]
    batch: Option<usize>,
}

impl Shape {
    /// Three messages in a row have the same key, so that one often has to wait for another.
    fn key_of(self, number: u32) -> Option<u32> {
        Some(number / 3 % self.keys?)
    }

    fn arguments(self) -> impl Iterator<Item = String> {
        let keys = self.keys.map(|keys| format!("--keys={keys}"));
        (keys.into_iter()).chain(self.batch.map(|size| format!("--batch={size}")))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum RetryPath {
    /// The workers declare the work queue
    Nack,
    /// The work queue exists already, as a plain quorum queue
    Move,
}

/// Runs the command line.
pub async fn main() -> anyhow::Result<ExitCode> {
    let cli = Cli::parse();
    let passed = match cli.role {
        Some(Role::Worker(settings)) => worker::run(settings).await.map(|()| true)?,
        None => run::run(&cli.options).await?,
    };
    Ok(if passed {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
