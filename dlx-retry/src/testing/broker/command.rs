//! Running other programs.

use std::ffi::{OsStr, OsString};
use std::process::Stdio;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::process::Command;

use super::error::{BrokerError, Context};

/// A command line that can be cloned, and stored for another process to run.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Program {
    name: OsString,
    args: Vec<OsString>,
    /// When present, the whole environment.
    env: Option<Vec<(String, OsString)>>,
}

impl Program {
    pub(super) fn new(name: impl Into<OsString>) -> Self {
        Self {
            name: name.into(),
            args: Vec::new(),
            env: None,
        }
    }

    pub(super) fn args(mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.args
            .extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    #[cfg(unix)]
    pub(super) fn only_env(mut self, env: &[(String, OsString)]) -> Self {
        self.env = Some(env.to_vec());
        self
    }

    pub(super) fn command(&self) -> Command {
        let mut command = Command::new(&self.name);
        command.args(&self.args).stdin(Stdio::null());
        if let Some(env) = &self.env {
            command.env_clear().envs(env.iter().cloned());
        }
        command
    }

    /// Runs to the end and returns standard output. The deadline allows for a slow download.
    pub(super) async fn output(&self) -> Result<String, BrokerError> {
        self.output_within(Duration::from_secs(600)).await
    }

    pub(super) async fn output_within(&self, limit: Duration) -> Result<String, BrokerError> {
        let action = format!("run `{}`", self.name.display());
        let output = tokio::time::timeout(limit, self.command().kill_on_drop(true).output())
            .await
            .cannot(&action)?
            .cannot(&action)?;
        let stdout = String::from_utf8_lossy(&output.stdout);
        if output.status.success() {
            return Ok(stdout.into_owned());
        }
        let said = String::from_utf8_lossy(&output.stderr) + stdout;
        let (name, status) = (self.name.display(), output.status);
        Err(BrokerError::new(format!(
            "`{name}` failed ({status}): {}",
            said.trim()
        )))
    }
}
