//! `dlx ui`: the commands' work as pages that need no script.
//!
//! A page never holds anything on the broker. It starts a task, which opens the parking lot, does
//! its work and closes that again, and the page reloads itself until the task has ended.

mod app;
mod editing;
mod guard;
mod jobs;
mod listing;
mod looks;
mod pages;
mod place;
mod routes;
mod timeline;

use std::net::Ipv4Addr;
use std::time::Duration;

use dlx_retry_syntax::parse_duration;
use serde_json::json;
use tokio::net::TcpListener;

use self::app::App;
use self::guard::Token;
use crate::broker::{Broker, warn_if_untested};
use crate::exit::{Code, Outcome};
use crate::shape::Shape;
use crate::terminal;
use crate::work::depths::Source;
use crate::work::lot::Lots;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    lots: Lots,

    /// The port on 127.0.0.1 [default: any free one]
    #[arg(long)]
    port: Option<u16>,

    /// Refuse to replay, edit or purge
    #[arg(long)]
    read_only: bool,

    /// The time between readings of the queues' depths
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_duration)]
    interval: Duration,

    #[command(flatten)]
    shape: Shape,
}

pub(crate) async fn run(args: Args, broker: Broker, json: bool) -> Outcome {
    let failed = |error| Code::Failed.because(format!("cannot listen on 127.0.0.1: {error}"));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, args.port.unwrap_or(0)));
    let listener = listener.await.map_err(failed)?;
    let mut source = Source::new(&broker, &args.lots, &args.shape, false)?;
    warn_if_untested(source.untested_server().await?);
    let first = source.read().await?;

    let (stop, token) = (terminal::catch_interrupt()?, Token::new()?);
    let app = App::new(broker, args.read_only, stop.clone())?;
    app.note_depths(Ok(first));
    let url = format!("http://{}/{token}/", listener.local_addr().map_err(failed)?);
    match json {
        true => terminal::print_json(&json!({ "url": url }))?,
        false => terminal::print(url)?,
    }
    terminal::tell("Open that address, and keep it to yourself: it is the password. Ctrl-C stops.");

    let served = axum::serve(listener, routes::all(app.clone(), token)).into_future();
    let watched = async {
        loop {
            tokio::time::sleep(args.interval).await;
            app.note_depths(source.read().await);
        }
    };
    // A task of its own, since a reading can wait long for the management API.
    let served = tokio::spawn(served);
    stop.run_until_cancelled(watched).await;
    served.abort();
    app.tasks.close();
    tokio::join!(app.tasks.wait(), source.close());
    match app.jobs.was_any_cut_short_by_the_end() {
        true => Err(Code::Unfinished.because("interrupted; the rest are untouched")),
        false => Ok(()),
    }
}
