//! A TCP proxy on loopback that breaks connections on demand.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep, sleep_until};

use frames::{Event, Frames};

mod frames;

/// Forwards to a port on loopback until it is dropped.
pub struct Proxy {
    port: u16,
    state: Arc<State>,
    listener: JoinHandle<()>,
}

#[derive(Default)]
struct State {
    accepted: AtomicUsize,
    open: AtomicUsize,
    requests: AtomicUsize,
    cut_on_publish: AtomicBool,
    lose_publish: AtomicBool,
    faults: watch::Sender<Faults>,
}

/// Connections are numbered from 0, so "all that exist now" is "all below the count".
#[derive(Default)]
struct Faults {
    cut_below: usize,
    stalled_below: usize,
    refuse: bool,
    latency: Duration,
}

impl Proxy {
    /// Listens on a free port, and forwards to `target` on 127.0.0.1.
    pub async fn to(target: u16) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .await
            .expect("a free port");
        let port = listener.local_addr().expect("a bound socket").port();
        let state = Arc::new(State::default());
        let listener = tokio::spawn(accept(listener, target, state.clone()));
        Self {
            port,
            state,
            listener,
        }
    }

    /// The port that the proxy listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// An AMQP URL that leads through the proxy.
    pub fn url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}/%2f", self.port)
    }

    /// How many connections have been accepted so far, refused ones included.
    pub fn connections(&self) -> usize {
        self.state.accepted.load(SeqCst)
    }

    /// How many of them are still open.
    pub fn open_connections(&self) -> usize {
        self.state.open.load(SeqCst)
    }

    /// How many requests clients have sent, without publishes.
    pub fn requests(&self) -> usize {
        self.state.requests.load(SeqCst)
    }

    /// Drops every open connection.
    pub fn cut(&self) {
        self.change(|faults| faults.cut_below = self.connections());
    }

    /// While on, closes each new connection at once.
    pub fn refuse(&self, on: bool) {
        self.change(|faults| faults.refuse = on);
    }

    /// Silences every open connection both ways: not even a close gets through. New ones work.
    pub fn stall(&self) {
        self.change(|faults| faults.stalled_below = self.connections());
    }

    /// Ends a stall, and delivers what it held back.
    pub fn resume(&self) {
        self.change(|faults| faults.stalled_below = 0);
    }

    /// Delays all data by this much in each direction, without limiting throughput.
    pub fn latency(&self, one_way: Duration) {
        self.change(|faults| faults.latency = one_way);
    }

    /// Forwards the next `basic.publish` whole, swallows its confirm, and cuts that connection.
    pub fn cut_on_publish(&self) {
        self.state.cut_on_publish.store(true, SeqCst);
    }

    /// Drops the next `basic.publish` and all that follows it on that connection, and then cuts it.
    pub fn lose_publish(&self) {
        self.state.lose_publish.store(true, SeqCst);
    }

    fn change(&self, change: impl FnOnce(&mut Faults)) {
        self.state.faults.send_modify(change);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.listener.abort();
    }
}

async fn accept(listener: TcpListener, target: u16, state: Arc<State>) {
    let mut links = JoinSet::new();
    loop {
        let (client, _) = listener.accept().await.expect("the proxy accepts");
        let number = state.accepted.fetch_add(1, SeqCst);
        if !state.faults.borrow().refuse {
            let link = Link {
                number,
                state: state.clone(),
                doomed: AtomicBool::new(false),
            };
            let state = state.clone();
            state.open.fetch_add(1, SeqCst);
            links.spawn(async move {
                let _ = link.run(client, target).await;
                state.open.fetch_sub(1, SeqCst);
            });
        }
        while links.try_join_next().is_some() {}
    }
}

/// One proxied connection.
struct Link {
    number: usize,
    state: Arc<State>,
    /// This connection carries the publish that `cut_on_publish` was waiting for.
    doomed: AtomicBool,
}

/// Bytes, and when they are due.
type Chunk = (Instant, Vec<u8>);

/// How long a doomed connection stays open, for the broker to take a publish in, or for the
/// client to go on sending.
const LINGER: Duration = Duration::from_millis(500);

impl Link {
    async fn run(self, mut client: TcpStream, target: u16) -> io::Result<()> {
        let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, target)).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let (from_client, to_client) = client.split();
        let (from_server, to_server) = server.split();
        let (up, up_queue) = mpsc::channel(64);
        let (down, down_queue) = mpsc::channel(64);

        let upstream = async {
            tokio::join!(
                self.read_client(from_client, up),
                self.write(up_queue, to_server)
            )
        };
        let downstream = async {
            tokio::join!(
                self.read_server(from_server, down),
                self.write(down_queue, to_client)
            )
        };
        // A write that fails drops its queue, which ends the reader too.
        tokio::select! {
            biased;
            () = self.until(|faults| self.number < faults.cut_below) => {}
            _ = upstream => {}
            _ = downstream => {}
        }
        Ok(())
    }

    async fn read_client(&self, mut socket: ReadHalf<'_>, queue: mpsc::Sender<Chunk>) {
        let mut frames = Frames::default();
        while let Some(mut bytes) = read(&mut socket).await {
            for (event, end) in frames.feed(&bytes) {
                match event {
                    Event::Request => drop(self.state.requests.fetch_add(1, SeqCst)),
                    Event::PublishBegins if self.state.cut_on_publish.swap(false, SeqCst) => {
                        self.doomed.store(true, SeqCst);
                    }
                    Event::PublishBegins if self.state.lose_publish.swap(false, SeqCst) => {
                        return sleep(LINGER).await;
                    }
                    Event::ContentEnds if self.doomed.load(SeqCst) => {
                        bytes.truncate(end);
                        self.send(&queue, bytes).await;
                        return sleep(LINGER).await;
                    }
                    _ => {}
                }
            }
            if !self.send(&queue, bytes).await {
                return;
            }
        }
    }

    async fn read_server(&self, mut socket: ReadHalf<'_>, queue: mpsc::Sender<Chunk>) {
        while let Some(bytes) = read(&mut socket).await {
            if !self.doomed.load(SeqCst) && !self.send(&queue, bytes).await {
                return;
            }
        }
    }

    async fn send(&self, queue: &mpsc::Sender<Chunk>, bytes: Vec<u8>) -> bool {
        let due = Instant::now() + self.state.faults.borrow().latency;
        queue.send((due, bytes)).await.is_ok()
    }

    async fn write(&self, mut queue: mpsc::Receiver<Chunk>, mut socket: WriteHalf<'_>) {
        let flowing = |faults: &Faults| self.number >= faults.stalled_below;
        while let Some((due, bytes)) = queue.recv().await {
            // The timer rounds up to a millisecond, even for a time that has passed.
            if due > Instant::now() {
                sleep_until(due).await;
            }
            self.until(flowing).await;
            if socket.write_all(&bytes).await.is_err() {
                return;
            }
        }
        self.until(flowing).await;
    }

    async fn until(&self, condition: impl FnMut(&Faults) -> bool) {
        // This link keeps the sender alive, so the wait cannot fail.
        let _ = self.state.faults.subscribe().wait_for(condition).await;
    }
}

async fn read(socket: &mut ReadHalf<'_>) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(32 * 1024);
    let count = socket.read_buf(&mut bytes).await.ok()?;
    (count > 0).then_some(bytes)
}
