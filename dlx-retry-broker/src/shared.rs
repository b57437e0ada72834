//! One broker for all the processes of a test run.

use std::hash::{Hash, Hasher};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{env, fs};

use lapin::uri::{AMQPScheme, AMQPUri};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::choice::{Wanted, variable};
use super::error::{BrokerError, Context};
use super::{Broker, Details, Ports, Reaper, lock, private_dir, probe};

pub(super) async fn find_or_start() -> Result<Details, BrokerError> {
    let wanted = Wanted::from_env()?;
    if let Some(url) = variable("DLX_RETRY_TEST_URL") {
        let details = external(url).await?;
        wanted.check(&details.version)?;
        return Ok(details);
    }

    let run = Run::current();
    let dir = run.directory()?;
    let mut key = fnv::FnvHasher::default();
    wanted.hash(&mut key);
    let record = dir.join(format!("{:016x}.json", key.finish()));

    let _lock = lock::acquire(&record.with_extension("lock")).await?;
    if let Some(details) = read(&record) {
        return Ok(details);
    }
    let Broker { details, reaper } = Broker::start().await?;
    let json = serde_json::to_vec(&details).cannot("describe the broker")?;
    if let Some(reaper) = reaper {
        reaper.hand_over(run.owner);
    }
    fs::write(&record, json).cannot(format_args!("write {}", record.display()))?;
    Ok(details)
}

fn read(record: &Path) -> Option<Details> {
    serde_json::from_slice(&fs::read(record).ok()?).ok()
}

async fn external(url: String) -> Result<Details, BrokerError> {
    // The parser's own message quotes the URL, password and all.
    let uri = url
        .parse::<AMQPUri>()
        .ok()
        .filter(|uri| uri.scheme == AMQPScheme::AMQP)
        .ok_or_else(|| BrokerError::new("DLX_RETRY_TEST_URL is not a valid amqp:// URL"))?;
    let (host, port) = (
        uri.authority.host.trim_matches(['[', ']']),
        uri.authority.port,
    );
    let version = probe::version(host, port).await.cannot(format_args!(
        "reach {host}:{port}, which DLX_RETRY_TEST_URL names"
    ))?;
    Ok(Details {
        origin: format!("already running at {host}"),
        version,
        url,
        ports: Ports {
            amqp: port,
            tls: None,
        },
        management_url: variable("DLX_RETRY_TEST_MANAGEMENT_URL"),
        ctl: None,
    })
}

/// A test run, known by the process that lasts as long as it does.
struct Run {
    owner: u32,
    /// Tells this run from an earlier one with the same process id.
    started: u64,
}

impl Run {
    /// The owner is the nearest cargo or nextest above this process, or else this process.
    fn current() -> Self {
        let mut system = System::new();
        let mut next = Some(Pid::from_u32(std::process::id()));
        // Bounded, because reused ids can make a loop of parents on Windows.
        for _ in 0..64 {
            let Some(pid) = next else { break };
            let only = ProcessesToUpdate::Some(&[pid]);
            system.refresh_processes_specifics(only, false, ProcessRefreshKind::nothing());
            let Some(process) = system.process(pid) else {
                break;
            };
            let name = Path::new(process.name()).file_stem().unwrap_or_default();
            if name == "cargo" || name == "cargo-nextest" {
                return Self {
                    owner: pid.as_u32(),
                    started: process.start_time(),
                };
            }
            next = process.parent();
        }
        let owner = std::process::id();
        let process = system.process(Pid::from_u32(owner));
        Self {
            owner,
            started: process.map_or(0, |process| process.start_time()),
        }
    }

    /// Where the run's processes find each other. Whoever creates it arranges its removal.
    fn directory(&self) -> Result<PathBuf, BrokerError> {
        let dir = env::temp_dir().join(format!("dlx-retry-run-{}-{}", self.owner, self.started));
        match private_dir::create(&dir) {
            Ok(()) => Reaper::for_directory(&dir)?.hand_over(self.owner),
            Err(error)
                if error.kind() == ErrorKind::AlreadyExists && private_dir::is_ours(&dir) => {}
            Err(error) => return Err(error).cannot(format_args!("create {}", dir.display())),
        }
        Ok(dir)
    }
}
