//! Creates and starts the container.
//!
//! testcontainers does that wherever it reaches the engine that the `docker` command found. It
//! ignores Docker's contexts, so with Colima and the like the command does it instead.

use std::net::Ipv4Addr;
use std::time::Duration;

use testcontainers::bollard::models::{HostConfig, PortBinding};
use testcontainers::core::IntoContainerPort;
use testcontainers::core::client::docker_client_instance;
use testcontainers::runners::AsyncRunner;
use testcontainers::{GenericImage, ImageExt};

use super::{AMQP, AMQPS, MANAGEMENT, docker};
use crate::builder::{ERLANG_FLAGS, FILE_VARIABLES};
use crate::error::{BrokerError, Context};
use crate::{BrokerBuilder, Ports};

const CONFIG_PARENT: &str = "/etc";
const CONFIG_FOLDER: &str = "dlx-retry";

struct Container<'a> {
    name: &'a str,
    image: &'a str,
    ports: Vec<u16>,
    variables: Vec<(&'static str, String)>,
    files: Vec<(String, Vec<u8>)>,
}

pub(super) async fn launch(
    name: &str,
    image: &str,
    builder: &BrokerBuilder,
) -> Result<(), BrokerError> {
    let dir = format!("{CONFIG_PARENT}/{CONFIG_FOLDER}");
    let ports = Ports {
        amqp: AMQP,
        tls: builder.tls.then_some(AMQPS),
    };
    let files = FILE_VARIABLES.map(|(variable, file)| (variable, format!("{dir}/{file}")));
    let flags = ("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", ERLANG_FLAGS.into());
    let container = Container {
        name,
        image,
        ports: [AMQP, MANAGEMENT].into_iter().chain(ports.tls).collect(),
        variables: files.into_iter().chain([flags]).collect(),
        files: builder.render(&dir, Ipv4Addr::UNSPECIFIED, ports, MANAGEMENT)?,
    };
    if is_one_engine().await {
        container.start_with_testcontainers().await
    } else {
        container.start_with_command().await
    }
}

/// Whether testcontainers and the `docker` command talk to the same engine.
async fn is_one_engine() -> bool {
    let ours = async { docker_client_instance().await.ok()?.info().await.ok()?.id };
    let Ok(Some(ours)) = tokio::time::timeout(Duration::from_secs(20), ours).await else {
        return false;
    };
    let theirs = docker(&["info", "-f", "{{.ID}}"]).output().await;
    theirs.is_ok_and(|theirs| theirs.trim() == ours)
}

impl Container<'_> {
    async fn start_with_testcontainers(self) -> Result<(), BrokerError> {
        // A colon before the last slash is a registry's port.
        let (repository, tag) = (self.image.rsplit_once(':'))
            .filter(|(_, tag)| !tag.contains('/'))
            .unwrap_or((self.image, "latest"));
        let expose = |image: GenericImage, port: &u16| image.with_exposed_port(port.tcp());
        let mut request = (self.ports.iter())
            .fold(GenericImage::new(repository, tag), expose)
            .with_container_name(self.name)
            .with_host_config_modifier(move |host| publish_on_loopback(host, &self.ports));
        for (variable, value) in self.variables {
            request = request.with_env_var(variable, value);
        }
        for (file, contents) in self.files {
            let path = format!("{CONFIG_PARENT}/{CONFIG_FOLDER}/{file}");
            request = request.with_copy_to(path, contents);
        }
        // The reaper removes it. This handle would need a runtime to be dropped in.
        std::mem::forget(request.start().await.cannot("run the container")?);
        Ok(())
    }

    async fn start_with_command(self) -> Result<(), BrokerError> {
        let archive = archive(&self.files).cannot("pack the broker's files")?;
        let publish = |port| format!("--publish=127.0.0.1::{port}");
        let set = |(variable, value)| format!("--env={variable}={value}");
        docker(&["create", "--name", self.name])
            .args(self.ports.into_iter().map(publish))
            .args(self.variables.into_iter().map(set))
            .args([self.image])
            .output()
            .await?;
        // Not a mount, because an engine in a virtual machine may not see our temporary directory.
        let copy = docker(&["cp", "-", &format!("{}:{CONFIG_PARENT}", self.name)]);
        copy.feed(&archive).await?;
        docker(&["start", self.name]).output().await.map(drop)
    }
}

/// Everyone may read the files, since the official image runs the broker as a user of its own.
fn archive(files: &[(String, Vec<u8>)]) -> std::io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut add = |kind, mode, path: &str, contents: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(contents.len() as u64);
        archive.append_data(&mut header, path, contents)
    };
    add(tar::EntryType::Directory, 0o755, CONFIG_FOLDER, &[])?;
    for (name, contents) in files {
        let path = format!("{CONFIG_FOLDER}/{name}");
        add(tar::EntryType::Regular, 0o644, &path, contents)?;
    }
    archive.into_inner()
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
