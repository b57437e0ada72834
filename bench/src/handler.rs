//! The one handler that every contender calls. It does no work but to keep time.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use cpu_time::ProcessTime;
use serde::{Deserialize, Serialize};
use tokio::sync::SetOnce;

/// A body starts with its number, in this many digits.
pub const ID_DIGITS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Work {
    Succeed,
    /// With a delay that outlasts the run.
    Fail,
    Park,
    FailOnce,
}

impl Work {
    pub fn delay(self) -> Duration {
        Duration::from_secs(if self == Self::FailOnce { 1 } else { 3600 })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Done,
    Retry,
    Park,
}

/// From the first call of the handler to the last.
#[derive(Clone, Serialize, Deserialize)]
pub struct Timing {
    pub began: SystemTime,
    pub elapsed: Duration,
    pub cpu: Duration,
    pub lateness_ms: Vec<f64>,
}

pub struct Handler {
    pub work: Work,
    pub timing: SetOnce<Timing>,
    remaining: AtomicU32,
    began: OnceLock<(SystemTime, Instant, ProcessTime)>,
    failed_at: Mutex<HashMap<Vec<u8>, Instant>>,
    lateness_ms: Mutex<Vec<f64>>,
}

impl Handler {
    pub fn new(work: Work, messages: u32) -> Self {
        Self {
            work,
            timing: SetOnce::new(),
            remaining: messages.into(),
            began: OnceLock::new(),
            failed_at: Mutex::default(),
            lateness_ms: Mutex::default(),
        }
    }

    pub fn handle(&self, body: &[u8]) -> Verdict {
        let now = || (SystemTime::now(), Instant::now(), ProcessTime::now());
        let (began, clock, cpu) = self.began.get_or_init(now);
        let verdict = match self.work {
            Work::FailOnce if self.is_first_attempt(body) => return Verdict::Retry,
            Work::Succeed | Work::FailOnce => Verdict::Done,
            Work::Fail => Verdict::Retry,
            Work::Park => Verdict::Park,
        };
        if self.remaining.fetch_sub(1, Ordering::Relaxed) == 1 {
            let _ = self.timing.set(Timing {
                began: *began,
                elapsed: clock.elapsed(),
                cpu: cpu.elapsed(),
                lateness_ms: self.lateness_ms.lock().unwrap().clone(),
            });
        }
        verdict
    }

    /// Notes when a first attempt failed, or how late a second one is.
    fn is_first_attempt(&self, body: &[u8]) -> bool {
        let id = body[..ID_DIGITS].to_vec();
        let Some(failed) = self.failed_at.lock().unwrap().insert(id, Instant::now()) else {
            return true;
        };
        let late = failed.elapsed().as_secs_f64() - self.work.delay().as_secs_f64();
        self.lateness_ms.lock().unwrap().push(late * 1e3);
        false
    }
}
