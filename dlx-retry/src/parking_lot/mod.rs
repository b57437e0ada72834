//! Reading, replaying and purging parked messages, with nothing but the broker.
//!
//! Start at [`ParkingLot`]. The `dlx` command is a front to this module.

mod arguments;
mod backup;
mod copier;
mod drain;
mod export;
mod fields;
mod fold;
mod foreign;
mod fresh_copy;
pub(crate) mod gauge;
mod handover;
mod lanes;
mod limit_test;
mod line;
mod lock;
mod pace;
mod parked;
mod put_back;
mod reader;
mod relapse;
mod replay;
mod run;
mod safety;
mod selection;
mod spillover;
#[cfg(test)]
mod tests;
mod work_queue;

use std::fmt;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use self::copier::Copier;
use self::drain::{Action, Drain};
pub use self::parked::{Id, Parked};
use self::put_back::Purpose;
use self::reader::Reader;
use self::replay::Replayer;
pub use self::run::{Ending, Report, Run};
pub use self::selection::Selection;
use crate::format::topology::Names;
use crate::model::{Error, ErrorKind};
use crate::transport::rabbit::Address;
use crate::transport::rabbit::Rabbit;
use crate::transport::{Connection, Link};

/// The parked messages of one work queue.
///
/// A message leaves the parking lot only by an ack, sent after its copy is confirmed or saved.
/// Anything else goes back, even if the process is killed.
///
/// Looking doesn't use a message up, whatever delivery limit a policy sets. To that end a message
/// that is read is usually replaced by a fresh copy, which has the same [`Id`] and reads the same.
/// Where no copy can be published, as in an alarm or without write permission on the exchange
/// `QUEUE.move`, messages are requeued. If RabbitMQ before 4.3 then drops one, the call saves it to
/// `QUEUE.parked.rescued.jsonl` in the current folder and fails. While that file is there, later
/// calls that cannot copy fail before they take anything.
///
/// ```no_run
/// use dlx_retry::{ParkingLot, parking_lot::Run};
///
/// # async fn incident() -> Result<(), dlx_retry::Error> {
/// let mut lot = ParkingLot::open("amqp://localhost", "orders").await?;
/// let timeouts = lot
///     .select(None, |message| message.kind.as_deref() == Some("timeout"))
///     .await?;
/// let report = lot.replay(timeouts, Run::default().rate(50.0)).await?;
/// println!("replayed {}", report.done);
/// lot.close().await;
/// # Ok(())
/// # }
/// ```
pub struct ParkingLot {
    names: Names,
    traits: foreign::Traits,
    /// It holds the lock and the messages, so it is never replaced.
    connection: Arc<Connection>,
    reading: Link,
    /// An alarm blocks a connection that publishes, and its acks with it.
    publishing: Link,
    /// For fresh copies. A look that meets an alarm leaves it blocked, so a replay cannot share it.
    copying: Link,
    /// Set once the account has proved unable to publish.
    write_refusal: Mutex<Option<Error>>,
    /// How many messages the broker has kept out of sight after we requeued them.
    hidden: AtomicU64,
    /// Lets a replay read in full pages what its selection has just requeued.
    limit_proof: Mutex<Option<limit_test::Proof>>,
}

impl ParkingLot {
    /// Opens the parking lot of the work queue `queue`, and keeps others out until it is closed
    /// or dropped.
    ///
    /// It fails with [`ErrorKind::NotFound`] if there is none, and with [`ErrorKind::Busy`] if
    /// someone else is reading it, since each reader would see only a part.
    pub async fn open(address: impl Into<Address>, queue: &str) -> Result<Self, Error> {
        let names = Names::new(queue).map_err(|error| error.on_queue(queue))?;
        Self::open_named(address.into(), names).await
    }

    /// As [`open`](Self::open), for a classic or quorum dead-letter queue that dlx-retry didn't make.
    ///
    /// Each message's cause comes from `x-death`, or from the headers of Spring AMQP, MassTransit or
    /// NServiceBus. A replay sends it with its own routing key, and without those headers, to the
    /// one queue that [`Run::to`] names. That, and a look at a quorum queue, go through exchanges
    /// named `QUEUE.dlx-…`, which [`close`](Self::close) deletes.
    ///
    /// ```no_run
    /// use dlx_retry::{ParkingLot, parking_lot::Run};
    ///
    /// # async fn incident() -> Result<(), dlx_retry::Error> {
    /// let mut lot = ParkingLot::open_dead_letter_queue("amqp://localhost", "dead").await?;
    /// let orders = lot.select(None, |message| message.queue == "orders").await?;
    /// lot.replay(orders, Run::default().to("orders")).await?;
    /// lot.close().await;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn open_dead_letter_queue(
        address: impl Into<Address>,
        queue: &str,
    ) -> Result<Self, Error> {
        let names = Names::of_dead_letter_queue(queue).map_err(|error| error.on_queue(queue))?;
        Self::open_named(address.into(), names).await
    }

    async fn open_named(address: Address, names: Names) -> Result<Self, Error> {
        let source = Rabbit::at(address);
        let link = |purpose| {
            let name = format!(
                "dlx {purpose} {} on {}",
                names.parked,
                crate::support::host()
            );
            Link::new(source.clone(), name)
        };
        let (reading, publishing) = (link("reading"), link("replaying"));
        let copying = link("copying");
        let mut lot = Self {
            connection: reading.connection().await?,
            names,
            traits: foreign::Traits::default(),
            reading,
            publishing,
            copying,
            write_refusal: Mutex::default(),
            limit_proof: Mutex::default(),
            hidden: AtomicU64::new(0),
        };
        let opened = async {
            lock::take(&lot.connection, &lot.names).await?;
            if lot.names.is_foreign() {
                lot.traits = lot.learn_traits().await?;
            }
            Ok(())
        };
        match opened.await {
            Ok(()) => Ok(lot),
            Err(error) => {
                lot.close().await;
                Err(error)
            }
        }
    }

    /// The server's name and version, if it isn't RabbitMQ. No other server has been tested.
    pub fn untested_server(&self) -> Option<String> {
        self.connection.peer().server.untested().map(Into::into)
    }

    /// How many messages are parked.
    pub async fn depth(&mut self) -> Result<u64, Error> {
        lock::depth_once_alone(&self.connection, &self.names).await
    }

    /// Whether [`depth`](Self::depth) and [`scan`](Self::scan) may miss messages, because from
    /// RabbitMQ 4.3 a `delayed-retry-type` policy hides those that were lately requeued.
    ///
    /// It is true if that has happened to this reader, or if the parking lot looks empty to one
    /// that cannot publish copies, and so has to requeue.
    pub async fn may_hide_messages(&mut self) -> Result<bool, Error> {
        Ok(self.hidden.load(Ordering::Relaxed) > 0
            || (put_back::requeue_may_hide(self)
                && self.depth().await? == 0
                && Copier::open(self).await.is_err()))
    }

    /// Shows `visit` each message, in the queue's order, until it breaks. They all stay parked,
    /// though breaking with over 10,000 to go can change their order.
    ///
    /// The broker's consumer timeout, by default 30 minutes, limits the whole scan. Dropping its
    /// future can leave up to 500 messages parked twice, so prefer to break.
    pub async fn scan(
        &mut self,
        visit: impl FnMut(Parked) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        self.walk(Purpose::Look, visit).await
    }

    /// Replaces every message with a fresh copy, which has the same [`Id`] and reads the same.
    ///
    /// A message that was parked under a `message-ttl` policy keeps its deadline when the policy
    /// goes, and its copy doesn't. It fails if any could not be replaced; those stay parked.
    pub async fn renew(&mut self) -> Result<(), Error> {
        self.walk(Purpose::Renew, |_| ControlFlow::Continue(()))
            .await
    }

    async fn walk(
        &mut self,
        purpose: Purpose,
        mut visit: impl FnMut(Parked) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let mut unseen = self.depth().await?;
        let began = SystemTime::now();
        let mut reader = Reader::new(self, purpose);
        let scanned = async {
            while unseen > 0 {
                let page = reader.page(unseen).await?;
                if page.is_empty() {
                    break;
                }
                // Before the visits, which may take long or never end.
                let page = Vec::from_iter(page.into_iter().map(|(_, message)| message));
                reader.put_back().await?;
                for message in page {
                    // From RabbitMQ 4.0, priorities let a new message overtake older ones.
                    let during = began..=SystemTime::now();
                    if !message.parked_at.is_some_and(|time| during.contains(&time)) {
                        unseen -= 1;
                    }
                    if visit(message).is_break() || unseen == 0 {
                        return Ok(());
                    }
                }
            }
            Ok(())
        };
        let scanned = scanned.await;
        reader.release().await.and(scanned)
    }

    /// Selects the messages that are `wanted`, up to `limit`. It scans the parking lot.
    pub async fn select(
        &mut self,
        limit: Option<u64>,
        wanted: impl FnMut(&Parked) -> bool,
    ) -> Result<Selection, Error> {
        self.select_until(limit, wanted, || false).await
    }

    /// As [`select`](Self::select), but gives what it has so far once `stop` is true.
    pub async fn select_until(
        &mut self,
        limit: Option<u64>,
        mut wanted: impl FnMut(&Parked) -> bool,
        mut stop: impl FnMut() -> bool,
    ) -> Result<Selection, Error> {
        let (mut ids, hidden_before) = (Vec::new(), self.hidden.load(Ordering::Relaxed));
        let is_full = |ids: &[Id]| limit.is_some_and(|limit| ids.len() as u64 >= limit);
        self.scan(|message| {
            if !is_full(&ids) && wanted(&message) {
                ids.push(message.id);
            }
            if is_full(&ids) || stop() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })
        .await?;
        // A single one is the cost of finding the policy out, after which the rest were copied.
        if self.hidden.load(Ordering::Relaxed) > hidden_before + 1 {
            let message = format!(
                "a `delayed-retry-type` policy hides the messages of '{}' for a while after each \
                 look, unless the account can copy them; `dlx check` names the policy",
                self.names.parked
            );
            return Err(Error::new(ErrorKind::Refused, message));
        }
        Ok(ids.into_iter().collect())
    }

    /// Selects every message that is parked now. It scans the parking lot.
    pub async fn select_all(&mut self) -> Result<Selection, Error> {
        self.select(None, |_| true).await
    }

    /// Sends the selected messages to the work queue alone, with their original routing and
    /// properties, and fresh retries.
    ///
    /// One that would not arrive as it was published stays parked, and counts in
    /// [`Report::left`]: an [unreadable](crate::Reason::Unreadable) one, or one that fails
    /// [`check`](Self::check). So does one over the broker's size limit.
    ///
    /// Into a queue that isn't known to be safe it goes only as fast as it is consumed, and it
    /// fails with [`ErrorKind::Refused`] if there is no consumer: see [`Run::assume_safe`].
    pub async fn replay(&mut self, selection: Selection, run: Run<'_>) -> Result<Report, Error> {
        let whole = |message: Parked| Ok(Some(message).filter(Parked::is_readable));
        self.replay_edited(selection, run, whole).await
    }

    /// As [`replay`](Self::replay), but sends what `edit` gives in each message's place.
    /// `None` leaves the message parked.
    pub async fn replay_edited(
        &mut self,
        selection: Selection,
        run: Run<'_>,
        edit: impl FnMut(Parked) -> std::io::Result<Option<Parked>> + Send,
    ) -> Result<Report, Error> {
        let names = self.names_for(&run)?;
        let replayer = self.replayer(&names).await?;
        self.drain(selection, run, Action::Replay(&replayer, Box::new(edit)))
            .await
    }

    /// Sends messages that are no longer parked, such as those saved by a purge, to the work
    /// queue. It takes nothing from the parking lot.
    pub async fn restore(
        &mut self,
        mut messages: impl Iterator<Item = std::io::Result<Parked>> + Send,
        run: Run<'_>,
    ) -> Result<Report, Error> {
        let names = self.names_for(&run)?;
        let replayer = self.replayer(&names).await?;
        let drain = Drain::new(self, run).await?;
        drain.restore(&replayer, &mut messages).await
    }

    /// Deletes the selected messages. Each batch is first given to `save`, and stays parked if
    /// that fails.
    pub async fn purge(
        &mut self,
        selection: Selection,
        run: Run<'_>,
        save: impl FnMut(&[Parked]) -> std::io::Result<()> + Send,
    ) -> Result<Report, Error> {
        self.drain(selection, run, Action::Purge(Box::new(save)))
            .await
    }

    /// Says why this message cannot be published whole, if it cannot.
    pub fn check(&self, message: &Parked) -> Result<(), Error> {
        replay::properties(message, &self.names, self.connection.peer().frame_max).map(drop)
    }

    /// Lets others in. Dropping does too, but the broker logs a lost connection.
    pub async fn close(self) {
        tokio::join!(self.publishing.close(), self.copying.close());
        self.delete_exchanges().await;
        self.reading.close().await;
    }

    async fn drain(
        &self,
        mut selection: Selection,
        run: Run<'_>,
        action: Action<'_>,
    ) -> Result<Report, Error> {
        selection.begin();
        Drain::new(self, run).await?.take(selection, action).await
    }

    fn names_for(&self, run: &Run<'_>) -> Result<Names, Error> {
        let names = &self.names;
        match (run.to.as_deref(), names.is_foreign()) {
            (None, false) => Ok(names.clone()),
            (Some(to), false) if to == names.work => Ok(names.clone()),
            (Some(_), false) => Err(Error::invalid("it replays only to its own work queue")),
            (None, true) => Err(Error::invalid("say where to replay to, with `Run::to`")),
            (Some(to), true) if to == names.parked => {
                Err(Error::invalid("a queue cannot be replayed into itself"))
            }
            (Some(to), true) => (Names::new(to).map_err(|error| error.on_queue(to)))
                .map(|to| to.replaying_from(&names.parked)),
        }
    }

    async fn replayer<'a>(&self, names: &'a Names) -> Result<Replayer<'a>, Error> {
        match &names.way_out {
            Some(exchange) => {
                self.declare_way_out(exchange, &names.work).await?;
                // For the live messages that a paced replay still holds when it ends.
                self.declare_way_back().await?;
            }
            None => self.find_way_to_work_queue().await?,
        }
        let link = match self.publishing.connection().await {
            Ok(_) => self.publishing.clone(),
            // As at a connection limit. One connection does, though an alarm then holds up acks.
            Err(_) if self.connection.is_open() => self.reading.clone(),
            Err(error) => return Err(error),
        };
        Ok(Replayer::new(names, link, self))
    }

    async fn find_way_to_work_queue(&self) -> Result<(), Error> {
        let found = async {
            self.connection.find_queue(&self.names.work).await?;
            self.connection.find_exchange(&self.names.moves).await
        };
        match found.await {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(error.advise("start a worker, which declares it"))
            }
            // Some versions want configure permission to look. Publishing will tell.
            Err(error) if error.kind() == ErrorKind::Permission => Ok(()),
            found => found,
        }
    }

    fn reader(&self) -> Reader<'_> {
        Reader::new(self, Purpose::Look)
    }
}

impl fmt::Debug for ParkingLot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ParkingLot")
            .field("queue", &self.names.parked)
            .field("node", &self.connection.peer().node)
            .finish()
    }
}

/// How often the broker is asked again while we wait for it.
const POLL: Duration = Duration::from_millis(10);
