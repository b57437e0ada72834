//! The worker processes, restarted whenever they end.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use dlx_retry_tests::proxy::Proxy;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::ledger::SharedLedger;
use crate::{RetryPath, Shape};

const SCHEDULES: [&str; 4] = ["100ms,300ms,1s", "200ms,2s", "50ms,500ms,1500ms", "700ms"];
/// The library's default grace, and time to close.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(45);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    Kill,
    Deploy,
    /// A deploy with the next schedule. The other workers keep theirs.
    SwapSchedule,
    Retire,
}

pub(crate) struct Fleet {
    pub(crate) workers: Vec<Handle>,
    keepers: JoinSet<Result<u32>>,
}

pub(crate) struct Handle {
    /// This worker's way to each node.
    pub(crate) proxies: Vec<Proxy>,
    orders: mpsc::UnboundedSender<Order>,
}

impl Handle {
    pub(crate) fn order(&self, order: Order) {
        // If the keeper has failed, `Fleet::retire` says why.
        let _ = self.orders.send(order);
    }
}

impl Fleet {
    /// Starts one worker for each node. Each lists all the nodes, its own first.
    pub(crate) async fn start(
        ports: &[u16],
        path: RetryPath,
        shape: Shape,
        ledger: &SharedLedger,
        logs: &Path,
    ) -> Self {
        let mut fleet = Self {
            workers: Vec::new(),
            keepers: JoinSet::new(),
        };
        for index in 0..ports.len() {
            let mut proxies = Vec::new();
            for &port in ports.iter().cycle().skip(index).take(ports.len()) {
                proxies.push(Proxy::to(port).await);
            }
            let keeper = Keeper {
                index,
                path,
                shape,
                urls: proxies.iter().map(Proxy::url).collect(),
                log: logs.join(format!("worker{index}.log")),
                ledger: ledger.clone(),
            };
            let (orders, inbox) = mpsc::unbounded_channel();
            fleet.keepers.spawn(keeper.keep_running(inbox));
            fleet.workers.push(Handle { proxies, orders });
        }
        fleet
    }

    /// Stops the workers for good, and returns how many times they were restarted.
    pub(crate) async fn retire(self) -> Result<u32> {
        for worker in &self.workers {
            worker.order(Order::Retire);
        }
        self.keepers.join_all().await.into_iter().sum()
    }
}

struct Keeper {
    index: usize,
    path: RetryPath,
    shape: Shape,
    urls: Vec<String>,
    log: PathBuf,
    ledger: SharedLedger,
}

impl Keeper {
    async fn keep_running(self, mut inbox: mpsc::UnboundedReceiver<Order>) -> Result<u32> {
        let (mut restarts, mut schedule) = (0, 0);
        loop {
            let mut child = self.spawn(SCHEDULES[schedule % SCHEDULES.len()])?;
            // Taken, because waiting would close it, and that tells the worker to exit.
            let _stdin = child.stdin.take();
            let stdout = child
                .stdout
                .take()
                .context("the worker's output is piped")?;
            let ((), order) = tokio::try_join!(
                self.transcribe(stdout),
                self.supervise(&mut child, &mut inbox)
            )?;
            match order {
                Some(Order::Retire) => return Ok(restarts),
                Some(Order::SwapSchedule) => schedule += 1,
                _ => {}
            }
            restarts += 1;
        }
    }

    fn spawn(&self, schedule: &str) -> Result<Child> {
        Command::new(std::env::current_exe()?)
            .args(["worker", "--backoff", schedule])
            .args((self.path == RetryPath::Move).then_some("--existing"))
            .args(self.shape.arguments())
            .args(&self.urls)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::options().create(true).append(true).open(&self.log)?)
            .kill_on_drop(true)
            .spawn()
            .context("cannot start a worker")
    }

    async fn transcribe(&self, stdout: ChildStdout) -> Result<()> {
        let mut lines = BufReader::new(stdout).lines();
        while let Some(line) = lines.next_line().await? {
            self.ledger.lock().record(serde_json::from_str(&line)?);
        }
        Ok(())
    }

    /// Returns once the process has ended, with the order that ended it.
    async fn supervise(
        &self,
        child: &mut Child,
        inbox: &mut mpsc::UnboundedReceiver<Order>,
    ) -> Result<Option<Order>> {
        let order = tokio::select! {
            status = child.wait() => {
                if !aborted(status?) {
                    self.complain("stopped by itself");
                    // Whatever stopped it may well do so again at once.
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                return Ok(None);
            }
            order = inbox.recv() => order.unwrap_or(Order::Retire),
        };
        if order != Order::Kill {
            let pid = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
            kill_process(pid.context("the worker has an id")?, Signal::TERM)?;
            match tokio::time::timeout(SHUTDOWN_LIMIT, child.wait()).await {
                // A worker that is only just starting dies of the signal, and has no exit code.
                Ok(status) => {
                    if status?.code().is_some_and(|code| code != 0) {
                        self.complain("failed while shutting down");
                    }
                    return Ok(Some(order));
                }
                Err(_) => self.complain("hung after SIGTERM"),
            }
        }
        child.kill().await?;
        Ok(Some(order))
    }

    fn complain(&self, what: &str) {
        self.ledger
            .lock()
            .complain(format!("worker {} {what}", self.index));
    }
}

fn aborted(status: ExitStatus) -> bool {
    status.signal() == Some(Signal::ABORT.as_raw())
}
