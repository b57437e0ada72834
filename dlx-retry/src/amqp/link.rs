//! A connection that is opened when needed, and again after it fails, to the next node.

use std::sync::Arc;
use std::time::Duration;

use lapin::protocol::AMQPHardError;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::{AddressSource, Connection, Cooldown};
use crate::{Error, ErrorKind};

/// Callers that queue up behind a failed try share its error, and don't each try again.
const FAILURE_KEPT: Duration = Duration::from_millis(50);
const ADDRESS_DEADLINE: Duration = Duration::from_secs(60);
/// How long another link's connection is used before the broker is asked for our own again.
const BORROWED_FOR: Duration = Duration::from_secs(300);
/// How old a connection must be to be replaced after a 403: the first time, and at most.
const FIRST_RENEWAL_AGE: Duration = Duration::from_secs(1);
const LAST_RENEWAL_AGE: Duration = Duration::from_secs(30);

pub(crate) struct Link {
    source: AddressSource,
    /// Shown in the management UI.
    name: String,
    /// Shares its connection while the broker allows us no further one.
    lender: Option<Arc<Link>>,
    refusals: Cooldown,
    state: Mutex<State>,
}

struct State {
    /// With the time at which it was opened.
    connection: Option<(Arc<Connection>, Instant)>,
    failure: Option<(Instant, Error)>,
    borrowing_until: Option<Instant>,
    renewal_age: Duration,
    next_node: usize,
}

impl Link {
    pub(crate) fn new(source: AddressSource, name: String) -> Self {
        Self {
            source,
            name,
            lender: None,
            refusals: Cooldown::new(FAILURE_KEPT, Duration::from_secs(4)),
            state: Mutex::new(State {
                connection: None,
                failure: None,
                borrowing_until: None,
                renewal_age: FIRST_RENEWAL_AGE,
                next_node: 0,
            }),
        }
    }

    /// Uses `lender`'s connection while the vhost or the account is at its connection limit.
    /// An alarm then blocks that connection too, which stalls but loses nothing.
    pub(crate) fn or_borrow_from(mut self, lender: Arc<Link>) -> Self {
        self.lender = Some(lender);
        self
    }

    /// The open connection, or a new one after at most one try at each node.
    pub(crate) async fn connection(&self) -> Result<Arc<Connection>, Error> {
        let mut state = self.state.lock().await;
        let Some(lender) = &self.lender else {
            return self.own_connection(&mut state).await;
        };
        if !state.is_borrowing() {
            match self.own_connection(&mut state).await {
                Err(error) if is_not_allowed(&error) => {
                    state.borrowing_until = Some(Instant::now() + BORROWED_FOR);
                }
                own => return own,
            }
        }
        drop(state);
        lender.own_connection(&mut *lender.state.lock().await).await
    }

    /// After a 403, makes the next caller connect anew, with a fresh address. A broker whose OAuth
    /// token has expired refuses everything and keeps the connection. Whoever has the old
    /// connection keeps it. Gives whether it did, which it does at a limited rate.
    pub(crate) async fn renew_after(&self, error: &Error) -> bool {
        if error.kind() != ErrorKind::Permission {
            return false;
        }
        let mut state = self.state.lock().await;
        if let Some(lender) = self.lender.as_ref().filter(|_| state.is_borrowing()) {
            return lender.state.lock().await.renew();
        }
        state.renew()
    }

    /// Whether an alarm blocks the open connection, if there is one.
    pub(crate) fn is_blocked(&self) -> bool {
        self.state.try_lock().is_ok_and(|state| match &self.lender {
            Some(lender) if state.is_borrowing() => lender.is_blocked(),
            _ => state.connection.iter().any(|(open, _)| open.is_blocked()),
        })
    }

    /// Closes the connection politely, if there is one. It doesn't wait for one being opened.
    pub(crate) async fn close(&self) {
        let connection = self
            .state
            .try_lock()
            .ok()
            .and_then(|mut state| state.connection.take());
        if let Some((connection, _)) = connection {
            connection.close().await;
        }
    }

    async fn own_connection(&self, state: &mut State) -> Result<Arc<Connection>, Error> {
        match &state.connection {
            Some((connection, _)) if connection.is_open() => return Ok(connection.clone()),
            Some((dead, _)) => dead.cut(),
            None => {}
        }
        state.connection = None;
        if let Some((_, error)) = state
            .failure
            .as_ref()
            .filter(|(at, _)| at.elapsed() < FAILURE_KEPT)
        {
            return Err(error.clone());
        }
        self.refusals.check()?;
        let opened = Box::pin(self.open(&mut state.next_node))
            .await
            .map(Arc::new);
        self.refusals.note(&opened);
        let now = Instant::now();
        state.connection = opened.clone().ok().map(|opened| (opened, now));
        state.failure = opened.clone().err().map(|error| (now, error));
        opened
    }

    async fn open(&self, next_node: &mut usize) -> Result<Connection, Error> {
        let late = |_| {
            Error::new(
                ErrorKind::Unreachable,
                "`connect_with` gave no address in a minute",
            )
        };
        let address = timeout(ADDRESS_DEADLINE, self.source.get())
            .await
            .map_err(late)??;
        let nodes = address.nodes()?;
        let mut errors = Vec::new();
        for _ in &nodes {
            let node = nodes[*next_node % nodes.len()].clone();
            *next_node = (*next_node + 1) % nodes.len();
            match Connection::open(node, &address.tls, &self.name).await {
                Ok(connection) => return Ok(connection),
                Err(error) => errors.push(error),
            }
        }
        let lasting = errors.iter().find(|error| !error.is_transient());
        if let Some(refusal) = lasting.or(errors.iter().find(|error| is_not_allowed(error))) {
            return Err(refusal.clone());
        }
        let causes: Vec<_> = errors.iter().map(Error::message).collect();
        Err(Error::new(ErrorKind::Unreachable, causes.join("; ")))
    }
}

impl State {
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
    error.reply_code() == Some(AMQPHardError::NOTALLOWED.get_id())
}
