//! Carries out the plan, so that each fault strikes while messages are on the move.

use std::time::Duration;

use anyhow::{Context, Result};
use dlx_retry_tests::proxy::Proxy;
use futures_util::TryStreamExt;
use futures_util::stream::poll_fn;
use tokio::sync::{Mutex, MutexGuard, mpsc, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::cluster::Cluster;
use crate::fleet::{Fleet, Order};
use crate::ledger::{Ledger, SharedLedger};
use crate::plan::{Fault, InCluster, InWorker, Kind};
use crate::wait;

const PROGRESS_LIMIT: Duration = Duration::from_secs(4);

pub(crate) struct Injector<'a> {
    /// Locked for the length of a fault in the cluster, so that those come one at a time.
    cluster: Mutex<&'a mut Cluster>,
    fleet: &'a Fleet,
    ledger: &'a SharedLedger,
    /// Ends the stalls that outlast the plan.
    over: CancellationToken,
}

/// A fault, with what it needs in order to begin at once.
enum Strike<'s, 'a> {
    Worker(InWorker, Fault),
    Cluster(InCluster, Fault, MutexGuard<'s, &'a mut Cluster>),
}

impl<'a> Injector<'a> {
    pub(crate) fn new(
        cluster: &'a mut Cluster,
        fleet: &'a Fleet,
        ledger: &'a SharedLedger,
    ) -> Self {
        Self {
            cluster: Mutex::new(cluster),
            fleet,
            ledger,
            over: CancellationToken::new(),
        }
    }

    /// Releases a burst of messages for each fault. Returns with all released and all mended.
    pub(crate) async fn run(
        &self,
        plan: &[Fault],
        messages: u32,
        released: &watch::Sender<u32>,
    ) -> Result<()> {
        let (strikes, mut struck) = mpsc::unbounded_channel();
        let pace = async move {
            let began = Instant::now();
            let burst = f64::from(messages) / (plan.len() + 1) as f64;
            for (index, &fault) in (1..).zip(plan) {
                let strike = match fault.kind {
                    Kind::Worker(kind) => Strike::Worker(kind, fault),
                    Kind::Cluster(kind) => Strike::Cluster(kind, fault, self.cluster.lock().await),
                };
                // Otherwise the faults could all be over with most messages still to come.
                let due = burst * (f64::from(index) - 2.0);
                self.await_progress(|ledger| f64::from(ledger.closed()) >= due)
                    .await;

                released.send_replace((burst * f64::from(index)) as u32);
                let onset = self.ledger.lock().activity() + (burst * fault.onset) as u64;
                self.await_progress(|ledger| ledger.activity() >= onset)
                    .await;

                let Fault { kind, target, .. } = fault;
                let (seconds, done) = (began.elapsed().as_secs(), self.ledger.lock().closed());
                println!("{seconds:>4} s, {done:>6} done, fault {index:>3}: {kind:?} on {target}");
                let _ = strikes.send(strike);
                if kind == Kind::Cluster(InCluster::Restart) {
                    // With no broker, a fault in a worker would test nothing.
                    drop(self.cluster.lock().await);
                }
            }
            released.send_replace(messages);
            drop(self.cluster.lock().await);
            self.over.cancel();
            Ok(())
        };
        let strike = poll_fn(|context| struck.poll_recv(context).map(|next| next.map(Ok)))
            .try_for_each_concurrent(None, |strike| self.strike(strike));
        tokio::try_join!(pace, strike).map(drop)
    }

    /// An earlier fault may be holding all work up, so this gives up after a while.
    async fn await_progress(&self, enough: impl Fn(&Ledger) -> bool) {
        let reached = async {
            while !enough(&self.ledger.lock()) {
                sleep(Duration::from_millis(10)).await;
            }
        };
        let _ = timeout(PROGRESS_LIMIT, reached).await;
    }

    async fn strike(&self, strike: Strike<'_, 'a>) -> Result<()> {
        match strike {
            Strike::Worker(kind, fault) => self.strike_worker(kind, fault).await,
            Strike::Cluster(kind, fault, mut cluster) => {
                let struck = strike_cluster(&mut cluster, kind, fault).await;
                struck.with_context(|| format!("cannot inject {fault:?}"))?;
            }
        }
        Ok(())
    }

    async fn strike_worker(&self, kind: InWorker, fault: Fault) {
        let worker = &self.fleet.workers[fault.target];
        match kind {
            InWorker::Kill => worker.order(Order::Kill),
            InWorker::Deploy => worker.order(Order::Deploy),
            InWorker::SwapSchedule => worker.order(Order::SwapSchedule),
            InWorker::Cut => worker.proxies.iter().for_each(Proxy::cut),
            InWorker::LosePublish => worker.proxies.iter().for_each(Proxy::lose_publish),
            InWorker::Stall => {
                worker.proxies.iter().for_each(Proxy::stall);
                self.over.run_until_cancelled(sleep(fault.hold)).await;
                worker.proxies.iter().for_each(Proxy::resume);
            }
        }
    }
}

async fn strike_cluster(cluster: &mut Cluster, kind: InCluster, fault: Fault) -> Result<()> {
    let Fault { target, hold, .. } = fault;
    let (setting, alarming, normal) = match kind {
        InCluster::KillNode => {
            cluster.node(target).kill().await?;
            sleep(hold).await;
            cluster.node(target).boot().await?;
            return Ok(());
        }
        InCluster::Partition => return cluster.partition(target, hold).await,
        InCluster::Restart => return cluster.restart().await,
        InCluster::MemoryAlarm => ("set_vm_memory_high_watermark", "0", "0.4"),
        InCluster::DiskAlarm => ("set_disk_free_limit", "1000000GB", "50MB"),
    };
    cluster.node(target).ctl(&[setting, alarming]).await?;
    let raised = || async { Ok(cluster.eval(target, "rabbit_alarm:get_alarms().").await? != "[]") };
    wait::until("the alarm is raised", raised).await?;
    sleep(hold).await;
    cluster.node(target).ctl(&[setting, normal]).await?;
    Ok(())
}
