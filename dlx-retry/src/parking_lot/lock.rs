//! Keeps a parking lot to one reader, since a message that one holds is hidden from another.
//!
//! The lock is an exclusive queue, which the broker removes with its connection. No message's
//! safety depends on it.

use std::time::Duration;

use lapin::options::QueueDeclareOptions;
use lapin::types::FieldTable;
use tokio::time::{Instant, sleep};

use super::POLL;
use crate::amqp::short;
use crate::managed::Declarer;
use crate::topology::Names;
use crate::{Error, ErrorKind};

/// Time for the broker to clear up after a reader that has just ended.
const PATIENCE: Duration = Duration::from_secs(2);
/// A worker is a consumer for a moment when it renews the lease, and longer on a busy machine.
const CONSUMER_PATIENCE: Duration = Duration::from_secs(5);
/// Each refusal is a line in the broker's log.
const LOCK_POLL: Duration = Duration::from_millis(250);

pub(super) async fn take(declarer: &mut Declarer, names: &Names) -> Result<(), Error> {
    // First, so that a mistyped name creates nothing.
    find(declarer, names).await?;
    let began = Instant::now();
    loop {
        match declare(declarer, names).await {
            Err(error) if error.kind() == ErrorKind::Conflict => {}
            // Without configure permission, or at a limit on the number of queues, the count of
            // consumers has to do.
            Err(error) if matches!(error.kind(), ErrorKind::Permission | ErrorKind::Refused) => {
                return Ok(());
            }
            taken => return taken,
        }
        if began.elapsed() > PATIENCE {
            let message = format!(
                "someone else is working on '{}'; try again when they have finished. \
                 Their connection is named 'dlx reading {0} on HOST'",
                names.parked
            );
            return Err(Error::new(ErrorKind::Busy, message));
        }
        sleep(LOCK_POLL).await;
    }
}

/// The parking lot's depth, once nobody holds any of its messages.
pub(super) async fn depth_once_alone(declarer: &mut Declarer, names: &Names) -> Result<u64, Error> {
    let lot = await_no_consumers(declarer, names, CONSUMER_PATIENCE).await?;
    if lot.consumer_count() > 0 {
        let message = format!(
            "someone else is reading '{}', so some of its messages are out of sight; \
             try again when they have finished",
            names.parked
        );
        return Err(Error::new(ErrorKind::Busy, message));
    }
    Ok(lot.message_count().into())
}

/// Waits for as long as consumers keep leaving. A quorum queue counts a cancelled consumer until
/// its last message is settled.
pub(super) async fn await_no_consumers(
    declarer: &mut Declarer,
    names: &Names,
    patience: Duration,
) -> Result<lapin::Queue, Error> {
    let (mut fewest, mut since) = (u32::MAX, Instant::now());
    loop {
        let lot = find(declarer, names).await?;
        if lot.consumer_count() < fewest {
            (fewest, since) = (lot.consumer_count(), Instant::now());
        }
        if fewest == 0 || since.elapsed() > patience {
            return Ok(lot);
        }
        sleep(POLL).await;
    }
}

pub(super) async fn find(declarer: &mut Declarer, names: &Names) -> Result<lapin::Queue, Error> {
    match declarer.find_queue(&names.parked).await {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Err(names.no_parking_lot(&declarer.connection.node))
        }
        found => found,
    }
}

async fn declare(declarer: &mut Declarer, names: &Names) -> Result<(), Error> {
    let options = QueueDeclareOptions {
        exclusive: true,
        ..Default::default()
    };
    // A vhost's default type may be quorum, which cannot be exclusive.
    let mut arguments = FieldTable::default();
    arguments.insert(
        "x-queue-type".into(),
        lapin::types::AMQPValue::LongString("classic".into()),
    );
    let name = format!("{}.lock", names.parked);
    let channel = declarer.channel().await?;
    let declared = channel.queue_declare(short(&name), options, arguments);
    let declared = declarer.connection.request(declared).await;
    declared
        .map(drop)
        .map_err(|error| error.context(format!("cannot take the lock '{name}'")))
}
