//! What goes into the engine, and what comes out.

use std::task::Waker;
use std::time::{Duration, Instant, SystemTime};

use super::order::Keyed;
use super::verdict::{Destination, Move, QueueCapabilities};
use crate::format::schedule::Schedule;
use crate::model::{Decision, Error, Outcome, Policy};

/// What is true around a delivery at the moment of an event.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Situation<'a> {
    pub(crate) now: Instant,
    pub(crate) policy: &'a Policy,
    pub(crate) schedule: &'a Schedule,
    pub(crate) capabilities: QueueCapabilities,
    pub(crate) has_aside_queue: bool,
    /// Whether a holding queue that is missing can be declared.
    pub(crate) declares: bool,
}

/// Something that happened to a delivery.
#[derive(Debug)]
pub(crate) enum Event<'a> {
    /// With its key, if it is to keep that key's order.
    Arrived(Option<Keyed>),
    /// Its task asks whether it is its turn, and can be woken with this if not.
    Polled(&'a Waker),
    /// It has slept for as long as it was told to.
    Due,
    /// No redelivery is left to be moved.
    MovesMade,
    /// No other handler in the process is running, or will start.
    Isolated,
    /// The inner service has taken it, so that the next in line may start.
    Called,
    Succeeded,
    Failed {
        decision: Decision,
        /// Whether the error was a whole batch's.
        is_shared: bool,
        time: SystemTime,
        /// Any random number, for jitter.
        roll: usize,
    },
    /// It was stopped or never started, through no fault of its own.
    Interrupted,
    /// The broker has it back.
    ChannelLost,
    /// The same while its handler runs, which goes on: stopping it midway could do more harm.
    LostWhileRunning,
    /// Whether the work queue still has the arguments that make a nack safe.
    QueueChecked(bool),
    /// Whether the copy has all of the publisher's headers.
    Copied {
        whole: bool,
    },
    Confirmed,
    Refused {
        error: Error,
        is_draining: bool,
    },
    /// The copy has had no answer for a while. This is repeated until it has one.
    Unanswered {
        is_blocked: bool,
        is_draining: bool,
        grace_is_over: bool,
    },
    HookEnded,
    /// Its task panicked outside the handler and the hook.
    Panicked,
}

/// What to do next with a delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    WaitForTurn,
    /// The same for a delivery that is only to be moved, which a shutdown waits for.
    WaitToMove,
    Sleep(Duration),
    /// Wait until the redeliveries of a new turn have been moved.
    AwaitMoves,
    /// Wait until no other handler in the process is running.
    Isolate,
    /// Call the inner service, once it is ready.
    Call,
    AwaitHandler,
    CheckQueue,
    Copy(Move),
    /// Publish the copy, after a pause that grows with the failures so far.
    Publish {
        to: Destination,
        failures: u32,
    },
    AwaitConfirm,
    /// Log that it is parked, and call the user's hook.
    ReportParked,
    Settle(Settlement, Outcome),
    /// Do nothing more: the broker will deliver it again.
    Abandon,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Settlement {
    Ack,
    /// With requeue=false.
    Nack,
    Requeue,
}

/// Something for the log or the metrics, or for a task that is not the delivery's own.
#[derive(Debug)]
pub(crate) enum Note {
    /// A pause, a probe, a timeout or a wait for idleness has changed.
    Changed,
    Wake(Vec<Waker>),
    RepairWanted,
    FirstMisroutedNack,
    /// By `nack` or by `move`.
    Retried(&'static str),
    Postponed(Option<&'static str>),
    Suspected,
    /// It is the first to wait behind a retry of its key.
    KeyHeldBack,
    /// How many keys wait for a delay, and how many messages the ordered queue has.
    HeldBack {
        keys: usize,
        messages: usize,
    },
    MoveIsSlow(Error),
    MoveRefused(Error),
    /// A copy reached the queue that it was meant for.
    Moved {
        to: Destination,
        others_stuck: bool,
    },
    Detoured {
        from: Destination,
        via: Destination,
        cause: Error,
    },
    StuckMoves(usize),
    TimeoutLowered {
        timeout: Duration,
        brokers: Duration,
    },
    MessageTimeoutLowered(Duration),
}
