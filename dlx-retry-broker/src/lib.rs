//! A throwaway RabbitMQ for tests. dlx-retry offers it as `testing::Broker`.

#![warn(missing_docs)]

mod builder;
mod choice;
mod command;
mod container;
mod error;
#[cfg(unix)]
mod install;
mod lock;
#[cfg(unix)]
mod node;
#[cfg(unix)]
mod port;
mod private_dir;
mod probe;
mod reaper;
mod shared;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use builder::BrokerBuilder;
use command::Program;
pub use error::BrokerError;
#[cfg(unix)]
pub use node::Node;
use reaper::Reaper;

/// A real RabbitMQ that listens on loopback only and leaves nothing behind, even when the test
/// process is killed.
///
/// ```no_run
/// # async fn test() -> Result<(), dlx_retry_broker::BrokerError> {
/// let broker = dlx_retry_broker::Broker::shared().await?;
/// println!("connect to {}", broker.url());
/// # Ok(())
/// # }
/// ```
///
/// It is the first of these that the machine can supply:
///
/// 1. a container from the `rabbitmq:VERSION-management` image, or from a local image tagged
///    `dlx-retry-rabbitmq:VERSION`, which saves the pull. The `docker` command on `PATH` runs it,
///    so its context or `DOCKER_HOST` chooses the engine, which must be on this machine;
/// 2. `rabbitmq-server` from `PATH` (Unix only);
/// 3. conda-forge's RabbitMQ, which `micromamba` installs under `target/` (Unix only).
///
/// | variable | effect |
/// |---|---|
/// | `DLX_RETRY_TEST_VERSION` | The RabbitMQ version, such as `3.13.7`. Any other is an error. Unset, it is 4.2.5, or whichever is on `PATH`. |
/// | `DLX_RETRY_TEST_IMAGE` | The image to run, with no fallback. `none` leaves Docker out. |
/// | `DLX_RETRY_TEST_URL` | The `amqp://` URL of a running broker for [`Broker::shared`] to use. |
/// | `DLX_RETRY_TEST_MANAGEMENT_URL` | That broker's management API. |
///
/// `AMQP_ADDR` is never read, because it may name production.
pub struct Broker {
    details: Details,
    /// Absent when the broker outlives this value.
    reaper: Option<Reaper>,
}

/// All that another process needs in order to use a broker.
#[derive(Serialize, Deserialize)]
struct Details {
    origin: String,
    version: String,
    url: String,
    ports: Ports,
    management_url: Option<String>,
    ctl: Option<Program>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Ports {
    amqp: u16,
    tls: Option<u16>,
}

impl Broker {
    /// The one broker of this test run, started by the first caller and removed when the run ends.
    ///
    /// A run is one `cargo test` or `cargo nextest run`, with all of its test binaries and
    /// doctests. Outside cargo it is this process. Tests share the broker, so give each its own
    /// queue names, and raise alarms only on a broker from [`Broker::start`].
    pub async fn shared() -> Result<Self, BrokerError> {
        let details = shared::find_or_start().await?;
        Ok(Self {
            details,
            reaper: None,
        })
    }

    /// Starts a private broker. Dropping it blocks until it has been removed.
    pub async fn start() -> Result<Self, BrokerError> {
        Self::builder().start().await
    }

    /// Configures a private broker.
    pub fn builder() -> BrokerBuilder {
        BrokerBuilder::default()
    }

    /// The AMQP URL, such as `amqp://guest:guest@127.0.0.1:20517/%2f`.
    pub fn url(&self) -> &str {
        &self.details.url
    }

    /// The AMQP port.
    pub fn port(&self) -> u16 {
        self.details.ports.amqp
    }

    /// The AMQPS port, if [`BrokerBuilder::tls_listener`] asked for one.
    pub fn tls_port(&self) -> Option<u16> {
        self.details.ports.tls
    }

    /// The root of the management UI and API, such as `http://127.0.0.1:20518`. The user and the
    /// password are both `guest`.
    ///
    /// # Panics
    ///
    /// If `DLX_RETRY_TEST_URL` named the broker and `DLX_RETRY_TEST_MANAGEMENT_URL` is not set.
    pub fn management_url(&self) -> &str {
        self.details
            .management_url
            .as_deref()
            .expect("set DLX_RETRY_TEST_MANAGEMENT_URL along with DLX_RETRY_TEST_URL")
    }

    /// The version that the broker itself reports, such as `4.2.5`.
    pub fn version(&self) -> &str {
        &self.details.version
    }

    /// Runs `rabbitmqctl` with these arguments and returns what it printed.
    ///
    /// It fails on a broker named by `DLX_RETRY_TEST_URL`.
    pub async fn ctl(&self, args: &[&str]) -> Result<String, BrokerError> {
        let ctl = self.details.ctl.as_ref().ok_or_else(|| {
            BrokerError::new("rabbitmqctl cannot reach a broker named by DLX_RETRY_TEST_URL")
        })?;
        ctl.clone().args(args).output().await
    }
}

impl Details {
    fn local(origin: String, version: String, ports: Ports, management: u16, ctl: Program) -> Self {
        Self {
            origin,
            version,
            url: format!("amqp://guest:guest@127.0.0.1:{}/%2f", ports.amqp),
            ports,
            management_url: Some(format!("http://127.0.0.1:{management}")),
            ctl: Some(ctl),
        }
    }
}

impl fmt::Display for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (version, origin) = (self.version(), &self.details.origin);
        write!(f, "RabbitMQ {version} ({origin}) on port {}", self.port())
    }
}

// Not derived: the URL of a running broker may hold a real password.
impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Broker({self})")
    }
}
