//! The way into another work queue's holding queues, for `send_after`.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use lapin::BasicProperties;
use tokio::sync::OnceCell;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::courier::Letter;
use super::leases::Leases;
use crate::format::delay::Wait;
use crate::format::record::copy::{Purpose, Stamp, copy};
use crate::format::schedule::Holding;
use crate::format::topology::{Parts, QueuePart, ReturnsTo, Topology};
use crate::handler::{Outgoing, Sending};
use crate::model::{Counts, Error, ErrorKind, Policy, Refusal};
use crate::service::group::ConnectOptions;
use crate::service::saver::Saver;
use crate::support::lock;
use crate::transport::{Lifetime, Link, Request};

/// How long what we have seen of a work queue is believed. Its workers' settings can change.
const BELIEVED_FOR: Duration = Duration::from_secs(600);
/// Kept free in a copy's frame, for the death headers and whatever a later move adds.
const FRAME_RESERVE: usize = 1024;

pub(in crate::service) struct HoldingQueues {
    /// Only for requests. A refusal can close a whole connection, and an alarm blocks one that publishes.
    link: Link,
    declares: bool,
    known: Mutex<HashMap<String, Arc<Known>>>,
    one_at_a_time: tokio::sync::Mutex<()>,
    saver: Saver,
    leases: Arc<Leases>,
    renewing: OnceLock<AbortOnDropHandle<()>>,
}

/// What has been seen and declared of one work queue.
struct Known {
    topology: Topology,
    returns_to: ReturnsTo,
    frame_max: usize,
    seen: Instant,
    /// Each is set once its queue is ready for use.
    wanted: Mutex<BTreeMap<Holding, Arc<OnceCell<()>>>>,
}

impl HoldingQueues {
    /// It uses `lender`'s connection if the broker allows it none of its own.
    pub(in crate::service) fn new(options: &ConnectOptions, lender: Link) -> Arc<Self> {
        let name = format!("{} (delays)", options.client_name);
        let link = Link::new(options.transport.clone(), name).or_borrow_from(lender);
        Arc::new(Self {
            leases: Arc::new(Leases::new(options.clone(), link.clone())),
            link,
            declares: options.declares,
            known: Mutex::default(),
            one_at_a_time: tokio::sync::Mutex::default(),
            saver: Saver::default(),
            renewing: OnceLock::new(),
        })
    }

    /// The copy that begins this delay, addressed to a holding queue that has been declared.
    pub(super) async fn letter(
        &self,
        sending: &Sending<'_>,
        queue: &str,
        delay: Duration,
    ) -> Result<Letter, Error> {
        let wait = Wait::first_of(delay).expect("the publisher has checked the limit");
        let known = self.provide(queue, wait.holding).await?;
        let stamp = Stamp {
            queue,
            exchange: "",
            routing_key: sending.routing_key,
            failures: 0,
            interruptions: 0,
            first_failure: None,
            purpose: Purpose::Waiting(wait.rest),
        };
        let room = known.frame_max.saturating_sub(FRAME_RESERVE);
        let copy = copy(&sending.message.properties, stamp, room);
        if !copy.whole {
            return Err(Error::invalid(format!(
                "the headers are over {room} bytes, or hold a NUL or a short string where AMQP allows none"
            )));
        }
        // Handlers trust a `user_id`, so the broker has to see it and check it.
        let user_id = sending.message.properties.user_id().clone();
        let properties = (user_id.into_iter()).fold(copy.properties, BasicProperties::with_user_id);
        let names = &known.topology.names;
        let holding_queue = names.holding(wait.holding, known.returns_to);
        self.leases.keep(queue, &holding_queue, wait.holding.delay);
        let renew = || AbortOnDropHandle::new(tokio::spawn(self.leases.clone().renew_for_ever()));
        self.renewing.get_or_init(renew);
        Ok(Letter {
            exchange: names.moves.clone(),
            routing_key: holding_queue,
            message: Outgoing {
                body: sending.message.body.clone(),
                properties,
            },
            mandatory: true,
        })
    }

    /// Gives whether anything was known of it.
    pub(super) fn forget(&self, queue: &str) -> bool {
        lock(&self.known).remove(queue).is_some()
    }

    pub(in crate::service) async fn close(&self) {
        self.renewing.get().inspect(|task| task.abort());
        self.link.close().await;
    }

    async fn provide(&self, queue: &str, holding: Holding) -> Result<Arc<Known>, Error> {
        let known = self.know(queue).await?;
        let provided = lock(&known.wanted).entry(holding).or_default().clone();
        let declare = || Box::pin(self.declare_holding(&known, holding));
        provided.get_or_try_init(declare).await?;
        Ok(known)
    }

    async fn know(&self, queue: &str) -> Result<Arc<Known>, Error> {
        let latest = || lock(&self.known).get(queue).cloned();
        let believed = || latest().filter(|known| known.seen.elapsed() < BELIEVED_FOR);
        if let Some(known) = believed() {
            return Ok(known);
        }
        let _one_at_a_time = self.one_at_a_time.lock().await;
        if let Some(known) = believed() {
            return Ok(known);
        }
        let known = Arc::new(self.look(queue, latest()).await?);
        lock(&self.known).insert(queue.into(), known.clone());
        Ok(known)
    }

    /// The queue is bound only once it is saved, so one that holds a message has been.
    async fn declare_holding(&self, known: &Known, holding: Holding) -> Result<(), Error> {
        if !self.declares {
            return Ok(());
        }
        let topology = &known.topology;
        let (queue, binding) = topology.holding(holding, known.returns_to).bindings_apart();
        let declared = async {
            if self.declare(&queue).await?.ready == 0 {
                let spare = topology.names.spare_queue(fastrand::u8(..));
                self.saver.save(self.make_and_delete(spare)).await;
            }
            self.declare(&binding).await
        };
        match declared.await {
            // It may be there already, which the publish will show.
            Err(error) if error.kind() == ErrorKind::Permission => {}
            declared => drop(declared?),
        }
        let _ = self.declare(&topology.sign_of_chosen_delays()).await;
        Ok(())
    }

    async fn make_and_delete(&self, queue: QueuePart) -> Result<(), Error> {
        (self.ask(Request::DeclareQueue(&queue, Lifetime::default()))).await?;
        self.ask(Request::DeleteQueue(&queue.name)).await.map(drop)
    }

    async fn look(&self, queue: &str, earlier: Option<Arc<Known>>) -> Result<Known, Error> {
        let topology = Topology::new(queue, &Policy::default())?;
        let names = &topology.names;
        // Without this, a mistyped name would make queues that nobody reads.
        if self.exists(&names.moves).await? == Some(false) {
            let text =
                "no dlx-retry worker has declared it; check the name, and start its worker first";
            return Err(Error::new(ErrorKind::NotFound, text).on_queue(queue));
        }
        let had_aside_queue = earlier.is_some_and(|it| it.returns_to == ReturnsTo::AsideQueue);
        let aside_sign = names.returns_to(ReturnsTo::AsideQueue);
        Ok(Known {
            returns_to: match self.is_in_use(aside_sign, had_aside_queue).await? {
                true => ReturnsTo::AsideQueue,
                false => ReturnsTo::WorkQueue,
            },
            frame_max: self.link.connection().await?.peer().frame_max,
            seen: Instant::now(),
            wanted: Mutex::default(),
            topology,
        })
    }

    /// Each refusal is an error in the broker's log and in lapin's, so it asks in the way that
    /// isn't refused if things are as `expected`. Deleting "if unused" is refused if it is in use.
    async fn is_in_use(&self, name: &str, expected: bool) -> Result<bool, Error> {
        let if_unused = true;
        if !expected && self.declares {
            match self.ask(Request::DeleteExchange { name, if_unused }).await {
                Ok(_) => return Ok(false),
                Err(error) if error.is_transient() => return Err(error),
                Err(_) => {}
            }
        }
        Ok(self.exists(name).await? == Some(true))
    }

    /// `None` if the account may not look.
    async fn exists(&self, exchange: &str) -> Result<Option<bool>, Error> {
        match self.ask(Request::FindExchange(exchange)).await {
            Ok(_) => Ok(Some(true)),
            Err(error) if error.is_transient() => Err(error),
            Err(error) => Ok((error.kind() != ErrorKind::Permission).then_some(false)),
        }
    }

    /// Gives the answer to its last request.
    async fn declare(&self, parts: &Parts) -> Result<Counts, Error> {
        let _one_at_a_time = self.one_at_a_time.lock().await;
        let exchanges = parts.exchanges.iter().map(Request::DeclareExchange);
        let queues = (parts.queues.iter()).map(|it| Request::DeclareQueue(it, Lifetime::default()));
        let bindings = parts.bindings.iter().map(Request::Bind);
        let mut counts = Counts::default();
        for request in Vec::from_iter(exchanges.chain(queues).chain(bindings)) {
            let declared = self.ask(request).await;
            counts = declared.map_err(|error| error.context("cannot declare the holding queue"))?;
        }
        Ok(counts)
    }

    async fn ask(&self, request: Request<'_>) -> Result<Counts, Error> {
        let connection = self.link.connection().await?;
        match connection.ask(request).await {
            Ok(counts) => Ok(counts),
            // For a name that isn't ASCII, the broker refuses by closing the connection.
            Err(error) if error.is(Refusal::Unworded) => {
                connection.cut();
                Err(error.with_kind(ErrorKind::Refused))
            }
            Err(error) => {
                self.link.renew_after(&error).await;
                Err(error)
            }
        }
    }
}
