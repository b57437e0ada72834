//! A lapin channel.

use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, TryFutureExt};
use lapin::ExchangeKind;
use lapin::options::{
    BasicAckOptions, BasicNackOptions, BasicPublishOptions, ExchangeDeclareOptions,
    ExchangeDeleteOptions, QueueDeclareOptions,
};
use lapin::types::FieldTable;
use tokio::runtime::Handle;

use super::convert::{error, short, split_delivery};
use super::wire::Tap;
use crate::engine::Settlement;
use crate::format::record::Delivery;
use crate::format::topology::Binding;
use crate::model::{Counts, Error, ErrorKind, Refusal};
use crate::support::lock;
use crate::transport::api::{Consume, Deliveries, Publish, RawChannel, Reply, Request};

pub(super) struct RabbitChannel {
    lapin: lapin::Channel,
    tap: Arc<Tap>,
    /// Set from the first `consume`. lapin cancels a consumer that is dropped, and a quorum queue
    /// puts a delivery that crosses a cancel back ahead of earlier ones. So these are kept until
    /// the channel has closed, which puts everything back in order.
    consumers: Mutex<Option<Vec<lapin::Consumer>>>,
}

impl Drop for RabbitChannel {
    fn drop(&mut self) {
        let consumers = lock(&self.consumers).take().filter(|_| self.is_open());
        if let Some((consumers, runtime)) = consumers.zip(Handle::try_current().ok()) {
            let channel = self.lapin.clone();
            runtime.spawn(async move {
                let _ = channel.close(200, short("done")).await;
                drop(consumers);
            });
        }
    }
}

impl RabbitChannel {
    pub(super) fn new(lapin: lapin::Channel, tap: Arc<Tap>) -> Self {
        Self {
            lapin,
            tap,
            consumers: Mutex::default(),
        }
    }

    async fn send(&self, request: Request<'_>) -> lapin::Result<Counts> {
        let channel = &self.lapin;
        let declare_queue = async |name, options, arguments| {
            let queue = channel.queue_declare(short(name), options, arguments);
            queue.await.map(|queue| Counts {
                ready: queue.message_count(),
                consumers: queue.consumer_count(),
            })
        };
        match request {
            Request::FindQueue(name) => {
                let options = QueueDeclareOptions {
                    passive: true,
                    ..Default::default()
                };
                return declare_queue(name, options, FieldTable::default()).await;
            }
            Request::DeclareQueue(queue, lifetime) => {
                let options = QueueDeclareOptions {
                    durable: !lifetime.transient,
                    auto_delete: lifetime.auto_delete,
                    exclusive: lifetime.exclusive,
                    ..Default::default()
                };
                return declare_queue(&queue.name, options, queue.arguments.clone()).await;
            }
            Request::FindExchange(name) => {
                let options = ExchangeDeclareOptions {
                    passive: true,
                    ..Default::default()
                };
                let (kind, arguments) = (ExchangeKind::Direct, FieldTable::default());
                (channel.exchange_declare(short(name), kind, options, arguments)).await?;
            }
            Request::DeclareExchange(exchange) => {
                let options = ExchangeDeclareOptions {
                    durable: true,
                    internal: exchange.internal,
                    ..Default::default()
                };
                let (name, arguments) = (short(&exchange.name), exchange.arguments());
                let kind = ExchangeKind::Custom(exchange.kind.into());
                (channel.exchange_declare(name, kind, options, arguments)).await?;
            }
            Request::DeleteQueue(name) => {
                (channel.queue_delete(short(name), Default::default())).await?;
            }
            Request::DeleteExchange { name, if_unused } => {
                let options = ExchangeDeleteOptions {
                    if_unused,
                    ..Default::default()
                };
                channel.exchange_delete(short(name), options).await?;
            }
            Request::Bind(binding) => self.set_binding(binding, true).await?,
            Request::Unbind(binding) => self.set_binding(binding, false).await?,
            Request::UseConfirms => channel.confirm_select(Default::default()).await?,
            Request::Cancel(tag) => {
                channel.basic_cancel(short(tag), Default::default()).await?;
                // Each keeps a buffer for its largest burst, and a look has one for every page.
                if let Some(consumers) = &mut *lock(&self.consumers) {
                    consumers.retain(|consumer| consumer.tag().as_str() != tag);
                }
            }
            Request::Close => channel.close(200, short("done")).await?,
        }
        Ok(Counts::default())
    }

    async fn set_binding(&self, binding: &Binding, bound: bool) -> lapin::Result<()> {
        let (to, from) = (short(&binding.destination), short(&binding.source));
        let (key, arguments) = (short(&binding.key), binding.arguments.clone());
        let channel = &self.lapin;
        match (binding.to_exchange, bound) {
            (true, true) => {
                (channel.exchange_bind(to, from, key, Default::default(), arguments)).await
            }
            (true, false) => {
                (channel.exchange_unbind(to, from, key, Default::default(), arguments)).await
            }
            (false, true) => {
                (channel.queue_bind(to, from, key, Default::default(), arguments)).await
            }
            (false, false) => channel.queue_unbind(to, from, key, arguments).await,
        }
    }
}

impl RawChannel for RabbitChannel {
    fn is_open(&self) -> bool {
        self.lapin.status().connected()
    }

    fn request<'a>(&'a self, request: Request<'a>) -> Reply<'a, Counts> {
        Box::pin(self.send(request).map_err(error))
    }

    fn get<'a>(&'a self, queue: &'a str) -> Reply<'a, Option<Delivery>> {
        Box::pin(async {
            let got = self.lapin.basic_get(short(queue), Default::default()).await;
            Ok(got
                .map_err(error)?
                .map(|got| split_delivery(got.delivery).0))
        })
    }

    fn consume<'a>(&'a self, consume: Consume<'a>) -> Reply<'a, Deliveries> {
        let subscribed = async move {
            let (queue, tag) = (short(consume.queue), short(consume.tag));
            let channel = &self.lapin;
            lock(&self.consumers).get_or_insert_default();
            (channel.basic_qos(consume.prefetch, Default::default())).await?;
            let consumer = channel.basic_consume(queue, tag, Default::default(), consume.arguments);
            let consumer = consumer.await?;
            (lock(&self.consumers).get_or_insert_default()).push(consumer.clone());
            let tag = consumer.tag().to_string();
            let stream = consumer.map(|next| Ok(split_delivery(next.map_err(error)?).0));
            let stream = Box::pin(stream);
            Ok(Deliveries { tag, stream })
        };
        Box::pin(subscribed.map_err(error))
    }

    fn publish<'a>(&'a self, publish: Publish<'a>) -> Reply<'a, ()> {
        Box::pin(async move {
            let (exchange, key) = (publish.exchange, publish.routing_key);
            let mark = lock(&self.tap.returns).total();
            let options = BasicPublishOptions {
                mandatory: publish.mandatory,
                ..BasicPublishOptions::default()
            };
            let (body, properties) = (publish.body, publish.properties.clone());
            let sent =
                (self.lapin).basic_publish(short(exchange), short(key), options, body, properties);
            let confirmation = sent.await.map_err(error)?.await.map_err(error)?;
            // The returned message that lapin attaches to a confirm may be another publish's.
            let was_returned = match publish.mandatory {
                true => lock(&self.tap.returns).has(mark, (exchange, key), body),
                false => Some(false),
            };
            match was_returned {
                Some(true) => Err(Error::refused(Refusal::Unroutable, "it reached no queue")),
                Some(false) if confirmation.is_ack() => Ok(()),
                Some(false) => {
                    let text = "the queue refused it, and may be full";
                    Err(Error::refused(Refusal::Full, text))
                }
                None => {
                    let text = "too many messages were returned to tell whether this one was";
                    Err(Error::new(ErrorKind::Unreachable, text))
                }
            }
        })
    }

    fn settle(&self, tag: u64, settlement: Settlement, multiple: bool) -> Reply<'_, ()> {
        let (channel, requeue) = (&self.lapin, settlement == Settlement::Requeue);
        match settlement {
            Settlement::Ack => {
                Box::pin((channel.basic_ack(tag, BasicAckOptions { multiple })).map_err(error))
            }
            Settlement::Nack | Settlement::Requeue => {
                let options = BasicNackOptions { multiple, requeue };
                Box::pin(channel.basic_nack(tag, options).map_err(error))
            }
        }
    }
}
