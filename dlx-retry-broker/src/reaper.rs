//! Cleaning up from a separate process, since a killed test runs no destructor.

use std::ffi::OsStr;
use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use super::error::{BrokerError, Context};

/// A process that removes something when this value is dropped or this process dies.
pub(super) struct Reaper(Option<Child>);

impl Reaper {
    pub(super) fn for_container(name: &str) -> Result<Self, BrokerError> {
        Self::spawn(OsStr::new(""), name)
    }

    /// Also kills each process group whose id is in a `*.group` file in the directory.
    pub(super) fn for_directory(dir: &Path) -> Result<Self, BrokerError> {
        Self::spawn(dir.as_os_str(), "")
    }

    fn spawn(dir: &OsStr, container: &str) -> Result<Self, BrokerError> {
        // With the test's own output still open, nextest and pipelines would wait for the reaper.
        let child = detached_script()
            .env("REAP_DIR", dir)
            .env("REAP_CONTAINER", container)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .cannot("start the process that removes the broker")?;
        Ok(Self(Some(child)))
    }

    /// Puts the removal off until the process `owner` has ended.
    pub(super) fn hand_over(mut self, owner: u32) {
        self.tell(&owner.to_string());
    }

    fn tell(&mut self, when: &str) -> Option<Child> {
        let mut child = self.0.take()?;
        // If the reaper was killed, there is nobody left to tell.
        let _ = writeln!(child.stdin.take()?, "{when}");
        Some(child)
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        if let Some(mut child) = self.tell("now") {
            let _ = child.wait();
        }
    }
}

/// In a process group of its own, so that Ctrl-C and a test runner's kill pass it by.
#[cfg(unix)]
fn detached_script() -> Command {
    use std::os::unix::process::CommandExt;

    let mut command = Command::new("/bin/sh");
    command
        .args(["-c", include_str!("reaper.sh"), "dlx-retry-reaper"])
        .process_group(0);
    command
}

#[cfg(windows)]
fn detached_script() -> Command {
    use std::os::windows::process::CommandExt;

    const CREATE_NEW_PROCESS_GROUP: u32 = 0x0000_0200;
    const CREATE_NO_WINDOW: u32 = 0x0800_0000;
    const SCRIPT: &str = "$when = [Console]::In.ReadLine(); \
        if ($when -and $when -ne 'now') { Wait-Process -Id $when }; \
        if ($env:REAP_CONTAINER) { docker rm --force --volumes $env:REAP_CONTAINER }; \
        if ($env:REAP_DIR) { Remove-Item -Recurse -Force -LiteralPath $env:REAP_DIR }";

    let mut command = Command::new("powershell");
    command
        .args(["-NoProfile", "-Command", SCRIPT])
        .creation_flags(CREATE_NEW_PROCESS_GROUP | CREATE_NO_WINDOW);
    command
}
