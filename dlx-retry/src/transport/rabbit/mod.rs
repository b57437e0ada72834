//! RabbitMQ, through lapin.

mod address;
mod channel;
mod connection;
mod convert;
mod idle_link;
mod link_frames;
mod reactor;
mod returns;
mod screen;
mod visitor;
mod wire;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use tokio::time::timeout;

pub use self::address::Address;
use self::connection::RabbitConnection;
pub(crate) use self::convert::split_delivery;
use super::api::{Peer, RawConnection, Reply, Transport, Visitor};
use crate::model::{Error, ErrorKind, Refusal};

const ADDRESS_DEADLINE: Duration = Duration::from_secs(60);

/// It holds the function that gives the address for each new connection.
pub(crate) struct Rabbit(Box<dyn Fn() -> Reply<'static, Address> + Send + Sync>);

impl Rabbit {
    pub(crate) fn at(address: Address) -> Arc<dyn Transport> {
        Self::asking(move || std::future::ready(Ok(address.clone())).boxed())
    }

    pub(crate) fn asking(
        address: impl Fn() -> Reply<'static, Address> + Send + Sync + 'static,
    ) -> Arc<dyn Transport> {
        Arc::new(Self(Box::new(address)))
    }

    async fn address(&self) -> Result<Address, Error> {
        let late = "`connect_with` gave no address in a minute";
        let address = timeout(ADDRESS_DEADLINE, (self.0)()).await;
        let address = address.map_err(|_| Error::new(ErrorKind::Unreachable, late))??;
        address.with_named_files()
    }

    async fn open(&self, name: &str, next_node: &mut usize) -> Result<RabbitConnection, Error> {
        let address = self.address().await?;
        let nodes = address.nodes()?;
        let mut errors = Vec::new();
        for _ in &nodes {
            let node = nodes[*next_node % nodes.len()].clone();
            *next_node = (*next_node + 1) % nodes.len();
            match RabbitConnection::open(node, &address.tls, name).await {
                Ok(connection) => return Ok(connection),
                Err(error) => errors.push(error),
            }
        }
        let lasting = errors.iter().find(|error| !error.is_transient());
        let at_limit = errors.iter().find(|it| it.is(Refusal::ConnectionLimit));
        if let Some(refusal) = lasting.or(at_limit) {
            return Err(refusal.clone());
        }
        let causes: Vec<_> = errors.iter().map(Error::message).collect();
        let all = Error::new(ErrorKind::Unreachable, causes.join("; "));
        Err(errors.pop().into_iter().fold(all, Error::with_source_of))
    }
}

impl Transport for Rabbit {
    fn connect<'a>(
        &'a self,
        name: &'a str,
        next_node: &'a mut usize,
    ) -> Reply<'a, Box<dyn RawConnection>> {
        Box::pin(async { Ok(Box::new(self.open(name, next_node).await?) as _) })
    }

    fn visitor<'a>(&'a self, name: &'a str, beside: &'a Peer) -> Reply<'a, Box<dyn Visitor>> {
        Box::pin(async {
            let mut node = beside.node.clone();
            if beside.server.version() < visitor::FIRST_WITH_LINKS {
                let connection = self.open(name, &mut 0).await?;
                // It may be another node, which has been upgraded already.
                node.clone_from(&connection.peer().node);
                if let Some(visitor) = visitor::by_credit_argument(connection).await {
                    return Ok(visitor);
                }
            }
            visitor::by_links(&self.address().await?, &node, name).await
        })
    }

    fn now(&self) -> SystemTime {
        SystemTime::now()
    }
}
