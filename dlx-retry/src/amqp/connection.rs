//! One open connection.

use std::error::Error as _;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lapin::tcp::{AMQPUriTcpExt, OwnedTLSConfig};
use lapin::uri::{AMQPScheme, AMQPUri};
use lapin::{AsyncTcpStream, Channel, ConnectionProperties};
use tokio::time::timeout;

use super::address::shown;
use super::wire::{Tap, Wire};
use super::{Server, Version, reactor};
use crate::{Error, ErrorKind, lock};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
/// Declaring a quorum queue while its leader is being elected takes several seconds.
const REQUEST_DEADLINE: Duration = Duration::from_secs(20);
const CLOSE_DEADLINE: Duration = Duration::from_secs(1);

/// Dropping it cuts the socket.
#[derive(Debug)]
pub(crate) struct Connection {
    lapin: lapin::Connection,
    pub(super) tap: Arc<Tap>,
    /// The URL without its password.
    pub(crate) node: String,
}

impl Connection {
    pub(super) async fn open(
        uri: AMQPUri,
        tls: &OwnedTLSConfig,
        name: &str,
    ) -> Result<Self, Error> {
        let node = shown(&uri);
        let deadline = uri.query.connection_timeout().unwrap_or(CONNECT_DEADLINE);
        let secure = uri.scheme == AMQPScheme::AMQPS;
        let tap = Arc::new(Tap::default());
        let error = match timeout(deadline, handshake(uri, tls, name, tap.clone())).await {
            Ok(Ok(lapin)) => return Ok(Self { lapin, tap, node }),
            Ok(Err(error)) if secure && is_tls_refusal(&error) => {
                Error::new(ErrorKind::Certificate, error).context("TLS failed")
            }
            Ok(Err(error)) => Error::at_login(&error),
            Err(_) => Error::new(ErrorKind::Unreachable, format!("no answer in {deadline:?}")),
        };
        tap.cut();
        Err(error.context(format!("cannot connect to {node}")))
    }

    pub(crate) fn server(&self) -> Server {
        self.tap.server.get().cloned().unwrap_or_default()
    }

    /// RabbitMQ's version. Any other server counts as older than every RabbitMQ.
    pub(crate) fn version(&self) -> Version {
        self.server().version()
    }

    pub(crate) fn frame_max(&self) -> usize {
        self.lapin.configuration().frame_max() as usize
    }

    pub(crate) fn is_open(&self) -> bool {
        self.lapin.status().connected() && !self.tap.closed.is_cancelled()
    }

    pub(crate) fn is_blocked(&self) -> bool {
        self.lapin.status().blocked()
    }

    /// Resolves once the connection is gone.
    pub(crate) async fn lost(&self) -> Error {
        self.tap.closed.cancelled().await;
        Error::new(
            ErrorKind::Unreachable,
            format!("the connection to {} was lost", self.node),
        )
    }

    pub(crate) fn cut(&self) {
        self.tap.cut();
    }

    pub(super) async fn close(&self) {
        // A blocked connection writes nothing, not even a close.
        if self.is_open() && !self.is_blocked() {
            let closed = async {
                // Cutting before lapin lets go of the socket would make it log an error.
                if self.lapin.close(200, "done".into()).await.is_ok() {
                    self.lost().await;
                }
            };
            let _ = timeout(CLOSE_DEADLINE, closed).await;
        }
        self.cut();
    }

    pub(crate) async fn channel(&self) -> Result<Channel, Error> {
        self.request(self.lapin.create_channel()).await
    }

    /// Awaits the broker's reply. A node that gives none is left, so that another can be tried.
    pub(crate) async fn request<T>(
        &self,
        request: impl Future<Output = lapin::Result<T>>,
    ) -> Result<T, Error> {
        tokio::select! {
            biased;
            reply = request => reply.map_err(|error| Error::amqp(&error)),
            error = self.lost() => Err(error),
            () = tokio::time::sleep(REQUEST_DEADLINE) => {
                if self.is_blocked() {
                    return Err(self.blocked());
                }
                self.cut();
                Err(Error::new(ErrorKind::Unreachable, format!("{} gave no answer in {REQUEST_DEADLINE:?}", self.node)))
            }
        }
    }

    pub(super) fn blocked(&self) -> Error {
        Error::new(
            ErrorKind::Blocked,
            format!(
                "{} has a memory or disk alarm, and takes no messages",
                self.node
            ),
        )
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.cut();
    }
}

async fn handshake(
    uri: AMQPUri,
    tls: &OwnedTLSConfig,
    name: &str,
    tap: Arc<Tap>,
) -> lapin::Result<lapin::Connection> {
    let socket = uri
        .connect_with_config_async(tls.as_ref(), &async_rs::Runtime::tokio_current())
        .await?;
    let wire = Mutex::new(Some(Wire::new(socket, tap)));
    let hand_over = async move |_, _| {
        let wire = lock(&wire)
            .take()
            .ok_or(io::Error::from(io::ErrorKind::NotConnected))?;
        Ok(AsyncTcpStream::Plain(wire))
    };
    let properties = ConnectionProperties::default().with_connection_name(name.into());
    lapin::Connection::connector(uri, reactor::runtime(), hand_over, properties).await
}

/// TLS libraries report a bad certificate, key or alert as bad data, and network faults otherwise.
fn is_tls_refusal(error: &lapin::Error) -> bool {
    let Some(error) = error
        .source()
        .and_then(|source| source.downcast_ref::<io::Error>())
    else {
        return false;
    };
    matches!(
        error.kind(),
        io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported
    ) || error.to_string().to_lowercase().contains("certificate")
}
