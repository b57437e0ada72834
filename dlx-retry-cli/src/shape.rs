//! The options that repeat a worker's policy, from which its holding queues follow.

use std::time::Duration;

use dlx_retry::{Backoff, Policy, Queue, Topology};
use dlx_retry_syntax::{parse_duration, parse_jitter};

use crate::exit::Outcome;

#[derive(clap::Args)]
#[command(next_help_heading = "The worker's policy")]
pub(crate) struct Shape {
    /// The delays, such as 1s,10s,1m or "exponential(1s, 2x, 5m)" [default: 5s,30s,5m]
    #[arg(long, value_name = "DELAYS")]
    backoff: Option<Backoff>,

    /// The retries [default: one for each delay]
    #[arg(long, value_name = "N")]
    retries: Option<u32>,

    /// The jitter, such as 25%
    #[arg(long, value_name = "SHARE", value_parser = parse_jitter)]
    jitter: Option<f64>,

    /// Add the holding queues for delays that a handler chooses, up to this one
    #[arg(long, value_name = "LONGEST", value_parser = parse_duration)]
    chosen_delays: Option<Duration>,
}

impl Shape {
    pub(crate) fn is_given(&self) -> bool {
        self.backoff.is_some() || self.retries.is_some() || self.jitter.is_some()
    }

    pub(crate) fn backoff(&self) -> Backoff {
        self.backoff.clone().unwrap_or_default()
    }

    pub(crate) fn topology(&self, queue: impl Into<Queue>) -> Outcome<Topology> {
        let mut policy = Policy::default()
            .backoff(self.backoff())
            .jitter(self.jitter.unwrap_or(0.0));
        if let Some(retries) = self.retries {
            policy = policy.retries(retries);
        }
        let topology = Topology::new(queue, &policy)?;
        Ok(match self.chosen_delays {
            Some(longest) => topology.chosen_delays(longest),
            None => topology,
        })
    }
}
