//! An open connection and its channels, with a deadline on every request.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::api::{Consume, Deliveries, Peer, RawChannel, RawConnection, Request};
use super::server::Version;
use crate::engine::Settlement;
use crate::format::record::Delivery;
use crate::model::{Counts, Error, ErrorKind};
use crate::support::lock;

/// Declaring a quorum queue while its leader is being elected takes several seconds.
const REQUEST_DEADLINE: Duration = Duration::from_secs(20);
const CLOSE_DEADLINE: Duration = Duration::from_secs(1);
const IDLE_CHANNELS_KEPT: usize = 4;

/// Dropping it cuts it.
pub(crate) struct Connection {
    raw: Box<dyn RawConnection>,
    /// Whether several consumers use it.
    is_shared: bool,
    retired: CancellationToken,
    /// For `ask`. They hold no delivery, so a refusal that closes one harms nothing else.
    idle: Mutex<Vec<Arc<dyn RawChannel>>>,
}

/// It keeps its connection open, and closes when its last clone is dropped.
#[derive(Clone)]
pub(crate) struct Channel {
    pub(crate) connection: Arc<Connection>,
    pub(super) raw: Arc<dyn RawChannel>,
}

impl Connection {
    pub(super) fn new(raw: Box<dyn RawConnection>, is_shared: bool) -> Self {
        Self {
            raw,
            is_shared,
            retired: CancellationToken::new(),
            idle: Mutex::default(),
        }
    }

    pub(crate) fn peer(&self) -> &Peer {
        self.raw.peer()
    }

    /// RabbitMQ's version. Any other server counts as older than every RabbitMQ.
    pub(crate) fn version(&self) -> Version {
        self.peer().server.version()
    }

    pub(crate) fn is_open(&self) -> bool {
        self.raw.is_open()
    }

    pub(crate) fn is_blocked(&self) -> bool {
        self.raw.is_blocked()
    }

    /// Resolves once the connection is gone.
    pub(crate) async fn lost(&self) -> Error {
        self.raw.closed().cancelled().await;
        let text = format!("the connection to {} was lost", self.peer().node);
        Error::new(ErrorKind::Unreachable, text)
    }

    pub(crate) fn cut(&self) {
        self.raw.cut();
    }

    /// For when the node doesn't answer, so that the next connection goes to another. The fault
    /// may be one queue's alone, so a shared connection stays open for those who use it now.
    pub(crate) fn retire(&self) {
        self.retired.cancel();
        if !self.is_shared {
            self.cut();
        }
    }

    pub(crate) fn retired(&self) -> &CancellationToken {
        &self.retired
    }

    pub(super) async fn close(&self) {
        // A blocked connection writes nothing, not even a close.
        if self.is_open() && !self.is_blocked() {
            let _ = timeout(CLOSE_DEADLINE, self.raw.close()).await;
        }
        self.cut();
    }

    pub(crate) async fn channel(self: &Arc<Self>) -> Result<Channel, Error> {
        Ok(Channel {
            raw: self.in_time(self.raw.channel()).await?,
            connection: self.clone(),
        })
    }

    /// Makes one request, on a channel that nothing else is using.
    pub(crate) async fn ask(&self, request: Request<'_>) -> Result<Counts, Error> {
        let idle = lock(&self.idle).pop().filter(|channel| channel.is_open());
        let channel = match idle {
            Some(channel) => channel,
            None => self.in_time(self.raw.channel()).await?,
        };
        let counts = self.in_time(channel.request(request)).await?;
        let mut idle = lock(&self.idle);
        if idle.len() < IDLE_CHANNELS_KEPT {
            idle.push(channel);
        }
        Ok(counts)
    }

    /// The queue's counts, without creating it.
    pub(crate) async fn find_queue(&self, name: &str) -> Result<Counts, Error> {
        let found = self.ask(Request::FindQueue(name)).await;
        found.map_err(|error| error.context(format!("cannot find queue '{name}'")))
    }

    pub(crate) async fn find_exchange(&self, name: &str) -> Result<(), Error> {
        let found = self.ask(Request::FindExchange(name)).await.map(drop);
        found.map_err(|error| error.context(format!("cannot find exchange '{name}'")))
    }

    /// Awaits the broker's reply, and retires the connection if none comes.
    pub(crate) async fn in_time<T>(
        &self,
        reply: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        tokio::select! {
            biased;
            reply = reply => return reply,
            error = self.lost() => return Err(error),
            () = sleep(REQUEST_DEADLINE) => {}
        }
        if self.is_blocked() {
            return Err(self.blocked());
        }
        self.retire();
        let node = &self.peer().node;
        let text = format!("{node} gave no answer in {REQUEST_DEADLINE:?}");
        Err(Error::new(ErrorKind::Unreachable, text))
    }

    pub(super) fn blocked(&self) -> Error {
        let node = &self.peer().node;
        let text = format!("{node} has a memory or disk alarm, and takes no messages");
        Error::new(ErrorKind::Blocked, text)
    }
}

impl Channel {
    pub(crate) fn is_open(&self) -> bool {
        self.raw.is_open()
    }

    /// Gives a test for whether the channel is open, which doesn't keep it open.
    pub(crate) fn watch(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let raw = Arc::downgrade(&self.raw);
        move || raw.upgrade().is_some_and(|raw| raw.is_open())
    }

    pub(crate) async fn request(&self, request: Request<'_>) -> Result<Counts, Error> {
        self.connection.in_time(self.raw.request(request)).await
    }

    pub(crate) async fn get(&self, queue: &str) -> Result<Option<Delivery>, Error> {
        self.connection.in_time(self.raw.get(queue)).await
    }

    pub(crate) async fn consume(&self, consume: Consume<'_>) -> Result<Deliveries, Error> {
        self.connection.in_time(self.raw.consume(consume)).await
    }

    /// See [`RawChannel::settle`]. It has no deadline, since it waits for no reply.
    pub(crate) async fn settle(
        &self,
        tag: u64,
        settlement: Settlement,
        multiple: bool,
    ) -> Result<(), Error> {
        self.raw.settle(tag, settlement, multiple).await
    }
}
