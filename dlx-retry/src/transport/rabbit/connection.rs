//! A lapin connection.

use std::error::Error as _;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use lapin::tcp::{AMQPUriTcpExt, OwnedTLSConfig};
use lapin::uri::{AMQPScheme, AMQPUri};
use lapin::{AsyncTcpStream, ConnectionProperties};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::address::shown;
use super::channel::RabbitChannel;
use super::wire::{Tap, Wire};
use super::{convert, reactor};
use crate::model::{Error, ErrorKind};
use crate::support::lock;
use crate::transport::api::{Peer, RawChannel, RawConnection, Reply};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);

pub(super) struct RabbitConnection {
    lapin: lapin::Connection,
    tap: Arc<Tap>,
    peer: Peer,
}

impl RabbitConnection {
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
            Ok(Ok(lapin)) => {
                let peer = Peer {
                    server: tap.server.get().cloned().unwrap_or_default(),
                    node,
                    frame_max: lapin.configuration().frame_max() as usize,
                    channel_max: lapin.configuration().channel_max().into(),
                };
                return Ok(Self { lapin, tap, peer });
            }
            Ok(Err(error)) if secure && is_tls_refusal(&error) => {
                Error::from_source(ErrorKind::Certificate, error).context("TLS failed")
            }
            Ok(Err(error)) => convert::error_at_login(error),
            Err(_) => Error::new(ErrorKind::Unreachable, format!("no answer in {deadline:?}")),
        };
        tap.cut();
        Err(error.context(format!("cannot connect to {node}")))
    }
}

impl RawConnection for RabbitConnection {
    fn peer(&self) -> &Peer {
        &self.peer
    }

    fn closed(&self) -> &CancellationToken {
        &self.tap.closed
    }

    fn is_open(&self) -> bool {
        self.lapin.status().connected() && !self.tap.closed.is_cancelled()
    }

    fn is_blocked(&self) -> bool {
        self.lapin.status().blocked()
    }

    fn channel(&self) -> Reply<'_, Arc<dyn RawChannel>> {
        Box::pin(async {
            let lapin = self.lapin.create_channel().await.map_err(convert::error)?;
            let tap = self.tap.clone();
            Ok(Arc::new(RabbitChannel::new(lapin, tap)) as _)
        })
    }

    fn cut(&self) {
        self.tap.cut();
    }

    fn close(&self) -> Reply<'_, ()> {
        Box::pin(async {
            let closed = self.lapin.close(200, "done".into()).await;
            closed.map_err(convert::error)?;
            // Cutting before lapin lets go of the socket would make it log an error.
            self.tap.closed.cancelled().await;
            Ok(())
        })
    }
}

impl Drop for RabbitConnection {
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
