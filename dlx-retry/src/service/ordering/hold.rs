//! One turn: gives the ordered queue's deliveries to the engine, until the turn is lost or given up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::take::{Taken, Vacancy};
use super::{OurTurn, Turn};
use crate::engine::{Engine, Job, Order, Source};
use crate::model::{Error, ErrorKind};
use crate::service::driver::Driver;
use crate::service::task::Task;
use crate::service::{AckSink, Acker, LogOnce, watchdog};
use crate::support::{now, step_aside};
use crate::transport::Request;

/// If the backlog stops coming for this long, some of it has expired or gone to someone else.
const LOAD_PATIENCE: Duration = Duration::from_secs(5);
const MOMENT: Duration = Duration::from_millis(10);
const WATCH_INTERVAL: Duration = Duration::from_secs(5);
/// How many deliveries are dispatched before other tasks get a turn.
const BURST: u64 = 256;

pub(super) async fn hold(
    driver: &Arc<Driver>,
    taken: Taken,
    turn: &watch::Sender<Turn>,
) -> Result<(), Error> {
    let Taken {
        channel,
        mut deliveries,
        vacancy: Vacancy { backlog, leftovers },
    } = taken;
    let (queue, connection) = (&driver.queue, &channel.connection);
    let (mut sink, scope) = AckSink::new(channel.clone(), driver.stop.child_token());
    sink.release();
    let (ended, delivered) = (CancellationToken::new(), AtomicBool::new(false));
    let mut dispatch_one = async || {
        let cancelled = || Error::new(ErrorKind::Refused, "the broker cancelled the consumer");
        let delivery = deliveries.next().await.ok_or_else(cancelled)??;
        delivered.store(true, Relaxed);
        let (tag, acker) = (delivery.tag, Acker::Batched(scope.clone()));
        let job = Job::new(Source::Ordered, now());
        driver.spawn(Task::new(driver, delivery, acker, job).start(None));
        if tag % BURST == 0 {
            step_aside().await;
        }
        Ok::<(), Error>(())
    };
    let dispatch_all = async {
        for _ in 0..backlog {
            let short = |_| Error::new(ErrorKind::Unreachable, "part of the backlog never came");
            timeout(LOAD_PATIENCE, dispatch_one())
                .await
                .map_err(short)??;
        }
        // The work queue may delete its redeliveries at the next interruption, so we don't take them
        // while their moves would have to wait behind these.
        while driver
            .engine
            .read(|it| it.order.iter().any(Order::is_recounting))
        {
            sleep(MOMENT).await;
        }
        driver.update(None, |engine| engine.order.iter_mut().for_each(Order::open));
        info!(queue = queue.name(), backlog, "this worker has the turn");
        turn.send_replace(Turn::Ours(OurTurn {
            connection: connection.clone(),
            ended: ended.clone(),
        }));
        loop {
            dispatch_one().await?;
        }
    };
    let ordered = &queue.topology.names.ordered;
    let result = tokio::select! {
        biased;
        () = driver.stop.cancelled() => Ok(()),
        () = ended.cancelled() => Ok(()),
        failed = dispatch_all => failed,
        error = connection.lost() => Err(error),
        error = watchdog::forgotten(connection, ordered, &delivered, queue.activity.rounds()) => Err(error),
        error = watch_over(driver, leftovers) => Err(error),
    };
    drop(scope);
    if driver.stop.is_cancelled() {
        // The turn lasts until every handler has ended, whichever queue its message came from.
        let all_ended = async {
            while !driver.engine.read(|engine| engine.progress.is_idle()) {
                sleep(MOMENT).await;
            }
        };
        tokio::select! {
            biased;
            _ = connection.lost() => {}
            () = all_ended => {}
        }
        let leave = async {
            sink.all_written().await;
            queue.acks_read().await;
            channel.request(Request::Close).await
        };
        driver.within_grace(connection, leave).await;
    }
    // First, so that no delivery of this turn is started once its line has been forgotten.
    drop(sink);
    driver.update(None, Engine::end_turn);
    ended.cancel();
    turn.send_replace(Turn::Unknown);
    result
}

/// Resolves if a key waits for a copy that isn't coming, or if another worker has taken the turn
/// while our node was cut off. The next turn reads every line anew.
async fn watch_over(driver: &Driver, leftovers: u32) -> Error {
    let (names, mut was_claimed) = (&driver.queue.topology.names, false);
    let has_others = async |name| {
        let found = driver.queue.counts(name).await;
        found.is_ok_and(|found| found.consumers > leftovers + 1)
    };
    let log = LogOnce::new(driver.queue.name(), "the queue has one consumer again");
    loop {
        sleep(WATCH_INTERVAL).await;
        let misses_a_copy = |it: &Engine| it.order.iter().any(|it| it.misses_a_copy(now()));
        if driver.engine.read(misses_a_copy) {
            let text = "a message that was moved there has not come back; nothing else may read it";
            return Error::new(ErrorKind::Refused, text);
        }
        // A worker that tries and gives way is counted only for a moment.
        let is_claimed = has_others(&names.turn).await;
        if std::mem::replace(&mut was_claimed, is_claimed) && is_claimed {
            return Error::new(ErrorKind::Conflict, "another worker has taken the turn");
        }
        match has_others(&names.work).await {
            true => log.report(
                "order is not kept, unless the queue has a single active consumer",
                &Error::new(ErrorKind::Conflict, "another consumer has subscribed to it"),
            ),
            false => log.over(),
        }
    }
}
