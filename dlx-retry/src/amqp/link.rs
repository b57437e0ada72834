//! A connection that is opened when needed, and again after it fails, to the next node.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::{AddressSource, Connection};
use crate::{Error, ErrorKind};

/// Callers that queue up behind a failed try share its error, and don't each try again.
const FAILURE_KEPT: Duration = Duration::from_millis(50);
const ADDRESS_DEADLINE: Duration = Duration::from_secs(60);

pub(crate) struct Link {
    source: AddressSource,
    /// Shown in the management UI.
    name: String,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    connection: Option<Arc<Connection>>,
    failure: Option<(Instant, Error)>,
    next_node: usize,
}

impl Link {
    pub(crate) fn new(source: AddressSource, name: String) -> Self {
        Self {
            source,
            name,
            state: Mutex::default(),
        }
    }

    /// The open connection, or a new one after at most one try at each node.
    pub(crate) async fn connection(&self) -> Result<Arc<Connection>, Error> {
        let mut state = self.state.lock().await;
        if let Some(connection) = state
            .connection
            .as_ref()
            .filter(|connection| connection.is_open())
        {
            return Ok(connection.clone());
        }
        if let Some(dead) = state.connection.take() {
            dead.cut();
        }
        if let Some((_, error)) = state
            .failure
            .as_ref()
            .filter(|(at, _)| at.elapsed() < FAILURE_KEPT)
        {
            return Err(error.clone());
        }
        let opened = Box::pin(self.open(&mut state.next_node))
            .await
            .map(Arc::new);
        state.connection = opened.clone().ok();
        state.failure = opened
            .as_ref()
            .err()
            .map(|error| (Instant::now(), error.clone()));
        opened
    }

    /// Whether an alarm blocks the open connection, if there is one.
    pub(crate) fn is_blocked(&self) -> bool {
        let state = self.state.try_lock();
        state.is_ok_and(|state| {
            state
                .connection
                .as_ref()
                .is_some_and(|open| open.is_blocked())
        })
    }

    /// Closes the connection politely, if there is one. It doesn't wait for one being opened.
    pub(crate) async fn close(&self) {
        let connection = self
            .state
            .try_lock()
            .ok()
            .and_then(|mut state| state.connection.take());
        if let Some(connection) = connection {
            connection.close().await;
        }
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
        if let Some(refusal) = errors.iter().find(|error| !error.is_transient()) {
            return Err(refusal.clone());
        }
        let causes: Vec<_> = errors.iter().map(Error::message).collect();
        Err(Error::new(ErrorKind::Unreachable, causes.join("; ")))
    }
}
