//! Looks at the work queue before a replay, to choose between full speed and a [`Handover`].

use std::time::Duration;

use lapin::BasicProperties;
use tokio::time::{Instant, sleep};

use super::POLL;
use super::arguments::{Arguments, DEAD_LETTER_EXCHANGE};
use super::handover::Handover;
use super::replay::Replayer;
use super::run::Trust;
use super::safety::{Limits, Risk, Safety};
use crate::format::topology::Topology;
use crate::model::{Error, ErrorKind, Policy};
use crate::transport::{Publish, Request, Sender};

/// A quorum queue that is too busy to count reports no consumers, so it is asked for this long.
const CONSUMER_PATIENCE: Duration = Duration::from_secs(1);
const ASSUME_SAFE: &str = "if it has no length limit, TTL or expiry, by argument or by policy, \
    give `dlx replay` --management to check that, or --assume-safe (`Run::assume_safe` in code)";

/// `None` means full speed. It fails if any copy would be at risk.
pub(super) async fn handover<'a>(
    replayer: &'a Replayer<'a>,
    trust: Trust,
    by_policy: Limits,
    patience: Duration,
) -> Result<Option<Handover<'a>>, Error> {
    let mut safety = match trust {
        Trust::Safe => return Ok(None),
        Trust::Arguments => safety(replayer).await,
        Trust::Unsafe => safety(replayer).await.distrusted(),
    };
    safety.limits = safety.limits.and(by_policy);
    if safety.risk == Risk::None {
        return Ok(None);
    }
    let refusal = match has_consumer(replayer).await {
        Ok(true) => return Ok(Some(Handover::new(replayer, safety, patience))),
        Ok(false) if safety.risk == Risk::ParksCopies => return Ok(None),
        Ok(false) => {
            let (work, reason) = (&replayer.names.work, &safety.reason);
            let cause = format!(
                "nothing was sent, because '{work}' has no consumer and is not known to keep what \
                 waits in it: {reason}"
            );
            Error::new(ErrorKind::Refused, cause).advise("start a worker and try again")
        }
        Err(error) if error.kind() == ErrorKind::Permission => error
            .context("nothing was sent, because the replay cannot see how fast it is consumed")
            .advise("give the account read or configure permission on the queue"),
        Err(error) => return Err(error),
    };
    // No remedy is of use to an account that may not publish.
    if safety.single_active_consumer.is_none()
        && !replayer.names.is_foreign()
        && let Err(denied) = try_publishing(replayer).await
        && denied.kind() == ErrorKind::Permission
    {
        return Err(denied);
    }
    Err(
        match safety.has_a_limit || safety.limits != Limits::default() {
            true => refusal,
            false => refusal.advise(&format!("or, {ASSUME_SAFE}")),
        },
    )
}

async fn safety(replayer: &Replayer<'_>) -> Safety {
    let exchange = replayer.names.dead_letters.as_str();
    match Arguments::read(&replayer.link, replayer.names).await {
        Ok(arguments) => {
            let parks = arguments.text(DEAD_LETTER_EXCHANGE) == Some(exchange)
                && check_dead_letter_exchange(replayer).await.is_ok();
            Safety::of(&arguments, parks.then_some(exchange))
        }
        Err(error) => Safety::unknown(&error),
    }
}

/// `QUEUE.dlx` is a common name, so the exchange may be someone else's.
async fn check_dead_letter_exchange(replayer: &Replayer<'_>) -> Result<(), Error> {
    let connection = replayer.link.connection().await?;
    let topology = Topology::new(&replayer.names.work, &Policy::default())?;
    for exchange in topology.dead_letters().exchanges {
        connection.find_exchange(&exchange.name).await?;
        match connection.ask(Request::DeclareExchange(&exchange)).await {
            // The queue has our arguments, and the exchange our name. That has to do.
            Err(error) if error.kind() == ErrorKind::Permission => {}
            declared => drop(declared?),
        }
    }
    Ok(())
}

async fn has_consumer(replayer: &Replayer<'_>) -> Result<bool, Error> {
    let began = Instant::now();
    loop {
        let queue = replayer.reading.find_queue(&replayer.names.work).await?;
        if queue.consumers > 0 || began.elapsed() > CONSUMER_PATIENCE {
            return Ok(queue.consumers > 0);
        }
        sleep(POLL).await;
    }
}

/// Has the broker check the permission, with an empty message that reaches no queue.
async fn try_publishing(replayer: &Replayer<'_>) -> Result<(), Error> {
    let properties = BasicProperties::default().with_expiration("0".into());
    let probe = Publish {
        exchange: &replayer.names.moves,
        routing_key: "",
        body: &[],
        properties: &properties,
        mandatory: false,
    };
    let sender = Sender::new(replayer.link.clone());
    replayer.reading.in_time(sender.send(probe)).await
}
