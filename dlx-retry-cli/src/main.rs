//! `dlx`: inspects, replays and purges the messages that dlx-retry has parked.

mod audit;
mod broker;
mod commands;
mod exit;
mod group_table;
mod management;
mod shape;
mod table;
mod terminal;
mod ui;
mod values;
mod words;
mod work;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use self::broker::Broker;
use self::commands::{check, list, plan, purge, replay, show, status};
use self::exit::Outcome;

/// Inspect, replay and purge the RabbitMQ messages that dlx-retry has parked
#[derive(Parser)]
#[command(name = "dlx", version, max_term_width = 100, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Print JSON, one value a line
    #[arg(long, global = true)]
    json: bool,

    #[command(flatten)]
    broker: Broker,
}

const EXAMPLES: &str = "\
QUEUE is always the work queue. In an incident:
  dlx status --management URL                   every work queue, the worst first
  dlx list orders                               what is parked, in groups
  dlx show orders 3f2a91c07be45d18              one message
  dlx replay orders --group 5d1c0e77 --rate 50  send one group back
  dlx list --dlq billing_error                  a dead-letter queue that isn't ours";

#[derive(Subcommand)]
enum Command {
    /// Show one line for each work queue, or for one the depths of all its queues
    Status(status::Args),
    /// Group the parked messages by what went wrong, or export them
    List(list::Args),
    /// Show one parked message
    Show(show::Args),
    /// Send parked messages back to their work queue, with fresh retries
    Replay(Box<replay::Args>),
    /// Delete parked messages
    Purge(purge::Args),
    /// Serve a page for the same work, on this machine only
    Ui(ui::Args),
    /// Print the queues, exchanges and bindings that a worker declares, and the policy that
    /// shields them; needs no broker
    Plan(plan::Args),
    /// Look for policies and missing pieces that could lose messages, and --fix the policies;
    /// needs --management
    Check(check::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[tokio::main]
async fn main() -> ExitCode {
    match run(Cli::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(exit) => exit.report(),
    }
}

async fn run(
    Cli {
        command,
        json,
        broker,
    }: Cli,
) -> Outcome {
    match command {
        Command::Status(args) => status::run(args, &broker, json).await,
        Command::List(args) => list::run(args, &broker, json).await,
        Command::Show(args) => show::run(args, &broker, json).await,
        Command::Replay(args) => replay::run(*args, &broker, json).await,
        Command::Purge(args) => purge::run(args, &broker, json).await,
        Command::Ui(args) => ui::run(args, broker, json).await,
        Command::Plan(args) => plan::run(&args, &broker, json),
        Command::Check(args) => check::run(&args, &broker, json).await,
        Command::Completions { shell } => {
            // Straight to a closed pipe, it would panic.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "dlx", &mut script);
            terminal::print(String::from_utf8_lossy(&script).trim_end())
        }
    }
}

#[test]
fn the_arguments_are_consistent() {
    Cli::command().debug_assert();
}
