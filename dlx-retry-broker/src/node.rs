//! A broker that runs as ordinary processes.

use std::ffi::OsString;
use std::fmt;
use std::fs::{self, File};
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::net::TcpStream;
use tokio::process::Child;

use super::builder::{ERLANG_FLAGS, FILE_VARIABLES};
use super::choice::Wanted;
use super::error::{BrokerError, Context};
use super::install::{self, Install};
use super::port::Port;
use super::{Broker, BrokerBuilder, Details, Ports, Program, Reaper, private_dir, probe};

/// A native node that can be killed and booted again with its data.
///
/// This is exported for the project's own cluster tests, and may change in any release.
pub struct Node {
    install: Install,
    dir: PathBuf,
    env: Vec<(String, OsString)>,
    amqp: Port,
    tls: Option<Port>,
    management: Port,
    distribution: Port,
    epmd_port: Port,
    epmd: Option<Child>,
    server: Option<Child>,
    reaper: Reaper,
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node")
            .field("dir", &self.dir)
            .finish_non_exhaustive()
    }
}

pub(super) fn random_cookie() -> String {
    format!("{:032X}", fastrand::Rng::new().u128(..))
}

impl Node {
    /// Lays out the node `name@localhost`. Nodes with the same `cookie` can form a cluster.
    pub async fn new(
        name: &str,
        cookie: &str,
        builder: &BrokerBuilder,
    ) -> Result<Self, BrokerError> {
        let install = install::find(&Wanted::from_env()?).await?;
        Self::from_install(install, name, cookie, builder).await
    }

    pub(super) async fn from_install(
        install: Install,
        name: &str,
        cookie: &str,
        builder: &BrokerBuilder,
    ) -> Result<Self, BrokerError> {
        let dir =
            std::env::temp_dir().join(format!("dlx-retry-{:016x}", fastrand::Rng::new().u64(..)));
        let reaper = Reaper::for_directory(&dir)?;
        private_dir::create(&dir).cannot(format_args!("create {}", dir.display()))?;
        let mut node = Self {
            install,
            dir,
            env: Vec::new(),
            amqp: Port::reserve()?,
            tls: builder.tls.then(Port::reserve).transpose()?,
            management: Port::reserve()?,
            distribution: Port::reserve()?,
            epmd_port: Port::reserve()?,
            epmd: None,
            server: None,
            reaper,
        };
        node.env = node.environment(name);
        node.write_files(cookie, builder)?;
        node.start_epmd().await?;
        Ok(node)
    }

    /// The AMQP port.
    pub fn port(&self) -> u16 {
        self.amqp.number
    }

    /// The port that other nodes connect to.
    pub fn distribution_port(&self) -> u16 {
        self.distribution.number
    }

    /// The port of this node's own epmd, where it looks other nodes up.
    pub fn epmd_port(&self) -> u16 {
        self.epmd_port.number
    }

    /// Boots the node, waits until it takes connections, and returns its version.
    pub async fn boot(&mut self) -> Result<String, BrokerError> {
        self.kill().await?;
        let boot = probe::Boot::begin(self.port());
        let server = self.spawn("server", &self.install.sbin.join("rabbitmq-server"))?;
        let server = self.server.insert(server);
        let result = loop {
            let running = matches!(server.try_wait(), Ok(None));
            if let Some(result) = boot.check(running).await.transpose() {
                break result;
            }
        };
        result.map_err(|error| error.with_log(&self.log()))
    }

    /// Sends the node SIGKILL, if it is running.
    pub async fn kill(&mut self) -> Result<(), BrokerError> {
        let Some(mut server) = self.server.take() else {
            return Ok(());
        };
        if let Some(group) = server.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            kill_process_group(group, Signal::KILL).cannot("kill the node")?;
        }
        // The id is free for reuse once it has been waited for, so the reaper must forget it.
        let _ = fs::remove_file(self.dir.join("server.group"));
        server.wait().await.map(drop).cannot("wait for the node")
    }

    /// Runs `rabbitmqctl` against the node.
    pub async fn ctl(&self, args: &[&str]) -> Result<String, BrokerError> {
        self.ctl_program().args(args).output().await
    }

    /// All that the node has logged.
    pub fn log(&self) -> String {
        let log = fs::read(self.dir.join("log")).unwrap_or_default();
        String::from_utf8_lossy(&log).into_owned()
    }

    pub(super) async fn into_broker(mut self) -> Result<Broker, BrokerError> {
        let version = self.boot().await?;
        let origin = format!("native, from {}", self.install.source);
        let (ports, ctl) = (self.ports(), self.ctl_program());
        Ok(Broker {
            details: Details::local(origin, version, ports, self.management.number, ctl),
            reaper: Some(self.reaper),
        })
    }

    fn ports(&self) -> Ports {
        Ports {
            amqp: self.port(),
            tls: self.tls.as_ref().map(|port| port.number),
        }
    }

    fn ctl_program(&self) -> Program {
        Program::new(self.install.sbin.join("rabbitmqctl")).only_env(&self.env)
    }

    /// The whole environment: an inherited `RABBITMQ_*` variable could lead to a real node's data.
    fn environment(&self, name: &str) -> Vec<(String, OsString)> {
        let text = [
            ("ERL_EPMD_ADDRESS", "127.0.0.1".to_owned()),
            ("ERL_EPMD_PORT", self.epmd_port().to_string()),
            // These reach every Erlang VM, including the helpers that RabbitMQ starts.
            (
                "ERL_AFLAGS",
                "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}".to_owned(),
            ),
            ("ELIXIR_ERL_OPTIONS", "+fnu".to_owned()),
            ("RABBITMQ_NODENAME", format!("{name}@localhost")),
            ("RABBITMQ_DIST_PORT", self.distribution_port().to_string()),
            (
                "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS",
                format!("{ERLANG_FLAGS} -noinput"),
            ),
            ("RABBITMQ_CTL_ERL_ARGS", ERLANG_FLAGS.to_owned()),
            ("RABBITMQ_LOGS", "-".to_owned()),
            // Makes the start script become the VM, so that waiting for it waits for the node.
            ("RABBITMQ_ALLOW_INPUT", "1".to_owned()),
        ];
        let paths = [
            ("HOME", ""),
            ("RABBITMQ_CONF_ENV_FILE", "rabbitmq-env.conf"),
            ("RABBITMQ_CONFIG_FILES", "conf.d"),
            ("RABBITMQ_MNESIA_BASE", "data"),
            ("RABBITMQ_LOG_BASE", "logs"),
        ];
        let paths = paths.into_iter().chain(FILE_VARIABLES);
        (text.into_iter().map(|(key, value)| (key, value.into())))
            .chain(paths.map(|(key, file)| (key, self.dir.join(file).into())))
            .chain([("PATH", self.install.path.clone())])
            .map(|(key, value)| (key.to_owned(), value))
            .collect()
    }

    fn write_files(&self, cookie: &str, builder: &BrokerBuilder) -> Result<(), BrokerError> {
        let dir = self.dir.to_string_lossy();
        let mut files = builder.render(
            &dir,
            Ipv4Addr::LOCALHOST,
            self.ports(),
            self.management.number,
        )?;
        files.push((".erlang.cookie".to_owned(), cookie.into()));
        for (name, contents) in files {
            // Erlang refuses a cookie that others can read.
            let file = File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(self.dir.join(&name));
            file.and_then(|mut file| file.write_all(&contents))
                .cannot(format_args!("write {dir}/{name}"))?;
        }
        Ok(())
    }

    /// Left to itself, Erlang starts a machine-wide epmd that never exits.
    async fn start_epmd(&mut self) -> Result<(), BrokerError> {
        let epmd = self.spawn("epmd", Path::new("epmd"))?;
        let address = (Ipv4Addr::LOCALHOST, self.epmd_port());
        let epmd = self.epmd.insert(epmd);
        while TcpStream::connect(address).await.is_err() {
            if !matches!(epmd.try_wait(), Ok(None)) {
                return Err(BrokerError::new("Erlang's epmd did not start").with_log(&self.log()));
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    /// The process records its group before it runs, so the reaper can never miss it.
    fn spawn(&self, role: &str, program: &Path) -> Result<Child, BrokerError> {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.dir.join("log"));
        let log = log.cannot("open the node's log")?;
        // The usual limit of 1024 open files is too low for a broker that a whole suite shares.
        let script = r#"ulimit -Sn 16384; echo $$ >"$0.group" && exec "$1""#;
        Program::new("/bin/sh")
            .args(["-c", script, role])
            .args([program])
            .only_env(&self.env)
            .command()
            .current_dir(&self.dir)
            .process_group(0)
            .stdout(log.try_clone().cannot("open the node's log")?)
            .stderr(log)
            .spawn()
            .cannot(format_args!("start {}", program.display()))
    }
}
