//! Turns the engine's notes into log lines, metrics and wake-ups.

use std::collections::HashSet;
use std::sync::Mutex;
use std::task::Waker;

use tracing::{info, warn};

use super::driver::Driver;
use super::log_once::LogOnce;
use crate::engine::Note;
use crate::handler::Message;
use crate::support::lock;

/// The most oversized messages that are remembered as named in the log.
const NAMED_KEPT: usize = 1024;

/// What the log has already said of one consumer's moves.
pub(super) struct MoveLog {
    waiting: LogOnce,
    /// The queues whose copies take a detour.
    detoured: Mutex<HashSet<String>>,
    /// By fingerprint.
    oversized: Mutex<HashSet<u64>>,
}

impl MoveLog {
    pub(super) fn new(queue: &str) -> Self {
        Self {
            waiting: LogOnce::new(queue, "moves go through again"),
            detoured: Mutex::default(),
            oversized: Mutex::default(),
        }
    }
}

impl Driver {
    pub(super) fn take_note(&self, note: Note, message: Option<&Message>) {
        let (queue, metrics, log) = (self.queue.name(), &self.queue.metrics, &self.move_log);
        let of_route = message.map_or(metrics, |message| &self.route_of(message).metrics);
        let shown = message.map(tracing::field::debug);
        match note {
            Note::Changed => self.engine.announce(),
            Note::Wake(wakers) => wakers.into_iter().for_each(Waker::wake),
            Note::RepairWanted => self.queue.request_repair(),
            Note::FirstMisroutedNack => warn!(
                queue,
                "a nack didn't lead to its step, so retries go by move for now; \
                 a `dead-letter-routing-key` policy on the queue does that"
            ),
            Note::Retried(path) => of_route.retried(path),
            Note::Postponed(kind) => of_route.postponed(kind),
            Note::StuckMoves(count) => metrics.stuck(count),
            Note::Suspected => {
                metrics.suspected();
                warn!(
                    queue,
                    suspect = shown,
                    "interrupted twice; it will run alone if that happens again"
                );
            }
            Note::KeyHeldBack => warn!(
                queue,
                waiting = shown,
                "a key is held back until its earlier message has been retried"
            ),
            Note::HeldBack { keys, messages } => metrics.held_back(keys, messages),
            Note::MoveIsSlow(cause) => log.waiting.report_if_first("a move is waiting", &cause),
            Note::MoveRefused(error) if error.is_too_large() => {
                let (mut named, error) = (lock(&log.oversized), error.message());
                let fingerprint = message.map_or(0, |message| message.received().fingerprint());
                if named.len() < NAMED_KEPT && named.insert(fingerprint) {
                    warn!(
                        queue,
                        error,
                        oversized = shown,
                        "too large to move, so it stays unacked; raise the broker's `max_message_size`"
                    );
                }
            }
            Note::MoveRefused(error) => log.waiting.report("a move is waiting", &error),
            Note::Moved { to, others_stuck } => {
                if !others_stuck {
                    log.waiting.over();
                }
                let mut detoured = lock(&log.detoured);
                if !detoured.is_empty() && detoured.remove(&self.queue.name_of(to)) {
                    let to = self.queue.name_of(to);
                    info!(queue, to, "copies go straight to their queue again");
                }
            }
            Note::Detoured { from, via, cause } => {
                if lock(&log.detoured).insert(self.queue.name_of(from)) {
                    let (error, via) = (cause.message(), self.queue.name_of(via));
                    warn!(queue, error, via, "copies wait in a holding queue instead");
                }
            }
            Note::TimeoutLowered { timeout, brokers } => {
                warn!(queue, ?timeout, consumer_timeout = ?brokers, "lowered the timeout to fit the broker's consumer timeout");
            }
            Note::MessageTimeoutLowered(timeout) => {
                warn!(
                    queue,
                    ?timeout,
                    slow = shown,
                    "lowered the timeout of a message that the broker keeps taking back"
                );
            }
        }
    }
}
