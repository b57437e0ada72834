//! The options that say where the broker is.

use std::path::{Path, PathBuf};

use dlx_retry::Address;

use crate::exit::{Code, Outcome};
use crate::terminal;
use crate::work::session::Session;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Broker")]
pub(crate) struct Broker {
    /// The broker, or several nodes joined by commas
    #[arg(long, global = true, env = "AMQP_ADDR", hide_env_values = true)]
    #[arg(default_value = "amqp://localhost:5672")]
    url: String,

    /// The management API, such as http://localhost:15672, for patterns, status, ui, check, plan and replay.
    /// The vhost comes from --url, and so does the account unless this names one
    #[arg(long, global = true, value_name = "URL")]
    #[arg(env = "DLX_MANAGEMENT_URL", hide_env_values = true)]
    pub(crate) management: Option<String>,

    /// Also trust the certificates in this PEM file
    #[arg(long, global = true, value_name = "FILE", env = "DLX_CA")]
    ca: Option<PathBuf>,

    /// Present this PEM client certificate
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        env = "DLX_CERT",
        requires = "key"
    )]
    cert: Option<PathBuf>,

    /// The client certificate's unencrypted PEM key
    #[arg(
        long,
        global = true,
        value_name = "FILE",
        env = "DLX_KEY",
        requires = "cert"
    )]
    key: Option<PathBuf>,
}

impl Broker {
    pub(crate) fn address(&self) -> Outcome<Address> {
        let mut address = Address::from(&self.url);
        if let Some(certificates) = self.ca_pem()? {
            address = address.ca_pem(certificates);
        }
        if let Some((chain, key)) = self.identity_pem()? {
            address = address.identity_pem(chain, key);
        }
        Ok(address)
    }

    pub(crate) fn ca_pem(&self) -> Outcome<Option<String>> {
        self.ca.as_deref().map(read_pem).transpose()
    }

    pub(crate) fn identity_pem(&self) -> Outcome<Option<(String, String)>> {
        let paths = self.cert.as_deref().zip(self.key.as_deref());
        paths
            .map(|(chain, key)| Ok((read_pem(chain)?, read_pem(key)?)))
            .transpose()
    }

    /// Runs `work`, and closes what it has opened however it ends.
    pub(crate) async fn with_session<T>(
        &self,
        work: impl AsyncFnOnce(&mut Session) -> Outcome<T>,
    ) -> Outcome<T> {
        let mut session = Session::new(self.address()?, Some(warn_if_untested));
        let outcome = work(&mut session).await;
        session.close().await;
        outcome
    }
}

pub(crate) fn warn_if_untested(server: Option<String>) {
    if let Some(server) = server {
        terminal::tell(format!(
            "warning: the server, {server}, isn't RabbitMQ, and is untested"
        ));
    }
}

fn read_pem(path: &Path) -> Outcome<String> {
    std::fs::read_to_string(path)
        .map_err(|error| Code::Usage.because(format!("cannot read {}: {error}", path.display())))
}
