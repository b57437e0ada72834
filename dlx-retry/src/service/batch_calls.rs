//! Calls the handler with a batch, and with its parts if it fails, until each item has an answer.

use std::time::Instant;

use tokio::sync::oneshot;

use super::acker::Acker;
use super::call::{Answer, Call};
use super::driver::Driver;
use crate::engine::{Fault, Split};
use crate::handler::{ItemFailure, Items, Message, attempt_span, record_failure};
use crate::support::now;

/// Dropping it unanswered says that it was interrupted.
pub(super) struct Item {
    message: Message,
    acker: Acker,
    joined: Instant,
    answer: oneshot::Sender<Answer>,
}

impl Item {
    pub(super) fn new(message: Message, acker: Acker) -> (Self, oneshot::Receiver<Answer>) {
        let (answer, receiver) = oneshot::channel();
        let item = Self {
            message,
            acker,
            joined: now(),
            answer,
        };
        (item, receiver)
    }

    fn answer(self, answer: Answer) {
        let _ = self.answer.send(answer);
    }
}

pub(super) async fn run_batch(driver: &Driver, items: Vec<Item>) {
    let Some(joined) = items.first().map(|item| item.joined) else {
        return;
    };
    let mut split = Split::<Item, Box<Fault>>::new(items);
    while let Some(mut items) = split.next() {
        items.retain(|item| !item.acker.is_lost());
        let began = now();
        if !items.is_empty() {
            let called = call(driver, &items).await;
            share_out(driver, items, called, &mut split);
        }
        // If the broker took the items back, they would start anew with no retry used, for ever.
        let after_another = (now() - joined) + (now() - began);
        if !driver.engine.read(|it| it.timeout.may_hold(after_another)) {
            break;
        }
    }
    for (item, shared) in split.into_rest() {
        item.answer(shared.map_or(Answer::Interrupted, |mut fault| {
            fault.is_shared = true;
            Answer::Failed(fault)
        }));
    }
}

/// Gives the call's answer, and the items' own failures if the handler got to see them.
async fn call(driver: &Driver, items: &[Item]) -> (Answer, Option<Vec<Option<ItemFailure>>>) {
    let first = &items[0];
    let route = driver.route_of(&first.message);
    let batch = (route.batch_size())
        .map(|_| Items::new(items.iter().map(|item| item.message.clone()).collect()));
    let message = &match &batch {
        Some(batch) => first.message.standing_for(batch.clone()),
        None => first.message.clone(),
    };
    let span = attempt_span(driver.queue.name(), route.name.as_deref(), message);
    if batch.is_some() {
        span.record("messaging.batch.message_count", items.len() as i64);
    }
    let call = Call { driver, message };
    // A shutdown flushes a batch, but doesn't start what waited only for a free handler.
    let is_flushed = batch.is_some() || !driver.stop.is_cancelled();
    let is_wanted = || {
        let is_held = items.iter().any(|item| !item.acker.is_lost());
        is_flushed && is_held && !driver.broken.initialized()
    };
    let started = driver
        .give_up
        .run_until_cancelled(call.start(&span, is_wanted));
    let answer = match started.await {
        Some(Ok(Some(handler))) => call.finish(handler, &span, first.acker.lost()).await,
        Some(Err(error)) => Answer::Broke(error),
        Some(Ok(None)) | None => Answer::Interrupted,
    };
    if let Answer::Failed(fault) = &answer {
        record_failure(&span, fault.decision.kind);
    }
    (answer, batch.and_then(|batch| batch.take_failures()))
}

/// Answers the items that the call has decided, and leaves the others to `split`.
fn share_out(
    driver: &Driver,
    mut items: Vec<Item>,
    (answer, failures): (Answer, Option<Vec<Option<ItemFailure>>>),
    split: &mut Split<Item, Box<Fault>>,
) {
    let mut one_was_named = false;
    match (failures, &answer) {
        (_, Answer::Interrupted | Answer::Broke(_)) | (None, Answer::Failed(_)) => {}
        // A layer has answered without the handler, and it saw only the first message.
        (None, Answer::Succeeded) => split.call_again(items.split_off(1)),
        (Some(failures), _) => {
            for (item, failure) in std::mem::take(&mut items).into_iter().zip(failures) {
                one_was_named |= matches!(failure, Some(ItemFailure::Named(_)));
                let Some(ItemFailure::LeftOut(error) | ItemFailure::Named(error)) = failure else {
                    items.push(item);
                    continue;
                };
                let message = &item.message;
                let own = Call { driver, message }.read(error);
                item.answer(own);
            }
        }
    }
    match answer {
        Answer::Failed(fault) if one_was_named => return split.failed_for_others(items, fault),
        Answer::Failed(fault) if items.len() > 1 => return split.failed(items, fault),
        Answer::Failed(ref fault) => split.failed(Vec::new(), fault.clone()),
        Answer::Succeeded if !items.is_empty() => split.succeeded(),
        _ => {}
    }
    for item in items {
        item.answer(answer.clone());
    }
}
