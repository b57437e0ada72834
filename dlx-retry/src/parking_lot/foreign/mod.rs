//! Someone else's dead-letter queue, read and replayed as a parking lot is.
//!
//! Its messages belong to other tools too, so a copy keeps the headers and the routing key as they
//! are. The key matters most: a queue that dead-letters by it would drop a message that had come
//! through the default exchange, whose key is the queue's name. So copies go through exchanges of
//! our own, which route without it, and which last until the parking lot is closed.

mod cause;
pub(super) mod copies;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Mutex;

use lapin::types::{AMQPValue, FieldTable};

pub(super) use self::cause::read;
use super::ParkingLot;
use super::arguments::Arguments;
use crate::format::headers::{self, from_text};
use crate::format::topology::{Binding, ExchangePart, Names, Role};
use crate::model::{Error, ErrorKind};
use crate::support::lock;
use crate::transport::Request;

/// What the queue that is being read is like. The default is a parking lot of ours.
#[derive(Default)]
pub(super) struct Traits {
    /// A classic queue counts no deliveries, and puts a requeued message back in its place.
    pub(super) is_classic: bool,
    /// If so, it would go with its messages when our first consumer ends, so they are fetched singly.
    pub(super) may_be_auto_delete: bool,
    pub(super) may_have_a_limit: bool,
    /// The exchanges that we have declared for it.
    exchanges: Mutex<BTreeSet<String>>,
}

impl ParkingLot {
    /// Refuses a queue that cannot be read safely in this way.
    pub(super) async fn learn_traits(&self) -> Result<Traits, Error> {
        let queue = &self.names.parked;
        for work in queue.match_indices('.').map(|(end, _)| &queue[..end]) {
            if Role::of(work, queue).is_some()
                && let Ok(ours) = Names::new(work)
                && self.connection.find_exchange(&ours.moves).await.is_ok()
            {
                let remedy = format!("is a queue of dlx-retry's; name its work queue, '{work}'");
                return Err(Error::invalid(format!("'{queue}' {remedy}")));
            }
        }
        let Ok(arguments) = Arguments::of_any_queue(&self.copying, queue).await else {
            return Ok(Traits {
                may_be_auto_delete: true,
                may_have_a_limit: true,
                ..Traits::default()
            });
        };
        if arguments.is_a("stream") {
            let cause = format!("'{queue}' is a stream, from which no message can be removed");
            return Err(Error::new(ErrorKind::Refused, cause));
        }
        let is_classic = arguments.is_a("classic");
        if !is_classic && arguments.is_set("x-single-active-consumer") {
            let cause =
                "is a quorum queue with a single active consumer, which cannot be read in pages";
            return Err(Error::new(ErrorKind::Refused, format!("'{queue}' {cause}")));
        }
        Ok(Traits {
            is_classic,
            may_be_auto_delete: arguments.auto_delete,
            may_have_a_limit: arguments.has_a_limit(),
            ..Traits::default()
        })
    }

    /// For copies into the dead-letter queue itself. It routes only what is marked as a copy.
    pub(super) async fn declare_way_back(&self) -> Result<(), Error> {
        let mut is_a_copy = FieldTable::default();
        is_a_copy.insert("x-match".into(), from_text("all"));
        // With no value, any message that has the header matches.
        is_a_copy.insert(headers::COPIED_BY.into(), AMQPValue::Void);
        let binding = Binding {
            arguments: is_a_copy,
            ..Binding::new(&self.names.moves, &self.names.parked, "")
        };
        self.declare_way("headers", binding).await
    }

    /// For a replay. It leads to that one queue, whatever a message's key or `CC` header says.
    pub(super) async fn declare_way_out(&self, exchange: &str, queue: &str) -> Result<(), Error> {
        match self.connection.find_queue(queue).await {
            // Some versions want configure permission to look.
            Err(error) if error.kind() != ErrorKind::Permission => return Err(error),
            _ => {}
        }
        (self.declare_way("fanout", Binding::new(exchange, queue, ""))).await
    }

    /// One that is left behind, as by a kill, does no harm, and the next run takes it over.
    pub(super) async fn delete_exchanges(&self) {
        let names = std::mem::take(&mut *lock(&self.traits.exchanges));
        for name in names.iter().filter(|_| !self.connection.is_blocked()) {
            let if_unused = false;
            let _ = (self
                .connection
                .ask(Request::DeleteExchange { name, if_unused }))
            .await;
        }
    }

    async fn declare_way(&self, kind: &'static str, binding: Binding) -> Result<(), Error> {
        let (name, queue) = (&binding.source, &binding.destination);
        let declared = async {
            let exchange = ExchangePart::new(name, kind, None);
            (self.connection.ask(Request::DeclareExchange(&exchange))).await?;
            lock(&self.traits.exchanges).insert(name.clone());
            self.connection.ask(Request::Bind(&binding)).await
        };
        declared.await.map(drop).map_err(|error| {
            error.context(format!(
                "cannot make the exchange '{name}', through which messages reach '{queue}' with \
                 their routing keys"
            ))
        })
    }
}
