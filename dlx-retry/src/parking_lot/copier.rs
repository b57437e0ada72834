//! Publishes fresh copies of parked messages to the parking lot itself.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::future::join_all;
use lapin::BasicProperties;
use tokio::task::coop::unconstrained;
use tokio::time::sleep;

use super::fresh_copy::{self, FreshCopy};
use super::lanes::{self, Taken, taken_back};
use super::{POLL, Parked, ParkingLot};
use crate::format::topology::Names;
use crate::model::{Error, ErrorKind, Refusal};
use crate::support::lock;
use crate::transport::{Connection, Publish, Sender};

/// The most copies that await a confirm, and so the most that a kill can duplicate.
const WINDOW: usize = 500;

pub(super) struct Copier<'a> {
    names: &'a Names,
    connection: Arc<Connection>,
    sender: Sender,
    /// The largest body that the broker has taken. One over its size limit closes the channel, and
    /// leaves the copies beside it unconfirmed, so a larger one goes alone.
    largest: AtomicUsize,
}

/// What became of the messages that were to be replaced. Those that were not are still held.
#[derive(Default)]
pub(super) struct Replaced {
    pub(super) copied: u64,
    /// The parking lot is full.
    pub(super) refused: Vec<Taken>,
    /// Another try would not help.
    pub(super) left: Vec<Taken>,
    /// Why no more copies can be published, if that is so.
    pub(super) obstacle: Option<Error>,
}

impl<'a> Copier<'a> {
    /// Fails if copies cannot be published just now.
    pub(super) async fn open(lot: &'a ParkingLot) -> Result<Self, Error> {
        // Each refusal is a line in the broker's log.
        if let Some(refusal) = lock(&lot.write_refusal).clone() {
            return Err(refusal);
        }
        let remember = |error: Error| match error.kind() {
            ErrorKind::Permission => lock(&lot.write_refusal).insert(error).clone(),
            _ => error,
        };
        if lot.names.is_foreign() {
            lot.declare_way_back().await.map_err(remember)?;
        }
        // At a limit on connections, the one that reads has to publish too.
        let (link, connection) = match lot.copying.connection().await {
            Ok(connection) => (lot.copying.clone(), connection),
            Err(_) => (lot.reading.clone(), lot.connection.clone()),
        };
        let copier = Self {
            names: &lot.names,
            connection,
            sender: Sender::new(link),
            largest: AtomicUsize::new(0),
        };
        // Only a publish shows an alarm, and a real copy would arrive as a duplicate when that
        // ends. This one reaches no queue. It has a body, as an alarm lets an empty one through.
        let probe = Publish {
            exchange: &lot.names.moves,
            routing_key: "",
            body: b" ",
            properties: &BasicProperties::default().with_expiration("0".into()),
            mandatory: false,
        };
        copier.send(probe).await.map_err(remember)?;
        Ok(copier)
    }

    /// Copies the messages in order, and acks each original whose copy is confirmed.
    pub(super) async fn replace(&self, messages: Vec<Taken>, walk: i64) -> Result<Replaced, Error> {
        let mut outcome = Replaced::default();
        let mut waiting = VecDeque::new();
        for taken in messages {
            match self.copy_of(&taken, Some(walk)) {
                Some(copy) => waiting.push_back((taken, copy)),
                None => outcome.left.push(taken),
            }
        }
        // A queue that was full goes on refusing that channel, and the sender then opens another.
        // So the first copy goes alone, and gets a second try.
        let (mut window, mut fruitless) = (1, 0);
        while !waiting.is_empty() && fruitless < 2 && outcome.obstacle.is_none() {
            let largest = self.largest.load(Ordering::Relaxed);
            let small = waiting.iter().take(window);
            let small = small.take_while(|(_, copy)| copy.body.len() <= largest);
            let size = small.count().max(1);
            let batch = Vec::from_iter(waiting.drain(..size));
            if !batch.iter().all(|(taken, _)| taken.tag.is_ours()) {
                return Err(taken_back());
            }
            // If the runtime made some of them yield, they could start out of order.
            let sends = batch.iter().map(|(_, copy)| self.publish(copy));
            let results = unconstrained(join_all(sends)).await;
            let (mut confirmed, mut again) = (Vec::new(), Vec::new());
            for ((taken, copy), result) in batch.into_iter().zip(results) {
                match result {
                    Ok(()) => confirmed.push(taken.tag),
                    Err(error) if is_full(&error) => again.push((taken, copy)),
                    Err(error) => {
                        outcome.left.push(taken);
                        if error.kind() != ErrorKind::Refused {
                            outcome.obstacle = Some(error);
                        }
                    }
                }
            }
            lanes::ack(&confirmed).await?;
            outcome.copied += confirmed.len() as u64;
            window = if again.is_empty() { WINDOW } else { 1 };
            fruitless = if again.len() == size {
                fruitless + 1
            } else {
                0
            };
            for refused in again.into_iter().rev() {
                waiting.push_front(refused);
            }
        }
        outcome.refused = waiting.into_iter().map(|(taken, _)| taken).collect();
        Ok(outcome)
    }

    /// Parks a copy, if one can be made that any version reads.
    pub(super) async fn park_unchanged(&self, taken: &Taken) -> Result<(), Error> {
        let copy = self.copy_of(taken, None);
        self.publish(&copy.ok_or_else(uncopyable)?).await
    }

    /// Parks a message that is no longer in the parking lot, in whatever form it can.
    pub(super) async fn park(&self, message: &Parked) -> Result<(), Error> {
        let copy = FreshCopy::of(self.names, (message, None), None, self.frame_max());
        let copy = copy.unwrap_or_else(|| fresh_copy::packed(message));
        match self.publish(&copy).await {
            Err(error) if is_full(&error) => self.publish(&copy).await,
            sent => sent,
        }
    }

    fn copy_of(&self, taken: &Taken, walk: Option<i64>) -> Option<FreshCopy> {
        let stored = (&taken.message, taken.route.as_ref());
        FreshCopy::of(self.names, stored, walk, self.frame_max())
    }

    fn frame_max(&self) -> usize {
        self.connection.peer().frame_max
    }

    async fn publish(&self, copy: &FreshCopy) -> Result<(), Error> {
        self.send(copy.publish(self.names)).await?;
        self.largest.fetch_max(copy.body.len(), Ordering::Relaxed);
        Ok(())
    }

    /// The sender would wait for an alarm to end, and an operator may be here to end it.
    async fn send(&self, publish: Publish<'_>) -> Result<(), Error> {
        let blocked = async {
            while !self.connection.is_blocked() {
                sleep(10 * POLL).await;
            }
        };
        tokio::select! {
            biased;
            sent = self.sender.send(publish) => sent,
            () = blocked => {
                let alarm = "the broker has a memory or disk alarm, and takes no messages";
                Err(Error::new(ErrorKind::Blocked, alarm))
            }
        }
    }
}

/// A nack, as opposed to a refusal that closed the channel.
fn is_full(error: &Error) -> bool {
    error.is(Refusal::Full)
}

fn uncopyable() -> Error {
    Error::invalid("its headers cannot be published whole")
}
