//! Publishing with confirms, by many tasks at once.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use lapin::types::{ShortString, is_sendable_short_string};
use tokio::sync::{Mutex, Semaphore};

use super::api::{Publish, RawChannel, Request};
use super::connection::Connection;
use super::doubt::Doubt;
use super::link::Link;
use super::size_limit::SizeLimit;
use crate::format::record::copy::frame_size;
use crate::model::{Error, ErrorKind, Refusal};

/// A node that confirms nothing for this long, with no alarm, is probably cut off from the others.
const CONFIRM_DEADLINE: Duration = Duration::from_secs(30);
const PREPARE_DEADLINE: Duration = Duration::from_secs(5);
const MAX_CHANNELS: usize = 64;
const MAX_ALONE: usize = 8;

/// The broker refuses a publish by closing its channel, which fails all others on it. So there is a
/// channel for each exchange and `user_id`, and a publish that fails in company is sent again alone.
pub(crate) struct Sender {
    link: Link,
    channels: Mutex<HashMap<ExchangeAndUser, Arc<Outlet>>>,
    size_limit: SizeLimit,
    /// Bounds the channels that are open for publishes that go alone.
    alone: Semaphore,
}

type ExchangeAndUser = (String, Option<ShortString>);

/// A channel that is never replaced, so that once one publish is lost with it, all later ones are.
#[derive(Clone)]
pub(crate) struct OneChannel(Arc<Connection>, Arc<Outlet>);

/// A channel for publishing.
struct Outlet {
    /// Weak, so that an idle channel doesn't keep open a connection that has been replaced.
    connection: Weak<Connection>,
    channel: Arc<dyn RawChannel>,
    sent: AtomicUsize,
    answered: AtomicUsize,
}

impl Sender {
    pub(crate) fn new(link: Link) -> Self {
        Self {
            link,
            channels: Mutex::default(),
            size_limit: SizeLimit::default(),
            alone: Semaphore::new(MAX_ALONE),
        }
    }

    /// `Ok` means that the broker has taken the message. After an error it may have, too.
    pub(crate) async fn send(&self, publish: Publish<'_>) -> Result<(), Error> {
        self.send_noting(publish, &Doubt::default()).await
    }

    /// As `send`. At any moment, `doubt` says whether the broker may have the message.
    pub(crate) async fn send_noting(
        &self,
        publish: Publish<'_>,
        doubt: &Doubt,
    ) -> Result<(), Error> {
        let Publish {
            exchange,
            routing_key,
            ..
        } = publish;
        let sent = async {
            if !is_sendable_short_string(exchange) || !is_sendable_short_string(routing_key) {
                return Err(Error::invalid(
                    "an exchange or routing key is at most 255 bytes, with no NUL",
                ));
            }
            self.size_limit.check(publish.body)?;
            let connection = self.link.connection().await?;
            let user_id = publish.properties.user_id();
            let outlet = self.outlet(&connection, exchange, user_id).await?;
            let answered_before = outlet.answered.load(Ordering::Relaxed);
            outlet.sent.fetch_add(1, Ordering::Relaxed);
            let Err(error) = outlet.send(&connection, publish, doubt).await else {
                outlet.answered.fetch_add(1, Ordering::Relaxed);
                return Ok(());
            };
            let in_company = outlet.sent.load(Ordering::Relaxed) > answered_before + 1;
            Box::pin(self.recover(publish, &connection, outlet, error, in_company, doubt)).await
        };
        sent.await.map_err(|error| {
            error.context(format!(
                "cannot publish to '{routing_key}' through exchange '{exchange}'"
            ))
        })
    }

    pub(crate) async fn one_channel(&self) -> Result<OneChannel, Error> {
        let connection = self.link.connection().await?;
        let outlet = Outlet::open(&connection).await?;
        Ok(OneChannel(connection, outlet.into()))
    }

    /// Opens the connection and channel ahead of need. A failure shows at the first `send`.
    pub(crate) async fn prepare(&self, exchange: &str) {
        let opened = async {
            let connection = self.link.connection().await?;
            self.outlet(&connection, exchange, &None).await
        };
        let _ = tokio::time::timeout(PREPARE_DEADLINE, opened).await;
    }

    /// Sends a failed publish once more if the fault may not have been its own.
    async fn recover(
        &self,
        publish: Publish<'_>,
        connection: &Arc<Connection>,
        outlet: Arc<Outlet>,
        error: Error,
        in_company: bool,
        doubt: &Doubt,
    ) -> Result<(), Error> {
        self.size_limit.learn_from(&error);
        // A quorum queue can go on refusing one channel after it has room again.
        if error.kind() == ErrorKind::Refused {
            let mut channels = self.channels.lock().await;
            channels.retain(|_, kept| !Arc::ptr_eq(kept, &outlet));
        }
        let closed = !outlet.channel.is_open() && connection.is_open();
        // A missing exchange is the fault of all on the channel alike, unless it has just gone.
        let was_always_missing =
            error.is(Refusal::Missing) && outlet.answered.load(Ordering::Relaxed) == 0;
        let is_our_fault = !in_company && error.closed_the_channel() && !error.is_transient();
        if error.is(Refusal::Unroutable) || was_always_missing || is_our_fault {
            doubt.note_turned_away();
        }
        if !closed {
            outlet.answered.fetch_add(1, Ordering::Relaxed);
            return Err(error);
        }
        self.size_limit.check(publish.body)?;
        self.link.renew_after(&error).await;
        let current = self.link.connection().await?;
        let renewed = !Arc::ptr_eq(&current, connection);
        // A missing exchange is the fault of all on the channel alike. With no refusal, the channel
        // had closed before this publish began.
        let anothers =
            !error.closed_the_channel() || (in_company && error.kind() != ErrorKind::NotFound);
        if !renewed && !anothers {
            return Err(error);
        }
        let _place = self.alone.acquire().await;
        let alone = Outlet::open(&current).await?;
        (alone.send(&current, publish, doubt).await).inspect_err(|error| {
            self.size_limit.learn_from(error);
            if error.is(Refusal::Unroutable)
                || (error.closed_the_channel() && !error.is_transient())
            {
                doubt.note_turned_away();
            }
        })
    }

    async fn outlet(
        &self,
        connection: &Arc<Connection>,
        exchange: &str,
        user_id: &Option<ShortString>,
    ) -> Result<Arc<Outlet>, Error> {
        let key = (exchange.to_owned(), user_id.clone());
        let mut channels = self.channels.lock().await;
        let usable = |outlet: &Arc<Outlet>| {
            outlet.channel.is_open() && outlet.connection.as_ptr() == Arc::as_ptr(connection)
        };
        if let Some(outlet) = channels.get(&key).filter(|outlet| usable(outlet)) {
            return Ok(outlet.clone());
        }
        channels.retain(|_, outlet| usable(outlet));
        if channels.len() >= MAX_CHANNELS {
            channels.retain(|_, outlet| Arc::strong_count(outlet) > 1);
        }
        let outlet = Arc::new(Box::pin(Outlet::open(connection)).await?);
        channels.insert(key, outlet.clone());
        Ok(outlet)
    }
}

impl OneChannel {
    pub(crate) async fn send(&self, publish: Publish<'_>) -> Result<(), Error> {
        self.1.send(&self.0, publish, &Doubt::default()).await
    }
}

impl Outlet {
    async fn open(connection: &Arc<Connection>) -> Result<Self, Error> {
        if connection.is_blocked() {
            return Err(connection.blocked());
        }
        let channel = connection.channel().await?;
        channel.request(Request::UseConfirms).await?;
        Ok(Self {
            connection: Arc::downgrade(connection),
            channel: channel.raw,
            sent: AtomicUsize::new(0),
            answered: AtomicUsize::new(0),
        })
    }

    async fn send(
        &self,
        connection: &Connection,
        publish: Publish<'_>,
        doubt: &Doubt,
    ) -> Result<(), Error> {
        if connection.is_blocked() {
            return Err(connection.blocked());
        }
        let limit = connection.peer().frame_max;
        if frame_size(publish.properties).is_none_or(|size| size > limit) {
            return Err(Error::invalid(format!(
                "the properties are over the frame size of {limit} bytes, or hold a NUL or a short string where AMQP allows none"
            )));
        }
        doubt.note_written();
        let mut confirm = self.channel.publish(publish);
        let mut was_blocked = false;
        loop {
            match tokio::time::timeout(CONFIRM_DEADLINE, &mut confirm).await {
                Ok(confirmed) => return confirmed,
                // It is in the broker's hands, and sending it again would only double it.
                Err(_) if connection.is_open() && (connection.is_blocked() || was_blocked) => {
                    was_blocked = connection.is_blocked();
                }
                Err(_) => {
                    connection.retire();
                    let text = format!("no confirm in {CONFIRM_DEADLINE:?}");
                    return Err(Error::new(ErrorKind::Unreachable, text));
                }
            }
        }
    }
}
