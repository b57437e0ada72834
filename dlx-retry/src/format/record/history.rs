//! From a delivery's headers to what has happened to the message so far.

use std::time::{Duration, SystemTime};

use lapin::BasicProperties;
use lapin::types::AMQPValue;

use super::Death;
use crate::format::headers::{self, as_count, as_text};
use crate::format::topology::{Names, Role};
use crate::model::Reason;

/// A delivery without its body.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Envelope<'a> {
    pub(crate) exchange: &'a str,
    pub(crate) redelivered: bool,
    pub(crate) properties: &'a BasicProperties,
}

/// The way by which a message came, which decides how far its headers are believed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Arrival {
    /// From a publisher. Every header is the publisher's.
    #[default]
    Fresh,
    /// From outside, with our headers or the broker's from an earlier stay: say, moved back by hand.
    Resubmitted,
    /// Through our own exchanges.
    Returned,
    /// Nacked, and straight back without its delay, because the ladder had a gap.
    Bounced,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct History {
    pub(crate) arrival: Arrival,
    /// Attempts that have failed.
    pub(crate) failures: u32,
    /// Those of them that were nacks since the last move.
    pub(crate) trips: u32,
    pub(crate) first_failure: Option<SystemTime>,
    pub(crate) redelivered: bool,
    /// The broker's count, which means something only on a redelivery.
    pub(crate) delivery_count: u32,
    /// The same with requeues and consumer timeouts, which RabbitMQ 4.3 counts apart.
    pub(crate) acquired_count: u32,
    /// Interruptions that the last move wrote down.
    pub(crate) noted_interruptions: u32,
    /// Whether it is a suspect, which a worker that may be standing by has passed on.
    pub(crate) is_passed_on: bool,
    /// Whether it has headers that would be misread after a nack. A move rewrites them.
    pub(crate) needs_rewrite: bool,
    /// Whether part of it had to be replaced before lapin could parse it.
    pub(crate) unreadable: bool,
    /// Set if the parking lot had no room for it, and it has waited in a holding queue instead.
    pub(crate) to_be_parked: Option<Reason>,
    /// What is left of its delay, if it has come out of a holding queue that was only a part.
    pub(crate) remaining: Option<Duration>,
    /// Why the broker dead-lettered it from the work queue, if it is read as a parked message.
    pub(crate) dead_lettered_for: Option<Reason>,
    /// Whether federation brought it from another site's retry exchanges.
    pub(crate) federated: bool,
    /// Whether its one nack left the work queue with another routing key than it had.
    pub(crate) key_replaced: bool,
    /// The first step's delay, if nacks have taken it there more than once, and lastly.
    pub(crate) first_step_repeated: Option<Duration>,
    /// Whether the death headers are from this queue's ladder, not from before it.
    pub(crate) died_here: bool,
    /// The publisher's exchange and routing key, where they aren't the delivery's.
    pub(crate) route: Option<(String, String)>,
    /// The `expiration` that a nack removed.
    pub(crate) expiration: Option<String>,
}

impl History {
    pub(crate) fn read(names: &Names, envelope: Envelope<'_>) -> Self {
        let Envelope {
            exchange,
            redelivered,
            properties,
            ..
        } = envelope;
        let mut history = if names.brings_back(exchange) {
            Self::returned(names, Arrival::Returned, envelope)
        } else if exchange == names.dead_letters {
            Self::returned(names, Arrival::Bounced, envelope)
        } else {
            Self::from_outside(names, envelope)
        };
        history.redelivered = redelivered;
        history.unreadable = headers::get(properties, headers::UNREADABLE).is_some();
        if redelivered {
            history.delivery_count = count(properties, headers::DELIVERY_COUNT).unwrap_or(0);
            history.acquired_count = count(properties, headers::ACQUIRED_COUNT).unwrap_or(0);
        }
        if history.arrival != Arrival::Fresh {
            history.federated = is_federated(names, properties);
        }
        if exchange == names.dead_letters
            || (names.brings_back(exchange) && exchange != names.moves)
        {
            history.to_be_parked = headers::text(properties, headers::REASON).map(Reason::named);
            let remaining = count(properties, headers::REMAINING).filter(|millis| *millis > 0);
            history.remaining = remaining.map(|millis| Duration::from_millis(millis.into()));
        }
        history
    }

    /// Reads a message in the parking lot. If the broker put it there, gives that death too.
    pub(crate) fn of_parked(names: &Names, envelope: Envelope<'_>) -> (Self, Option<Death>) {
        let by_broker = envelope.exchange == names.dead_letters;
        let find = |queue| Death::find(envelope.properties, queue, None).filter(|_| by_broker);
        let Some(death) = find(&names.work).or_else(|| find(&names.ordered)) else {
            return (Self::read(names, envelope), None);
        };
        // As it stood in the work queue, so that forged headers are believed no more than there.
        let routing_key = death.routing_keys.first().map_or("", String::as_str);
        let mut history =
            if names.brings_back(&death.exchange) || death.exchange == names.dead_letters {
                Self::returned(names, Arrival::Returned, envelope)
            } else {
                let route = Some((death.exchange.clone(), routing_key.into()));
                Self {
                    route,
                    died_here: true,
                    ..Self::default()
                }
            };
        history.expiration = history.expiration.or(death.original_expiration.clone());
        history.dead_lettered_for = Some(death.reason);
        (history, Some(death))
    }

    /// How often the message was delivered and neither acked nor nacked, at the least.
    ///
    /// On 4.x the delivery count includes trips round the ladder, until an interruption makes 4.2
    /// count that visit's interruptions alone, as 3.x always does. The smaller reading is right or
    /// low, and keeps growing with further interruptions.
    pub(crate) fn counted_interruptions(&self) -> u32 {
        self.delivery_count
            .checked_sub(self.trips)
            .unwrap_or(self.delivery_count)
    }

    /// RabbitMQ 4.3 leaves a consumer timeout out of the delivery count, as it does a requeue.
    pub(crate) fn may_have_timed_out(&self) -> bool {
        self.acquired_count > self.delivery_count
    }

    fn returned(names: &Names, arrival: Arrival, envelope: Envelope<'_>) -> Self {
        let properties = envelope.properties;
        let nacks = Death::find(properties, &names.work, Some(Reason::Rejected));
        let trips = nacks.as_ref().map_or(0, |death| death.count);
        let moved = count(properties, headers::ATTEMPTS);
        let holding = (trips > 0 && arrival == Arrival::Returned)
            .then(|| Death::latest(properties))
            .flatten()
            .and_then(|death| Some((Role::of(&names.work, &death.queue)?, death)));
        let (key_replaced, first_step_repeated) = match (holding, &nacks) {
            (Some((Role::Step(step, delay), waited)), Some(nacked)) => (
                trips == 1 && waited.routing_keys.first() != nacked.routing_keys.first(),
                (step == 1 && trips > 1 && waited.count > 1).then_some(delay),
            ),
            _ => (false, None),
        };
        // A count that cannot be read would never grow.
        let unreadable = (moved.is_none() && headers::get(properties, headers::ATTEMPTS).is_some())
            || (moved.unwrap_or(0) == 0
                && trips == 0
                && headers::get(properties, headers::DEATH).is_some());
        Self {
            arrival,
            failures: moved.unwrap_or(0).saturating_add(trips),
            trips,
            first_failure: headers::time(properties, headers::FIRST_FAILURE)
                .or(nacks.as_ref().and_then(|death| death.time)),
            noted_interruptions: count(properties, headers::INTERRUPTIONS).unwrap_or(0),
            is_passed_on: envelope.exchange == names.moves
                && headers::get(properties, headers::SUSPECT).is_some(),
            needs_rewrite: unreadable,
            key_replaced,
            first_step_repeated,
            died_here: true,
            route: noted_route(properties).or_else(|| nacks.as_ref().map(route_of)),
            expiration: nacks.and_then(|death| death.original_expiration),
            ..Self::default()
        }
    }

    fn from_outside(names: &Names, envelope: Envelope<'_>) -> Self {
        let properties = envelope.properties;
        let needs_rewrite = headers::all(properties).any(|(name, value)| match name.as_str() {
            "CC" | "BCC" => names_a_step(value),
            name => headers::is_reserved(name),
        });
        if !needs_rewrite {
            return Self::default();
        }
        let death = Death::find(properties, &names.work, Some(Reason::Rejected))
            .or_else(|| Death::find(properties, &names.work, None));
        let noted = headers::text(properties, headers::QUEUE) == Some(&names.work);
        if !noted && death.is_none() {
            return Self {
                needs_rewrite,
                ..Self::default()
            };
        }
        // The management UI and the shovel move through the default exchange, which says nothing
        // of the original route. Any other exchange is the route that this publisher chose.
        let route = noted_route(properties).or_else(|| death.as_ref().map(route_of));
        Self {
            arrival: Arrival::Resubmitted,
            needs_rewrite,
            died_here: true,
            route: route.filter(|_| envelope.exchange.is_empty()),
            ..Self::default()
        }
    }
}

fn count(properties: &BasicProperties, name: &str) -> Option<u32> {
    as_count(headers::get(properties, name)?)
}

/// A message that is federated through the user's own exchanges has this header too, and is real.
fn is_federated(names: &Names, properties: &BasicProperties) -> bool {
    let hops = headers::get(properties, headers::RECEIVED_FROM).and_then(AMQPValue::as_array);
    let mut exchanges = hops
        .into_iter()
        .flatten()
        .filter_map(|hop| as_text(headers::field(hop.as_field_table()?, "exchange")?));
    exchanges.any(|exchange| {
        let fingerprint = exchange.rsplit('.').next().unwrap_or_default();
        names.brings_back(exchange)
            || exchange == names.dead_letters
            || (fingerprint.len() == 8
                && (exchange == names.steps(fingerprint) || exchange == names.first(fingerprint)))
    })
}

fn noted_route(properties: &BasicProperties) -> Option<(String, String)> {
    let text = |name| headers::text(properties, name).map(String::from);
    text(headers::EXCHANGE).zip(text(headers::ROUTING_KEY))
}

fn route_of(death: &Death) -> (String, String) {
    (
        death.exchange.clone(),
        death.routing_keys.first().cloned().unwrap_or_default(),
    )
}

/// A nack routes by the `CC` keys too, so one of ours among them would fork the message.
fn names_a_step(keys: &AMQPValue) -> bool {
    let keys = keys.as_array().into_iter().flatten();
    keys.filter_map(as_text)
        .any(|key| key.starts_with("dlx-retry."))
}
