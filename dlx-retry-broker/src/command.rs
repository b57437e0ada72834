//! Running other programs.

use std::ffi::{OsStr, OsString};
use std::process::Stdio;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::error::{BrokerError, Context};

/// It allows for a slow download.
const DEADLINE: Duration = Duration::from_secs(600);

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

    /// Runs to the end and returns standard output.
    pub(super) async fn output(&self) -> Result<String, BrokerError> {
        self.output_within(DEADLINE).await
    }

    pub(super) async fn output_within(&self, limit: Duration) -> Result<String, BrokerError> {
        self.run(&[], limit).await
    }

    /// Runs to the end with `input` as standard input.
    pub(super) async fn feed(&self, input: &[u8]) -> Result<(), BrokerError> {
        self.run(input, DEADLINE).await.map(drop)
    }

    async fn run(&self, input: &[u8], limit: Duration) -> Result<String, BrokerError> {
        let action = format!("run `{}`", self.name.display());
        let mut child = (self.command().kill_on_drop(true))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .cannot(&action)?;
        let stdin = child.stdin.take();
        let write = async {
            if let Some(mut stdin) = stdin {
                // A program that stops reading says why in its output.
                let _ = stdin.write_all(input).await;
            }
        };
        let finished = async { tokio::join!(write, child.wait_with_output()).1 };
        let output = tokio::time::timeout(limit, finished)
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
