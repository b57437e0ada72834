//! The state of one delivery.

use std::time::Instant;

use super::order::InOrder;
use super::outage::Probe;
use super::scheduler::{Lane, Place};
use super::verdict::{Destination, Move};
use crate::format::schedule::Holding;
use crate::model::{Decision, Error, Outcome};

/// Where a delivery came from, and what for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    WorkQueue,
    AsideQueue,
    /// Taken from the aside queue, to be moved to the work queue.
    Returning,
    /// To be moved to the aside queue, since it would have to wait in the work queue.
    TakenBack,
    /// From the suspects queue. It is isolated if no other handler in the process is running.
    Suspects {
        isolated: bool,
    },
    /// From the suspects queue, for a worker that may be standing by to pass on to the active one.
    PassingOn,
    Ordered,
    Forward,
}

/// Which other messages may be in its batch, from the fewest to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Company {
    None,
    /// It should not linger, since others wait for it.
    WhoeverIsReady,
    /// Any that come within the linger.
    Any,
}

#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) source: Source,
    pub(crate) arrived: Instant,
    pub(super) state: State,
    /// Whether the queue has been seen with our arguments since the delivery's channel subscribed.
    pub(super) queue_is_checked: bool,
    pub(super) lane: Lane,
    pub(super) place: Place,
    pub(super) in_order: Option<Box<InOrder>>,
    /// Set if it has its turn during a pause.
    pub(super) probe: Option<Probe>,
    /// Set once an attempt has failed.
    pub(super) failure: Option<Decision>,
    /// Whether that failure was a whole batch's.
    pub(super) shares_failure: bool,
    pub(super) company: Company,
    /// False if it matches no route of a router.
    pub(super) has_route: bool,
    pub(super) has_run: bool,
    /// Whether its next delivery is already known not to follow a crash.
    pub(super) is_excused: bool,
    pub(super) barrier: Option<BarrierHold>,
}

#[derive(Debug)]
pub(super) enum State {
    Arriving,
    /// Behind an earlier message with its key, or waiting for its own delay.
    InLine,
    Waiting,
    Running,
    /// It is nacked into this holding queue if the check passes. If not, it is moved, or with no
    /// move requeued.
    CheckingQueue(Holding, Option<Move>),
    Moving(Box<Moving>),
    /// The copy is parked, and the original is acked after the hook.
    Parking(Outcome),
    Done,
}

/// A copy on its way.
#[derive(Debug)]
pub(super) struct Moving {
    pub(super) plan: Move,
    /// Where it is being sent now, which on a detour is not where the plan says.
    pub(super) to: Destination,
    pub(super) began: Instant,
    pub(super) failures: u32,
    pub(super) is_stuck: bool,
    /// While on a detour: why the plan's queue refused it, and the detours left, the best last.
    pub(super) detours: Option<(Error, Vec<Holding>)>,
}

/// No handler starts until a redelivered message has been moved, since one more crash could make
/// the broker delete it.
#[derive(Debug)]
pub(crate) struct BarrierHold {
    /// Whether its count has begun to rise on a queue that may delete it. That holds up every
    /// consumer in the process. Otherwise a crash would only double it, and only its own worker waits.
    pub(crate) may_be_deleted: bool,
    /// Whether that holds even if the move is stuck.
    pub(super) near_limit: bool,
    /// Why it will last, if it will.
    pub(crate) cause: Option<Error>,
}

impl BarrierHold {
    /// For a delivery that a crash must not bring back once it has been acked.
    pub(super) fn until_acked() -> Self {
        Self {
            may_be_deleted: false,
            near_limit: false,
            cause: None,
        }
    }
}

impl Job {
    pub(crate) fn new(source: Source, arrived: Instant) -> Self {
        Self {
            source,
            arrived,
            state: State::Arriving,
            queue_is_checked: false,
            lane: match source {
                Source::WorkQueue | Source::Ordered | Source::Suspects { .. } => Lane::Ordinary,
                // The work queue comes first, since it may drop what has to wait.
                _ => Lane::Spare,
            },
            place: Place::default(),
            in_order: None,
            probe: None,
            failure: None,
            shares_failure: false,
            company: match source {
                Source::Suspects { isolated: true } => Company::None,
                Source::Suspects { isolated: false } => Company::WhoeverIsReady,
                _ => Company::Any,
            },
            has_route: true,
            has_run: false,
            is_excused: false,
            barrier: None,
        }
    }

    /// For a delivery on a channel that checked the queue after subscribing.
    pub(crate) fn on_checked_queue(mut self, checked: bool) -> Self {
        self.queue_is_checked = checked;
        self
    }

    pub(crate) fn with_route(mut self, has_route: bool) -> Self {
        self.has_route = has_route;
        self
    }

    pub(crate) fn in_lane(mut self, lane: Lane) -> Self {
        self.lane = lane;
        self
    }

    /// For a delivery that was fetched only once there was a slot for it.
    pub(crate) fn in_place(mut self, place: Place) -> Self {
        self.place = place;
        self
    }

    /// Whether a crash would now repeat or double it, so that no suspect may run alone.
    pub(crate) fn is_busy(&self) -> bool {
        self.place.is_busy()
    }

    /// Whether it has yet to reach the inner service.
    pub(crate) fn is_waiting(&self) -> bool {
        matches!(self.state, State::Waiting)
    }

    pub(crate) fn company(&self) -> Company {
        match self.probe {
            // A pause tries one message at a time.
            Some(_) => Company::None,
            None => self.company,
        }
    }

    pub(crate) fn barrier_hold(&self) -> Option<&BarrierHold> {
        self.barrier.as_ref()
    }

    /// The move that it is making, if it is.
    pub(crate) fn plan(&self) -> Option<Move> {
        match &self.state {
            State::Moving(moving) => Some(moving.plan),
            _ => None,
        }
    }
}
