//! After the last fault: wait for the workers to finish, and see what the broker holds.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::StreamExt;
use lapin::message::Delivery;
use lapin::options::{BasicConsumeOptions, BasicGetOptions};
use lapin::types::AMQPValue;
use tokio::time::{Instant, sleep};

use crate::QUEUE;
use crate::client::Client;
use crate::cluster::Cluster;
use crate::ledger::SharedLedger;
use crate::ticket::Ticket;

/// The broker's dead-letter worker holds messages that no queue count shows, and offers them again
/// every 5 seconds. So only a longer silence means that no duplicate is still to come.
const QUIET: Duration = Duration::from_secs(7);
/// How long a silence must last before missing messages count as lost.
const PATIENCE: Duration = Duration::from_secs(90);

fn parking_lot() -> String {
    format!("{QUEUE}.parked")
}

/// Reads the parking lot, untouched until now, for as long as anything happens.
pub(crate) async fn await_outcomes(port: u16, ledger: &SharedLedger) -> Result<()> {
    let client = Client::connect(port).await?;
    client.channel.basic_qos(1000, Default::default()).await?;
    let options = BasicConsumeOptions {
        no_ack: true,
        ..Default::default()
    };
    let subscribed =
        client
            .channel
            .basic_consume(parking_lot().into(), "".into(), options, Default::default());
    let mut parked = subscribed.await?;
    let read = async {
        while let Some(delivery) = parked.next().await {
            let delivery = delivery?;
            ledger.lock().parked(number(&delivery)?, reason(&delivery));
        }
        bail!("the broker stopped the parking lot's reader")
    };
    tokio::select! {
        result = read => result,
        () = silence(ledger) => Ok(()),
    }
}

async fn silence(ledger: &SharedLedger) {
    let (mut activity, mut since) = (0, Instant::now());
    loop {
        sleep(Duration::from_millis(250)).await;
        let ledger = ledger.lock();
        if ledger.activity() != activity {
            (activity, since) = (ledger.activity(), Instant::now());
        }
        let enough = if ledger.open() == 0 { QUIET } else { PATIENCE };
        if since.elapsed() > enough || ledger.has_endless() {
            return;
        }
    }
}

/// With the workers gone, empties every queue, to tell a stranded message from a lost one.
pub(crate) async fn sweep(cluster: &Cluster, ledger: &SharedLedger) -> Result<()> {
    let client = Client::connect(cluster.ports()[0]).await?;
    for queue in cluster.queues().await?.into_keys() {
        if queue.contains(".wait.spare-") {
            // Nothing is ever sent to one, and one that a node's death has left behind cannot be read.
            continue;
        }
        if queue.ends_with(".wait.ordered") {
            // Nothing can be fetched from a queue with a single active consumer.
            let left = client.ready(&queue).await?;
            if left > 0 {
                (ledger.lock()).complain(format!("{left} messages are left in {queue}"));
            }
            continue;
        }
        let options = BasicGetOptions { no_ack: true };
        while let Some(got) = client
            .channel
            .basic_get(queue.as_str().into(), options)
            .await?
        {
            let number = number(&got.delivery)?;
            if queue == parking_lot() {
                ledger.lock().parked(number, reason(&got.delivery));
            } else {
                ledger.lock().left_over(number);
            }
        }
    }
    Ok(())
}

fn number(delivery: &Delivery) -> Result<u32> {
    let ticket: Ticket = serde_json::from_slice(&delivery.data).context("a body was changed")?;
    Ok(ticket.number)
}

/// The library's reason, or the broker's if the broker parked it.
fn reason(delivery: &Delivery) -> String {
    let headers = delivery.properties.headers().as_ref();
    let text = |name| match headers?.inner().get(name)? {
        AMQPValue::LongString(text) => Some(text.to_string()),
        _ => None,
    };
    text("dlx-retry-reason")
        .or_else(|| text("x-last-death-reason"))
        .unwrap_or_default()
}
