//! `dlx status`

use std::time::Duration;

use console::Term;
use dlx_retry::{Gauge, Role};
use dlx_retry_syntax::parse_duration;
use serde_json::json;

use crate::broker::{Broker, warn_if_untested};
use crate::exit::{Code, Outcome};
use crate::management::{self, Management};
use crate::shape::Shape;
use crate::table::Table;
use crate::{terminal, words};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The work queue [default: every one, with --management]
    queue: Option<String>,

    /// Keep it up to date, until Ctrl-C
    #[arg(long, short)]
    watch: bool,

    /// The time between updates
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = parse_duration, requires = "watch")]
    interval: Duration,

    #[command(flatten)]
    shape: Shape,
}

enum Source {
    Amqp(Box<Gauge>),
    Management(Management),
}

/// A count is `None` where the source doesn't have it.
struct Row {
    work_queue: String,
    queue: String,
    role: Role,
    ready: Option<u64>,
    unacked: Option<u64>,
    held: Option<u64>,
    /// Requeued, and hidden for now by a policy.
    delayed: Option<u64>,
    consumers: Option<u64>,
}

pub(crate) async fn run(args: Args, broker: &Broker, json: bool) -> Outcome {
    let mut source = match (Management::new(broker)?, &args.queue) {
        (Some(management), _) => Source::Management(management),
        (None, Some(queue)) => {
            let topology = args.shape.topology(queue)?;
            let gauge = Gauge::new(broker.address()?, &topology).searching();
            warn_if_untested(gauge.untested_server().await?);
            Source::Amqp(Box::new(gauge))
        }
        (None, None) => {
            let message = "AMQP cannot list queues; name a work queue, or give --management URL";
            return Err(Code::Usage.because(message));
        }
    };
    let outcome = watch(&mut source, &args, json).await;
    if let Source::Amqp(gauge) = source {
        gauge.close().await;
    }
    outcome
}

async fn watch(source: &mut Source, args: &Args, json: bool) -> Outcome {
    let screen = Term::stdout();
    let mut rows = Ok(source.read(args.queue.as_deref()).await?);
    loop {
        if args.watch && !json && screen.is_term() {
            let _ = screen.clear_screen();
        }
        match rows {
            Ok(rows) if json => terminal::print_json(&source.json(&rows))?,
            Ok(rows) => terminal::print(source.text(&rows, args))?,
            // A watch outlasts a broker's restart.
            Err(exit) => drop(crate::exit::Exit::report(&exit)),
        }
        if !args.watch {
            return Ok(());
        }
        tokio::time::sleep(args.interval).await;
        rows = source.read(args.queue.as_deref()).await;
    }
}

impl Source {
    async fn read(&mut self, only: Option<&str>) -> Outcome<Vec<Row>> {
        match self {
            Self::Amqp(gauge) => {
                let rows = gauge.read().await?.into_iter().map(|depth| Row {
                    work_queue: only.unwrap_or_default().into(),
                    queue: depth.queue,
                    role: depth.role,
                    ready: Some(depth.ready),
                    unacked: None,
                    held: None,
                    delayed: None,
                    consumers: Some(depth.consumers),
                });
                Ok(rows.collect())
            }
            Self::Management(management) => {
                let queues = management.queues()?;
                let work_queues = match only {
                    Some(work) => vec![management.require(&queues, work)?],
                    None => management::work_queues(&queues),
                };
                let rows = work_queues.into_iter().flat_map(|work| {
                    let family = management::family(&queues, work).into_iter();
                    family.map(move |(role, queue)| Row {
                        work_queue: work.into(),
                        queue: queue.name.clone(),
                        role,
                        ready: queue.messages_ready,
                        unacked: queue.messages_unacknowledged,
                        held: queue.held(),
                        delayed: queue.messages_delayed,
                        consumers: queue.consumers,
                    })
                });
                Ok(rows.collect())
            }
        }
    }

    fn json(&self, rows: &[Row]) -> serde_json::Value {
        let queues = rows.iter().map(|row| {
            json!({
                "work_queue": row.work_queue, "queue": row.queue, "role": row.role.to_string(),
                "ready": row.ready, "unacked": row.unacked, "held": row.held,
                "delayed": row.delayed, "consumers": row.consumers,
            })
        });
        let source = match self {
            Self::Amqp(_) => "amqp",
            Self::Management(_) => "management",
        };
        json!({ "source": source, "queues": Vec::from_iter(queues) })
    }

    fn text(&self, rows: &[Row], args: &Args) -> String {
        let (heading, note): (&[_], _) = match self {
            Self::Management(_) if rows.is_empty() => {
                return "No queue in this vhost has a parking lot.".into();
            }
            Self::Management(_) => (
                &["QUEUE", "ROLE", "READY", "CONSUMERS", "UNACKED", "HELD"],
                "HELD messages are dead letters that their next queue has yet to confirm.\n\
                 The broker updates these counts every few seconds."
                    .into(),
            ),
            Self::Amqp(_) => (
                &["QUEUE", "ROLE", "READY", "CONSUMERS"],
                format!(
                    "AMQP shows no unacked or held messages, and only the holding queues for \
                     --backoff {} and for chosen delays.\nNor does it show requeued messages while a `delayed-retry-type` \
                     policy hides them.\n--management URL shows everything.",
                    args.shape.backoff()
                ),
            ),
        };
        let mut table = Table::new(heading).numbers(2..6);
        for row in rows {
            let counts = [row.ready, row.consumers, row.unacked, row.held];
            let counts = counts.map(|count| count.map_or("?".into(), words::number));
            table.row(
                [row.queue.clone(), row.role.to_string()]
                    .into_iter()
                    .chain(counts),
            );
        }
        let lacking = rows
            .chunk_by(|one, next| one.work_queue == next.work_queue)
            .filter(|family| family[0].role != Role::Work)
            .map(|family| {
                let work = words::safe(&family[0].work_queue);
                format!("The work queue {work} does not exist.\n")
            });
        let delayed = rows.iter().filter_map(|row| {
            let delayed = words::messages(row.delayed.filter(|delayed| *delayed > 0)?);
            let queue = words::safe(&row.queue);
            Some(format!(
                "{queue} also holds {delayed} that a `delayed-retry-type` policy hides for now.\n"
            ))
        });
        format!(
            "{table}\n\n{}{note}",
            String::from_iter(lacking.chain(delayed))
        )
    }
}
