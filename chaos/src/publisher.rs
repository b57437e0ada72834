//! Sends numbered messages until enough of them are confirmed.
//!
//! A message whose confirm never comes is not sent again: a new one takes its place. So no
//! duplicate in the ledger is the publisher's, apart from the delayed messages. Those go through the
//! library's own publisher, which does send again.

use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::QUEUE;
use crate::client::Client;
use crate::ledger::SharedLedger;
use crate::ticket::{Script, delay_of};

const BATCH: u32 = 100;
const LONGEST_OUTAGE: Duration = Duration::from_secs(300);

pub(crate) struct Publisher {
    pub(crate) ports: Vec<u16>,
    pub(crate) for_delays: dlx_retry::Publisher,
    pub(crate) ledger: SharedLedger,
    pub(crate) rng: fastrand::Rng,
    pub(crate) aborts: bool,
}

impl Publisher {
    /// Gets `total` messages confirmed, never more at a time than `released` allows.
    pub(crate) async fn run(
        mut self,
        total: u32,
        mut released: watch::Receiver<u32>,
    ) -> Result<()> {
        let mut confirmed = 0;
        let mut node = 0;
        let mut client = None;
        while confirmed < total {
            let allowed = *released.wait_for(|&allowed| allowed > confirmed).await?;
            let count = BATCH.min(allowed - confirmed);
            let began = Instant::now();
            while let Err(error) = self.send(&mut client, node, count).await {
                ensure!(
                    began.elapsed() < LONGEST_OUTAGE,
                    "the cluster takes no messages: {error}"
                );
                node = (node + 1) % self.ports.len();
                sleep(Duration::from_millis(250)).await;
            }
            confirmed += count;
        }
        Ok(())
    }

    /// Leaves a client in `kept` only if it works.
    async fn send(&mut self, kept: &mut Option<Client>, node: usize, count: u32) -> Result<()> {
        let client = match kept.take() {
            Some(client) => client,
            None => Client::connect(self.ports[node]).await?,
        };
        let first = self.ledger.lock().issued();
        let (mut bodies, mut delayed) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let mut ticket = self
                .ledger
                .lock()
                .issue(|number| Script::draw(number, self.aborts, &mut self.rng));
            let delay = delay_of(ticket.number);
            ticket.due = delay.map(|delay| SystemTime::now() + delay);
            let body = serde_json::to_vec(&ticket)?;
            match delay {
                Some(delay) => delayed.push(self.for_delays.send_after(delay, QUEUE, QUEUE, body)),
                None => bodies.push(body),
            }
        }
        client.publish(QUEUE, &bodies).await?;
        try_join_all(delayed).await?;
        self.ledger.lock().confirm(first..first + count);
        *kept = Some(client);
        Ok(())
    }
}
