//! A broker's settings, and the files that carry them.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::{Ipv4Addr, SocketAddrV4};

use super::{Broker, BrokerError, Ports, choice};

/// Settings for a private [`Broker`].
///
/// ```no_run
/// # async fn test(certificate: Vec<u8>, key: Vec<u8>) -> Result<(), dlx_retry_broker::BrokerError> {
/// let broker = dlx_retry_broker::Broker::builder()
///     .file("cert.pem", certificate)
///     .file("key.pem", key)
///     .config("ssl_options.certfile = {cert.pem}")
///     .config("ssl_options.keyfile = {key.pem}")
///     .tls_listener()
///     .start()
///     .await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct BrokerBuilder {
    config: String,
    files: BTreeMap<String, Vec<u8>>,
    plugins: Vec<String>,
    feature_flags: Option<String>,
    pub(super) tls: bool,
    stock_timers: bool,
}

/// The variables that point RabbitMQ at the files from [`BrokerBuilder::render`].
pub(super) const FILE_VARIABLES: [(&str, &str); 3] = [
    ("RABBITMQ_CONFIG_FILE", "rabbitmq.conf"),
    ("RABBITMQ_ADVANCED_CONFIG_FILE", "advanced.config"),
    ("RABBITMQ_ENABLED_PLUGINS_FILE", "enabled_plugins"),
];

/// Brokers run side by side, so none may spin while idle or pin itself to the first cores.
pub(super) const ERLANG_FLAGS: &str = "+sbwt none +sbwtdcpu none +sbwtdio none +stbt u";

const SHORT_TIMERS: &str =
    "{dead_letter_worker_publisher_confirm_timeout, 5000}, {channel_tick_interval, 500}, ";

/// 3.10 can take the limit for 1024, and then stops accepting connections at 300 quorum queues.
const FILE_HANDLES: &str = "{file_handles_high_watermark, 16000}";

impl BrokerBuilder {
    /// Appends lines to `rabbitmq.conf`. `{NAME}` stands for the path of the
    /// [`file`](Self::file) called `NAME`.
    pub fn config(mut self, lines: impl AsRef<str>) -> Self {
        for line in lines.as_ref().lines() {
            self.config.extend([line.trim(), "\n"]);
        }
        self
    }

    /// Puts a file where the broker can read it. The name has no directory part.
    pub fn file(mut self, name: impl Into<String>, contents: impl Into<Vec<u8>>) -> Self {
        self.files.insert(name.into(), contents.into());
        self
    }

    /// Enables a plugin that comes with RabbitMQ, such as `rabbitmq_federation`.
    pub fn plugin(mut self, name: impl Into<String>) -> Self {
        self.plugins.push(name.into());
        self
    }

    /// Enables only these feature flags and the required ones, as on a broker that was upgraded.
    pub fn only_feature_flags(mut self, names: &[&str]) -> Self {
        let names = names.join(", ");
        self.feature_flags = Some(format!("{{forced_feature_flags_on_init, [{names}]}}, "));
        self
    }

    /// Also listens for AMQPS, on [`Broker::tls_port`]. Set `ssl_options` with
    /// [`config`](Self::config).
    pub fn tls_listener(mut self) -> Self {
        self.tls = true;
        self
    }

    /// Keeps RabbitMQ's own timers, as a benchmark should.
    ///
    /// Otherwise the broker offers a refused dead letter again after 5 seconds instead of
    /// 3 minutes, and checks consumer timeouts twice a second instead of once a minute.
    pub fn stock_timers(mut self) -> Self {
        self.stock_timers = true;
        self
    }

    /// Starts the broker and waits until it takes connections.
    pub async fn start(self) -> Result<Broker, BrokerError> {
        choice::start(&self).await
    }

    /// The files to put in `dir`, each with its path below `dir`.
    pub(super) fn render(
        &self,
        dir: &str,
        ip: Ipv4Addr,
        ports: Ports,
        management: u16,
    ) -> Result<Vec<(String, Vec<u8>)>, BrokerError> {
        let mut config = format!(
            "listeners.tcp.default = {ip}:{amqp}\n\
             management.tcp.ip = {ip}\n\
             management.tcp.port = {management}\n\
             loopback_users.guest = false\n\
             collect_statistics_interval = 500\n",
            amqp = ports.amqp,
        );
        if let Some(port) = ports.tls {
            let address = SocketAddrV4::new(ip, port);
            let _ = writeln!(config, "listeners.ssl.default = {address}");
        }
        config.push_str(&self.config);

        let mut files = Vec::new();
        for (name, contents) in &self.files {
            if name.is_empty() || name.contains(['/', '\\']) {
                let message = format!("the file name {name:?} is empty or has a directory part");
                return Err(BrokerError::new(message));
            }
            let path = format!("file-{name}");
            config = config.replace(&format!("{{{name}}}"), &format!("{dir}/{path}"));
            files.push((path, contents.clone()));
        }

        let timers = if self.stock_timers { "" } else { SHORT_TIMERS };
        let flags = self.feature_flags.as_deref().unwrap_or_default();
        let advanced = format!("[{{rabbit, [{timers}{flags}{FILE_HANDLES}]}}].\n");
        let more: String = self.plugins.iter().flat_map(|name| [", ", name]).collect();
        let plugins = format!("[rabbitmq_management{more}].\n");
        for ((_, name), text) in FILE_VARIABLES.iter().zip([config, advanced, plugins]) {
            files.push(((*name).to_owned(), text.into_bytes()));
        }
        Ok(files)
    }
}
