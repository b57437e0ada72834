//! Keeps a parking lot to one reader, since a message that one holds is hidden from another.
//!
//! The lock is an exclusive queue, which the broker removes with its connection. No message's
//! safety depends on it.

use std::time::Duration;

use lapin::types::FieldTable;
use tokio::time::{Instant, sleep};

use super::POLL;
use crate::format::topology::{Names, QueuePart};
use crate::model::{Counts, Error, ErrorKind};
use crate::transport::{Connection, Lifetime, Request};

/// Time for the broker to clear up after a reader that has just ended.
const PATIENCE: Duration = Duration::from_secs(2);
/// A worker is a consumer for a moment when it renews the lease, and longer on a busy machine.
const CONSUMER_PATIENCE: Duration = Duration::from_secs(5);
/// Each refusal is a line in the broker's log.
const LOCK_POLL: Duration = Duration::from_millis(250);

pub(super) async fn take(connection: &Connection, names: &Names) -> Result<(), Error> {
    // First, so that a mistyped name creates nothing.
    find(connection, names).await?;
    let began = Instant::now();
    loop {
        match declare(connection, names).await {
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
pub(super) async fn depth_once_alone(connection: &Connection, names: &Names) -> Result<u64, Error> {
    let lot = await_no_consumers(connection, names, CONSUMER_PATIENCE).await?;
    if lot.consumers > 0 {
        let message = format!(
            "someone else is reading '{}', so some of its messages are out of sight; \
             try again when they have finished",
            names.parked
        );
        return Err(Error::new(ErrorKind::Busy, message));
    }
    Ok(lot.ready.into())
}

/// Waits for as long as consumers keep leaving. A quorum queue counts a cancelled consumer until
/// its last message is settled.
pub(super) async fn await_no_consumers(
    connection: &Connection,
    names: &Names,
    patience: Duration,
) -> Result<Counts, Error> {
    let (mut fewest, mut since) = (u32::MAX, Instant::now());
    loop {
        let lot = find(connection, names).await?;
        if lot.consumers < fewest {
            (fewest, since) = (lot.consumers, Instant::now());
        }
        if fewest == 0 || since.elapsed() > patience {
            return Ok(lot);
        }
        sleep(POLL).await;
    }
}

pub(super) async fn find(connection: &Connection, names: &Names) -> Result<Counts, Error> {
    match connection.find_queue(&names.parked).await {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            Err(names.no_parking_lot(&connection.peer().node))
        }
        found => found,
    }
}

async fn declare(connection: &Connection, names: &Names) -> Result<(), Error> {
    let lifetime = Lifetime {
        exclusive: true,
        transient: true,
        auto_delete: false,
    };
    // A vhost's default type may be quorum, which cannot be exclusive.
    let mut arguments = FieldTable::default();
    arguments.insert(
        "x-queue-type".into(),
        lapin::types::AMQPValue::LongString("classic".into()),
    );
    let name = format!("{}.lock", names.parked);
    let lock = QueuePart { name, arguments };
    let declared = connection.ask(Request::DeclareQueue(&lock, lifetime)).await;
    declared
        .map(drop)
        .map_err(|error| error.context(format!("cannot take the lock '{}'", lock.name)))
}
