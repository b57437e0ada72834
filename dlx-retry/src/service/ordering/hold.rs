//! One turn: gives the ordered queue's deliveries to the engine, until the turn is lost or given up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::aside::AsideReader;
use super::load::Load;
use super::marker::{Markers, is_marker};
use super::take::Taken;
use super::{OurTurn, Turn, until};
use crate::engine::{Engine, Job, Order, Settlement, Source};
use crate::model::{Error, ErrorKind};
use crate::service::driver::Driver;
use crate::service::task::Task;
use crate::service::{AckSink, Acker, LogOnce, watchdog};
use crate::support::{now, step_aside};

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
        vacancy,
    } = taken;
    let (queue, connection) = (&driver.queue, &channel.connection);
    let (mut sink, scope) = AckSink::new(channel.clone(), driver.stop.child_token());
    sink.release();
    let (ended, delivered) = (CancellationToken::new(), AtomicBool::new(false));
    let (markers, count) = (Markers::new(), AtomicU32::new(0));
    let mut aside = AsideReader::new(driver, connection);
    let dispatch_all = async {
        loop {
            let cancelled = || Error::new(ErrorKind::Refused, "the broker cancelled the consumer");
            let delivery = deliveries.next().await.ok_or_else(cancelled)??;
            delivered.store(true, SeqCst);
            count.fetch_add(1, SeqCst);
            markers.note(&delivery);
            let (tag, acker) = (delivery.tag, Acker::Batched(scope.clone()));
            if is_marker(&delivery) {
                scope.settle(tag, Settlement::Ack);
                continue;
            }
            let job = Job::new(Source::Ordered, now());
            driver.spawn(Task::new(driver, delivery, acker, job).start(None));
            if tag % BURST == 0 {
                step_aside().await;
            }
        }
    };
    let open = async {
        let load = Load {
            driver,
            turn,
            markers: &markers,
            deliveries: &count,
            vacancy,
        };
        load.complete().await?;
        driver.update(None, |engine| engine.order.iter_mut().for_each(Order::open));
        let backlog = vacancy.backlog;
        info!(queue = queue.name(), backlog, "this worker has the turn");
        turn.send_replace(Turn::Ours(OurTurn {
            connection: connection.clone(),
            ended: ended.clone(),
        }));
        tokio::select! {
            biased;
            error = watch_over(driver, vacancy.leftovers) => Err(error),
            error = markers.cut_off(driver) => Err(error),
            never = aside.read() => match never {},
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
        failed = open => failed,
    };
    drop(scope);
    if driver.stop.is_cancelled() {
        // The turn lasts until every handler has ended, whichever queue its message came from.
        let all_ended = until(|| driver.engine.read(|engine| engine.progress.is_idle()));
        tokio::select! {
            biased;
            _ = connection.lost() => {}
            () = all_ended => {}
        }
        aside.close().await;
        driver
            .close_once_written(&mut sink, &channel, ordered)
            .await;
    }
    // First, so that no delivery of this turn is started once its line has been forgotten.
    drop((sink, aside));
    driver.update(None, Engine::end_turn);
    driver.ordering.iter().for_each(|it| it.chain.end());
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
