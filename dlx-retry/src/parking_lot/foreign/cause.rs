//! Reads where and why a message died from the headers that the broker or a framework left on it.

use std::time::SystemTime;

use lapin::BasicProperties;
use percent_encoding::percent_decode_str;

use super::copies::{self, Route};
use crate::format::headers;
use crate::format::record::copy::MAX_ERROR;
use crate::format::record::{Death, Delivery};
use crate::format::topology::Names;
use crate::model::Reason;
use crate::parking_lot::export::parse_time;
use crate::parking_lot::{Id, Parked};
use crate::support::text::cut;

/// What one source of evidence says.
#[derive(Default)]
struct Account {
    queue: Option<String>,
    reason: Option<Reason>,
    kind: Option<String>,
    error: Option<String>,
    attempts: Option<u32>,
    time: Option<SystemTime>,
    handler: Option<String>,
    host: Option<String>,
    route: Option<Route>,
}

/// Also gives the route by which it came into the queue, which a copy has to keep.
pub(in crate::parking_lot) fn read(names: &Names, delivery: Delivery) -> (Parked, Route) {
    let (route, properties) = copies::as_first_stored(names, &delivery);
    if let Some(packed) = copies::unpack(names, &delivery) {
        return (packed, route);
    }
    let deaths = Death::all(&properties);
    let said = (by_dlx_retry(&properties))
        .or_else(|| by_mass_transit(&properties, &names.parked))
        .or_else(|| by_n_service_bus(&properties))
        .or_else(|| by_spring(&properties));
    // If a framework sent it here, a wait on its way to the consumer says nothing of that.
    let death = fatal(&deaths).filter(|death| said.is_none() || is_a_failure(death));
    let (said, by_broker) = (
        said.unwrap_or_default(),
        death.map(by_broker).unwrap_or_default(),
    );
    let flaw = headers::text(&delivery.properties, headers::UNREADABLE);
    let error = (flaw.map(String::from).or(said.error).or(by_broker.error))
        .unwrap_or_else(|| "no cause is recorded".into());
    let reason = (flaw.map(|_| Reason::Unreadable).or(said.reason)).or(by_broker.reason);
    let original = said.route.or(by_broker.route).unwrap_or(route.clone());
    let noted_id = headers::text(&properties, headers::ID).and_then(|id| id.parse().ok());
    let mut message = Parked {
        id: noted_id.unwrap_or(Id::NONE),
        queue: said.queue.or(by_broker.queue).unwrap_or_default(),
        reason: reason.unwrap_or(Reason::Unknown),
        kind: said.kind,
        error: cut(error, MAX_ERROR),
        attempts: said.attempts.or(by_broker.attempts).unwrap_or(0),
        first_failure: None,
        parked_at: said.time.or(by_broker.time),
        handler: said.handler,
        route: None,
        host: said.host,
        dropped_headers: None,
        deaths,
        exchange: original.exchange,
        routing_key: original.routing_key,
        properties,
        body: delivery.body,
    };
    if noted_id.is_none() {
        message.id = message.content_id_in_any_queue();
    }
    (message, route)
}

/// The latest death, apart from waits between retries: a message that a consumer rejected belongs
/// in that consumer's queue, though it may have expired in a delay queue since.
fn fatal(deaths: &[Death]) -> Option<&Death> {
    let is_a_wait = |death: &&Death| death.reason == Reason::Expired;
    let failure = deaths.iter().find(|death| !is_a_wait(death));
    failure.filter(|it| is_a_failure(it)).or(deaths.first())
}

fn is_a_failure(death: &Death) -> bool {
    matches!(death.reason, Reason::Rejected | Reason::DeliveryLimit)
}

fn by_broker(death: &Death) -> Account {
    let error = match death.reason {
        Reason::Rejected => "rejected by a consumer",
        Reason::Expired => "expired in its queue",
        Reason::MaxLength => "pushed out of its full queue",
        Reason::DeliveryLimit => "reached its queue's delivery limit",
        _ => "dead-lettered by the broker",
    };
    let key = death.routing_keys.first().map_or("", String::as_str);
    Account {
        queue: Some(death.queue.clone()),
        reason: Some(death.reason),
        error: Some(error.into()),
        attempts: (death.reason == Reason::Rejected).then_some(death.count),
        time: death.time,
        route: Route::new(&death.exchange, key),
        ..Account::default()
    }
}

/// As after `park_to`.
fn by_dlx_retry(properties: &BasicProperties) -> Option<Account> {
    let text = |name| owned(properties, name);
    Some(Account {
        reason: Some(Reason::named(&text(headers::REASON)?)),
        queue: text(headers::QUEUE),
        kind: text(headers::KIND),
        error: text(headers::ERROR),
        attempts: count(properties, headers::ATTEMPTS),
        time: headers::time(properties, headers::LAST_FAILURE),
        handler: text(headers::HANDLER),
        host: text(headers::HOST),
        route: route(properties, headers::EXCHANGE, headers::ROUTING_KEY),
    })
}

fn by_mass_transit(properties: &BasicProperties, dead_letter_queue: &str) -> Option<Account> {
    let text = |name| owned(properties, name);
    let fault = exception(text("MT-Fault-ExceptionType"), text("MT-Fault-Message"));
    let (reason, error, suffix) = match fault {
        Some(error) => (Reason::Exhausted, error, "_error"),
        None if text("MT-Reason")? == "dead-letter" => {
            let error = "no consumer handles this type of message";
            (Reason::Unrouted, error.into(), "_skipped")
        }
        None => return None,
    };
    // Older versions don't write the address, and every version names the queue after its source.
    let by_name = || dead_letter_queue.strip_suffix(suffix).map(String::from);
    let retries = count(properties, "MT-Fault-RetryCount").unwrap_or(0);
    Some(Account {
        queue: (text("MT-Fault-InputAddress").and_then(|it| queue_at(&it))).or_else(by_name),
        reason: Some(reason),
        error: Some(error),
        attempts: (reason == Reason::Exhausted).then_some(retries.saturating_add(1)),
        time: text("MT-Fault-Timestamp").and_then(|time| parse_time(&time)),
        handler: text("MT-Fault-ConsumerType"),
        host: text("MT-Host-MachineName"),
        ..Account::default()
    })
}

/// The queue in an address such as `rabbitmq://host/vhost/orders?bind=true`.
fn queue_at(address: &str) -> Option<String> {
    let (path, options) = address.split_once('?').unwrap_or((address, ""));
    let named = options.split('&').find_map(|it| it.strip_prefix("queue="));
    let (_host, path) = path.split_once("://")?.1.split_once('/')?;
    let name = named.or(path.rsplit('/').next())?;
    let name = percent_decode_str(name).decode_utf8().ok()?;
    (!name.is_empty()).then(|| name.into())
}

fn by_n_service_bus(properties: &BasicProperties) -> Option<Account> {
    let text = |name: &str| owned(properties, &format!("NServiceBus.{name}"));
    // It writes `2026-03-01 09:30:00:123456 Z`.
    let time = |time: String| {
        let (seconds, fraction) = time.strip_suffix(" Z")?.rsplit_once(':')?;
        parse_time(&format!("{seconds}.{fraction}Z"))
    };
    Some(Account {
        queue: Some(text("FailedQ")?),
        reason: Some(Reason::Exhausted),
        error: exception(
            text("ExceptionInfo.ExceptionType"),
            text("ExceptionInfo.Message"),
        ),
        time: text("TimeOfFailure").and_then(time),
        handler: text("ProcessingEndpoint"),
        host: text("ProcessingMachine"),
        ..Account::default()
    })
}

/// From `RepublishMessageRecoverer`. It records no queue, which only the default exchange implies.
fn by_spring(properties: &BasicProperties) -> Option<Account> {
    let trace = headers::text(properties, "x-exception-stacktrace");
    let first_line = trace.and_then(|trace| Some(trace.lines().next()?.into()));
    let route = route(properties, "x-original-exchange", "x-original-routingKey");
    let direct = route.as_ref().filter(|route| route.exchange.is_empty());
    Some(Account {
        error: Some(owned(properties, "x-exception-message").or(first_line)?),
        queue: direct.map(|route| route.routing_key.clone()),
        reason: Some(Reason::Exhausted),
        route,
        ..Account::default()
    })
}

fn exception(kind: Option<String>, message: Option<String>) -> Option<String> {
    (kind.into_iter().chain(message)).reduce(|kind, message| format!("{kind}: {message}"))
}

fn route(properties: &BasicProperties, exchange: &str, key: &str) -> Option<Route> {
    let text = |name| headers::text(properties, name);
    Route::new(text(exchange)?, text(key)?)
}

fn owned(properties: &BasicProperties, name: &str) -> Option<String> {
    headers::text(properties, name).map(String::from)
}

fn count(properties: &BasicProperties, name: &str) -> Option<u32> {
    let value = headers::get(properties, name)?;
    headers::as_count(value).or_else(|| headers::as_text(value)?.parse().ok())
}
