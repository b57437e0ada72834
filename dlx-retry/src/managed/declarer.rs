//! Declares, checks and binds one piece at a time.

use std::sync::Arc;

use lapin::options::{ExchangeDeclareOptions, ExchangeDeleteOptions, QueueDeclareOptions};
use lapin::types::FieldTable;
use lapin::{Channel, ExchangeKind};

use crate::amqp::{Connection, Link, short};
use crate::topology::{Binding, ExchangePart, QueuePart};
use crate::{Error, ErrorKind};

/// Every refusal closes the channel, so this opens another as needed.
pub(crate) struct Declarer {
    pub(crate) connection: Arc<Connection>,
    channel: Option<Channel>,
    /// Set if a refusal may close the whole connection.
    expendable: Option<Arc<Link>>,
}

/// Stands in for the text of a refusal that the broker failed to send.
pub(super) const UNWORDED: &str =
    "the broker refused, and cannot say why for a name that isn't ASCII";

impl Declarer {
    pub(crate) fn new(connection: Arc<Connection>) -> Self {
        Self {
            connection,
            channel: None,
            expendable: None,
        }
    }

    /// For names that aren't ASCII. The broker cuts a refusal's text at 255 characters where AMQP
    /// allows 255 bytes, and then closes the connection with a bare `INTERNAL_ERROR`.
    pub(super) async fn expendable(link: &Arc<Link>) -> Result<Self, Error> {
        Ok(Self {
            expendable: Some(link.clone()),
            ..Self::new(link.connection().await?)
        })
    }

    pub(crate) async fn channel(&mut self) -> Result<Channel, Error> {
        match self
            .channel
            .as_ref()
            .filter(|channel| channel.status().connected())
        {
            Some(channel) => Ok(channel.clone()),
            None => Ok(self
                .channel
                .insert(self.connection.channel().await?)
                .clone()),
        }
    }

    /// The queue's counts, without creating it.
    pub(crate) async fn find_queue(&mut self, name: &str) -> Result<lapin::Queue, Error> {
        let options = QueueDeclareOptions {
            passive: true,
            ..Default::default()
        };
        let found = self.call(|channel| async move {
            channel
                .queue_declare(short(name), options, FieldTable::default())
                .await
        });
        found.await.map_err(|error| {
            missing_if_unworded(error).context(format!("cannot find queue '{name}'"))
        })
    }

    pub(crate) async fn find_exchange(&mut self, name: &str) -> Result<(), Error> {
        let options = ExchangeDeclareOptions {
            passive: true,
            ..Default::default()
        };
        let found = self.call(|channel| async move {
            channel
                .exchange_declare(
                    short(name),
                    ExchangeKind::Direct,
                    options,
                    FieldTable::default(),
                )
                .await
        });
        found.await.map_err(|error| {
            missing_if_unworded(error).context(format!("cannot find exchange '{name}'"))
        })
    }

    pub(super) async fn queue(&mut self, queue: &QueuePart, durable: bool) -> Result<(), Error> {
        let options = QueueDeclareOptions {
            durable,
            ..Default::default()
        };
        let declared = self.call(|channel| async move {
            channel
                .queue_declare(short(&queue.name), options, queue.arguments.clone())
                .await
                .map(drop)
        });
        let mut declared = declared.await;
        if is_unexplained(&declared) && self.find_queue(&queue.name).await.is_ok() {
            declared = declared.map_err(|error| error.with_kind(ErrorKind::Conflict));
        }
        declared.map_err(|error| error.context(format!("cannot declare queue '{}'", queue.name)))
    }

    pub(super) async fn exchange(&mut self, exchange: &ExchangePart) -> Result<(), Error> {
        let options = ExchangeDeclareOptions {
            durable: true,
            internal: exchange.internal,
            ..Default::default()
        };
        let kind = ExchangeKind::Custom(exchange.kind.into());
        let declared = self.call(|channel| async move {
            channel
                .exchange_declare(short(&exchange.name), kind, options, exchange.arguments())
                .await
        });
        let mut declared = declared.await;
        if is_unexplained(&declared) && self.find_exchange(&exchange.name).await.is_ok() {
            declared = declared.map_err(|error| error.with_kind(ErrorKind::Conflict));
        }
        declared
            .map_err(|error| error.context(format!("cannot declare exchange '{}'", exchange.name)))
    }

    /// It fails if anything is bound to the exchange.
    pub(super) async fn delete_unused_exchange(&mut self, name: &str) -> Result<(), Error> {
        let options = ExchangeDeleteOptions {
            if_unused: true,
            ..Default::default()
        };
        self.call(|channel| async move { channel.exchange_delete(short(name), options).await })
            .await
    }

    /// It leaves one that has a message or a consumer. A quorum queue cannot check that itself.
    pub(super) async fn delete_idle_queue(&mut self, name: &str) -> Result<(), Error> {
        let found = self.find_queue(name).await?;
        if found.message_count() > 0 || found.consumer_count() > 0 {
            return Ok(());
        }
        self.call(
            |channel| async move { channel.queue_delete(short(name), Default::default()).await },
        )
        .await
        .map(drop)
    }

    pub(super) async fn delete_exchange(&mut self, name: &str) -> Result<(), Error> {
        let deleted = self.call(|channel| async move {
            channel
                .exchange_delete(short(name), Default::default())
                .await
        });
        deleted
            .await
            .map_err(|error| error.context(format!("cannot replace exchange '{name}'")))
    }

    pub(super) async fn bind(&mut self, binding: &Binding) -> Result<(), Error> {
        let Binding {
            source,
            destination,
            key,
            arguments,
            to_exchange,
        } = binding;
        let (to, from, key, arguments) = (
            short(destination),
            short(source),
            short(key),
            arguments.clone(),
        );
        let bound = self.call(|channel| async move {
            if *to_exchange {
                channel
                    .exchange_bind(to, from, key, Default::default(), arguments)
                    .await
            } else {
                channel
                    .queue_bind(to, from, key, Default::default(), arguments)
                    .await
            }
        });
        bound
            .await
            .map_err(|error| error.context(format!("cannot bind '{destination}' to '{source}'")))
    }

    pub(super) async fn unbind(&mut self, binding: &Binding) -> Result<(), Error> {
        let Binding {
            source,
            destination,
            key,
            arguments,
            to_exchange,
        } = binding;
        let (to, from, key, arguments) = (
            short(destination),
            short(source),
            short(key),
            arguments.clone(),
        );
        let unbound = self.call(|channel| async move {
            if *to_exchange {
                channel
                    .exchange_unbind(to, from, key, Default::default(), arguments)
                    .await
            } else {
                channel.queue_unbind(to, from, key, arguments).await
            }
        });
        match unbound.await.map_err(missing_if_unworded) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other.map_err(|error| {
                error.context(format!("cannot unbind '{destination}' from '{source}'"))
            }),
        }
    }

    async fn call<T, F: Future<Output = lapin::Result<T>>>(
        &mut self,
        request: impl FnOnce(Channel) -> F,
    ) -> Result<T, Error> {
        let channel = self.channel().await?;
        match (
            self.connection.request(request(channel)).await,
            &self.expendable,
        ) {
            (Err(error), Some(link)) if error.message() == "INTERNAL_ERROR" => {
                self.connection.cut();
                *self = Self::expendable(link).await?;
                Err(Error::new(ErrorKind::Conflict, UNWORDED))
            }
            (reply, _) => reply,
        }
    }
}

/// A 406 to a declare means that the name is taken by something else, or that nothing can be
/// made as asked. Unless RabbitMQ's wording says which, a look at the name does.
fn is_unexplained(declared: &Result<(), Error>) -> bool {
    declared.as_ref().is_err_and(|error| {
        let explained = ["- invalid ", "limit in ", "limit of "];
        error.kind() == ErrorKind::Refused
            && error.reply_code() == Some(406)
            && !explained
                .iter()
                .any(|words| error.message().contains(words))
    })
}

/// Looking and unbinding are refused only for what isn't there.
fn missing_if_unworded(error: Error) -> Error {
    match error.message() {
        UNWORDED => Error::new(ErrorKind::NotFound, "it doesn't exist"),
        _ => error,
    }
}
