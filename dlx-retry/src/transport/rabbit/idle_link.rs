//! Just enough AMQP 1.0 to become a queue's consumer for a moment without being sent a message.
//!
//! A consumer in AMQP 0-9-1 is sent a message as soon as it exists. In AMQP 1.0, which RabbitMQ 4
//! serves on the same port, a link gets none until it grants credit, and these never do.

use std::io;
use std::time::Duration;

use async_rs::Tokio;
use async_rs::traits::Reactor;
use futures_util::{AsyncReadExt, AsyncWriteExt};
use lapin::AsyncTcpStream;
use lapin::tcp::{AMQPUriTcpExt, OwnedTLSConfig};
use lapin::uri::{AMQPUri, SASLMechanism};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::time::timeout;

use super::address::{Address, shown};
use super::link_frames::{self as frames, Frame, Value};
use crate::model::{Error, ErrorKind};

const DEADLINE: Duration = Duration::from_secs(10);
/// The frames that we are sent are all small.
const MAX_FRAME: usize = 64 << 10;

/// An AMQP 1.0 connection.
pub(super) struct IdleLinks {
    socket: AsyncTcpStream<<Tokio as Reactor>::TcpStream>,
}

impl IdleLinks {
    /// Connects to the first node that answers, trying `preferred` first.
    pub(super) async fn open(
        address: &Address,
        preferred: &str,
        name: &str,
    ) -> Result<Self, Error> {
        let mut nodes = address.nodes()?;
        nodes.sort_by_key(|node| shown(node) != preferred);
        let mut outcome = Err(Error::invalid("there is no node to connect to"));
        for node in &nodes {
            outcome = in_time(Self::connect(node, &address.tls, name))
                .await
                .map_err(|error| {
                    error.context(format!("cannot connect to {} with AMQP 1.0", shown(node)))
                });
            if !outcome.as_ref().is_err_and(Error::is_transient) {
                break;
            }
        }
        outcome
    }

    /// Attaches to the queue and leaves again. A refusal ends only its own session.
    pub(super) async fn attach_briefly(&mut self, queue: &str) -> Result<(), Error> {
        let address = format!("/queues/{}", utf8_percent_encode(queue, NON_ALPHANUMERIC));
        in_time(async {
            self.send(&frames::begin()).await?;
            self.send(&frames::attach_receiver(&address)).await?;
            let mut refusal = None;
            let answer = self.until(&[frames::ATTACH, frames::END], &mut refusal);
            let answer = answer.await?;
            self.send(&frames::bare(frames::END)).await?;
            if answer != frames::END {
                self.until(&[frames::END], &mut refusal).await?;
            }
            refusal.map_or(Ok(()), Err)
        })
        .await
    }

    pub(super) async fn disconnect(mut self) {
        let closed = async {
            self.send(&frames::bare(frames::CLOSE)).await?;
            self.until(&[frames::CLOSE], &mut None).await?;
            self.socket.close().await.map_err(lost)
        };
        let _ = in_time(closed).await;
    }

    async fn connect(node: &AMQPUri, tls: &OwnedTLSConfig, name: &str) -> Result<Self, Error> {
        let runtime = async_rs::Runtime::tokio_current();
        let socket = node.connect_with_config_async(tls.as_ref(), &runtime).await;
        let mut links = Self {
            socket: socket.map_err(lost)?,
        };
        let account = &node.authority.userinfo;
        let (mechanism, response) = match node.query.auth_mechanism {
            Some(SASLMechanism::External) => ("EXTERNAL", String::new()),
            Some(SASLMechanism::Anonymous) => ("ANONYMOUS", String::new()),
            _ => (
                "PLAIN",
                format!("\0{}\0{}", account.username, account.password),
            ),
        };
        links.greet(frames::SASL_GREETING).await?;
        links.until(&[frames::SASL_MECHANISMS], &mut None).await?;
        let login = [Value::Symbol(mechanism), Value::Binary(response.as_bytes())];
        links
            .send(&frames::frame(frames::SASL_INIT, &login))
            .await?;
        if !links.receive().await?.is_login_accepted() {
            return Err(Error::new(ErrorKind::Credentials, "the login was refused"));
        }
        links.greet(frames::GREETING).await?;
        let vhost = format!("vhost:{}", node.vhost);
        let open = [Value::Text(name), Value::Text(&vhost)];
        links.send(&frames::frame(frames::OPEN, &open)).await?;
        links.until(&[frames::OPEN], &mut None).await?;
        Ok(links)
    }

    async fn greet(&mut self, greeting: [u8; 8]) -> Result<(), Error> {
        self.send(&greeting).await?;
        let mut answer = [0; 8];
        self.socket.read_exact(&mut answer).await.map_err(lost)?;
        if answer != greeting {
            return Err(Error::new(ErrorKind::Refused, "it doesn't speak AMQP 1.0"));
        }
        Ok(())
    }

    /// Reads up to a frame of one of these kinds, and notes the first refusal on the way.
    async fn until(&mut self, kinds: &[u8], refusal: &mut Option<Error>) -> Result<u8, Error> {
        loop {
            let frame = self.receive().await?;
            *refusal = refusal.take().or(frame.refusal());
            match frame.kind() {
                Some(kind) if kinds.contains(&kind) => return Ok(kind),
                Some(frames::CLOSE) => {
                    let _ = self.send(&frames::bare(frames::CLOSE)).await;
                    let cause = refusal.as_ref().map_or("no cause given", Error::message);
                    return Err(Error::new(ErrorKind::Unreachable, cause));
                }
                _ => {}
            }
        }
    }

    async fn send(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.socket.write_all(bytes).await.map_err(lost)?;
        self.socket.flush().await.map_err(lost)
    }

    async fn receive(&mut self) -> Result<Frame, Error> {
        let mut size = [0; 4];
        self.socket.read_exact(&mut size).await.map_err(lost)?;
        let size = u32::from_be_bytes(size) as usize;
        if !(8..=MAX_FRAME).contains(&size) {
            return Err(lost(io::ErrorKind::InvalidData.into()));
        }
        let mut rest = vec![0; size - 4];
        self.socket.read_exact(&mut rest).await.map_err(lost)?;
        Ok(Frame::after_size(rest))
    }
}

async fn in_time<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let late = |_| Error::new(ErrorKind::Unreachable, format!("no answer in {DEADLINE:?}"));
    timeout(DEADLINE, work).await.map_err(late)?
}

fn lost(error: io::Error) -> Error {
    Error::from_source(ErrorKind::Unreachable, error)
}
