//! The way into another work queue's holding queues, for `send_after`.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use lapin::BasicProperties;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::courier::Letter;
use super::leases::Leases;
use crate::format::delay::Wait;
use crate::format::record::copy::{Purpose, Stamp, copy};
use crate::format::schedule::Holding;
use crate::format::topology::{Parts, ReturnsTo, Topology};
use crate::handler::{Outgoing, Sending};
use crate::model::{Error, ErrorKind, Policy, Refusal};
use crate::service::group::ConnectOptions;
use crate::service::unsaved::Declaration;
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
    time_to_save: Duration,
    known: Mutex<HashMap<String, Arc<Known>>>,
    one_at_a_time: tokio::sync::Mutex<()>,
    leases: Arc<Leases>,
    renewing: OnceLock<AbortOnDropHandle<()>>,
}

/// What has been seen and declared of one work queue.
#[derive(Clone)]
struct Known {
    topology: Arc<Topology>,
    returns_to: ReturnsTo,
    frame_max: usize,
    seen: Instant,
    /// With no declaration if we may not declare it.
    provided: BTreeMap<Holding, Option<Arc<Declaration>>>,
}

impl Known {
    fn is_believed(&self) -> bool {
        self.seen.elapsed() < BELIEVED_FOR
    }

    fn has(&self, holding: Holding) -> bool {
        let provided = self.provided.get(&holding);
        provided.is_some_and(|declaration| declaration.as_ref().is_none_or(|it| it.stands()))
    }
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
            time_to_save: options.time_to_save,
            known: Mutex::default(),
            one_at_a_time: tokio::sync::Mutex::default(),
            renewing: OnceLock::new(),
        })
    }

    /// The copy that begins this wait, addressed to a holding queue that has been declared.
    pub(super) async fn letter(
        &self,
        sending: &Sending<'_>,
        queue: &str,
        wait: Wait,
    ) -> Result<(Letter, Option<Arc<Declaration>>), Error> {
        let known = self
            .provide(queue, wait.holding, wait.holding.delay)
            .await?;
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
        let letter = Letter {
            exchange: names.moves.clone(),
            routing_key: names.holding(wait.holding, known.returns_to),
            message: Outgoing {
                body: sending.message.body.clone(),
                properties,
            },
            mandatory: true,
        };
        Ok((letter, known.provided[&wait.holding].clone()))
    }

    /// For a copy that has begun this wait: returns once each queue of its whole delay has been
    /// saved, so that the workers that pass it on needn't wait.
    pub(super) async fn await_saved(
        &self,
        first: Option<Arc<Declaration>>,
        queue: &str,
        wait: Wait,
    ) -> Result<(), Error> {
        let mut declarations = Vec::from_iter(first);
        for Wait { holding, rest } in wait.later() {
            match self.provide(queue, holding, wait.total() - rest).await {
                Ok(known) => declarations.extend(known.provided[&holding].clone()),
                // The copy is on its way, and whoever passes it on deals with this.
                Err(error) if error.is_transient() => {}
                Err(_) => self.leave_undeclared(queue, holding),
            }
        }
        for declaration in declarations {
            declaration.saved().await?;
        }
        Ok(())
    }

    /// Gives whether anything was known of it.
    pub(super) fn forget(&self, queue: &str) -> bool {
        lock(&self.known).remove(queue).is_some()
    }

    pub(in crate::service) async fn close(&self) {
        self.renewing.get().inspect(|task| task.abort());
        self.link.close().await;
    }

    /// Each refusal is an error in the broker's log, so it isn't asked for again until a publish needs it.
    fn leave_undeclared(&self, queue: &str, holding: Holding) {
        if let Some(known) = lock(&self.known).get_mut(queue) {
            Arc::make_mut(known).provided.insert(holding, None);
        }
    }

    /// Declares the holding queue unless we have, and keeps it in use for this long.
    async fn provide(
        &self,
        queue: &str,
        holding: Holding,
        needed_for: Duration,
    ) -> Result<Arc<Known>, Error> {
        let known = lock(&self.known).get(queue).cloned();
        let known = match known.filter(|known| known.is_believed() && known.has(holding)) {
            Some(known) => known,
            None => Box::pin(self.look_and_declare(queue, holding)).await?,
        };
        let name = known.topology.names.holding(holding, known.returns_to);
        self.leases.keep(queue, &name, needed_for);
        let renew = || AbortOnDropHandle::new(tokio::spawn(self.leases.clone().renew_for_ever()));
        self.renewing.get_or_init(renew);
        Ok(known)
    }

    async fn look_and_declare(&self, queue: &str, holding: Holding) -> Result<Arc<Known>, Error> {
        let _one_at_a_time = self.one_at_a_time.lock().await;
        let earlier = lock(&self.known).get(queue).cloned();
        let mut known = match earlier {
            Some(known) if known.is_believed() => known,
            earlier => Arc::new(self.look(queue, earlier).await?),
        };
        if !known.has(holding) {
            let declaration = self.declare_holding(&known, holding).await?;
            Arc::make_mut(&mut known)
                .provided
                .insert(holding, declaration);
        }
        lock(&self.known).insert(queue.into(), known.clone());
        Ok(known)
    }

    async fn declare_holding(
        &self,
        known: &Known,
        holding: Holding,
    ) -> Result<Option<Arc<Declaration>>, Error> {
        if !self.declares {
            return Ok(None);
        }
        let (topology, connection) = (&known.topology, self.link.connection().await?);
        let parts = topology.holding(holding, known.returns_to);
        let name = topology.names.holding(holding, known.returns_to);
        let declaration = match self.declare(&parts).await {
            Ok(()) => Some(Declaration::new(name, &connection, self.time_to_save)),
            // It may be there already, which the publish will show.
            Err(error) if error.kind() == ErrorKind::Permission => None,
            Err(error) => return Err(error),
        };
        let _ = self.declare(&topology.sign_of_chosen_delays()).await;
        Ok(declaration)
    }

    async fn look(&self, queue: &str, earlier: Option<Arc<Known>>) -> Result<Known, Error> {
        let topology = Arc::new(Topology::new(queue, &Policy::default())?);
        let names = &topology.names;
        // Without this, a mistyped name would make queues that nobody reads.
        if self.exists(&names.moves).await? == Some(false) {
            let text =
                "no dlx-retry worker has declared it; check the name, and start its worker first";
            return Err(Error::new(ErrorKind::NotFound, text).on_queue(queue));
        }
        let had_aside_queue = (earlier.iter()).any(|it| it.returns_to == ReturnsTo::AsideQueue);
        let aside_sign = names.returns_to(ReturnsTo::AsideQueue);
        let returns_to = match self.is_in_use(aside_sign, had_aside_queue).await? {
            true => ReturnsTo::AsideQueue,
            false => ReturnsTo::WorkQueue,
        };
        // If one of these has been deleted, a publish shows it.
        let earlier = earlier.filter(|it| it.returns_to == returns_to);
        Ok(Known {
            returns_to,
            frame_max: self.link.connection().await?.peer().frame_max,
            seen: Instant::now(),
            provided: earlier.map(|it| it.provided.clone()).unwrap_or_default(),
            topology,
        })
    }

    /// Each refusal is an error in the broker's log and in lapin's, so it asks in the way that
    /// isn't refused if things are as `expected`. Deleting "if unused" is refused if it is in use.
    async fn is_in_use(&self, name: &str, expected: bool) -> Result<bool, Error> {
        let if_unused = true;
        if !expected && self.declares {
            match self.ask(Request::DeleteExchange { name, if_unused }).await {
                Ok(()) => return Ok(false),
                Err(error) if error.is_transient() => return Err(error),
                Err(_) => {}
            }
        }
        Ok(self.exists(name).await? == Some(true))
    }

    /// `None` if the account may not look.
    async fn exists(&self, exchange: &str) -> Result<Option<bool>, Error> {
        match self.ask(Request::FindExchange(exchange)).await {
            Ok(()) => Ok(Some(true)),
            Err(error) if error.is_transient() => Err(error),
            Err(error) => Ok((error.kind() != ErrorKind::Permission).then_some(false)),
        }
    }

    async fn declare(&self, parts: &Parts) -> Result<(), Error> {
        let exchanges = parts.exchanges.iter().map(Request::DeclareExchange);
        let queues = (parts.queues.iter()).map(|it| Request::DeclareQueue(it, Lifetime::default()));
        let bindings = parts.bindings.iter().map(Request::Bind);
        for request in Vec::from_iter(exchanges.chain(queues).chain(bindings)) {
            let declared = self.ask(request).await;
            declared.map_err(|error| error.context("cannot declare the holding queue"))?;
        }
        Ok(())
    }

    async fn ask(&self, request: Request<'_>) -> Result<(), Error> {
        let connection = self.link.connection().await?;
        match connection.ask(request).await {
            Ok(_) => Ok(()),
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
