//! Finding out whether a broker is up, and which version it is.

use std::io;
use std::time::Duration;

use lapin::types::AMQPValue;
use lapin::types::parsing::parse_field_table;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use super::BrokerError;

/// Generous, because a test run may boot many brokers at once on few cores.
const BOOT_LIMIT: Duration = Duration::from_secs(240);
const PAUSE: Duration = Duration::from_millis(200);

/// The wait for a broker to boot.
pub(super) struct Boot {
    port: u16,
    began: Instant,
}

impl Boot {
    pub(super) fn begin(port: u16) -> Self {
        Self {
            port,
            began: Instant::now(),
        }
    }

    /// Gives the version once the broker is up. Until then it pauses and gives `None`.
    ///
    /// RabbitMQ opens its AMQP listeners after its plugins, so management is up by then too.
    pub(super) async fn check(&self, running: bool) -> Result<Option<String>, BrokerError> {
        if !running {
            return Err(BrokerError::new("RabbitMQ stopped while booting"));
        }
        if let Ok(version) = version("127.0.0.1", self.port).await {
            return Ok(Some(version));
        }
        if self.began.elapsed() > BOOT_LIMIT {
            return Err(BrokerError::new(format!(
                "RabbitMQ did not boot in {BOOT_LIMIT:?}"
            )));
        }
        sleep(PAUSE).await;
        Ok(None)
    }
}

/// Reads the version from the broker's greeting, `connection.start`, which needs no login.
pub(super) async fn version(host: &str, port: u16) -> io::Result<String> {
    let greeting = async {
        let mut socket = TcpStream::connect((host, port)).await?;
        socket.write_all(b"AMQP\0\0\x09\x01").await?;
        let mut type_and_channel = [0; 3];
        socket.read_exact(&mut type_and_channel).await?;
        let size = socket.read_u32().await?;
        let mut payload = Vec::new();
        socket.take(size.into()).read_to_end(&mut payload).await?;
        io::Result::Ok(payload)
    };
    let payload = timeout(Duration::from_secs(10), greeting).await??;
    version_in(&payload).ok_or_else(|| io::Error::other("the answer is not an AMQP 0-9-1 greeting"))
}

fn version_in(payload: &[u8]) -> Option<String> {
    // Class 10, method 10, protocol 0-9, and then the server's properties.
    let (_, properties) = parse_field_table(payload.strip_prefix(&[0, 10, 0, 10, 0, 9])?).ok()?;
    match properties.inner().get("version")? {
        AMQPValue::LongString(version) => Some(version.to_string()),
        _ => None,
    }
}
