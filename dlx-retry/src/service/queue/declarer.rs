//! Declares, checks and binds one piece at a time.

use std::sync::Arc;

use crate::format::topology::{Binding, ExchangePart, QueuePart};
use crate::model::{Counts, Error, ErrorKind, Refusal};
use crate::service::group::Group;
use crate::transport::{Connection, Lifetime, Request};

pub(super) struct Declarer<'a> {
    pub(super) connection: Arc<Connection>,
    /// Set for names that aren't ASCII, whose refusal may close the whole connection. Their
    /// requests go on the group's expendable one.
    pub(super) expendable: Option<&'a Group>,
}

impl Declarer<'_> {
    pub(super) async fn find_queue(&self, name: &str) -> Result<Counts, Error> {
        let found = self
            .ask(Request::FindQueue(name))
            .await
            .map_err(missing_if_unworded);
        found.map_err(|error| error.context(format!("cannot find queue '{name}'")))
    }

    pub(super) async fn find_exchange(&self, name: &str) -> Result<(), Error> {
        let found = self
            .tell(Request::FindExchange(name))
            .await
            .map_err(missing_if_unworded);
        found.map_err(|error| error.context(format!("cannot find exchange '{name}'")))
    }

    pub(super) async fn queue(&self, queue: &QueuePart, durable: bool) -> Result<(), Error> {
        let lifetime = Lifetime {
            transient: !durable,
            ..Lifetime::default()
        };
        let mut declared = self.tell(Request::DeclareQueue(queue, lifetime)).await;
        if is_unexplained(&declared) && self.find_queue(&queue.name).await.is_ok() {
            declared = declared.map_err(|error| error.with_kind(ErrorKind::Conflict));
        }
        declared.map_err(|error| error.context(format!("cannot declare queue '{}'", queue.name)))
    }

    pub(super) async fn exchange(&self, exchange: &ExchangePart) -> Result<(), Error> {
        let name = &exchange.name;
        let mut declared = self.tell(Request::DeclareExchange(exchange)).await;
        if is_unexplained(&declared) && self.find_exchange(name).await.is_ok() {
            declared = declared.map_err(|error| error.with_kind(ErrorKind::Conflict));
        }
        declared.map_err(|error| error.context(format!("cannot declare exchange '{name}'")))
    }

    /// It fails if anything is bound to the exchange.
    pub(super) async fn delete_unused_exchange(&self, name: &str) -> Result<(), Error> {
        let if_unused = true;
        self.tell(Request::DeleteExchange { name, if_unused }).await
    }

    /// It leaves one that has a message or a consumer. A quorum queue cannot check that itself.
    pub(super) async fn delete_idle_queue(&self, name: &str) -> Result<(), Error> {
        match self.find_queue(name).await? == Counts::default() {
            true => self.tell(Request::DeleteQueue(name)).await,
            false => Ok(()),
        }
    }

    pub(super) async fn make_and_delete(&self, queue: QueuePart) -> Result<(), Error> {
        (self.tell(Request::DeclareQueue(&queue, Lifetime::default()))).await?;
        self.tell(Request::DeleteQueue(&queue.name)).await
    }

    pub(super) async fn delete_exchange(&self, name: &str) -> Result<(), Error> {
        let if_unused = false;
        let deleted = self.tell(Request::DeleteExchange { name, if_unused }).await;
        deleted.map_err(|error| error.context(format!("cannot replace exchange '{name}'")))
    }

    pub(super) async fn bind(&self, binding: &Binding) -> Result<(), Error> {
        let (to, from) = (&binding.destination, &binding.source);
        let bound = self.tell(Request::Bind(binding)).await;
        bound.map_err(|error| error.context(format!("cannot bind '{to}' to '{from}'")))
    }

    pub(super) async fn unbind(&self, binding: &Binding) -> Result<(), Error> {
        let (to, from) = (&binding.destination, &binding.source);
        let unbound = self.tell(Request::Unbind(binding)).await;
        match unbound.map_err(missing_if_unworded) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(error.context(format!("cannot unbind '{to}' from '{from}'")))
            }
            _ => Ok(()),
        }
    }

    async fn tell(&self, request: Request<'_>) -> Result<(), Error> {
        self.ask(request).await.map(drop)
    }

    async fn ask(&self, request: Request<'_>) -> Result<Counts, Error> {
        let Some(group) = self.expendable else {
            return self.connection.ask(request).await;
        };
        let link = group.expendable.lock().await;
        let connection = link.connection().await?;
        match connection.ask(request).await {
            Err(error) if error.is(Refusal::Unworded) => {
                connection.cut();
                let text = "the broker refused, and cannot say why for a name that isn't ASCII";
                Err(Error::refused(Refusal::Unworded, text).with_kind(ErrorKind::Conflict))
            }
            Err(error) => {
                link.renew_after(&error).await;
                Err(error)
            }
            answer => answer,
        }
    }
}

/// A failed precondition means that the name is taken by something else, or that nothing can be
/// made as asked. Unless the broker says which, a look at the name does.
fn is_unexplained(declared: &Result<(), Error>) -> bool {
    (declared.as_ref()).is_err_and(|error| error.is(Refusal::Unexplained))
}

/// Looking and unbinding are refused only for what isn't there.
fn missing_if_unworded(error: Error) -> Error {
    match error.kind() == ErrorKind::Conflict && error.is(Refusal::Unworded) {
        true => Error::new(ErrorKind::NotFound, "it doesn't exist"),
        false => error,
    }
}
