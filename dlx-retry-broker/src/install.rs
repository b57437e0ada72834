//! Finding or fetching RabbitMQ's programs, for a node outside a container.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::choice::Wanted;
use super::error::{BrokerError, Context};
use super::{Program, lock};

pub(super) struct Install {
    /// Holds `rabbitmq-server` and `rabbitmqctl`.
    pub(super) sbin: PathBuf,
    /// A `PATH` that leads to the matching Erlang.
    pub(super) path: OsString,
    pub(super) source: &'static str,
}

pub(super) async fn find(wanted: &Wanted) -> Result<Install, BrokerError> {
    let not_on_path = match on_path(wanted).await {
        Ok(install) => return Ok(install),
        Err(error) => error,
    };
    from_conda_forge(wanted.version())
        .await
        .map_err(|no_conda| {
            BrokerError::new(format!(
                "- rabbitmq-server on PATH: {not_on_path}\n\
             - micromamba, to install it from conda-forge: {no_conda}"
            ))
        })
}

async fn on_path(wanted: &Wanted) -> Result<Install, BrokerError> {
    let server = which("rabbitmq-server")?;
    let real = server.canonicalize().cannot("resolve rabbitmq-server")?;
    // The Debian and RPM commands are wrappers that switch to the system's own node and user.
    let sbin = match real.parent() {
        Some(dir) if dir != Path::new("/usr/sbin") => dir,
        _ => Path::new("/usr/lib/rabbitmq/bin"),
    };
    let install = Install {
        sbin: sbin.to_owned(),
        path: path_with(server.parent().unwrap_or(sbin))?,
        source: "PATH",
    };
    if wanted.names_a_version() {
        let ctl = Program::new(sbin.join("rabbitmqctl")).args(["version"]);
        let env = [
            ("PATH".into(), install.path.clone()),
            ("HOME".into(), env::temp_dir().into()),
            // From RabbitMQ 4.3 it starts an epmd, which would listen on every interface.
            ("ERL_EPMD_ADDRESS".into(), "127.0.0.1".into()),
        ];
        let printed = ctl.only_env(&env).output().await?;
        wanted.check(printed.lines().last().unwrap_or_default().trim())?;
    }
    Ok(install)
}

async fn from_conda_forge(version: &str) -> Result<Install, BrokerError> {
    let cache = target_dir()?.join("dlx-retry-rabbitmq");
    let prefix = cache.join(version);
    let complete = prefix.join(".complete");
    if !complete.exists() {
        let micromamba = which("micromamba")?;
        fs::create_dir_all(&cache).cannot(format_args!("create {}", cache.display()))?;
        let _lock = lock::acquire(&cache.join("lock")).await?;
        if !complete.exists() {
            // An interrupted install may have left part of itself.
            let _ = fs::remove_dir_all(&prefix);
            Program::new(micromamba)
                .args(["create", "--yes", "--quiet", "--override-channels"])
                .args(["--channel", "conda-forge", "--prefix"])
                .args([&prefix])
                .args([format!("rabbitmq-server=={version}")])
                .output()
                .await?;
            fs::write(&complete, "").cannot(format_args!("write {}", complete.display()))?;
        }
    }
    Ok(Install {
        sbin: prefix.join("lib/rabbitmq/sbin"),
        path: path_with(&prefix.join("bin"))?,
        source: "conda-forge",
    })
}

/// Cargo tells a running test nothing about this. A doctest runs from a temporary directory, so
/// the search also goes up from the working directory.
fn target_dir() -> Result<PathBuf, BrokerError> {
    let cwd = env::current_dir().cannot("read the working directory")?;
    let exe = env::current_exe().unwrap_or_default();
    let found = (exe.ancestors().map(Path::to_owned))
        .chain(env::var_os("CARGO_TARGET_DIR").map(|dir| cwd.join(dir)))
        .chain(cwd.ancestors().map(|dir| dir.join("target")))
        .find(|dir| dir.join("CACHEDIR.TAG").exists() || dir.join(".rustc_info.json").exists());
    Ok(found.unwrap_or_else(|| cwd.join("target")))
}

fn which(program: &str) -> Result<PathBuf, BrokerError> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .map(|dir| dir.join(program))
        .find(|path| path.is_file())
        .ok_or_else(|| BrokerError::new("not found"))
}

fn path_with(first: &Path) -> Result<OsString, BrokerError> {
    let rest = env::var_os("PATH").unwrap_or_default();
    env::join_paths(
        [first.to_owned()]
            .into_iter()
            .chain(env::split_paths(&rest)),
    )
    .cannot("extend PATH")
}
