//! `dlx show`

use std::fmt::Write;
use std::time::SystemTime;

use console::style;
use dlx_retry::parking_lot::Id;

use crate::broker::Broker;
use crate::exit::{Code, Outcome};
use crate::work::groups::unreadable_remedy;
use crate::work::lot::Lots;
use crate::work::{body, details, reading};
use crate::{terminal, words};

#[derive(clap::Args)]
#[command(
    override_usage = "dlx show [OPTIONS] <QUEUE>... <ID>\n       dlx show [OPTIONS] --dlq <NAME> <ID>"
)]
#[command(mut_arg("queues", |it| it.help("Where to look, as for `dlx list`, and then the message's id, from there or from a worker's log")))]
pub(crate) struct Args {
    #[command(flatten)]
    lots: Lots,

    /// Show the stored bytes in hex, even if they are text
    #[arg(long)]
    hex: bool,

    /// Show the whole body, not only its first 16 KiB
    #[arg(long)]
    full: bool,
}

const BODY_SHOWN: usize = 16 << 10;

pub(crate) async fn run(mut args: Args, broker: &Broker, json: bool) -> Outcome {
    let last = args.lots.queues.pop().unwrap_or_default();
    let id: Id = last.parse().map_err(|error| {
        Code::Usage.because(format!("end with the message's id, not '{last}': {error}"))
    })?;
    let lots = args.lots.resolve(broker)?;
    let found = broker.with_session(async |session| {
        terminal::scanning("Searching", async |it| {
            reading::find(session, &lots, id, it).await
        })
        .await
    });
    let (lot, message) = found.await?;
    if json {
        return terminal::print(message.to_json());
    }
    let limit = if args.full { usize::MAX } else { BODY_SHOWN };
    let (title, body) = body::describe(&message, args.hex, limit);
    let sections = [
        (
            "Message".into(),
            aligned(details::history(&message, SystemTime::now())),
        ),
        ("Error".into(), vec![message.error.clone()]),
        ("Properties".into(), aligned(details::properties(&message))),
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
        let remedy = unreadable_remedy(&lot);
        terminal::print(format!(
            "\nBytes that are not UTF-8 are shown as ?. {remedy}"
        ))?;
    }
    Ok(())
}

fn aligned(pairs: Vec<(String, String)>) -> Vec<String> {
    if pairs.is_empty() {
        return vec!["(none)".into()];
    }
    let names = pairs.iter().map(|(name, _)| name.chars().count());
    let width = names.max().unwrap_or(0);
    pairs
        .iter()
        .map(|(name, value)| format!("{name:width$}  {value}"))
        .collect()
}
