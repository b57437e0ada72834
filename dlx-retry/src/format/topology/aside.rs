//! The aside queue, and the holding queues that return to it.
//!
//! Retries that failed together fall due together. Returned straight to someone else's work queue,
//! they could overrun a length limit, or wait out a TTL, that we cannot see.

use super::{
    Binding, ExchangePart, Parts, Topology, at_least_once, consumer_timeout, keeping, text,
};

/// Where a holding queue sends a message once its delay is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ReturnsTo {
    WorkQueue,
    AsideQueue,
}

impl Topology {
    /// A policy's TTL or limit may apply to it and not to the work queue, or the work queue may have
    /// somewhere to dead-letter to. So what the broker takes out of it goes on to the work queue.
    pub(crate) fn aside_queue(&self) -> Parts {
        let onwards = ("x-dead-letter-exchange", text(&self.names.returns));
        let arguments = [consumer_timeout(), onwards, at_least_once()];
        self.reached_by_move(keeping(&self.names.aside, arguments))
    }

    /// The exchange that leads from holding queues to the aside queue.
    pub(crate) fn aside_exchange(&self) -> Parts {
        let exchange = self.names.returns_to(ReturnsTo::AsideQueue);
        Parts {
            exchanges: vec![ExchangePart::new(exchange, "fanout", None).internal()],
            queues: Vec::new(),
            bindings: vec![Binding::new(exchange, &self.names.aside, "")],
        }
    }
}
