//! One run of one row: declare, supply, consume, check that every message is accounted for.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dlx_retry::testing::Broker;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};
use tokio::time::{sleep, timeout};

use crate::child::{Child, Task};
use crate::contenders::{QUEUE, SideQueues};
use crate::handler::Work;
use crate::queues::Queues;
use crate::relay;
use crate::results::{Metric, Sample, percentile};
use crate::scenarios::{Row, STOCK_WINDOW, Scenario, Supply};

const ADDED_ROUND_TRIP: Duration = Duration::from_millis(1);
/// For the acks that follow the last call of the handler.
const LAST_ACKS: Duration = Duration::from_millis(100);
const DEADLINE: Duration = Duration::from_secs(600);

pub struct Rig {
    queues: Queues,
    distant_url: String,
    window: u32,
    broker: Broker,
}

impl Rig {
    pub async fn new(broker: Broker) -> Result<Self> {
        let port = relay::start(broker.port(), ADDED_ROUND_TRIP)?;
        Ok(Self {
            queues: Queues::connect(broker.url()).await?,
            distant_url: format!("amqp://guest:guest@127.0.0.1:{port}/%2f"),
            window: STOCK_WINDOW,
            broker,
        })
    }

    pub fn describe(&self) -> String {
        let wanted = RefreshKind::nothing()
            .with_cpu(CpuRefreshKind::nothing())
            .with_memory(MemoryRefreshKind::everything());
        let system = System::new_with_specifics(wanted);
        format!(
            "RabbitMQ {} on {}, {} cores ({}), {:.0} GiB",
            self.broker.version(),
            std::env::consts::OS,
            system.cpus().len(),
            system.cpus().first().map_or("unknown", |cpu| cpu.brand()),
            system.total_memory() as f64 / f64::from(1 << 30),
        )
    }

    pub async fn run(&mut self, scenario: &Scenario, row: &Row) -> Result<Sample> {
        self.set_window(row.window).await?;
        let url = self.broker.url();
        let side = row.contender.declare(url, scenario.work).await?;
        let sample = timeout(DEADLINE, self.measure(scenario, row, &side))
            .await
            .unwrap_or_else(|elapsed| Err(elapsed.into()))
            .with_context(|| format!("in row '{}' of '{}'", row.name, scenario.name))?;
        for queue in [QUEUE, &side.holding, &side.parked] {
            self.queues.delete(queue).await?;
        }
        Ok(sample)
    }

    /// A queue reads the setting when it is declared.
    async fn set_window(&mut self, window: u32) -> Result<()> {
        if std::mem::replace(&mut self.window, window) != window {
            let setting = "dead_letter_worker_consumer_prefetch";
            let call = format!("application:set_env(rabbit, {setting}, {window}).");
            self.broker.ctl(&["eval", &call]).await?;
        }
        Ok(())
    }

    async fn measure(&self, scenario: &Scenario, row: &Row, side: &SideQueues) -> Result<Sample> {
        let (queues, messages) = (&self.queues, row.messages);
        let bodies = |ids: Range<u32>| ids.map(|id| row.contender.body(id, scenario.body_size));
        let task = Task {
            url: match scenario.added_latency {
                true => self.distant_url.clone(),
                false => self.broker.url().into(),
            },
            contender: row.contender,
            work: scenario.work,
            messages,
        };
        let destination = match scenario.work {
            Work::Fail => Some(&side.holding),
            Work::Park => Some(&side.parked),
            Work::Succeed | Work::FailOnce => None,
        };

        let mut sample = Sample::new();
        if let Supply::Prefilled = scenario.supply {
            queues.fill(bodies(0..messages)).await?;
        }
        let mut child = Child::start(&task)?;
        match scenario.supply {
            Supply::Prefilled => {}
            Supply::PerSecond(rate) => {
                let consumed = queues.wait_until(QUEUE, |queue| queue.consumer_count() > 0);
                consumed.await?;
                queues.feed(bodies(0..messages), rate).await?;
            }
            Supply::InTwoSteps => {
                queues.fill(bodies(0..messages / 10)).await?;
                self.wait_for(&side.holding, messages / 10).await?;
                sample.insert(Metric::MemoryAtTenth, mebibytes(&mut child).await?);
                queues.fill(bodies(messages / 10..messages)).await?;
            }
        }

        let timing = child.timing().await?;
        let count = f64::from(messages);
        if let Some(destination) = destination {
            self.wait_for(destination, messages).await?;
            let seconds = timing.began.elapsed()?.as_secs_f64();
            sample.insert(Metric::Arrived, count / seconds);
        }
        sample.extend([
            (Metric::Seconds, timing.elapsed.as_secs_f64()),
            (Metric::Handled, count / timing.elapsed.as_secs_f64()),
            (Metric::Cpu, timing.cpu.as_secs_f64() * 1e6 / count),
            (Metric::MemoryAtAll, mebibytes(&mut child).await?),
        ]);
        for (metric, share) in [(Metric::LatenessP50, 0.5), (Metric::LatenessP99, 0.99)] {
            sample.extend(percentile(&timing.lateness_ms, share).map(|late| (metric, late)));
        }
        sample.retain(|metric, _| scenario.columns.contains(metric));

        // Whatever the child left unsettled goes back to the queue when it ends.
        sleep(LAST_ACKS).await;
        child.stop().await?;
        let unconsumed = queues.wait_until(QUEUE, |queue| queue.consumer_count() == 0);
        let left = unconsumed.await?.message_count();
        ensure!(left == 0, "{left} messages were left unsettled");
        Ok(sample)
    }

    async fn wait_for(&self, queue: &str, messages: u32) -> Result<()> {
        let full = |queue: &lapin::Queue| queue.message_count() >= messages;
        let found = self.queues.wait_until(queue, full).await?.message_count();
        ensure!(found == messages, "'{queue}' has {found} of {messages}");
        Ok(())
    }
}

async fn mebibytes(child: &mut Child) -> Result<f64> {
    Ok(child.resident_bytes().await? as f64 / f64::from(1 << 20))
}
