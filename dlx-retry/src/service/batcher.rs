//! Gathers a route's messages into batches.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::acker::Acker;
use super::batch_calls::{Item, run_batch};
use super::call::Answer;
use super::driver::Driver;
use crate::engine::Company;
use crate::handler::Message;
use crate::support::lock;

/// The linger of a batch that should not wait, which still takes in those that start with it.
const MOMENT: Duration = Duration::from_millis(2);

/// The batch that still takes items, if there is one.
#[derive(Default)]
pub(super) struct Batcher(Mutex<Option<Arc<Gathering>>>);

#[derive(Default)]
struct Gathering {
    items: Mutex<Vec<Item>>,
    is_full: CancellationToken,
    is_urgent: CancellationToken,
}

/// In a router that has a batch route, the other routes' messages come here too, as batches of one.
pub(super) fn join_batch(
    driver: &Arc<Driver>,
    message: &Message,
    acker: &Acker,
    company: Company,
) -> oneshot::Receiver<Answer> {
    let (item, answer) = Item::new(message.clone(), acker.clone());
    let route = driver.route_of(message);
    let (mut own, mut shared) = (None, lock(&route.batcher.0));
    let (open, size) = match route.batch_size() {
        Some(size) if company != Company::None => (&mut *shared, size),
        _ => (&mut own, 1),
    };
    let gathering = open.get_or_insert_with(|| {
        let gathering = Arc::<Gathering>::default();
        driver.spawn(gather(
            driver.clone(),
            message.route_number(),
            gathering.clone(),
        ));
        gathering
    });
    if company == Company::WhoeverIsReady {
        gathering.is_urgent.cancel();
    }
    let count = {
        let mut items = lock(&gathering.items);
        items.push(item);
        items.len()
    };
    if count >= size {
        gathering.is_full.cancel();
        *open = None;
    }
    answer
}

async fn gather(driver: Arc<Driver>, route: usize, gathering: Arc<Gathering>) {
    let (route, calls) = (&driver.routes[route], driver.batch_calls.as_ref());
    tokio::select! {
        biased;
        () = gathering.is_full.cancelled() => {}
        () = driver.stop.cancelled() => {}
        () = sleep(route.policy.linger_time()) => {}
        // A suspect waits for every handler to end.
        () = driver.engine.until(|engine| engine.scheduler.is_held_back) => {}
        () = async { gathering.is_urgent.cancelled().await; sleep(MOMENT).await } => {}
    }
    // It goes on filling while all the handlers are busy.
    let _turn = calls.expect("only then is there a batch").acquire().await;
    let items = {
        let mut open = lock(&route.batcher.0);
        open.take_if(|open| Arc::ptr_eq(open, &gathering));
        std::mem::take(&mut *lock(&gathering.items))
    };
    run_batch(&driver, items).await;
}
