//! A broker in a container.
//!
//! Apart from the launch, everything goes through the `docker` command, because other processes do
//! it too: the reaper, and the other tests of the run.

mod launch;

use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::lookup_host;

use self::launch::launch;
use super::error::{BrokerError, Context};
use super::{Broker, BrokerBuilder, Details, Ports, Program, Reaper, probe};

const AMQP: u16 = 5672;
const AMQPS: u16 = 5671;
const MANAGEMENT: u16 = 15672;

fn docker(args: &[&str]) -> Program {
    Program::new("docker").args(args)
}

/// Returns the first of `images` that the engine has, or else pulls the very first.
pub(super) async fn obtain(images: &[&str]) -> Result<String, BrokerError> {
    check_engine().await?;
    for &image in images {
        if docker(&["image", "inspect", image]).output().await.is_ok() {
            return Ok(image.to_owned());
        }
    }
    let image = images[0];
    let pulled = docker(&["pull", "--quiet", image]).output().await;
    pulled.cannot(format_args!("pull {image}"))?;
    Ok(image.to_owned())
}

/// The engine must answer, and be on this machine, since the broker listens on its loopback.
async fn check_engine() -> Result<(), BrokerError> {
    let patience = Duration::from_secs(20);
    let context = docker(&["context", "inspect", "-f", "{{.Endpoints.docker.Host}}"]);
    // Not every `docker` has contexts: Podman's stand-in may not.
    let endpoint = context.output_within(patience).await.unwrap_or_default();
    if let Some(host) = network_host(endpoint.trim())
        && !is_loopback(host).await
    {
        return Err(BrokerError::new(format!(
            "the engine is on another machine, {host}, whose loopback the tests cannot reach"
        )));
    }
    docker(&["version"]).output_within(patience).await.map(drop)
}

/// The host in an endpoint such as `ssh://me@builder:22`. A socket or a pipe has none.
fn network_host(endpoint: &str) -> Option<&str> {
    let rest = (endpoint.strip_prefix("tcp://")).or_else(|| endpoint.strip_prefix("ssh://"))?;
    let host_and_port = rest.split('/').next()?.rsplit('@').next()?;
    match host_and_port.strip_prefix('[') {
        Some(ipv6) => ipv6.split(']').next(),
        None => host_and_port.split(':').next(),
    }
}

async fn is_loopback(host: &str) -> bool {
    let addresses = lookup_host((host, 0)).await.into_iter().flatten();
    addresses
        .map(|address| address.ip())
        .any(|ip| ip.is_loopback() || ip.is_unspecified())
}

pub(super) async fn start(image: &str, builder: &BrokerBuilder) -> Result<Broker, BrokerError> {
    let name = format!("dlx-retry-{:016x}", fastrand::Rng::new().u64(..));
    let reaper = Reaper::for_container(&name)?;
    let launched = launch(&name, image, builder).await;
    launched.cannot(format_args!("start {image}"))?;
    match await_boot(&name, image, builder).await {
        Ok(details) => Ok(Broker {
            details,
            reaper: Some(reaper),
        }),
        Err(error) => Err(error.with_log(&log(&name).await)),
    }
}

async fn await_boot(
    name: &str,
    image: &str,
    builder: &BrokerBuilder,
) -> Result<Details, BrokerError> {
    let tls = if builder.tls {
        Some(published(name, AMQPS).await?)
    } else {
        None
    };
    let ports = Ports {
        amqp: published(name, AMQP).await?,
        tls,
    };
    let management = published(name, MANAGEMENT).await?;
    let boot = probe::Boot::begin(ports.amqp);
    let state = docker(&["container", "inspect", "-f", "{{.State.Running}}", name]);
    let version = loop {
        let running = state.output().await?.trim() == "true";
        if let Some(version) = boot.check(running).await? {
            break version;
        }
    };
    let origin = format!("container from {image}");
    let ctl = docker(&["exec", name, "rabbitmqctl"]);
    Ok(Details::local(origin, version, ports, management, ctl))
}

/// The port on this machine that leads to the container's `port`.
async fn published(name: &str, port: u16) -> Result<u16, BrokerError> {
    let query = docker(&["port", name, &format!("{port}/tcp")]);
    let printed = query.output().await.cannot("find the broker's port")?;
    let address = printed.lines().next().unwrap_or_default();
    let address: SocketAddr = address.parse().cannot("read the broker's port")?;
    Ok(address.port())
}

/// A failure to boot may be explained on either stream.
async fn log(name: &str) -> String {
    let output = docker(&["logs", name]).command().output().await;
    let both = output.map(|output| [output.stderr, output.stdout].concat());
    String::from_utf8_lossy(&both.unwrap_or_default()).into_owned()
}
