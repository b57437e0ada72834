//! A work queue of a test's own, and `dlx` pointed at it.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use dlx_retry::lapin::options::*;
use dlx_retry::lapin::types::{AMQPValue, FieldTable};
use dlx_retry::lapin::{BasicProperties, Channel, Connection};
use dlx_retry::testing::Broker;
use dlx_retry::{Consumer, DeadLetterLayer, Failure, Message, Policy, Queue, Worker};
use dlx_retry_tests::policy_lock;
use futures_util::StreamExt;
use futures_util::future::join_all;
use serde_json::Value;
use tokio::process::{Child, Command};
use tokio_util::sync::{CancellationToken, DropGuard};

pub(crate) const DEADLINE: Duration = Duration::from_secs(60);

pub(crate) struct Site {
    pub(crate) broker: Arc<Broker>,
    pub(crate) queue: String,
    /// With the vhost.
    pub(crate) url: String,
    pub(crate) channel: Channel,
    connection: Connection,
    declared: Queue,
    pub(crate) folder: tempfile::TempDir,
}

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: Option<i32>,
    pub(crate) out: String,
    pub(crate) err: String,
}

/// A worker, which stops when this is dropped.
pub(crate) struct Working {
    seen: Arc<Mutex<Vec<Message>>>,
    _stop: DropGuard,
}

pub(crate) fn policy() -> Policy {
    Policy::default().backoff("50ms".parse().unwrap())
}

impl Site {
    pub(crate) async fn new() -> Self {
        Self::with(|queue| queue).await
    }

    pub(crate) async fn with(describe: impl FnOnce(Queue) -> Queue) -> Self {
        Self::on(Arc::new(Broker::shared().await.unwrap()), describe).await
    }

    pub(crate) async fn on(broker: Arc<Broker>, describe: impl FnOnce(Queue) -> Queue) -> Self {
        let url = broker.url().into();
        Self::at(broker, url, unique_name(), describe).await
    }

    /// In a vhost of its own, which is named after the work queue.
    pub(crate) async fn in_own_vhost() -> Self {
        let (broker, name) = (Arc::new(Broker::shared().await.unwrap()), unique_name());
        put(&broker, &format!("vhosts/{name}"), serde_json::json!({}));
        let everything = serde_json::json!({ "configure": ".*", "write": ".*", "read": ".*" });
        put(&broker, &format!("permissions/{name}/guest"), everything);
        let url = format!("amqp://guest:guest@127.0.0.1:{}/{name}", broker.port());
        Self::at(broker, url, name, |queue| queue).await
    }

    async fn at(
        broker: Arc<Broker>,
        url: String,
        queue: String,
        describe: impl FnOnce(Queue) -> Queue,
    ) -> Self {
        let connection = Connection::connect(&url, Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        let site = Self {
            declared: describe(Queue::new(&queue)),
            folder: tempfile::tempdir().unwrap(),
            broker,
            queue,
            url,
            channel,
            connection,
        };
        site.declare(policy()).await;
        site
    }

    pub(crate) async fn declare(&self, policy: Policy) {
        let declared = DeadLetterLayer::declare(&self.url, self.declared.clone(), policy);
        drop(declared.await.unwrap());
    }

    /// Percent-encoded.
    pub(crate) fn vhost(&self) -> &str {
        let last = self.url.rsplit('/').next();
        last.filter(|last| *last == self.queue).unwrap_or("%2f")
    }

    /// `Q` stands for the work queue's name.
    pub(crate) fn name(&self, name: &str) -> String {
        match name.strip_prefix('Q') {
            Some(suffix) => format!("{}{suffix}", self.queue),
            None => name.into(),
        }
    }

    /// Arguments are split at spaces, except after ` -- `, which is one more argument.
    pub(crate) fn command(&self, line: &str) -> Command {
        let (line, last) = line
            .split_once(" -- ")
            .map_or((line, None), |(line, last)| (line, Some(last)));
        let mut command = dlx();
        command
            .args(line.split(' ').map(|argument| self.name(argument)))
            .args(last)
            .current_dir(&self.folder);
        if !line.contains("--url") {
            command.args(["--url", &self.url]);
        }
        command
    }

    pub(crate) fn spawn(&self, line: &str) -> Child {
        self.command(line).spawn().unwrap()
    }

    pub(crate) async fn dlx(&self, line: &str) -> Ran {
        Ran::of(self.spawn(line)).await
    }

    pub(crate) async fn managed(&self, line: &str) -> Ran {
        let _lock = match line.contains("--fix") {
            true => Some(policy_lock::acquire(&self.broker, self.vhost()).await),
            false => None,
        };
        self.dlx(&format!(
            "{line} --management {}",
            self.broker.management_url()
        ))
        .await
    }

    pub(crate) async fn export(&self) -> Vec<Value> {
        self.dlx("list Q --bodies").await.exits(0).json_lines()
    }

    pub(crate) fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.folder.path().join(file), contents).unwrap();
    }

    pub(crate) fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.folder.path().join(file)).unwrap()
    }

    pub(crate) async fn publish(
        &self,
        exchange: &str,
        key: &str,
        properties: BasicProperties,
        body: &[u8],
    ) {
        let (exchange, key) = (self.name(exchange).into(), self.name(key).into());
        let sent = self
            .channel
            .basic_publish(exchange, key, Default::default(), body, properties);
        assert!(sent.await.unwrap().await.unwrap().is_ack());
    }

    /// Parks messages as a worker would, with their number as the body, and three errors in turn.
    pub(crate) async fn park(&self, numbers: Range<u32>) {
        for chunk in Vec::from_iter(numbers).chunks(1000) {
            let parking = chunk.iter().map(async |number| {
                let error = match number % 3 {
                    0 => format!("gateway timed out after {number} ms"),
                    1 => format!("card_{number:x}9 was declined"),
                    _ => format!("customer {number} not found"),
                };
                self.park_one(*number, &error, number.to_string().as_bytes())
                    .await;
            });
            join_all(parking).await;
        }
    }

    pub(crate) async fn park_one(&self, number: u32, error: &str, body: &[u8]) {
        let noted = [
            ("dlx-retry-id", id(number).as_str()),
            ("dlx-retry-queue", &self.queue),
            ("dlx-retry-reason", "exhausted"),
            ("dlx-retry-error", error),
            ("dlx-retry-last-failure", "2020-01-01T00:00:00Z"),
            ("dlx-retry-original-exchange", "shop"),
            (
                "dlx-retry-original-routing-key",
                ["even", "odd"][number as usize % 2],
            ),
        ]
        .map(|(name, value)| (name, text(value)));
        let properties = BasicProperties::default().with_headers(table(noted));
        self.publish("Q.move", "Q.parked", properties, body).await;
    }

    /// The queue's counts, unless it doesn't exist.
    pub(crate) async fn find(&self, queue: &str) -> Option<dlx_retry::lapin::Queue> {
        let passive = QueueDeclareOptions {
            passive: true,
            ..Default::default()
        };
        let channel = self.connection.create_channel().await.unwrap();
        channel
            .queue_declare(self.name(queue).into(), passive, Default::default())
            .await
            .ok()
    }

    pub(crate) async fn depth(&self, queue: &str) -> u32 {
        self.find(queue).await.unwrap().message_count()
    }

    pub(crate) async fn await_depth(&self, queue: &str, depth: u32) {
        until(&format!("{queue} holds {depth}"), async || {
            self.depth(queue).await == depth
        })
        .await;
    }

    pub(crate) async fn await_any(&self, queue: &str) {
        until(&format!("{queue} holds any"), async || {
            self.depth(queue).await > 0
        })
        .await;
    }

    /// Empties a queue of numbered messages, once nobody else holds any.
    pub(crate) async fn take_numbers(&self, queue: &str) -> Vec<u32> {
        let alone = async || self.find(queue).await.unwrap().consumer_count() == 0;
        until("the queue has no consumers", alone).await;
        let depth = self.depth(queue).await as usize;
        let channel = self.connection.create_channel().await.unwrap();
        let options = BasicConsumeOptions {
            no_ack: true,
            ..Default::default()
        };
        let consumer = channel.basic_consume(
            self.name(queue).into(),
            "".into(),
            options,
            Default::default(),
        );
        let bodies = consumer
            .await
            .unwrap()
            .take(depth)
            .map(|delivery| delivery.unwrap().data);
        let numbers = bodies
            .map(|body| String::from_utf8(body).unwrap().parse::<u32>().unwrap())
            .collect()
            .await;
        channel.close(200, "".into()).await.unwrap();
        numbers
    }

    /// Asserts that each of these messages is still parked or waits for a worker, and gives the
    /// number of copies beyond one of each.
    pub(crate) async fn surplus(&self, numbers: Range<u32>) -> usize {
        let mut found = self.take_numbers("Q.parked").await;
        found.extend(self.take_numbers("Q").await);
        if self.find("Q.wait.aside").await.is_some() {
            found.extend(self.take_numbers("Q.wait.aside").await);
        }
        assert_eq!(
            BTreeSet::from_iter(found.iter().copied()),
            numbers.clone().collect()
        );
        found.len() - numbers.len()
    }

    pub(crate) fn work(&self, handle: fn(&Message) -> Result<(), Failure>) -> Working {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let record = seen.clone();
        let handler = move |message: Message| {
            record.lock().unwrap().push(message.clone());
            std::future::ready(handle(&message))
        };
        let consumer = Consumer::new(self.declared.clone(), policy(), handler);
        let stop = CancellationToken::new();
        let worker = Worker::new(&self.url).consume(consumer);
        tokio::spawn(worker.run_until(stop.clone().cancelled_owned()));
        Working {
            seen,
            _stop: stop.drop_guard(),
        }
    }

    /// Creates an object through the management API.
    pub(crate) fn put(&self, path: &str, body: Value) {
        put(&self.broker, path, body);
    }

    /// The same for a policy of either layer.
    pub(crate) async fn put_policy(&self, path: &str, body: Value) {
        let _lock = policy_lock::acquire_for(&self.broker, path).await;
        self.put(path, body);
    }

    /// Puts a policy on the parking lot alone.
    pub(crate) async fn govern_lot(&self, definition: Value) {
        let pattern = format!(r"^{}\.parked$", self.queue);
        self.put_policy(
            &format!("policies/{}/{}", self.vhost(), self.queue),
            serde_json::json!({ "pattern": pattern, "apply-to": "queues", "definition": definition }),
        ).await;
    }

    pub(crate) fn frame_max(&self) -> usize {
        self.connection.configuration().frame_max() as usize
    }

    pub(crate) fn broker_is_at_least(&self, wanted: [u32; 2]) -> bool {
        let numbers = self.broker.version().split('.');
        let version = numbers.take(2).map(|number| number.parse::<u32>().unwrap());
        version.ge(wanted)
    }

    /// The URL of a new account with these configure, write and read permissions.
    pub(crate) fn account(&self, [configure, write, read]: [&str; 3]) -> String {
        let user = &self.queue;
        self.put(
            &format!("users/{user}"),
            serde_json::json!({ "password": "secret", "tags": "management" }),
        );
        let permissions =
            serde_json::json!({ "configure": configure, "write": write, "read": read });
        self.put(&format!("permissions/%2f/{user}"), permissions);
        self.broker
            .url()
            .replace("guest:guest", &format!("{user}:secret"))
    }
}

impl Working {
    pub(crate) async fn seen(&self, count: usize) -> Vec<Message> {
        let enough = async || self.seen.lock().unwrap().len() >= count;
        until(&format!("the handler has run {count} times"), enough).await;
        self.seen.lock().unwrap().clone()
    }
}

impl Ran {
    pub(crate) async fn of(child: Child) -> Self {
        let output = tokio::time::timeout(DEADLINE, child.wait_with_output()).await;
        let output = output.expect("dlx ends").unwrap();
        Self {
            code: output.status.code(),
            out: String::from_utf8(output.stdout).unwrap(),
            err: String::from_utf8(output.stderr).unwrap(),
        }
    }

    #[track_caller]
    pub(crate) fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}\n{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub(crate) fn says(self, words: &str) -> Self {
        assert!(
            self.contains(words),
            "no `{words}` in:\n{}\n{}",
            self.out,
            self.err
        );
        self
    }

    #[track_caller]
    pub(crate) fn never_says(self, words: &str) -> Self {
        assert!(
            !self.contains(words),
            "`{words}` in:\n{}\n{}",
            self.out,
            self.err
        );
        self
    }

    pub(crate) fn contains(&self, words: &str) -> bool {
        self.out.contains(words) || self.err.contains(words)
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap()
    }

    pub(crate) fn json_lines(&self) -> Vec<Value> {
        self.out
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// The words of the first line that has this text.
    #[track_caller]
    pub(crate) fn row(&self, text: &str) -> Vec<&str> {
        let line = self.out.lines().find(|line| line.contains(text));
        line.unwrap_or_else(|| panic!("no `{text}` in:\n{}", self.out))
            .split_whitespace()
            .collect()
    }
}

fn unique_name() -> String {
    format!("cli-{:08x}", RandomState::new().hash_one(()) as u32)
}

fn put(broker: &Broker, path: &str, body: Value) {
    ureq::put(format!("{}/api/{path}", broker.management_url()))
        .config()
        .proxy(None)
        .build()
        .header("authorization", "Basic Z3Vlc3Q6Z3Vlc3Q=")
        .content_type("application/json")
        .send(body.to_string())
        .unwrap();
}

/// With no environment, since `AMQP_ADDR` may name production.
pub(crate) fn dlx() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dlx"));
    command
        .env_clear()
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    command
}

pub(crate) async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < DEADLINE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
}

pub(crate) fn id(number: u32) -> String {
    format!("{number:016x}")
}

pub(crate) fn text(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

pub(crate) fn table<'a>(entries: impl IntoIterator<Item = (&'a str, AMQPValue)>) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in entries {
        table.insert(name.into(), value);
    }
    table
}
