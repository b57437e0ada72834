//! `cargo bench -p dlx-retry-cli`: the speed of `dlx replay` against a plain lapin loop, and the
//! command's peak memory at two depths. It starts a broker of its own, and needs GNU `time`.

use std::error::Error;
use std::time::Instant;

use dlx_retry::lapin::options::*;
use dlx_retry::lapin::types::{AMQPValue, FieldTable};
use dlx_retry::lapin::{BasicProperties, Channel, Connection};
use dlx_retry::testing::Broker;
use dlx_retry::{DeadLetterLayer, Policy};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::process::Command;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const SPEED_DEPTH: u32 = 50_000;
const ROUNDS: usize = 5;
const MEMORY_DEPTHS: [u32; 2] = [20_000, 200_000];
const BODY: [u8; 256] = [b'x'; 256];
const IN_FLIGHT: usize = 500;

#[tokio::main]
async fn main() -> Result {
    // `cargo test --all-targets` runs this too, without the flag.
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let only = std::env::args()
        .skip(1)
        .find(|argument| !argument.starts_with('-'));
    let broker = Broker::builder().stock_timers().start().await?;
    println!("RabbitMQ {}, {}-byte bodies", broker.version(), BODY.len());
    if only.as_deref() != Some("memory") {
        speed(broker.url()).await?;
    }
    if only.as_deref() != Some("speed") {
        memory(broker.url()).await?;
    }
    Ok(())
}

async fn speed(url: &str) -> Result {
    println!("\nmessages/s over {SPEED_DEPTH}\nplain loop  dlx replay  ratio");
    let mut ratios = Vec::new();
    for round in 0..ROUNDS {
        let mut rates = [0.0; 2];
        // Each goes first in turn.
        for contender in [round % 2, 1 - round % 2] {
            let lot = Lot::filled(url, SPEED_DEPTH).await?;
            let began = Instant::now();
            match contender {
                0 => lot.plain_loop().await?,
                _ => drop(lot.dlx(&["replay", "--all", "--yes"]).await?),
            }
            lot.check_replayed().await?;
            rates[contender] = f64::from(SPEED_DEPTH) / began.elapsed().as_secs_f64();
            lot.remove().await?;
        }
        let [plain, dlx] = rates;
        println!("{plain:10.0}  {dlx:10.0}  {:5.2}", dlx / plain);
        ratios.push(dlx / plain);
    }
    ratios.sort_by(f64::total_cmp);
    println!("median ratio {:.2}", ratios[ROUNDS / 2]);
    Ok(())
}

async fn memory(url: &str) -> Result {
    println!("\n parked  peak MiB  seconds  command");
    for depth in MEMORY_DEPTHS {
        let lot = Lot::filled(url, depth).await?;
        let commands = [
            &["list", "--all"][..],
            &["replay", "--error", "declined", "--yes"],
            &["replay", "--all", "--yes"],
        ];
        for command in commands {
            let began = Instant::now();
            let peak = lot.dlx(command).await?;
            let seconds = began.elapsed().as_secs_f64();
            println!(
                "{depth:7}  {peak:8.1}  {seconds:7.1}  {}",
                command.join(" ")
            );
        }
        lot.check_replayed().await?;
        lot.remove().await?;
    }
    Ok(())
}

struct Lot<'a> {
    url: &'a str,
    queue: String,
    depth: u32,
    channel: Channel,
    _connection: Connection,
}

impl<'a> Lot<'a> {
    async fn filled(url: &'a str, depth: u32) -> Result<Self> {
        let queue = "orders".to_owned();
        DeadLetterLayer::declare(url, &queue, Policy::default()).await?;
        let (_connection, channel) = connect(url).await?;
        channel.confirm_select(Default::default()).await?;
        let lot = Self {
            url,
            queue,
            depth,
            channel,
            _connection,
        };
        let parked = stream::iter(0..depth).map(|number| {
            publish(
                &lot.channel,
                &lot.queue,
                ".parked",
                parked_properties(number),
                &BODY,
            )
        });
        parked.buffered(IN_FLIGHT).try_collect::<()>().await?;
        Ok(lot)
    }

    /// Gives the peak resident memory, in MiB.
    async fn dlx(&self, arguments: &[&str]) -> Result<f64> {
        let output = Command::new("/usr/bin/time")
            .args(["--format", "%M", env!("CARGO_BIN_EXE_dlx")])
            .args(arguments)
            .args([&self.queue, "--url", self.url])
            .env_clear()
            .output()
            .await?;
        let report = String::from_utf8(output.stderr)?;
        let kibibytes: f64 = report.trim().parse().map_err(|_| report.clone())?;
        Ok(kibibytes / 1024.0)
    }

    /// Consumes, publishes with many confirms outstanding, and acks each confirmed run at once.
    async fn plain_loop(&self) -> Result {
        let ((reading, from), (_publishing, to)) =
            (connect(self.url).await?, connect(self.url).await?);
        to.confirm_select(Default::default()).await?;
        from.basic_qos(2 * IN_FLIGHT as u16, Default::default())
            .await?;
        let (options, arguments) = Default::default();
        let parked = format!("{}.parked", self.queue);
        let deliveries = from
            .basic_consume(parked.into(), "".into(), options, arguments)
            .await?;
        let copies = deliveries.take(self.depth as usize).map(async |delivery| {
            let delivery = delivery?;
            publish(&to, &self.queue, "", delivery.properties, &delivery.data).await?;
            Result::Ok(delivery.delivery_tag)
        });
        let mut confirmed = copies.buffered(IN_FLIGHT).ready_chunks(IN_FLIGHT);
        while let Some(tags) = confirmed.next().await {
            let last = tags.into_iter().try_fold(0, |_, tag| tag)?;
            from.basic_ack(last, BasicAckOptions { multiple: true })
                .await?;
        }
        Ok(reading.close(200, "".into()).await?)
    }

    async fn check_replayed(&self) -> Result {
        let passive = QueueDeclareOptions {
            passive: true,
            ..Default::default()
        };
        let found =
            self.channel
                .queue_declare(self.queue.clone().into(), passive, Default::default());
        match found.await?.message_count() {
            count if count == self.depth => Ok(()),
            count => Err(format!("{count} of {} were replayed", self.depth).into()),
        }
    }

    async fn remove(self) -> Result {
        for queue in [format!("{}.parked", self.queue), self.queue] {
            self.channel
                .queue_delete(queue.into(), Default::default())
                .await?;
        }
        Ok(())
    }
}

async fn connect(url: &str) -> Result<(Connection, Channel)> {
    let connection = Connection::connect(url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    Ok((connection, channel))
}

async fn publish(
    channel: &Channel,
    queue: &str,
    suffix: &str,
    properties: BasicProperties,
    body: &[u8],
) -> Result {
    let (exchange, key) = (format!("{queue}.move"), format!("{queue}{suffix}"));
    let options = BasicPublishOptions {
        mandatory: true,
        ..Default::default()
    };
    let confirm = channel
        .basic_publish(exchange.into(), key.into(), options, body, properties)
        .await?;
    confirm
        .await?
        .is_ack()
        .then_some(())
        .ok_or("a publish was refused".into())
}

fn parked_properties(number: u32) -> BasicProperties {
    let error = match number % 3 {
        0 => format!("charging order {number}: gateway timed out after 30s"),
        1 => format!("charging order {number}: card was declined"),
        _ => format!("customer {number} not found"),
    };
    let mut headers = FieldTable::default();
    for (name, value) in [
        ("id", format!("{number:016x}").as_str()),
        ("queue", "orders"),
        ("reason", "exhausted"),
        ("error", &error),
        ("first-failure", "2026-03-01T09:30:00.000Z"),
        ("last-failure", "2026-03-01T09:35:35.000Z"),
        ("handler", "shop::charge"),
        ("host", "worker-1"),
        ("original-exchange", "shop"),
        ("original-routing-key", "order.paid"),
    ] {
        headers.insert(
            format!("dlx-retry-{name}").into(),
            AMQPValue::LongString(value.into()),
        );
    }
    headers.insert("dlx-retry-attempts".into(), AMQPValue::LongLongInt(4));
    BasicProperties::default()
        .with_delivery_mode(2)
        .with_headers(headers)
}
