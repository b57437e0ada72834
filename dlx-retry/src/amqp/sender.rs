//! Publishing with confirms, by many tasks at once.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::types::is_sendable_short_string;
use lapin::{BasicProperties, Channel};
use tokio::sync::Mutex;

use super::{Connection, Link, short};
use crate::record::copy::frame_size;
use crate::{Error, ErrorKind};

/// A node that confirms nothing for this long, with no alarm, is probably cut off from the others.
const CONFIRM_DEADLINE: Duration = Duration::from_secs(30);
const PREPARE_DEADLINE: Duration = Duration::from_secs(5);
const MAX_CHANNELS: usize = 64;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Publish<'a> {
    pub(crate) exchange: &'a str,
    pub(crate) routing_key: &'a str,
    pub(crate) body: &'a [u8],
    pub(crate) properties: &'a BasicProperties,
    /// Whether it is an error if the message reaches no queue.
    pub(crate) mandatory: bool,
}

/// Keeps a channel for each exchange, because a missing exchange closes the whole channel.
pub(crate) struct Sender {
    link: Arc<Link>,
    channels: Mutex<HashMap<String, Arc<Outlet>>>,
}

struct Outlet {
    connection: Arc<Connection>,
    channel: Channel,
}

impl Sender {
    pub(crate) fn new(link: Arc<Link>) -> Self {
        Self {
            link,
            channels: Mutex::default(),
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
            let outlet = self.outlet(exchange).await?;
            let sent = outlet.send(publish).await;
            // A quorum queue can go on refusing one channel after it has room again.
            if sent
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::Refused)
            {
                self.channels
                    .lock()
                    .await
                    .retain(|_, kept| !Arc::ptr_eq(kept, &outlet));
            }
            sent
        };
        sent.await.map_err(|error| {
            error.context(format!(
                "cannot publish to '{routing_key}' through exchange '{exchange}'"
            ))
        })
    }

    /// Opens the connection and channel ahead of need. A failure shows at the first `send`.
    pub(crate) async fn prepare(&self, exchange: &str) {
        let _ = tokio::time::timeout(PREPARE_DEADLINE, self.outlet(exchange)).await;
    }

    async fn outlet(&self, exchange: &str) -> Result<Arc<Outlet>, Error> {
        let mut channels = self.channels.lock().await;
        let usable = |outlet: &&Arc<Outlet>| {
            outlet.channel.status().connected() && outlet.connection.is_open()
        };
        if let Some(outlet) = channels.get(exchange).filter(usable) {
            return Ok(outlet.clone());
        }
        let outlet = Arc::new(Box::pin(Outlet::open(&self.link)).await?);
        if channels.len() >= MAX_CHANNELS {
            channels.retain(|_, outlet| Arc::strong_count(outlet) > 1);
        }
        channels.insert(exchange.into(), outlet.clone());
        Ok(outlet)
    }
}

impl Outlet {
    async fn open(link: &Link) -> Result<Self, Error> {
        let connection = link.connection().await?;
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
