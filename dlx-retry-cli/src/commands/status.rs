//! `dlx status`

use std::time::Duration;

use console::Term;
use dlx_retry::Role;
use dlx_retry_syntax::parse_duration;
use serde_json::json;

use crate::broker::{Broker, warn_if_untested};
use crate::exit::Outcome;
use crate::shape::Shape;
use crate::table::Table;
use crate::work::depths::{Row, Source};
use crate::work::lot::Lots;
use crate::work::summary::{History, Summary};
use crate::{terminal, words};

const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    lots: Lots,

    /// Keep it up to date, until Ctrl-C
    #[arg(long, short)]
    watch: bool,

    /// The time between updates
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = parse_duration, requires = "watch")]
    interval: Duration,

    #[command(flatten)]
    shape: Shape,
}

pub(crate) async fn run(args: Args, broker: &Broker, json: bool) -> Outcome {
    let mut source = Source::new(broker, &args.lots, &args.shape, true)?;
    warn_if_untested(source.untested_server().await?);
    let outcome = watch(&mut source, &args, json).await;
    source.close().await;
    outcome
}

async fn watch(source: &mut Source, args: &Args, json: bool) -> Outcome {
    let (screen, mut history) = (Term::stdout(), History::default());
    let mut rows: Outcome<_> = Ok(source.read().await?);
    loop {
        if args.watch && !json && screen.is_term() {
            let _ = screen.clear_screen();
        }
        match rows.map(|rows| (history.summarize(&rows), rows)) {
            Ok((summaries, rows)) if json => {
                terminal::print_json(&as_json(source, &rows, &summaries))?;
            }
            Ok((summaries, rows)) => terminal::print(match &summaries[..] {
                [] => "No queue in this vhost has a parking lot.".into(),
                [one] if args.lots.queues == [one.lot.name()] => one_family(source, &rows, args),
                _ => overview(source, &summaries, args),
            })?,
            // A watch outlasts a broker's restart.
            Err(exit) => drop(exit.report()),
        }
        if !args.watch {
            return Ok(());
        }
        tokio::time::sleep(args.interval).await;
        rows = source.read().await;
    }
}

fn as_json(source: &Source, rows: &[Row], summaries: &[Summary]) -> serde_json::Value {
    let queues = rows.iter().map(|row| {
        json!({
            "work_queue": row.lot.name(), "queue": row.queue, "role": row.role.to_string(),
            "ready": row.ready, "unacked": row.unacked, "held": row.held,
            "delayed": row.delayed, "consumers": row.consumers,
        })
    });
    let summaries = summaries.iter().map(|it| {
        json!({
            "queue": it.lot.name(), "parked": it.parked, "change": it.change(), "waiting": it.waiting,
            "ready": it.ready, "unacked": it.unacked, "consumers": it.consumers, "trouble": it.trouble(),
        })
    });
    let source = match source {
        Source::Amqp(_) => "amqp",
        Source::Management(..) => "management",
    };
    json!({ "source": source, "queues": Vec::from_iter(queues), "summary": Vec::from_iter(summaries) })
}

fn overview(source: &Source, summaries: &[Summary], args: &Args) -> String {
    let mut heading = vec![
        "QUEUE",
        "PARKED",
        "WAITING",
        "READY",
        "UNACKED",
        "CONSUMERS",
    ];
    heading.extend(args.watch.then_some("TREND").into_iter().chain([""]));
    let mut table = Table::new(&heading).numbers(1..6);
    for it in summaries {
        let none = if it.lot.is_foreign() || it.lacks_work_queue {
            "-"
        } else {
            "?"
        };
        let counts = [it.waiting, it.ready, it.unacked, it.consumers];
        let mut row = vec![it.lot.name().into(), words::count(it.parked, "?")];
        row.extend(counts.map(|count| words::count(count, none)));
        row.extend(args.watch.then(|| trend(it)));
        row.push(it.trouble().unwrap_or_default().into());
        table.row(row);
    }
    let note = match source {
        Source::Amqp(_) => amqp_note(args),
        Source::Management(..) => "The broker updates these counts every few seconds.".into(),
    };
    format!(
        "{table}\n\nWAITING messages are in holding queues and the like; `dlx status QUEUE` lists those.\n{note}"
    )
}

fn trend(summary: &Summary) -> String {
    let heights = summary.heights(LEVELS.len() as u64 - 1);
    let line = String::from_iter(heights.map(|height| LEVELS[height as usize]));
    format!("{line} {}", words::change(summary.change()))
}

fn one_family(source: &Source, rows: &[Row], args: &Args) -> String {
    let (heading, note): (&[_], _) = match source {
        Source::Management(..) => (
            &["QUEUE", "ROLE", "READY", "CONSUMERS", "UNACKED", "HELD"],
            "HELD messages are dead letters that their next queue has yet to confirm.\n\
             The broker updates these counts every few seconds."
                .into(),
        ),
        Source::Amqp(_) => (&["QUEUE", "ROLE", "READY", "CONSUMERS"], amqp_note(args)),
    };
    let mut table = Table::new(heading).numbers(2..6);
    for row in rows {
        let counts = [row.ready, row.consumers, row.unacked, row.held];
        let names = [row.queue.clone(), row.role.to_string()].into_iter();
        table.row(names.chain(counts.map(|count| words::count(count, "?"))));
    }
    let lacking = rows
        .first()
        .filter(|row| row.role != Role::Work)
        .map(|row| {
            let work = words::safe(row.lot.name());
            format!("The work queue {work} does not exist.\n")
        });
    let delayed = rows.iter().filter_map(|row| {
        let delayed = words::messages(row.delayed.filter(|delayed| *delayed > 0)?);
        let queue = words::safe(&row.queue);
        Some(format!(
            "{queue} also holds {delayed} that a `delayed-retry-type` policy hides for now.\n"
        ))
    });
    let notes = String::from_iter(lacking.into_iter().chain(delayed));
    format!("{table}\n\n{notes}{note}")
}

fn amqp_note(args: &Args) -> String {
    format!(
        "AMQP shows no unacked or held messages, and only the holding queues for --backoff {} and \
         for chosen delays.\nNor does it show requeued messages while a `delayed-retry-type` policy \
         hides them.\n--management URL shows everything.",
        args.shape.backoff()
    )
}
