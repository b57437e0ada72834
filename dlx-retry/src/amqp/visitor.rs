//! Becomes a quorum queue's consumer for a moment, without being sent a message.

use std::sync::Arc;

use lapin::types::{AMQPValue, FieldTable};

use super::idle_link::IdleLinks;
use super::{AddressSource, Connection, Link, Version, short};
use crate::Error;

/// The oldest that it has been tried on. A server that ignored the argument would send messages.
const FIRST_WITH_CREDIT_ARGUMENT: Version = Version([3, 10, 0]);
/// It has AMQP 1.0 built in, and no longer takes the argument.
const FIRST_WITH_LINKS: Version = Version([4, 0, 0]);

/// It has a connection of its own, because the broker closes one that consumes from a queue that
/// is being deleted or has no leader.
pub(crate) struct Visitor(Protocol);

enum Protocol {
    CreditArgument(Arc<Connection>),
    Links(Box<IdleLinks>),
}

impl Visitor {
    pub(crate) fn works_with(connection: &Connection) -> bool {
        connection.version() >= FIRST_WITH_CREDIT_ARGUMENT
    }

    /// Connects to the broker that `beside` is connected to.
    pub(crate) async fn open(
        source: &AddressSource,
        beside: &Connection,
        name: String,
    ) -> Result<Self, Error> {
        let mut node = beside.node.clone();
        if beside.version() < FIRST_WITH_LINKS {
            let connection = Link::new(source.clone(), name.clone()).connection().await?;
            if Self::works_with(&connection) && connection.version() < FIRST_WITH_LINKS {
                return Ok(Self(Protocol::CreditArgument(connection)));
            }
            // This node has been upgraded, and the other not yet.
            node.clone_from(&connection.node);
            connection.close().await;
        }
        let links = IdleLinks::open(source, &node, &name).await?;
        Ok(Self(Protocol::Links(Box::new(links))))
    }

    pub(crate) async fn visit(&mut self, queue: &str) -> Result<(), Error> {
        let connection = match &mut self.0 {
            Protocol::Links(links) => return links.visit(queue).await,
            Protocol::CreditArgument(connection) => connection,
        };
        let (channel, tag) = (connection.channel().await?, short("lease"));
        let visited = async {
            let (queue, options) = (short(queue), Default::default());
            let consumed = channel.basic_consume(queue, tag.clone(), options, no_credit());
            let _consumer = consumed.await?;
            channel.basic_cancel(tag, Default::default()).await?;
            channel.close(200, "done".into()).await
        };
        connection.request(visited).await
    }

    pub(crate) async fn close(self) {
        match self.0 {
            Protocol::CreditArgument(connection) => connection.close().await,
            Protocol::Links(links) => links.close().await,
        }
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
