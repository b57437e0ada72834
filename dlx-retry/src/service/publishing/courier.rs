//! One call of a publisher: tries until the broker has answered, or the caller's time is up.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use dlx_retry_syntax::format_duration;
use tokio::time::{sleep, timeout};

use super::delayed::HoldingQueues;
use super::in_flight::{InFlight, Place, finishing_if_dropped};
use crate::engine::unconfirmed;
use crate::format::record::copy::frame_size;
use crate::handler::{Addressee, Outgoing, Sending};
use crate::model::{Error, ErrorKind, Refusal};
use crate::service::health::{Health, Status};
use crate::support::lock;
use crate::transport::{Doubt, Link, Publish, Sender, pause_after};

pub(super) struct Courier {
    /// It has channels of its own, so that a bad publish cannot fail a move.
    sender: Sender,
    link: Link,
    in_flight: InFlight,
    holding_queues: Arc<HoldingQueues>,
    worker: Option<Health>,
}

/// What the tries of one call have come to so far.
#[derive(Default)]
pub(super) struct Tries {
    doubt: Arc<Doubt>,
    last_fault: Mutex<Option<Error>>,
}

/// A message and where it goes, in a form that can outlive the call.
pub(super) struct Letter {
    pub(super) exchange: String,
    pub(super) routing_key: String,
    pub(super) message: Outgoing,
    pub(super) mandatory: bool,
}

impl Tries {
    pub(super) fn last_fault(&self) -> Option<Error> {
        lock(&self.last_fault).clone()
    }
}

impl Courier {
    pub(super) fn new(
        link: Link,
        holding_queues: Arc<HoldingQueues>,
        worker: Option<Health>,
    ) -> Arc<Self> {
        Arc::new(Self {
            sender: Sender::new(link.clone()),
            link,
            in_flight: InFlight::new(),
            holding_queues,
            worker,
        })
    }

    pub(super) async fn send(
        self: &Arc<Self>,
        sending: &Sending<'_>,
        tries: &Tries,
    ) -> Result<(), Error> {
        let sent = self.keep_trying(sending, tries);
        let sent = match sending.timeout {
            Some(limit) => timeout(limit, sent).await.map_err(|_| limit),
            None => Ok(sent.await),
        };
        let sent = sent.unwrap_or_else(|limit| Err(self.too_late(limit, tries)));
        sent.map_err(|error| match tries.doubt.may_have_arrived() {
            true => error.in_doubt(),
            false => error,
        })
    }

    async fn keep_trying(
        self: &Arc<Self>,
        sending: &Sending<'_>,
        tries: &Tries,
    ) -> Result<(), Error> {
        // A handler has no timeout here, and a refusal would cost its message a retry.
        let may_refuse = sending.timeout.is_some();
        let Outgoing { body, properties } = &sending.message;
        let size = body.len() + frame_size(properties).unwrap_or(0);
        let place = self.in_flight.enter(size, may_refuse).await;
        let place = place.map_err(|full| match self.link.is_blocked() {
            true => full.with_kind(ErrorKind::Blocked),
            false => full,
        });
        let (place, mut failures) = (Arc::new(place?), 0);
        loop {
            let awaits_worker = self.worker_is_starting();
            let may_mend = |error: &Error| {
                error.is_transient() || (awaits_worker && error.kind() == ErrorKind::NotFound)
            };
            match self.try_once(sending, &place, tries).await {
                Err(error) if may_mend(&error) => *lock(&tries.last_fault) = Some(error),
                answer => {
                    self.in_flight.note_answer();
                    return answer;
                }
            }
            sleep(pause_after(failures)).await;
            failures += 1;
        }
    }

    async fn try_once(
        self: &Arc<Self>,
        sending: &Sending<'_>,
        place: &Arc<Place>,
        tries: &Tries,
    ) -> Result<(), Error> {
        let (exchange, mandatory) = match sending.to {
            Addressee::Exchange { name, mandatory } => (name, mandatory),
            Addressee::Caller => ("", true),
            Addressee::Later { queue, delay } => {
                return Box::pin(self.try_delayed(sending, queue, delay, place, tries)).await;
            }
        };
        let letter = Letter {
            exchange: exchange.into(),
            routing_key: sending.routing_key.into(),
            message: sending.message.clone(),
            mandatory,
        };
        self.publish(letter, place, tries).await
    }

    async fn try_delayed(
        self: &Arc<Self>,
        sending: &Sending<'_>,
        queue: &str,
        delay: Duration,
        place: &Arc<Place>,
        tries: &Tries,
    ) -> Result<(), Error> {
        let send = async || {
            let letter = self.holding_queues.letter(sending, queue, delay).await?;
            self.publish(letter, place, tries).await
        };
        match send().await {
            // Something that we have declared or seen has been deleted since.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                if !self.holding_queues.forget(queue) {
                    return Err(error);
                }
            }
            sent => return sent,
        }
        (send().await).map_err(|error| match error.is(Refusal::Unroutable) {
            true => error.advise(
                "this publisher may not declare that holding queue; grant it configure permission, \
                 or import the definitions with `Topology::chosen_delays`",
            ),
            false => error,
        })
    }

    async fn publish(
        self: &Arc<Self>,
        letter: Letter,
        place: &Arc<Place>,
        tries: &Tries,
    ) -> Result<(), Error> {
        let (courier, place, doubt) = (self.clone(), place.clone(), tries.doubt.clone());
        let sent = async move {
            let publish = Publish {
                exchange: &letter.exchange,
                routing_key: &letter.routing_key,
                body: &letter.message.body,
                properties: &letter.message.properties,
                mandatory: letter.mandatory,
            };
            let sent = courier.sender.send_noting(publish, &doubt).await;
            drop(place);
            sent
        };
        finishing_if_dropped(sent, || tries.doubt.may_have_arrived()).await
    }

    /// Until it has started, what it declares may be missing.
    fn worker_is_starting(&self) -> bool {
        (self.worker.as_ref()).is_some_and(|worker| worker.any_is(Status::Starting))
    }

    fn too_late(&self, limit: Duration, tries: &Tries) -> Error {
        let cause = match tries.last_fault() {
            _ if self.link.is_blocked() => unconfirmed(),
            Some(fault) => fault,
            None => Error::new(ErrorKind::Unreachable, "the broker has not answered"),
        };
        cause.context(format!("gave up after {}", format_duration(limit)))
    }
}
