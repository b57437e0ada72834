//! `dlx show`

use std::fmt::Write;
use std::ops::ControlFlow;
use std::time::SystemTime;

use console::style;
use dlx_retry::ParkingLot;
use dlx_retry::parking_lot::{Id, Parked};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use crate::broker::Broker;
use crate::exit::{Code, Outcome};
use crate::groups::{GroupId, unreadable_remedy};
use crate::{body, terminal, words};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The work queue
    queue: String,

    /// The message's id, from `dlx list`
    id: Id,

    /// Show the stored bytes in hex, even if they are text
    #[arg(long)]
    hex: bool,

    /// Show the whole body, not only its first 16 KiB
    #[arg(long)]
    full: bool,
}

const BODY_SHOWN: usize = 16 << 10;

pub(crate) async fn run(args: Args, broker: &Broker, json: bool) -> Outcome {
    let found = broker
        .with_lot(&args.queue, async |lot| {
            terminal::scanning(async |stop| find(lot, args.id, stop).await).await
        })
        .await?;
    let message = found.ok_or_else(|| {
        Code::NotFound.because(format!(
            "no message in '{}.parked' has the id {}; one that is parked again gets a new id",
            args.queue, args.id
        ))
    })?;
    if json {
        return terminal::print(message.to_json());
    }
    let limit = if args.full { usize::MAX } else { BODY_SHOWN };
    let (title, body) = body::describe(&message, args.hex, limit);
    let sections = [
        ("Message".into(), history(&message, SystemTime::now())),
        ("Error".into(), vec![message.error.clone()]),
        ("Properties".into(), properties(&message)),
        (title, body),
    ];
    let sections = sections.iter().map(|(title, lines)| {
        let mut text = style(title).bold().to_string();
        for line in lines {
            let _ = write!(text, "\n  {}", words::safe(line));
        }
        text
    });
    terminal::print(sections.collect::<Vec<_>>().join("\n\n"))?;
    if !message.is_readable() {
        let remedy = unreadable_remedy(&args.queue);
        terminal::print(format!(
            "\nBytes that are not UTF-8 are shown as ?. {remedy}"
        ))?;
    }
    Ok(())
}

async fn find(lot: &mut ParkingLot, id: Id, stop: &CancellationToken) -> Outcome<Option<Parked>> {
    let bar = terminal::progress("Searching", lot.depth().await?);
    let mut found = None;
    let scanned = lot.scan(|message| {
        bar.inc(1);
        found = Some(message).filter(|message| message.id == id);
        if found.is_some() || stop.is_cancelled() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    });
    scanned.await?;
    if found.is_none() && lot.may_hide_messages().await? {
        bar.suspend(|| terminal::tell(super::list::HIDDEN));
    }
    Ok(found)
}

fn history(message: &Parked, now: SystemTime) -> Vec<String> {
    let time = |time| words::time(time, now);
    let exchange = match message.exchange.as_str() {
        "" => "(default)",
        name => name,
    };
    let facts = [
        ("id", Some(message.id.to_string())),
        ("group", Some(GroupId::of(&message.group()).to_string())),
        ("exchange", Some(exchange.into())),
        ("routing key", Some(message.routing_key.clone())),
        ("reason", Some(message.reason.to_string())),
        ("kind", message.kind.clone()),
        ("failed attempts", Some(message.attempts.to_string())),
        ("first failure", message.first_failure.map(time)),
        ("parked", message.parked_at.map(time)),
        ("route", message.route.clone()),
        ("handler", message.handler.clone()),
        ("host", message.host.clone()),
        ("dropped headers", message.dropped_headers.clone()),
    ];
    let deaths = message.deaths.iter().map(|death| {
        let account = format!("{} in {}, count {}", death.reason, death.queue, death.count);
        ("dead-lettered", account)
    });
    let known = facts
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)));
    aligned(known.chain(deaths).collect())
}

/// In the export's notation, which shows each header's type.
fn properties(message: &Parked) -> Vec<String> {
    let line: Value = serde_json::from_str(&message.to_json_without_body()).unwrap_or_default();
    let entries = |object: &Value| object.as_object().cloned().unwrap_or_default();
    let mut properties = entries(&line["properties"]);
    let headers = entries(&properties.remove("headers").unwrap_or_default());
    let headers = headers
        .into_iter()
        .map(|(name, value)| (format!("header {name}"), value));
    let shown = properties.into_iter().chain(headers);
    let shown: Vec<_> = shown
        .map(|(name, value)| match value {
            Value::String(text) => (name, text),
            other => (name, other.to_string()),
        })
        .collect();
    if shown.is_empty() {
        return vec!["(none)".into()];
    }
    aligned(shown)
}

fn aligned(pairs: Vec<(impl AsRef<str>, String)>) -> Vec<String> {
    let names = pairs.iter().map(|(name, _)| name.as_ref().chars().count());
    let width = names.max().unwrap_or(0);
    pairs
        .iter()
        .map(|(name, value)| format!("{:width$}  {value}", name.as_ref()))
        .collect()
}
