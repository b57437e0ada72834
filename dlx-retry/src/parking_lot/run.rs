//! The settings of a replay or a purge, and its result.

use std::fmt;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::Error;

/// RabbitMQ advises against a consumer timeout below five minutes.
const DEFAULT_HOLD: Duration = Duration::from_secs(4 * 60);
/// A message is held while it waits for its turn.
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);

/// How a replay or a purge proceeds. By default it is as fast as the broker allows.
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
    pub(super) hold: Duration,
    pub(super) keep_going: bool,
    pub(super) progress: Box<dyn FnMut(&Report) + Send + 'a>,
    pub(super) stop: BoxFuture<'a, ()>,
}

impl Default for Run<'_> {
    fn default() -> Self {
        Self {
            rate: None,
            hold: DEFAULT_HOLD,
            keep_going: false,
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
            .field("hold", &self.hold)
            .field("keep_going", &self.keep_going)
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
    /// Messages that were parked meanwhile.
    pub newly_parked: u64,
    /// Whether it is waiting for a memory or disk alarm on the broker to end.
    pub blocked: bool,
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
}
