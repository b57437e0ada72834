//! The socket under lapin, which we keep a hand on.
//!
//! lapin doesn't give out the server's name, cannot close a blocked connection, credits a
//! returned message to the wrong publish, and drops the connection on a message that it cannot
//! parse. Seeing the bytes first settles all four.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, ready};

use async_rs::Tokio;
use async_rs::traits::Reactor;
use futures_util::task::AtomicWaker;
use futures_util::{AsyncRead, AsyncWrite};
use lapin::AsyncTcpStream;
use tokio_util::sync::CancellationToken;

use super::returns::Returns;
use super::screen::{Screen, Sighting};
use crate::support::lock;
use crate::transport::server::Server;

type Socket = AsyncTcpStream<<Tokio as Reactor>::TcpStream>;

pub(super) struct Wire {
    socket: Socket,
    screen: Screen,
    tap: Arc<Tap>,
}

/// What the rest of the library sees of a wire.
#[derive(Debug, Default)]
pub(super) struct Tap {
    pub(super) server: OnceLock<Server>,
    /// Fires when the wire is cut, or when lapin lets go of it.
    pub(super) closed: CancellationToken,
    reader: AtomicWaker,
    pub(super) returns: Mutex<Returns>,
}

impl Tap {
    /// Fails the connection at once, whatever it is waiting for.
    pub(super) fn cut(&self) {
        self.closed.cancel();
        self.reader.wake();
    }

    fn note(&self, sighting: Sighting) {
        match sighting {
            Sighting::Server(server) => drop(self.server.set(server)),
            Sighting::Return(returned) => lock(&self.returns).add(returned),
        }
    }
}

impl Wire {
    pub(super) fn new(socket: Socket, tap: Arc<Tap>) -> Self {
        Self {
            socket,
            screen: Screen::default(),
            tap,
        }
    }

    fn socket(&mut self) -> io::Result<Pin<&mut Socket>> {
        if self.tap.closed.is_cancelled() {
            return Err(io::Error::new(
                io::ErrorKind::ConnectionAborted,
                "closed by this client",
            ));
        }
        Ok(Pin::new(&mut self.socket))
    }

    /// With TLS 1.3 the broker refuses our certificate only after the handshake: it sends an alert
    /// and resets the connection. If our first write meets that reset, the cause is still unread.
    fn with_cause<T>(
        &mut self,
        cx: &mut Context<'_>,
        written: io::Result<T>,
    ) -> Poll<io::Result<T>> {
        if written.is_err()
            && self.tap.server.get().is_none()
            && let Err(alert) = ready!(self.socket()?.poll_read(cx, &mut [0]))
            && alert.kind() == io::ErrorKind::InvalidData
        {
            return Poll::Ready(Err(alert));
        }
        Poll::Ready(written)
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        self.tap.closed.cancel();
    }
}

impl AsyncRead for Wire {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let this = &mut *self;
        this.tap.reader.register(cx.waker());
        this.socket()?;
        loop {
            let taken = this.screen.take(out);
            if taken > 0 || out.is_empty() {
                return Poll::Ready(Ok(taken));
            }
            let read = ready!(Pin::new(&mut this.socket).poll_read(cx, this.screen.space()))?;
            if read == 0 {
                return Poll::Ready(Ok(0));
            }
            this.screen
                .filled(read, &mut |sighting| this.tap.note(sighting));
        }
    }
}

impl AsyncWrite for Wire {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(self.socket()?.poll_write(cx, bytes));
        self.with_cause(cx, written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(self.socket()?.poll_write_vectored(cx, slices));
        self.with_cause(cx, written)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let written = ready!(self.socket()?.poll_flush(cx));
        self.with_cause(cx, written)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket()
            .map_or(Poll::Ready(Ok(())), |socket| socket.poll_close(cx))
    }
}
