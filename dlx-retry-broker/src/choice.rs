//! Which kind of broker this machine can supply.

use super::{Broker, BrokerBuilder, BrokerError, container};

const DEFAULT_VERSION: &str = "4.2.5";

/// What the environment asks for.
#[derive(Hash)]
pub(super) struct Wanted {
    version: Option<String>,
    image: Option<String>,
}

/// An empty variable counts as unset, which is how CI matrices spell it.
pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Wanted {
    pub(super) fn from_env() -> Result<Self, BrokerError> {
        let version = variable("DLX_RETRY_TEST_VERSION");
        if let Some(version) = &version
            && !version
                .split('.')
                .map(|n| n.parse::<u32>().is_ok())
                .eq([true; 3])
        {
            return Err(BrokerError::new(format!(
                "DLX_RETRY_TEST_VERSION is {version:?}; write it in full, like {DEFAULT_VERSION}"
            )));
        }
        let image = variable("DLX_RETRY_TEST_IMAGE");
        Ok(Self { version, image })
    }

    /// The version to fetch.
    pub(super) fn version(&self) -> &str {
        self.version.as_deref().unwrap_or(DEFAULT_VERSION)
    }

    #[cfg(unix)]
    pub(super) fn names_a_version(&self) -> bool {
        self.version.is_some()
    }

    pub(super) fn check(&self, found: &str) -> Result<(), BrokerError> {
        match &self.version {
            Some(wanted) if wanted != found => Err(BrokerError::new(format!(
                "found RabbitMQ {found}, but DLX_RETRY_TEST_VERSION asks for {wanted}"
            ))),
            _ => Ok(()),
        }
    }
}

/// Only a broker that is not to be had falls through. One that fails to boot is an error, since
/// its configuration would fail on the next kind too.
pub(super) async fn start(builder: &BrokerBuilder) -> Result<Broker, BrokerError> {
    let wanted = Wanted::from_env()?;
    let image = match wanted.image.as_deref() {
        Some("none") => Err(BrokerError::new("DLX_RETRY_TEST_IMAGE is `none`")),
        Some(named) => Ok(container::obtain(&[named]).await?),
        None => {
            let official = format!("rabbitmq:{}-management", wanted.version());
            let local = format!("dlx-retry-rabbitmq:{}", wanted.version());
            container::obtain(&[&official, &local]).await
        }
    };
    let broker = match image {
        Ok(image) => container::start(&image, builder).await?,
        Err(no_docker) => native(&wanted, builder, no_docker).await?,
    };
    wanted.check(broker.version())?;
    if builder.tls {
        check_tls_listener(&broker).await?;
    }
    Ok(broker)
}

/// It opens after the plain listener, and if it cannot, RabbitMQ boots without it.
async fn check_tls_listener(broker: &Broker) -> Result<(), BrokerError> {
    let query = "rabbit:await_startup(), rabbit_networking:node_listeners(node()).";
    if broker.ctl(&["eval", query]).await?.contains("amqp/ssl") {
        return Ok(());
    }
    Err(BrokerError::new(
        "RabbitMQ opened no TLS listener; check ssl_options.certfile and ssl_options.keyfile",
    ))
}

#[cfg(unix)]
async fn native(
    wanted: &Wanted,
    builder: &BrokerBuilder,
    no_docker: BrokerError,
) -> Result<Broker, BrokerError> {
    let install = super::install::find(wanted)
        .await
        .map_err(|no_native| none_available(&no_docker, &no_native))?;
    let cookie = super::node::random_cookie();
    let node = super::Node::from_install(install, "rabbit", &cookie, builder).await?;
    node.into_broker().await
}

#[cfg(not(unix))]
async fn native(
    _: &Wanted,
    _: &BrokerBuilder,
    no_docker: BrokerError,
) -> Result<Broker, BrokerError> {
    let no_native = BrokerError::new("- rabbitmq-server and micromamba: used on Unix only");
    Err(none_available(&no_docker, &no_native))
}

fn none_available(no_docker: &BrokerError, no_native: &BrokerError) -> BrokerError {
    BrokerError::new(format!(
        "no RabbitMQ to test against. Provide one of these:\n\
         - Docker: {no_docker}\n\
         {no_native}\n\
         - a running broker, for `Broker::shared` only: set DLX_RETRY_TEST_URL"
    ))
}
