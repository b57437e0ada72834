//! The depths of work queues and the queues beside them, from the management API or over AMQP.

use dlx_retry::{Gauge, Role};

use super::lot::{Lot, Lots, explain};
use crate::broker::Broker;
use crate::exit::{Code, Outcome};
use crate::management::{self, Management, Queue};
use crate::shape::Shape;

pub(crate) enum Source {
    Amqp(Vec<(Lot, Gauge)>),
    /// It matches the patterns anew at each reading.
    Management(Box<Management>, Lots),
}

/// A count is `None` where the source doesn't have it.
pub(crate) struct Row {
    pub(crate) lot: Lot,
    pub(crate) queue: String,
    pub(crate) role: Role,
    pub(crate) ready: Option<u64>,
    pub(crate) unacked: Option<u64>,
    pub(crate) held: Option<u64>,
    /// Requeued, and hidden for now by a policy.
    pub(crate) delayed: Option<u64>,
    pub(crate) consumers: Option<u64>,
}

impl Source {
    /// A search finds the holding queues of chosen delays over AMQP, and fills the broker's log.
    pub(crate) fn new(broker: &Broker, lots: &Lots, shape: &Shape, search: bool) -> Outcome<Self> {
        if let Some(management) = Management::new(broker)? {
            return Ok(Self::Management(management.into(), lots.clone()));
        }
        if lots.is_empty() {
            let message = "AMQP cannot list queues; name a work queue, or give --management URL";
            return Err(Code::Usage.because(message));
        }
        let address = broker.address()?;
        let gauge = |lot: Lot| {
            let gauge = match &lot {
                Lot::Foreign(name) => Gauge::of_dead_letter_queue(address.clone(), name)?,
                Lot::Ours(work) => match Gauge::new(address.clone(), &shape.topology(work)?) {
                    gauge if search => gauge.searching(),
                    gauge => gauge,
                },
            };
            Ok((lot, gauge))
        };
        let gauges = lots.resolve(broker)?.into_iter().map(gauge);
        gauges.collect::<Outcome<_>>().map(Self::Amqp)
    }

    pub(crate) async fn untested_server(&self) -> Outcome<Option<String>> {
        match self {
            Self::Amqp(gauges) if !gauges.is_empty() => Ok(gauges[0].1.untested_server().await?),
            _ => Ok(None),
        }
    }

    /// The rows of one lot are together.
    pub(crate) async fn read(&mut self) -> Outcome<Vec<Row>> {
        let mut rows = Vec::new();
        match self {
            Self::Amqp(gauges) => {
                for (lot, gauge) in gauges {
                    let depths = gauge.read().await.map_err(|error| explain(lot, error))?;
                    rows.extend(depths.into_iter().map(|depth| Row {
                        lot: lot.clone(),
                        queue: depth.queue,
                        role: depth.role,
                        ready: Some(depth.ready),
                        unacked: None,
                        held: None,
                        delayed: None,
                        consumers: Some(depth.consumers),
                    }));
                }
            }
            Self::Management(management, lots) => {
                let queues = tokio::task::block_in_place(|| management.queues())?;
                for lot in lots.among(&queues)? {
                    let holder = management.require(&queues, &lot.queue())?;
                    let family = match &lot {
                        Lot::Ours(work) => management::family(&queues, work),
                        Lot::Foreign(_) => vec![(Role::ParkingLot, holder)],
                    };
                    rows.extend(family.into_iter().map(|it| Row::of(&lot, it)));
                }
            }
        }
        Ok(rows)
    }

    pub(crate) async fn close(self) {
        if let Self::Amqp(gauges) = self {
            futures_util::future::join_all(gauges.into_iter().map(|(_, it)| it.close())).await;
        }
    }
}

impl Row {
    fn of(lot: &Lot, (role, queue): (Role, &Queue)) -> Self {
        Self {
            lot: lot.clone(),
            queue: queue.name.clone(),
            role,
            ready: queue.messages_ready,
            unacked: queue.messages_unacknowledged,
            held: queue.held(),
            delayed: queue.messages_delayed,
            consumers: queue.consumers,
        }
    }

    /// Wherever they are in the queue.
    pub(crate) fn messages(&self) -> Option<u64> {
        let others = [self.unacked, self.held, self.delayed]
            .into_iter()
            .flatten();
        Some(others.fold(self.ready?, u64::saturating_add))
    }
}
