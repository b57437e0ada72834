//! Queue depths, as far as AMQP shows them.

use std::fmt;
use std::time::{Duration, Instant};

use crate::format::schedule::{Holding, chosen_grid};
use crate::format::topology::{Names, ReturnsTo};
use crate::format::topology::{Role, Topology};
use crate::model::{Error, ErrorKind};
use crate::transport::rabbit::Address;
use crate::transport::rabbit::Rabbit;
use crate::transport::{Connection, Link};

/// Between searches for the holding queues of chosen delays.
const SEARCH_INTERVAL: Duration = Duration::from_secs(30);

/// Reads the depths of a topology's queues. It declares nothing and takes no message.
///
/// AMQP cannot list queues, so it finds only the holding queues of the topology that it is given,
/// unless it [searches](Self::searching).
///
/// ```no_run
/// use dlx_retry::{Gauge, Policy, Topology};
///
/// # async fn watch() -> Result<(), dlx_retry::Error> {
/// let topology = Topology::new("orders", &Policy::default())?;
/// for depth in Gauge::new("amqp://localhost", &topology).read().await? {
///     println!("{}: {}", depth.queue, depth.ready);
/// }
/// # Ok(())
/// # }
/// ```
pub struct Gauge {
    link: Link,
    names: Names,
    queues: Vec<(Role, String)>,
    next_search: Option<Instant>,
}

/// One queue's counts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Depth {
    /// The queue's name.
    pub queue: String,
    /// What it is for.
    pub role: Role,
    /// Messages in it, without those that are unacked or that the broker has yet to dead-letter.
    pub ready: u64,
    /// Its consumers.
    pub consumers: u64,
}

impl Gauge {
    /// It connects when it is first read.
    pub fn new(address: impl Into<Address>, topology: &Topology) -> Self {
        let names = topology.names.clone();
        let mut beside = topology.base().queues;
        beside.extend(topology.holdings(ReturnsTo::AsideQueue).queues);
        let beside = beside.into_iter().map(|queue| queue.name);
        let mut queues: Vec<_> = beside
            .chain([&names.work, &names.forward, &names.aside, &names.ordered].map(String::clone))
            .filter_map(|name| Some((Role::of(&names.work, &name)?, name)))
            .collect();
        queues.sort();
        queues.dedup();
        Self::of(address.into(), names, queues)
    }

    /// For someone else's dead-letter queue alone, which has the role of a parking lot.
    pub fn of_dead_letter_queue(address: impl Into<Address>, queue: &str) -> Result<Self, Error> {
        let names = Names::of_dead_letter_queue(queue).map_err(|error| error.on_queue(queue))?;
        let queues = vec![(Role::ParkingLot, queue.into())];
        Ok(Self::of(address.into(), names, queues))
    }

    fn of(address: Address, names: Names, queues: Vec<(Role, String)>) -> Self {
        let name = format!("dlx watching {} on {}", names.work, crate::support::host());
        Self {
            link: Link::new(Rabbit::at(address), name),
            names,
            queues,
            next_search: None,
        }
    }

    /// Also finds the holding queues of `send_after`, `retry_after` and `postpone`, if those have been
    /// used. It asks for each by name, at most every 30 seconds, and the broker and lapin log an
    /// error for each of the 81 that isn't there.
    #[must_use]
    pub fn searching(mut self) -> Self {
        self.next_search = Some(Instant::now());
        self
    }

    /// The queues that exist. It fails with [`ErrorKind::NotFound`] if the parking lot doesn't.
    pub async fn read(&mut self) -> Result<Vec<Depth>, Error> {
        let connection = self.link.connection().await?;
        let mut depths = Vec::new();
        // From the parking lot, so that a mistyped name ends it at once.
        for entry @ (role, queue) in self.queues.iter().rev() {
            // These return to the aside queue, which has been looked for by now.
            let needs_aside_queue = role.delay().is_some() && queue.ends_with(".aside");
            if needs_aside_queue && !depths.iter().any(|it: &Depth| it.role == Role::Aside) {
                continue;
            }
            let depth = depth_of(&connection, entry).await?;
            if depth.is_none() && *role == Role::ParkingLot {
                return Err(self.names.no_parking_lot(&connection.peer().node));
            }
            depths.extend(depth);
        }
        // The broker logs an error for each miss, and most topologies have none of these.
        self.queues.retain(|(role, _)| {
            !matches!(role, Role::Forward | Role::Aside | Role::Ordered)
                || depths.iter().any(|depth| depth.role == *role)
        });
        if self.next_search.is_some_and(|due| Instant::now() >= due) {
            self.search(&connection, &mut depths).await?;
            self.next_search = Some(Instant::now() + SEARCH_INTERVAL);
        }
        depths.sort_by(|one, other| (one.role, &one.queue).cmp(&(other.role, &other.queue)));
        Ok(depths)
    }

    async fn search(
        &mut self,
        connection: &Connection,
        depths: &mut Vec<Depth>,
    ) -> Result<(), Error> {
        match connection.find_exchange(&self.names.chosen_sign).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            // An account that may not look at the sign may still look at the queues.
            Err(error) if error.kind() != ErrorKind::Permission => return Err(error),
            _ => {}
        }
        let has_aside_queue = depths.iter().any(|depth| depth.role == Role::Aside);
        let ways = [ReturnsTo::WorkQueue, ReturnsTo::AsideQueue];
        for to in ways.into_iter().take(1 + usize::from(has_aside_queue)) {
            for delay in chosen_grid() {
                let queue = self.names.holding(Holding { step: None, delay }, to);
                let queue = (Role::Wait(delay), queue);
                if !self.queues.contains(&queue)
                    && let Some(depth) = depth_of(connection, &queue).await?
                {
                    depths.push(depth);
                    self.queues.push(queue);
                }
            }
        }
        self.queues.sort();
        Ok(())
    }

    /// The server's name and version, if it isn't RabbitMQ. No other server has been tested.
    pub async fn untested_server(&self) -> Result<Option<String>, Error> {
        let connection = self.link.connection().await?;
        Ok(connection.peer().server.untested().map(Into::into))
    }

    /// Closes the connection. Dropping does too, but the broker logs it as lost.
    pub async fn close(self) {
        self.link.close().await;
    }
}

/// `None` if the queue doesn't exist.
async fn depth_of(
    connection: &Connection,
    (role, queue): &(Role, String),
) -> Result<Option<Depth>, Error> {
    match connection.find_queue(queue).await {
        Ok(found) => Ok(Some(Depth {
            queue: queue.clone(),
            role: *role,
            ready: found.ready.into(),
            consumers: found.consumers.into(),
        })),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

impl fmt::Debug for Gauge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gauge").field(&self.names.work).finish()
    }
}
