//! Publishing with confirms, by many tasks at once.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::types::{ShortString, is_sendable_short_string};
use lapin::{BasicProperties, Channel};
use tokio::sync::{Mutex, Semaphore};

use super::size_limit::SizeLimit;
use super::{Connection, Link, short};
use crate::record::copy::frame_size;
use crate::{Error, ErrorKind};

/// A node that confirms nothing for this long, with no alarm, is probably cut off from the others.
const CONFIRM_DEADLINE: Duration = Duration::from_secs(30);
const PREPARE_DEADLINE: Duration = Duration::from_secs(5);
const MAX_CHANNELS: usize = 64;
const MAX_ALONE: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Publish<'a> {
    pub(crate) exchange: &'a str,
    pub(crate) routing_key: &'a str,
    pub(crate) body: &'a [u8],
    pub(crate) properties: &'a BasicProperties,
    /// Whether it is an error if the message reaches no queue.
    pub(crate) mandatory: bool,
}

/// The broker refuses a publish by closing its channel, which fails all others on it. So there is a
/// channel for each exchange and `user_id`, and a publish that fails in company is sent again alone.
pub(crate) struct Sender {
    link: Arc<Link>,
    channels: Mutex<HashMap<ExchangeAndUser, Arc<Outlet>>>,
    size_limit: SizeLimit,
    /// Bounds the channels that are open for publishes that go alone.
    alone: Semaphore,
}

type ExchangeAndUser = (String, Option<ShortString>);

struct Outlet {
    connection: Arc<Connection>,
    channel: Channel,
    sent: AtomicUsize,
    answered: AtomicUsize,
}

impl Sender {
    pub(crate) fn new(link: Arc<Link>) -> Self {
        Self {
            link,
            channels: Mutex::default(),
            size_limit: SizeLimit::default(),
            alone: Semaphore::new(MAX_ALONE),
        }
    }

    /// `Ok` means that the broker has taken the message. After an error it may have, too.
    pub(crate) async fn send(&self, publish: Publish<'_>) -> Result<(), Error> {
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
            let outlet = self.outlet(exchange, publish.properties.user_id()).await?;
            let answered_before = outlet.answered.load(Ordering::Relaxed);
            outlet.sent.fetch_add(1, Ordering::Relaxed);
            let Err(error) = outlet.send(publish).await else {
                outlet.answered.fetch_add(1, Ordering::Relaxed);
                return Ok(());
            };
            let in_company = outlet.sent.load(Ordering::Relaxed) > answered_before + 1;
            Box::pin(self.recover(publish, outlet, error, in_company)).await
        };
        sent.await.map_err(|error| {
            error.context(format!(
                "cannot publish to '{routing_key}' through exchange '{exchange}'"
            ))
        })
    }

    /// Opens the connection and channel ahead of need. A failure shows at the first `send`.
    pub(crate) async fn prepare(&self, exchange: &str) {
        let _ = tokio::time::timeout(PREPARE_DEADLINE, self.outlet(exchange, &None)).await;
    }

    /// Sends a failed publish once more if the fault may not have been its own.
    async fn recover(
        &self,
        publish: Publish<'_>,
        outlet: Arc<Outlet>,
        error: Error,
        in_company: bool,
    ) -> Result<(), Error> {
        self.size_limit.learn_from(&error);
        // A quorum queue can go on refusing one channel after it has room again.
        if error.kind() == ErrorKind::Refused {
            let mut channels = self.channels.lock().await;
            channels.retain(|_, kept| !Arc::ptr_eq(kept, &outlet));
        }
        let closed = !outlet.channel.status().connected() && outlet.connection.is_open();
        if !closed {
            outlet.answered.fetch_add(1, Ordering::Relaxed);
            return Err(error);
        }
        self.size_limit.check(publish.body)?;
        let renewed = self.link.renew_after(&error).await;
        // A missing exchange is the fault of all on the channel alike. With no reply code, the
        // channel had closed before this publish began.
        let anothers =
            error.reply_code().is_none() || (in_company && error.kind() != ErrorKind::NotFound);
        if !renewed && !anothers {
            return Err(error);
        }
        let _place = self.alone.acquire().await;
        let own = Outlet::open(self.link.connection().await?).await?;
        let sent = own.send(publish).await;
        sent.inspect_err(|error| self.size_limit.learn_from(error))
    }

    async fn outlet(
        &self,
        exchange: &str,
        user_id: &Option<ShortString>,
    ) -> Result<Arc<Outlet>, Error> {
        let connection = self.link.connection().await?;
        let key = (exchange.to_owned(), user_id.clone());
        let mut channels = self.channels.lock().await;
        let usable = |outlet: &Arc<Outlet>| {
            outlet.channel.status().connected() && Arc::ptr_eq(&outlet.connection, &connection)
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

impl Outlet {
    async fn open(connection: Arc<Connection>) -> Result<Self, Error> {
        if connection.is_blocked() {
            return Err(connection.blocked());
        }
        let channel = connection.channel().await?;
        connection
            .request(channel.confirm_select(ConfirmSelectOptions::default()))
            .await?;
        Ok(Self {
            connection,
            channel,
            sent: AtomicUsize::new(0),
            answered: AtomicUsize::new(0),
        })
    }

    async fn send(&self, publish: Publish<'_>) -> Result<(), Error> {
        let Publish {
            exchange,
            routing_key,
            body,
            properties,
            mandatory,
        } = publish;
        let Self {
            connection,
            channel,
            ..
        } = self;
        if connection.is_blocked() {
            return Err(connection.blocked());
        }
        if frame_size(properties).is_none_or(|size| size > connection.frame_max()) {
            let limit = connection.frame_max();
            return Err(Error::invalid(format!(
                "the properties are over the frame size of {limit} bytes, or hold a NUL or a short string where AMQP allows none"
            )));
        }

        let mark = connection.tap.returns_so_far();
        let options = BasicPublishOptions {
            mandatory,
            ..BasicPublishOptions::default()
        };
        let mut confirm = pin!(async {
            let published = channel.basic_publish(
                short(exchange),
                short(routing_key),
                options,
                body,
                properties.clone(),
            );
            published.await?.await
        });
        let mut was_blocked = false;
        let confirmation = loop {
            match tokio::time::timeout(CONFIRM_DEADLINE, &mut confirm).await {
                Ok(confirmation) => break confirmation.map_err(|error| Error::amqp(&error))?,
                // It is in the broker's hands, and sending it again would only double it.
                Err(_) if connection.is_open() && (connection.is_blocked() || was_blocked) => {
                    was_blocked = connection.is_blocked();
                }
                Err(_) => {
                    connection.cut();
                    return Err(Error::new(
                        ErrorKind::Unreachable,
                        format!("no confirm in {CONFIRM_DEADLINE:?}"),
                    ));
                }
            }
        };
        // The returned message that lapin attaches to a confirm may be another publish's.
        if mandatory && connection.tap.returned_since(mark, exchange, routing_key) {
            Err(Error::new(ErrorKind::NotFound, "it reached no queue"))
        } else if confirmation.is_ack() {
            Ok(())
        } else {
            Err(Error::new(
                ErrorKind::Refused,
                "the queue refused it, and may be full",
            ))
        }
    }
}
