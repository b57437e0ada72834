//! How fast a replay goes: what the operator asks for, and what is known of the queues.

use std::time::Duration;

use dlx_retry::parking_lot::Run;
use dlx_retry_syntax::parse_duration;

use super::choice::Way;
use crate::audit::{self, Waiting};
use crate::broker::Broker;
use crate::management::{Management, Snapshot};
use crate::{values, words};

#[derive(clap::Args, Default)]
pub(crate) struct Pacing {
    /// At most this many a second, or as in 600/m [default: no limit]
    #[arg(long, value_parser = values::rate)]
    pub(crate) rate: Option<f64>,

    /// Don't stop when messages are being parked again
    #[arg(long)]
    pub(crate) keep_going: bool,

    /// The queue has no TTL, expiry, or length limit that drops messages: go at full speed, even
    /// with no worker. If that is wrong, messages are lost [default: into a queue that isn't known
    /// to be safe, go only as fast as it is consumed]
    #[arg(long)]
    assume_safe: bool,

    /// How long to wait for a consumer to take a message, before stopping [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    patience: Option<Duration>,

    #[arg(skip)]
    snapshot: Option<Snapshot>,
}

impl Pacing {
    pub(crate) fn new(rate: Option<f64>, keep_going: bool) -> Self {
        Self {
            rate,
            keep_going,
            ..Self::default()
        }
    }

    /// Asks the management API, if there is one. Gives a note if that fails: its URL may be set for
    /// other commands, and a replay can do without it.
    pub(crate) fn read_policies(&mut self, broker: &Broker) -> Option<String> {
        if self.assume_safe {
            return None;
        }
        let read = |api: Option<Management>| api.map(|it| it.snapshot()).transpose();
        let read = Management::new(broker).and_then(read);
        let exit = read.map(|snapshot| self.snapshot = snapshot).err()?;
        Some(format!(
            "Going on without the queue's policies: {}.",
            exit.message
        ))
    }

    pub(crate) fn apply<'a>(&self, way: &Way, mut run: Run<'a>) -> Run<'a> {
        let to = way.to.as_deref().unwrap_or_default();
        run = run.to(to);
        if let Some(rate) = self.rate {
            run = run.rate(rate);
        }
        if self.keep_going {
            run = run.keep_going();
        }
        if let Some(patience) = self.patience {
            run = run.patience(patience);
        }
        let Some(snapshot) = &self.snapshot else {
            return if self.assume_safe {
                run.assume_safe()
            } else {
                run
            };
        };
        let limits = audit::limits(snapshot, to);
        if let Some(ttl) = limits.ttl {
            run = run.assume_ttl(ttl);
        }
        if let Some(bytes) = limits.bytes {
            run = run.assume_max_length_bytes(bytes);
        }
        match audit::waiting(snapshot, to) {
            Waiting::Safe => run.assume_safe(),
            Waiting::Unsafe => run.assume_unsafe(),
            Waiting::Undecided => run,
        }
    }

    pub(crate) fn describe(&self, count: u64) -> String {
        self.rate.map_or("as fast as is safe".into(), |rate| {
            let span = words::span((count as f64 / rate) as u64);
            let rate = (rate * 1000.0).round() / 1000.0;
            format!("at {rate} a second (about {span})")
        })
    }
}
