//! Calls the handler with a batch, and with its parts if it fails, until each item has an answer.

use std::time::Instant;

use tokio::sync::oneshot;

use super::acker::Acker;
use super::call::{Answer, Call};
use super::driver::Driver;
use crate::engine::{Fault, Split};
use crate::handler::{ItemFailure, Items, Message, attempt_span, record_failure};
use crate::model::Error;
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

struct Answers {
    answer: Answer,
    /// For each item, the answer that it has got by itself. It may be empty if none has.
    own: Vec<Option<Answer>>,
    /// Whether the handler has said which items failed.
    names_failures: bool,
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
            let answers = call(driver, &items).await;
            share_out(items, answers, &mut split);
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

async fn call(driver: &Driver, items: &[Item]) -> Answers {
    let first = &items[0];
    let route = driver.route_of(&first.message);
    let batch = (route.batch_size())
        .map(|_| Items::new(items.iter().map(|item| item.message.clone()).collect()));
    let message = &match &batch {
        Some(batch) => first.message.standing_for(batch.clone()),
        None => first.message.clone(),
    };
    let span = attempt_span(driver.queue.name(), route.name.as_deref(), &first.message);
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
    let mut answers = Answers {
        answer,
        own: Vec::new(),
        names_failures: false,
    };
    match (batch.map(|batch| batch.take_failures()), &answers.answer) {
        (None, _) | (_, Answer::Interrupted | Answer::Broke(_)) => {}
        (Some(None), Answer::Failed(_)) => {}
        (Some(None), Answer::Succeeded) => {
            answers.answer = Answer::Broke(Error::invalid(
                "a layer returned `Ok` for a batch that nothing has read; it is given an empty \
                 message for the whole batch, so skip single messages in the handler",
            ));
        }
        (Some(Some(failures)), _) => {
            let is_named = |it: &_| matches!(it, Some(ItemFailure::Named(_)));
            answers.names_failures = failures.iter().any(is_named);
            let own = |failure| match failure {
                ItemFailure::Named(_) if call.was_told_to_stop() => Answer::Interrupted,
                ItemFailure::Named(error) | ItemFailure::LeftOut(error) => call.read(error),
            };
            answers.own = failures.into_iter().map(|it| it.map(own)).collect();
        }
    }
    answers
}

/// Answers the items that the call has decided, and leaves the others to `split`. They are answered
/// in their order, so that scattered failures don't look like an outage.
fn share_out(items: Vec<Item>, answers: Answers, split: &mut Split<Item, Box<Fault>>) {
    let others = items.len() - answers.own.iter().flatten().count();
    let is_decided = match answers.answer {
        Answer::Failed(_) => others == 1 && !answers.names_failures,
        _ => true,
    };
    let (mut own, mut undecided) = (answers.own.into_iter(), Vec::new());
    for item in items {
        match own.next().flatten() {
            Some(own) => item.answer(own),
            None if is_decided => item.answer(answers.answer.clone()),
            None => undecided.push(item),
        }
    }
    match answers.answer {
        Answer::Failed(fault) if answers.names_failures => {
            split.failed_for_others(undecided, fault)
        }
        Answer::Failed(fault) => split.failed(undecided, fault),
        Answer::Succeeded if others > 0 => split.succeeded(),
        _ => {}
    }
}
