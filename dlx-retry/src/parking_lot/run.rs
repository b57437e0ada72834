//! The settings of a replay or a purge, and its result.

use std::fmt;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::safety::Limits;
use crate::model::Error;

/// RabbitMQ advises against a consumer timeout below five minutes.
const DEFAULT_HOLD: Duration = Duration::from_secs(4 * 60);
/// A message is held while it waits for its turn.
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);
const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);

/// How a replay or a purge proceeds. By default it is as fast as is safe.
///
/// ```
/// use dlx_retry::parking_lot::Run;
///
/// let run = Run::default()
///     .rate(50.0)
///     .progress(|report| eprintln!("{} so far", report.done))
///     .until(tokio::signal::ctrl_c());
/// ```
#[must_use]
pub struct Run<'a> {
    rate: Option<f64>,
    pub(super) to: Option<String>,
    pub(super) hold: Duration,
    pub(super) keep_going: bool,
    pub(super) trust: Trust,
    pub(super) limits: Limits,
    pub(super) patience: Duration,
    pub(super) progress: Box<dyn FnMut(&Report) + Send + 'a>,
    pub(super) stop: BoxFuture<'a, ()>,
}

/// What the caller says of the work queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trust {
    Safe,
    /// Nothing, so its arguments decide.
    Arguments,
    Unsafe,
}

impl Default for Run<'_> {
    fn default() -> Self {
        Self {
            rate: None,
            to: None,
            hold: DEFAULT_HOLD,
            keep_going: false,
            trust: Trust::Arguments,
            limits: Limits::default(),
            patience: DEFAULT_PATIENCE,
            progress: Box::new(|_| {}),
            stop: std::future::pending().boxed(),
        }
    }
}

impl<'a> Run<'a> {
    /// Replays at most this many messages a second, which must be at least one a minute.
    pub fn rate(mut self, per_second: f64) -> Self {
        self.rate = Some(per_second);
        self
    }

    /// The queue that a replay from [someone else's dead-letter
    /// queue](super::ParkingLot::open_dead_letter_queue) sends to. Such a replay needs one.
    pub fn to(mut self, queue: impl Into<String>) -> Self {
        self.to = Some(queue.into());
        self
    }

    /// How long messages are held unacked before all are put back and the walk starts again.
    /// It must be below the broker's consumer timeout. The default is 4 minutes.
    pub fn hold(mut self, longest: Duration) -> Self {
        self.hold = longest;
        self
    }

    /// Goes on although messages are being parked: see [`Ending::ParkedAgain`].
    pub fn keep_going(mut self) -> Self {
        self.keep_going = true;
        self
    }

    /// Says that the work queue keeps whatever waits in it: neither an argument nor a policy gives
    /// it a TTL, an expiry, or a length limit that drops messages. A replay then runs at full
    /// speed, and needs no worker. **If that is wrong, messages are lost.**
    ///
    /// Without this, a queue is known to be safe only if its arguments make it refuse messages when
    /// full and dead-letter to the parking lot, as those of [`Queue::new`](crate::Queue::new) do.
    /// Reading them takes configure permission on the queue.
    ///
    /// Into any other queue, a message is replayed only when a consumer has room for it. To see
    /// that, the replay consumes from the queue with the lowest priority, which takes read
    /// permission. Live messages that find every worker busy come to it too. It sends them on
    /// ahead of the replay, as a worker moves a message, so they may be reordered.
    pub fn assume_safe(mut self) -> Self {
        self.trust = Trust::Safe;
        self
    }

    /// Says that the work queue may drop messages whatever its arguments are, as under a policy
    /// that sets `overflow` to `drop-head`. A replay then goes only as fast as it is consumed.
    pub fn assume_unsafe(mut self) -> Self {
        self.trust = Trust::Unsafe;
        self
    }

    /// Says that a policy gives the work queue this `message-ttl`. Where a paced replay cannot
    /// consume behind the workers, it then doesn't take a copy that has expired for consumed.
    pub fn assume_ttl(mut self, ttl: Duration) -> Self {
        self.limits.ttl = Some(ttl);
        self
    }

    /// As [`assume_ttl`](Self::assume_ttl), for a `max-length-bytes`. Give 0 for a `max-length` of 0.
    pub fn assume_max_length_bytes(mut self, bytes: u64) -> Self {
        self.limits.bytes = Some(bytes);
        self
    }

    /// How long a replay waits for a consumer to take a message, before it ends as
    /// [`Ending::Stalled`]. The default is 30 seconds; raise it if jobs take longer.
    pub fn patience(mut self, longest: Duration) -> Self {
        self.patience = longest;
        self
    }

    /// Calls `observe` with the counts so far, as they change.
    pub fn progress(mut self, observe: impl FnMut(&Report) + Send + 'a) -> Self {
        self.progress = Box::new(observe);
        self
    }

    /// Stops once `stop` resolves and the copies under way are confirmed. Dropping the run's
    /// future loses nothing either, but leaves those messages both replayed and parked.
    pub fn until(mut self, stop: impl Future + Send + 'a) -> Self {
        self.stop = stop.map(drop).boxed();
        self
    }

    pub(super) fn interval(&self) -> Result<Duration, Error> {
        let Some(rate) = self.rate else {
            return Ok(Duration::ZERO);
        };
        Duration::try_from_secs_f64(rate.recip())
            .ok()
            .filter(|interval| *interval <= LONGEST_INTERVAL)
            .ok_or_else(|| Error::invalid("the rate must be at least one message a minute"))
    }
}

impl fmt::Debug for Run<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run")
            .field("rate", &self.rate)
            .field("to", &self.to)
            .field("hold", &self.hold)
            .field("keep_going", &self.keep_going)
            .field("trust", &self.trust)
            .field("limits", &self.limits)
            .field("patience", &self.patience)
            .finish_non_exhaustive()
    }
}

/// What a replay or a purge has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Messages replayed or deleted.
    pub done: u64,
    /// Selected messages that could not be replayed whole, and were not.
    pub left: u64,
    /// Those of them whose body is over the broker's size limit.
    pub too_large: u64,
    /// Messages that were parked meanwhile.
    pub newly_parked: u64,
    /// Whether it is waiting for a memory or disk alarm on the broker to end.
    pub blocked: bool,
    /// Whether it goes only as fast as the work queue is consumed: see [`Run::assume_safe`].
    pub paced: bool,
    /// Whether it has been waiting for some seconds for a consumer to take a message.
    pub waiting: bool,
    /// Why it ended.
    pub ending: Ending,
}

/// Why a replay or a purge ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// It has dealt with every selected message that was still parked.
    #[default]
    Finished,
    /// The future given to [`Run::until`] resolved.
    Stopped,
    /// At least ten messages were parked, and at least half as many as were lately replayed.
    /// They are probably the same ones, though other failures look alike.
    ParkedAgain,
    /// No consumer took a message for as long as [`Run::patience`] allows.
    Stalled,
    /// A copy waited in a work queue that may drop it. Its original is still parked, and may have
    /// been handled too. This can happen only if the queue has a single active or exclusive
    /// consumer, or the account may not read it.
    InDoubt,
}
