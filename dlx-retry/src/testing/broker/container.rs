//! A broker in a container.
//!
//! testcontainers starts it. What comes later goes through the `docker` command, because it is
//! done by other processes: the reaper, and the other tests of the run.

use std::net::Ipv4Addr;
use std::time::Duration;

use testcontainers::bollard::models::{HostConfig, PortBinding};
use testcontainers::core::IntoContainerPort;
use testcontainers::runners::AsyncRunner;
use testcontainers::{ContainerRequest, GenericImage, ImageExt};

use super::builder::{ERLANG_FLAGS, FILE_VARIABLES};
use super::error::{BrokerError, Context};
use super::{Broker, BrokerBuilder, Details, Ports, Program, Reaper, probe};

const AMQP: u16 = 5672;
const AMQPS: u16 = 5671;
const MANAGEMENT: u16 = 15672;
const CONFIG_DIR: &str = "/etc/dlx-retry";

fn docker(args: &[&str]) -> Program {
    Program::new("docker").args(args)
}

/// Returns the first of `images` that the engine has, or else pulls the very first.
pub(super) async fn obtain(images: &[&str]) -> Result<String, BrokerError> {
    let patience = Duration::from_secs(20);
    docker(&["version"]).output_within(patience).await?;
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

pub(super) async fn start(image: &str, builder: &BrokerBuilder) -> Result<Broker, BrokerError> {
    let name = format!("dlx-retry-{:016x}", fastrand::Rng::new().u64(..));
    let request = request(image, builder)?.with_container_name(&name);
    let reaper = Reaper::for_container(&name)?;
    let container = request
        .start()
        .await
        .cannot(format_args!("start {image}"))?;

    let booted = async {
        let published = async |port: u16| {
            let found = container.get_host_port_ipv4(port).await;
            found.cannot("find the broker's port")
        };
        let tls = if builder.tls {
            Some(published(AMQPS).await?)
        } else {
            None
        };
        let ports = Ports {
            amqp: published(AMQP).await?,
            tls,
        };
        let boot = probe::Boot::begin(ports.amqp);
        let version = loop {
            let running = container
                .is_running()
                .await
                .cannot("inspect the container")?;
            if let Some(version) = boot.check(running).await? {
                break version;
            }
        };
        let origin = format!("container from {image}");
        let ctl = docker(&["exec", &name, "rabbitmqctl"]);
        Ok::<_, BrokerError>(Details::local(
            origin,
            version,
            ports,
            published(MANAGEMENT).await?,
            ctl,
        ))
    };
    match booted.await {
        Ok(details) => {
            // The reaper removes it. This handle would need a runtime to be dropped in.
            std::mem::forget(container);
            Ok(Broker {
                details,
                reaper: Some(reaper),
            })
        }
        Err(error) => {
            let mut log = container.stderr_to_vec().await.unwrap_or_default();
            log.extend(container.stdout_to_vec().await.unwrap_or_default());
            Err(error.with_log(&String::from_utf8_lossy(&log)))
        }
    }
}

fn request(
    image: &str,
    builder: &BrokerBuilder,
) -> Result<ContainerRequest<GenericImage>, BrokerError> {
    // A colon before the last slash is a registry's port.
    let (repository, tag) = image
        .rsplit_once(':')
        .filter(|(_, tag)| !tag.contains('/'))
        .unwrap_or((image, "latest"));
    let ports = Ports {
        amqp: AMQP,
        tls: builder.tls.then_some(AMQPS),
    };
    let exposed: Vec<u16> = [AMQP, MANAGEMENT].into_iter().chain(ports.tls).collect();

    let mut request = exposed
        .iter()
        .fold(GenericImage::new(repository, tag), |image, port| {
            image.with_exposed_port(port.tcp())
        })
        .with_env_var("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", ERLANG_FLAGS)
        .with_host_config_modifier(move |host| publish_on_loopback(host, &exposed));
    for (variable, file) in FILE_VARIABLES {
        request = request.with_env_var(variable, format!("{CONFIG_DIR}/{file}"));
    }
    for (file, contents) in builder.render(CONFIG_DIR, Ipv4Addr::UNSPECIFIED, ports, MANAGEMENT)? {
        request = request.with_copy_to(format!("{CONFIG_DIR}/{file}"), contents);
    }
    Ok(request)
}

/// By default testcontainers publishes every port of the image on every interface.
fn publish_on_loopback(host: &mut HostConfig, ports: &[u16]) {
    let any_port = PortBinding {
        host_ip: Some(Ipv4Addr::LOCALHOST.to_string()),
        host_port: None,
    };
    let binding = |port| (format!("{port}/tcp"), Some(vec![any_port.clone()]));
    host.publish_all_ports = Some(false);
    host.port_bindings = Some(ports.iter().map(binding).collect());
}
