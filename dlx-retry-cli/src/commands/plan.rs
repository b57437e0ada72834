//! `dlx plan`

use std::time::Duration;

use dlx_retry::{Exchange, Overflow, Queue};
use dlx_retry_syntax::parse_duration;

use crate::exit::Outcome;
use crate::shape::Shape;
use crate::terminal;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The work queue
    queue: String,

    /// The form to print; --json means definitions
    #[arg(long, default_value = "table")]
    format: Format,

    /// The vhost to name in the definitions
    #[arg(long, default_value = "/")]
    vhost: String,

    /// Plan for RabbitMQ before 3.13.3, which has no ladder
    #[arg(long = "before-3-13-3")]
    old_broker: bool,

    #[command(flatten)]
    shape: Shape,

    #[command(flatten)]
    settings: Settings,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Mermaid,
    /// For `rabbitmqctl import_definitions`
    Definitions,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The work queue")]
struct Settings {
    /// Someone else declares it
    #[arg(long, conflicts_with_all = ["classic", "ttl", "max_length", "overflow"])]
    existing: bool,

    /// It is a classic queue
    #[arg(long)]
    classic: bool,

    /// Its time to live
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    ttl: Option<Duration>,

    /// The most messages that it holds
    #[arg(long, value_name = "N")]
    max_length: Option<u64>,

    /// What it does when it is full
    #[arg(long, value_parser = ["reject-publish", "drop-head", "reject-publish-dlx"])]
    overflow: Option<String>,

    /// Bind it to an existing exchange
    #[arg(long, value_name = "EXCHANGE=KEY")]
    bind: Vec<String>,

    /// Park to this existing exchange
    #[arg(long, value_name = "EXCHANGE")]
    park_to: Option<String>,
}

pub(crate) fn run(args: &Args, json: bool) -> Outcome {
    let mut topology = args.shape.topology(args.settings.queue(&args.queue))?;
    if args.old_broker {
        topology = topology.before_3_13_3();
    }
    terminal::print(match (args.format, json) {
        (Format::Definitions, _) | (_, true) => topology.definitions(&args.vhost),
        (Format::Table, _) => topology.table(),
        (Format::Mermaid, _) => topology.mermaid(),
    })
}

impl Settings {
    fn queue(&self, name: &str) -> Queue {
        let mut queue = if self.existing {
            Queue::existing(name)
        } else {
            Queue::new(name)
        };
        if self.classic {
            queue = queue.classic();
        }
        if let Some(ttl) = self.ttl {
            queue = queue.ttl(ttl);
        }
        if let Some(messages) = self.max_length {
            queue = queue.max_length(messages);
        }
        if let Some(overflow) = &self.overflow {
            queue = queue.overflow(match overflow.as_str() {
                "drop-head" => Overflow::DropHead,
                "reject-publish-dlx" => Overflow::RejectPublishDlx,
                _ => Overflow::RejectPublish,
            });
        }
        for binding in &self.bind {
            let (exchange, key) = binding.split_once('=').unwrap_or((binding, ""));
            queue = queue.bind(Exchange::existing(exchange), key);
        }
        if let Some(exchange) = &self.park_to {
            queue = queue.park_to(Exchange::existing(exchange));
        }
        queue
    }
}
