//! The names that are made from a work queue's. They are stored on brokers, so they never change.

use std::hash::{BuildHasher, BuildHasherDefault};

use dlx_retry_syntax::format_duration;
use fnv::FnvHasher;

use super::ReturnsTo;
use super::parts::{QueuePart, table, text};
use crate::format::schedule::Holding;
use crate::model::{Error, ErrorKind};

/// Leaves room for the longest suffix, `.retry.32.29d23h59m59s999ms.aside`, within AMQP's 255 bytes.
const MAX_QUEUE_NAME: usize = 220;

#[derive(Clone, Debug)]
pub(crate) struct Names {
    pub(crate) work: String,
    pub(crate) parked: String,
    pub(crate) suspects: String,
    pub(crate) forward: String,
    pub(crate) aside: String,
    pub(crate) ordered: String,
    /// An empty queue, whose consumers count the workers that claim the ordered queue.
    pub(crate) turn: String,
    /// The exchange that shows that there is an ordered queue.
    pub(crate) ordered_sign: String,
    /// The exchange that shows that there may be holding queues for chosen delays.
    pub(crate) chosen_sign: String,
    /// The exchange that the work queue dead-letters to.
    pub(crate) dead_letters: String,
    /// The exchange that points at the schedule in force.
    pub(crate) pointer: String,
    /// The exchange that holding queues dead-letter to.
    pub(crate) returns: String,
    /// The same for those that return to the aside queue.
    returns_aside: String,
    /// The exchange that copies are published to, with the destination queue's name as the key.
    pub(crate) moves: String,
    /// Set if `parked` is someone else's dead-letter queue, to which `moves` alone leads. It is the
    /// exchange that leads to `work`, in a replay.
    pub(crate) way_out: Option<String>,
}

/// The queues beside the work queue that a worker takes messages from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SideQueue {
    Forward,
    Suspects,
}

impl Names {
    pub(crate) fn new(work: &str) -> Result<Self, Error> {
        check_name("the queue name", work, MAX_QUEUE_NAME)?;
        if format!("{work}.").starts_with("amq.") {
            return Err(Error::invalid(
                "names that start with `amq.` are reserved by the broker",
            ));
        }
        let name = |suffix| format!("{work}.{suffix}");
        Ok(Self {
            work: work.into(),
            parked: name("parked"),
            suspects: name("suspects"),
            forward: name("forward"),
            aside: name("wait.aside"),
            ordered: name("wait.ordered"),
            turn: name("wait.turn"),
            ordered_sign: name("return.ordered"),
            chosen_sign: name("return.chosen"),
            dead_letters: name("dlx"),
            pointer: name("retry"),
            returns: name("return"),
            returns_aside: name("return.aside"),
            moves: name("move"),
            way_out: None,
        })
    }

    /// For reading someone else's dead-letter queue. Only `parked` and `moves` mean anything.
    pub(crate) fn of_dead_letter_queue(queue: &str) -> Result<Self, Error> {
        Ok(Self::new(queue)?.replaying_from(queue))
    }

    /// For a replay into this work queue from someone else's dead-letter queue.
    pub(crate) fn replaying_from(self, queue: &str) -> Self {
        // One for each queue, so that one that was left behind cannot lead to another.
        let hash = BuildHasherDefault::<FnvHasher>::default().hash_one(&self.work);
        Self {
            parked: queue.into(),
            moves: format!("{queue}.dlx-look"),
            way_out: Some(format!("{queue}.dlx-replay.{hash:016x}")),
            ..self
        }
    }

    pub(crate) fn is_foreign(&self) -> bool {
        self.way_out.is_some()
    }

    pub(crate) fn no_parking_lot(&self, node: &str) -> Error {
        let remedy = match self.work.strip_suffix(".parked") {
            _ if self.is_foreign() => "check the name and the vhost".into(),
            Some(work) => format!("name the work queue, '{work}'"),
            None => "check the name and the vhost, and that a worker has started".into(),
        };
        let cause = format!("there is no queue '{}' at {node}", self.parked);
        Error::new(ErrorKind::NotFound, format!("{cause}; {remedy}"))
    }

    pub(crate) fn side(&self, side: SideQueue) -> &str {
        match side {
            SideQueue::Forward => &self.forward,
            SideQueue::Suspects => &self.suspects,
        }
    }

    /// The one exchange through which our messages reach that queue.
    pub(crate) fn way_into(&self, side: SideQueue) -> &str {
        match side {
            SideQueue::Forward => &self.dead_letters,
            SideQueue::Suspects => &self.moves,
        }
    }

    pub(crate) fn returns_to(&self, to: ReturnsTo) -> &str {
        match to {
            ReturnsTo::WorkQueue => &self.returns,
            ReturnsTo::AsideQueue => &self.returns_aside,
        }
    }

    /// Whether a message that came through this exchange was moved by us, or has waited out a delay.
    pub(crate) fn brings_back(&self, exchange: &str) -> bool {
        exchange == self.returns || exchange == self.moves || exchange == self.returns_aside
    }

    pub(crate) fn holding(&self, holding: Holding, to: ReturnsTo) -> String {
        let delay = format_duration(holding.delay);
        let suffix = match to {
            ReturnsTo::WorkQueue => "",
            ReturnsTo::AsideQueue => ".aside",
        };
        match holding.step {
            Some(step) => format!("{}.retry.{step}.{delay}{suffix}", self.work),
            None => format!("{}.wait.{delay}{suffix}", self.work),
        }
    }

    /// A quorum queue that is deleted as soon as it is made. `roll` is any random number: the broker
    /// fails if two do that to one name at once, and never frees a name that it has been given.
    pub(crate) fn spare_queue(&self, roll: u8) -> QueuePart {
        QueuePart {
            name: format!("{}.wait.spare-{roll:02x}", self.work),
            arguments: table([
                ("x-queue-type", text("quorum")),
                // On every node, since any may have a member of the other queues.
                ("x-quorum-initial-group-size", 99.into()),
                // In case its maker ends first.
                ("x-expires", 10_000.into()),
            ]),
        }
    }

    pub(crate) fn steps(&self, fingerprint: &str) -> String {
        format!("{}.steps.{fingerprint}", self.work)
    }

    pub(crate) fn first(&self, fingerprint: &str) -> String {
        format!("{}.first.{fingerprint}", self.work)
    }
}

pub(crate) fn check_name(what: &str, name: &str, limit: usize) -> Result<(), Error> {
    if name.is_empty() {
        return Err(Error::invalid(format!("{what} is empty")));
    }
    check_key(what, name, limit)
}

pub(crate) fn check_key(what: &str, key: &str, limit: usize) -> Result<(), Error> {
    if key.len() > limit {
        let length = key.len();
        return Err(Error::invalid(format!(
            "{what} is {length} bytes long, and the limit is {limit}"
        )));
    }
    // The broker strips line breaks from some names and not from others.
    if key.contains(char::is_control) {
        return Err(Error::invalid(format!(
            "{what} contains a control character: '{key}'"
        )));
    }
    Ok(())
}
