//! `dlx plan`

use std::time::Duration;

use dlx_retry::{Exchange, Overflow, Queue, Topology};
use dlx_retry_syntax::parse_duration;

use crate::audit::{self, Shield};
use crate::broker::Broker;
use crate::exit::Outcome;
use crate::management::{Management, Snapshot};
use crate::shape::Shape;
use crate::{terminal, words};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The work queue
    queue: String,

    /// The form to print; --json means definitions
    #[arg(long, default_value = "table")]
    format: Format,

    /// The vhost to name in the definitions and policies [default: /, but the policies that
    /// --management reads are those of the vhost in --url]
    #[arg(long)]
    vhost: Option<String>,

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
    /// Only the commands that shield the queues from other policies, for a shell
    Policies,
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

pub(crate) fn run(args: &Args, broker: &Broker, json: bool) -> Outcome {
    let mut topology = args.shape.topology(args.settings.queue(&args.queue))?;
    if args.old_broker {
        topology = topology.before_3_13_3();
    }
    terminal::print(match (args.format, json) {
        (Format::Definitions, _) | (_, true) => topology.definitions(args.vhost()),
        (Format::Table, _) => {
            let shields = args.shields(&topology, broker).unwrap_or_else(|exit| {
                let cause = words::safe(&exit.message);
                terminal::tell(format!("The policies in force were not read: {cause}"));
                args.blind_shields(&topology)
            });
            format!("{}\n\n{shields}", topology.table())
        }
        (Format::Policies, _) => args.shields(&topology, broker)?,
        (Format::Mermaid, _) => topology.mermaid(),
    })
}

impl Args {
    fn vhost(&self) -> &str {
        self.vhost.as_deref().unwrap_or("/")
    }

    /// A shell script, made to fit the policies in force if `--management` shows them.
    fn shields(&self, topology: &Topology, broker: &Broker) -> Outcome<String> {
        let Some(management) = Management::new(broker)? else {
            return Ok(self.blind_shields(topology));
        };
        let mut snapshot = match &self.vhost {
            Some(vhost) => management.in_vhost(vhost).snapshot()?,
            None => management.snapshot()?,
        };
        snapshot.add_missing(Snapshot::planned(topology));
        let shields = audit::audit(&snapshot, &self.queue, None).shields;
        Ok(if shields.is_empty() {
            "# No policy in force harms these queues and exchanges.".into()
        } else {
            Shield::script(&shields)
        })
    }

    fn blind_shields(&self, topology: &Topology) -> String {
        let mut snapshot = Snapshot::planned(topology);
        snapshot.vhost = self.vhost().into();
        let shields = Shield::against_any_policy(&snapshot, &self.queue);
        format!("{BLIND}\n{}", Shield::script(&shields))
    }
}

const BLIND: &str = "\
# A broad policy, such as a message-ttl, would delete parked and waiting messages. These outrank it.
# With --management URL they keep its harmless keys, and deal with operator policies too.";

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
