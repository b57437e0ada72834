//! The ordered queue, in which the messages of an `ordered_by` consumer wait and keep their place.

use super::{
    Binding, ExchangePart, Parts, Topology, at_least_once, consumer_timeout, keeping, text,
};

impl Topology {
    /// What a policy's TTL or limit takes out of the ordered queue is parked, so that its key can go on.
    pub(super) fn ordered_queues(&self) -> Parts {
        let parks = ("x-dead-letter-exchange", text(&self.names.dead_letters));
        let single = ("x-single-active-consumer", true.into());
        let arguments = [consumer_timeout(), parks, at_least_once(), single];
        let mut parts = self.reached_by_move(keeping(&self.names.ordered, arguments));
        parts.queues.push(keeping(&self.names.turn, None));
        parts
    }

    /// An exchange that routes nothing. While the ordered queue is bound to it, it cannot be deleted
    /// "if unused", which tells a worker without `ordered_by` that there is such a queue to empty.
    pub(crate) fn sign_of_ordered_queue(&self) -> Parts {
        let exchange = &self.names.ordered_sign;
        Parts {
            exchanges: vec![ExchangePart::new(exchange, "fanout", None).internal()],
            queues: Vec::new(),
            bindings: vec![Binding::new(exchange, &self.names.ordered, "")],
        }
    }
}
