//! A connection that is opened when needed, and again after it fails, to the next node.
//!
//! The links of one [`Pool`] share a few connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::api::Transport;
use super::connection::Connection;
use super::cooldown::Cooldown;
use crate::model::{Error, ErrorKind, Refusal};

/// Callers that queue up behind a failed try share its error, and don't each try again.
const FAILURE_KEPT: Duration = Duration::from_millis(50);
/// How long another link's connection is used before the broker is asked for our own again.
const BORROWED_FOR: Duration = Duration::from_secs(300);
/// How old a connection must be to be replaced after a 403: the first time, and at most.
const FIRST_RENEWAL_AGE: Duration = Duration::from_secs(1);
const LAST_RENEWAL_AGE: Duration = Duration::from_secs(30);
/// The channels that are set aside for each link on a shared connection.
const CHANNELS_PER_LINK: usize = 16;
const MOST_LINKS_PER_CONNECTION: usize = 128;

pub(crate) struct Pool {
    transport: Arc<dyn Transport>,
    /// For the connections that are shared.
    name: String,
    /// One for each link. Only the first `width` are used.
    slots: Vec<Mutex<Slot>>,
    /// It grows if the broker allows too few channels on a connection.
    width: AtomicUsize,
}

#[derive(Clone)]
pub(crate) struct Link {
    pool: Arc<Pool>,
    index: usize,
    /// Shown in the management UI, if it has a connection to itself.
    name: String,
    /// Shares its connection while the broker allows us no further one.
    lender: Option<Box<Link>>,
}

struct Slot {
    /// With the time at which it was opened.
    connection: Option<(Arc<Connection>, Instant)>,
    failure: Option<(Instant, Error)>,
    refusals: Cooldown,
    borrowing_until: Option<Instant>,
    renewal_age: Duration,
    next_node: usize,
}

impl Pool {
    /// For this many links, spread over `connections`, or over more if their channels need it.
    pub(crate) fn new(
        transport: Arc<dyn Transport>,
        name: String,
        links: usize,
        connections: usize,
    ) -> Arc<Self> {
        let slot = |_| {
            Mutex::new(Slot {
                connection: None,
                failure: None,
                refusals: Cooldown::new(FAILURE_KEPT, Duration::from_secs(4)),
                borrowing_until: None,
                renewal_age: FIRST_RENEWAL_AGE,
                next_node: 0,
            })
        };
        Arc::new(Self {
            transport,
            name,
            slots: (0..links).map(slot).collect(),
            width: connections.min(links).into(),
        })
    }

    pub(crate) fn link(self: &Arc<Self>, index: usize, name: String) -> Link {
        Link {
            pool: self.clone(),
            index,
            name,
            lender: None,
        }
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.width.load(Ordering::Relaxed) < self.slots.len()
    }

    /// Closes its connections politely. It doesn't wait for one that is being opened.
    pub(crate) async fn close(&self) {
        let open = |slot: &Mutex<Slot>| slot.try_lock().ok()?.connection.take();
        let open = Vec::from_iter(self.slots.iter().filter_map(open));
        join_all(open.iter().map(|(connection, _)| connection.close())).await;
    }

    fn widen_for(&self, channel_max: usize) {
        let links = (channel_max / CHANNELS_PER_LINK).clamp(1, MOST_LINKS_PER_CONNECTION);
        let needed = self.slots.len().div_ceil(links);
        self.width.fetch_max(needed, Ordering::Relaxed);
    }
}

impl Link {
    /// One with a connection to itself.
    pub(crate) fn new(transport: Arc<dyn Transport>, name: String) -> Self {
        Pool::new(transport, String::new(), 1, 1).link(0, name)
    }

    /// Uses `lender`'s connection while the vhost or the account is at its connection limit.
    /// An alarm then blocks that connection too, which stalls but loses nothing.
    pub(crate) fn or_borrow_from(mut self, lender: Link) -> Self {
        self.lender = Some(Box::new(lender));
        self
    }

    /// The open connection, or a new one after at most one try at each node.
    pub(crate) async fn connection(&self) -> Result<Arc<Connection>, Error> {
        let Some(lender) = &self.lender else {
            return self.own_connection().await;
        };
        match self.own_connection().await {
            Err(error) if is_not_allowed(&error) => lender.own_connection().await,
            own => own,
        }
    }

    /// After a 403, makes the next caller connect anew, with a fresh address. A broker whose OAuth
    /// token has expired refuses everything and keeps the connection. Whoever has the old
    /// connection keeps it. Gives whether it did, which it does at a limited rate.
    pub(crate) async fn renew_after(&self, error: &Error) -> bool {
        if error.kind() != ErrorKind::Permission {
            return false;
        }
        let mut slot = self.slot().lock().await;
        if let Some(lender) = self.lender.as_ref().filter(|_| slot.is_borrowing()) {
            return lender.slot().lock().await.renew();
        }
        slot.renew()
    }

    /// Whether an alarm blocks the open connection, if there is one.
    pub(crate) fn is_blocked(&self) -> bool {
        self.slot().try_lock().is_ok_and(|slot| match &self.lender {
            Some(lender) if slot.is_borrowing() => lender.is_blocked(),
            _ => slot.connection.iter().any(|(open, _)| open.is_blocked()),
        })
    }

    /// Closes the connections of its pool.
    pub(crate) async fn close(&self) {
        self.pool.close().await;
    }

    fn slot_number(&self) -> usize {
        self.index % self.pool.width.load(Ordering::Relaxed)
    }

    fn slot(&self) -> &Mutex<Slot> {
        &self.pool.slots[self.slot_number()]
    }

    async fn own_connection(&self) -> Result<Arc<Connection>, Error> {
        loop {
            let number = self.slot_number();
            let mut slot = self.pool.slots[number].lock().await;
            let connection = match slot.usable()? {
                Some(connection) => connection,
                None => Box::pin(self.open(&mut slot, number)).await?,
            };
            // A connection that has just opened may have widened the pool.
            if number == self.slot_number() {
                return Ok(connection);
            }
        }
    }

    async fn open(&self, slot: &mut Slot, number: usize) -> Result<Arc<Connection>, Error> {
        let (pool, is_shared) = (&self.pool, self.pool.is_shared());
        let name = match is_shared {
            true => &format!("{} #{}", pool.name, number + 1),
            false => &self.name,
        };
        let opened = pool.transport.connect(name, &mut slot.next_node).await;
        let opened = opened.map(|raw| Arc::new(Connection::new(raw, is_shared)));
        slot.refusals.note(&opened);
        let now = Instant::now();
        match &opened {
            Ok(connection) => {
                pool.widen_for(connection.peer().channel_max);
                (slot.connection, slot.failure) = (Some((connection.clone(), now)), None);
            }
            Err(error) => {
                slot.failure = Some((now, error.clone()));
                let borrows = self.lender.is_some() && is_not_allowed(error);
                slot.borrowing_until = borrows.then_some(now + BORROWED_FOR);
            }
        }
        opened
    }
}

impl Slot {
    /// The open connection, or the last failure if it is too soon to try again.
    fn usable(&mut self) -> Result<Option<Arc<Connection>>, Error> {
        match &self.connection {
            Some((dead, _)) if !dead.is_open() => dead.cut(),
            Some((open, _)) if !open.retired().is_cancelled() => return Ok(Some(open.clone())),
            _ => {}
        }
        self.connection = None;
        match &self.failure {
            Some((at, error)) if at.elapsed() < FAILURE_KEPT || self.is_borrowing() => {
                Err(error.clone())
            }
            _ => self.refusals.check().map(|()| None),
        }
    }

    fn is_borrowing(&self) -> bool {
        self.borrowing_until
            .is_some_and(|until| Instant::now() < until)
    }

    fn renew(&mut self) -> bool {
        let old_enough = |(_, opened): &mut (_, Instant)| opened.elapsed() >= self.renewal_age;
        let renewed = self.connection.take_if(old_enough).is_some();
        if renewed {
            self.renewal_age = LAST_RENEWAL_AGE.min(self.renewal_age * 2);
        }
        renewed
    }
}

/// The reply to a connection above any of the broker's limits.
fn is_not_allowed(error: &Error) -> bool {
    error.is(Refusal::ConnectionLimit) || error.is(Refusal::NotAllowed)
}
