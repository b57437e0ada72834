//! The two ways to become a quorum queue's consumer without being sent a message.
//!
//! A visitor has a connection of its own, because the broker closes one that consumes from a queue
//! that is being deleted or has no leader.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use lapin::types::{AMQPValue, FieldTable};

use super::address::Address;
use super::connection::RabbitConnection;
use super::idle_link::IdleLinks;
use crate::model::Error;
use crate::transport::api::{Consume, Reply, Request, Visitor};
use crate::transport::connection::Connection;
use crate::transport::server::Version;

/// It has AMQP 1.0 built in, and no longer takes the credit argument.
pub(super) const FIRST_WITH_LINKS: Version = Version([4, 0, 0]);

struct CreditArgument(Arc<Connection>);

/// `None` unless the node is known to take the argument. One that ignored it would send messages.
pub(super) async fn by_credit_argument(connection: RabbitConnection) -> Option<Box<dyn Visitor>> {
    let connection = Connection::new(Box::new(connection), false);
    if (Version::OLDEST_TESTED..FIRST_WITH_LINKS).contains(&connection.version()) {
        return Some(Box::new(CreditArgument(connection.into())));
    }
    connection.close().await;
    None
}

pub(super) async fn by_links(
    address: &Address,
    node: &str,
    name: &str,
) -> Result<Box<dyn Visitor>, Error> {
    Ok(Box::new(IdleLinks::open(address, node, name).await?))
}

impl Visitor for CreditArgument {
    fn visit<'a>(&'a mut self, queue: &'a str) -> Reply<'a, ()> {
        Box::pin(async {
            let channel = self.0.channel().await?;
            let consume = Consume {
                queue,
                prefetch: 0,
                tag: "lease",
                arguments: no_credit(),
            };
            let deliveries = channel.consume(consume).await?;
            channel.request(Request::Cancel(&deliveries.tag)).await?;
            channel.request(Request::Close).await.map(drop)
        })
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move { self.0.close().await })
    }
}

impl Visitor for IdleLinks {
    fn visit<'a>(&'a mut self, queue: &'a str) -> Reply<'a, ()> {
        Box::pin(self.attach_briefly(queue))
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(self.disconnect())
    }
}

/// The consumer argument through which RabbitMQ 3's AMQP 1.0 plugin sets a link's credit.
fn no_credit() -> FieldTable {
    let mut credit = FieldTable::default();
    credit.insert("credit".into(), AMQPValue::LongLongInt(0));
    credit.insert("drain".into(), false.into());
    let mut arguments = FieldTable::default();
    arguments.insert("x-credit".into(), AMQPValue::FieldTable(credit));
    arguments
}
