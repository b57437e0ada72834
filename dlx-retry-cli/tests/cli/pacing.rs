//! `replay` into queues that may drop what waits in them.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dlx_retry::lapin::options::QueueDeclareOptions;
use dlx_retry::lapin::types::AMQPValue;
use dlx_retry::lapin::{BasicProperties, Connection};
use dlx_retry::parking_lot::{Ending, Parked, Run};
use dlx_retry::{
    Consumer, DeadLetterLayer, ErrorKind, Failure, Json, Message, Overflow, ParkingLot, Queue,
    Worker,
};
use futures_util::StreamExt;
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::site::{Ran, Site, policy, table, text, until};

const KINDS: [&str; 2] = ["classic", "quorum"];
/// Live messages are numbered from here.
const LIVE: u32 = 1_000_000;

/// A site whose work queue someone else declared, with these arguments.
async fn adopted(kind: &str, arguments: &[(&str, AMQPValue)]) -> Site {
    let site = Site::new().await;
    let (queue, channel) = (site.queue.as_str(), &site.channel);
    let deleted = channel.queue_delete(queue.into(), Default::default());
    deleted.await.unwrap();
    let durable = QueueDeclareOptions {
        durable: true,
        ..Default::default()
    };
    let kind = [("x-queue-type", text(kind))];
    let arguments = table(arguments.iter().cloned().chain(kind));
    let declared = channel.queue_declare(queue.into(), durable, arguments);
    declared.await.unwrap();
    let adopted = DeadLetterLayer::declare(site.broker.url(), Queue::existing(queue), policy());
    drop(adopted.await.unwrap());
    site
}

async fn set_policy(site: &Site, definition: Value) {
    let pattern = format!("^{}$", site.queue);
    let policy = json!({ "pattern": pattern, "definition": definition, "apply-to": "queues" });
    site.put_policy(&format!("policies/%2f/{}", site.queue), policy)
        .await;
}

async fn publish_live(site: &Site, number: u32) {
    let body = (LIVE + number).to_string();
    let properties = BasicProperties::default();
    site.publish("", "Q", properties, body.as_bytes()).await;
}

/// A worker whose jobs take time, and then a permit.
struct Slow {
    handled: Arc<Mutex<Vec<Message>>>,
    permits: Arc<Semaphore>,
    _stop: DropGuard,
}

impl Slow {
    async fn start(site: &Site, concurrency: usize, millis: u64) -> Self {
        Self::with_permits(site, concurrency, millis, Semaphore::MAX_PERMITS).await
    }

    async fn with_permits(site: &Site, concurrency: usize, millis: u64, permits: usize) -> Self {
        let (handled, permits) = (
            Arc::<Mutex<Vec<_>>>::default(),
            Arc::new(Semaphore::new(permits)),
        );
        let shared = (handled.clone(), permits.clone());
        let handler = move |message: Message| {
            let (handled, permits) = shared.clone();
            async move {
                tokio::time::sleep(Duration::from_millis(millis)).await;
                permits.acquire().await.unwrap().forget();
                handled.lock().unwrap().push(message);
                Ok::<_, Failure>(())
            }
        };
        let consumer = Consumer::new(Queue::existing(&site.queue), policy(), handler);
        let worker = Worker::new(site.broker.url()).consume(consumer.concurrency(concurrency));
        let stop = CancellationToken::new();
        tokio::spawn(worker.run_until(stop.clone().cancelled_owned()));
        let consuming = async || site.find("Q").await.unwrap().consumer_count() > 0;
        until("the worker consumes", consuming).await;
        Self {
            handled,
            permits,
            _stop: stop.drop_guard(),
        }
    }

    fn numbers(&self) -> Vec<u32> {
        let number = |message: &Message| str::from_utf8(message.body()).unwrap().parse().unwrap();
        let mut numbers = Vec::from_iter(self.handled.lock().unwrap().iter().map(number));
        numbers.sort_unstable();
        numbers
    }

    /// Asserts that it handles each of these once, and nothing else.
    async fn handles(&self, numbers: impl IntoIterator<Item = u32>) {
        let expected = Vec::from_iter(numbers);
        let enough = async || self.numbers().len() >= expected.len();
        until(&format!("{} are handled", expected.len()), enough).await;
        assert_eq!(self.numbers(), expected);
    }
}

async fn replays_all(site: &Site, worker: &Slow, numbers: Range<u32>) {
    site.park(numbers.clone()).await;
    let result = site.dlx("replay Q --all --yes --json").await.exits(0);
    assert_eq!(result.json()["paced"], true);
    worker.handles(numbers).await;
    assert_eq!(site.depth("Q.parked").await, 0);
}

#[tokio::test]
async fn three_times_the_length_limit_is_all_handled() {
    let site = adopted("classic", &[("x-max-length", 1000.into())]).await;
    replays_all(&site, &Slow::start(&site, 32, 50).await, 0..3000).await;
}

#[tokio::test]
async fn a_replay_takes_no_message_past_a_worker_that_keeps_order() {
    let site = adopted("quorum", &[]).await;
    site.park(0..5).await;
    let (handled, permits) = (
        Arc::<Mutex<Vec<u32>>>::default(),
        Arc::new(Semaphore::new(0)),
    );
    let shared = (handled.clone(), permits.clone());
    let handler = move |Json(number): Json<u32>| {
        let (handled, permits) = shared.clone();
        async move {
            handled.lock().unwrap().push(number);
            permits.acquire().await.map(drop)
        }
    };
    let consumer = Consumer::new(Queue::existing(&site.queue), policy(), handler);
    let worker = Worker::new(site.broker.url()).consume(consumer.ordered_by(|_| ()).prefetch(8));
    let (health, stop) = (worker.health(), CancellationToken::new());
    tokio::spawn(worker.run_until(stop.clone().cancelled_owned()));
    assert!(health.ready().await);

    let replay = site.spawn("replay Q --all --yes --rate 2");
    until("it is under way", async || {
        !handled.lock().unwrap().is_empty()
    })
    .await;
    for number in 0..30 {
        publish_live(&site, number).await;
    }
    // What the worker has no room for waits in the queue, where `dlx` leaves it.
    until("there is a backlog", async || site.depth("Q").await >= 22).await;
    assert_eq!(site.find("Q").await.unwrap().consumer_count(), 1);
    permits.add_permits(1);
    Ran::of(replay).await.exits(0);
    until("all are handled", async || {
        handled.lock().unwrap().len() == 35
    })
    .await;
    let live = Vec::from_iter(
        handled
            .lock()
            .unwrap()
            .iter()
            .copied()
            .filter(|it| *it >= LIVE),
    );
    assert_eq!(live, Vec::from_iter(LIVE..LIVE + 30));
    stop.cancel();
}

#[tokio::test]
async fn no_limit_drops_a_replayed_message_whether_set_by_argument_or_by_policy() {
    // A limit of one byte drops at once any message that has to wait.
    let limits = [
        ("max-length", 1),
        ("max-length", 10),
        ("max-length-bytes", 1),
    ];
    for kind in KINDS {
        let by_argument = limits.map(async |(name, limit)| {
            adopted(kind, &[(&format!("x-{name}"), limit.into())]).await
        });
        let mut sites = join_all(by_argument).await;
        sites.push(adopted(kind, &[]).await);
        set_policy(&sites[3], json!({ "max-length": 1 })).await;
        let replay = async |site| replays_all(site, &Slow::start(site, 4, 30).await, 0..60).await;
        join_all(sites.iter().map(replay)).await;
    }
}

#[tokio::test]
async fn a_ttl_shorter_than_a_job_expires_neither_replayed_nor_live_messages() {
    let replay = async |kind| {
        let site = adopted(kind, &[]).await;
        set_policy(&site, json!({ "message-ttl": 50, "max-length": 1 })).await;
        site.park(0..8).await;
        let worker = Slow::start(&site, 2, 300).await;
        let replay = site.spawn("replay Q --all --yes");
        until("it is under way", async || !worker.numbers().is_empty()).await;
        for number in 0..4 {
            publish_live(&site, number).await;
        }
        Ran::of(replay).await.exits(0);
        worker.handles((0..8).chain(LIVE..LIVE + 4)).await;
        for message in worker.handled.lock().unwrap().iter() {
            let is_live = message.body().len() > 1;
            assert_eq!(message.exchange(), if is_live { "" } else { "shop" });
            assert_eq!(message.properties(), &BasicProperties::default());
            assert_eq!(message.attempt().number(), 1);
        }
    };
    join_all(KINDS.map(replay)).await;
}

#[tokio::test]
async fn a_backlog_of_live_messages_goes_first_and_is_not_pushed_out() {
    let site = adopted("classic", &[("x-max-length", 50.into())]).await;
    site.park(0..50).await;
    let worker = Slow::with_permits(&site, 2, 5, 0).await;
    for number in 0..52 {
        publish_live(&site, number).await;
    }
    let mut lot = ParkingLot::open(site.broker.url(), &site.queue)
        .await
        .unwrap();
    let all = lot.select_all().await.unwrap();
    let run = Run::default().progress(|report| {
        if report.waiting {
            worker.permits.add_permits(1000);
        }
    });
    assert_eq!(lot.replay(all, run).await.unwrap().done, 50);
    worker.handles((0..50).chain(LIVE..LIVE + 52)).await;
}

#[tokio::test]
async fn with_no_consumer_nothing_is_sent_and_the_limit_is_named() {
    let refused = async |(kind, name, limit): (&str, &str, i32)| {
        let site = adopted(kind, &[(name, limit.into())]).await;
        site.park(0..500).await;
        for number in 0..50 {
            publish_live(&site, number).await;
        }
        let export = site.export().await;
        site.write("one.jsonl", export[0].to_string());
        site.dlx(&format!("purge Q --id {} --yes", crate::site::id(0)))
            .await
            .exits(0);
        site.write("two.jsonl", export[1].to_string());
        for source in ["--all", "--from one.jsonl", "--from two.jsonl"] {
            let ran = site.dlx(&format!("replay Q {source} --yes")).await;
            let ran = ran.exits(1).says("has no consumer").says("start a worker");
            ran.says(&format!("{name} {limit}"));
        }
        assert_eq!(site.depth("Q.parked").await, 499);
        assert_eq!(
            site.take_numbers("Q").await,
            Vec::from_iter(LIVE..LIVE + 50)
        );
    };
    let queues = [
        ("classic", "x-max-length", 100),
        ("quorum", "x-message-ttl", 600_000),
        ("classic", "x-expires", 600_000),
    ];
    join_all(queues.map(refused)).await;
}

#[tokio::test]
async fn a_plain_adopted_queue_needs_a_worker_or_the_operators_word() {
    let site = adopted("quorum", &[]).await;
    site.park(0..20).await;
    let export = site.dlx("list Q --bodies").await.exits(0).out;
    let mut lot = ParkingLot::open(site.broker.url(), &site.queue)
        .await
        .unwrap();
    let all = lot.select_all().await.unwrap();
    let refusal = lot.replay(all, Run::default()).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Refused);
    assert!(refusal.to_string().contains("a policy"), "{refusal}");
    let saved = Vec::from_iter(export.lines().map(|line| Parked::from_json(line).unwrap()));
    let restore = tokio::spawn(async move {
        let restored = lot.restore(saved.into_iter().map(Ok), Run::default()).await;
        lot.close().await;
        restored
    });
    assert_eq!(restore.await.unwrap().unwrap_err(), refusal);

    site.dlx("replay Q --all --yes --assume-safe")
        .await
        .exits(0);
    assert_eq!(site.take_numbers("Q").await, Vec::from_iter(0..20));
}

#[tokio::test]
async fn our_own_queue_needs_no_worker_unless_it_pushes_messages_out() {
    let hour = Duration::from_secs(3600);
    let safe = [
        Site::with(|queue| queue.ttl(hour).max_length(99).max_length_bytes(99_999)).await,
        Site::with(|queue| queue.classic().ttl(hour).argument("x-max-priority", 3)).await,
        Site::with(|queue| queue.argument("x-single-active-consumer", true)).await,
    ];
    let replay = async |site: &Site| {
        site.park(0..20).await;
        let result = site.dlx("replay Q --all --yes --json").await.exits(0);
        assert_eq!(result.json()["paced"], false);
        assert_eq!(site.depth("Q").await, 20);
    };
    join_all(safe.iter().map(replay)).await;

    let site = Site::with(|queue| queue.max_length(2).overflow(Overflow::DropHead)).await;
    site.park(0..20).await;
    let ran = site.dlx("replay Q --all --yes").await;
    ran.exits(1).says("has no consumer");
    let worker = Slow::start(&site, 2, 20).await;
    site.dlx("replay Q --all --yes").await.exits(0);
    worker.handles(0..20).await;
}

#[tokio::test]
async fn a_worker_that_hangs_is_waited_for_and_the_rest_stay_parked() {
    let stall = async |kind| {
        let site = adopted(kind, &[("x-message-ttl", 100.into())]).await;
        site.park(0..40).await;
        let worker = Slow::with_permits(&site, 4, 0, 10).await;
        let ran = site.dlx("replay Q --all --yes --json --patience 4s").await;
        let result = ran.exits(5).says("Waiting for a consumer").json();
        assert_eq!(
            (&result["ending"], &result["done"]),
            (&json!("stalled"), &json!(14))
        );
        assert_eq!(site.depth("Q.parked").await, 26);

        worker.permits.add_permits(1000);
        site.dlx("replay Q --all --yes").await.exits(0);
        worker.handles(0..40).await;
    };
    join_all(KINDS.map(stall)).await;
}

#[tokio::test]
async fn what_a_consumer_gives_back_when_it_leaves_is_kept_out_of_the_queue() {
    let leave = async |kind| {
        let site = adopted(kind, &[("x-max-length", 10.into())]).await;
        site.park(0..20).await;
        let connection = Connection::connect(site.broker.url(), Default::default());
        let connection = connection.await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.basic_qos(5, Default::default()).await.unwrap();
        let (queue, (options, arguments)) = (site.queue.as_str(), Default::default());
        let consumer = channel.basic_consume(queue.into(), "".into(), options, arguments);
        let mut consumer = consumer.await.unwrap();

        let mut lot = ParkingLot::open(site.broker.url(), queue).await.unwrap();
        let all = lot.select_all().await.unwrap();
        let run = Run::default().patience(Duration::from_secs(2));
        let (report, ()) = tokio::join!(lot.replay(all, run), async {
            assert_eq!(consumer.by_ref().take(5).count().await, 5);
            channel.close(200, "".into()).await.unwrap();
        });
        assert_eq!(report.unwrap().ending, Ending::Stalled);
        lot.close().await;
        assert_eq!(site.depth("Q").await, 0);
        assert_eq!(site.surplus(0..20).await, 0);
    };
    join_all(KINDS.map(leave)).await;
}

#[tokio::test]
async fn a_file_is_paced_whether_or_not_its_messages_are_still_parked() {
    let site = adopted("quorum", &[("x-max-length", 1.into())]).await;
    site.park(0..40).await;
    site.write("all.jsonl", site.dlx("list Q --bodies").await.exits(0).out);
    site.dlx("purge Q --routing-key even --yes").await.exits(0);
    let worker = Slow::start(&site, 2, 20).await;
    let ran = site
        .dlx("replay Q --from all.jsonl --missing send --rate 200 --yes")
        .await;
    ran.exits(0).says("Replayed 40 messages");
    worker.handles(0..40).await;
}

#[tokio::test]
async fn behind_a_single_active_consumer_a_copy_that_waits_long_stays_parked() {
    let replay = async |kind| {
        let single = ("x-single-active-consumer", true.into());
        let site = adopted(kind, &[single, ("x-message-ttl", 400.into())]).await;
        site.park(0..20).await;
        let worker = Slow::with_permits(&site, 8, 0, 0).await;
        // The one may not read the queue's arguments, and the other may.
        let operator = site.account(["^$", r"\.move$", ".*"]);
        for url in [&operator, site.broker.url()] {
            let ran = site
                .dlx(&format!("replay Q --all --yes --json --url {url}"))
                .await;
            assert_eq!(ran.exits(5).json()["ending"], "in_doubt");
            site.await_depth("Q", 0).await;
        }
        worker.permits.add_permits(1000);
        until("8 are handled", async || worker.numbers().len() == 8).await;
        let found = [worker.numbers(), site.take_numbers("Q.parked").await].concat();
        assert_eq!(BTreeSet::from_iter(found), (0..20).collect());
    };
    join_all(KINDS.map(replay)).await;
}

#[tokio::test]
async fn behind_a_single_active_consumer_no_limit_that_can_be_seen_drops_a_copy_unnoticed() {
    let replay = async |(name, limit, by_policy): (&str, i32, bool)| {
        let argument = format!("x-{name}");
        let mut arguments = vec![("x-single-active-consumer", true.into())];
        arguments.extend((!by_policy).then(|| (argument.as_str(), limit.into())));
        let site = adopted("classic", &arguments).await;
        site.park(0..20).await;
        let worker = Slow::with_permits(&site, 2, 0, 0).await;
        let ran = if by_policy {
            set_policy(&site, json!({ name: limit })).await;
            site.await_policy("/", "Q", json!({ name: limit })).await;
            site.managed("replay Q --all --yes --json").await
        } else {
            site.dlx("replay Q --all --yes --json").await
        };
        let result = ran.exits(5).json();
        assert_eq!(result["ending"], "in_doubt");
        let done = result["done"].as_u64().unwrap() as u32;
        assert!(done <= 2, "the worker had room for 2, not {done}");
        assert_eq!(site.depth("Q.parked").await, 20 - done);
        worker.permits.add_permits(1000);
    };
    let limits = [
        ("message-ttl", 100, true),
        ("max-length", 0, true),
        ("max-length", 0, false),
        ("max-length-bytes", 0, true),
        ("max-length-bytes", 0, false),
    ];
    join_all(limits.map(replay)).await;
}

#[tokio::test]
async fn an_account_that_may_not_configure_is_paced_as_safely() {
    let replay = async |kind| {
        let site = adopted(kind, &[("x-message-ttl", 20.into())]).await;
        site.park(0..12).await;
        let worker = Slow::start(&site, 4, 400).await;
        let operator = site.account(["^$", r"\.move$", ".*"]);
        let ran = site
            .dlx(&format!("replay Q --all --yes --url {operator}"))
            .await;
        ran.exits(0);
        worker.handles(0..12).await;
    };
    join_all(KINDS.map(replay)).await;
}

#[tokio::test]
async fn a_steady_publisher_beside_the_replay_loses_nothing_to_a_limit_of_one() {
    let replay = async |kind| {
        let site = adopted(kind, &[("x-max-length", 1.into())]).await;
        site.park(0..200).await;
        let worker = Slow::start(&site, 8, 60).await;
        let replay = site.spawn("replay Q --all --yes");
        until("it is under way", async || !worker.numbers().is_empty()).await;
        let mut live = 0;
        while live < 100 && worker.numbers().partition_point(|it| *it < LIVE) < 100 {
            publish_live(&site, live).await;
            live += 1;
            tokio::time::sleep(Duration::from_millis(15)).await;
        }
        Ran::of(replay).await.exits(0);
        worker.handles((0..200).chain(LIVE..LIVE + live)).await;
    };
    join_all(KINDS.map(replay)).await;
}

#[tokio::test]
async fn a_stop_keeps_more_live_messages_than_the_queue_could_take_back() {
    let stop = async |kind| {
        let mut arguments = vec![("x-max-length", 10.into())];
        if kind == "quorum" {
            // One requeue would delete a message.
            arguments.push(("x-delivery-limit", 0.into()));
        }
        let site = adopted(kind, &arguments).await;
        site.park(0..20).await;
        let worker = Slow::with_permits(&site, 2, 0, 0).await;
        let mut lot = ParkingLot::open(site.broker.url(), &site.queue)
            .await
            .unwrap();
        let all = lot.select_all().await.unwrap();
        let full = CancellationToken::new();
        let run = Run::default().progress(|report| {
            if report.done == 2 {
                full.cancel();
            }
        });
        let run = run.until(async {
            full.cancelled().await;
            for number in 0..15 {
                publish_live(&site, number).await;
            }
            assert_eq!(site.depth("Q").await, 0);
        });
        let report = lot.replay(all, run).await.unwrap();
        assert_eq!((report.ending, report.done), (Ending::Stopped, 2));
        lot.close().await;
        assert_eq!(
            (site.depth("Q").await, site.depth("Q.parked").await),
            (0, 18)
        );
        worker.permits.add_permits(1000);
        worker.handles((0..2).chain(LIVE..LIVE + 15)).await;
    };
    join_all(KINDS.map(stop)).await;
}

/// A replay reads a queue's arguments with such declares.
#[tokio::test]
async fn a_declare_with_a_streams_argument_finds_a_queue_and_never_creates_one() {
    for kind in KINDS {
        let site = adopted(kind, &[]).await;
        let connection = Connection::connect(site.broker.url(), Default::default());
        let connection = connection.await.unwrap();
        for name in ["Q", "Q-missing"] {
            let durable = QueueDeclareOptions {
                durable: true,
                ..Default::default()
            };
            let arguments = table([("x-queue-type", text(kind)), ("x-max-age", text("never"))]);
            let channel = connection.create_channel().await.unwrap();
            let declared = channel.queue_declare(site.name(name).into(), durable, arguments);
            assert_eq!(declared.await.is_ok(), name == "Q");
        }
        assert!(site.find("Q-missing").await.is_none());
    }
}

#[tokio::test]
async fn the_management_api_shows_what_a_policy_makes_of_a_queue() {
    let drop_head = json!({ "max-length": 50, "overflow": "drop-head" });
    let rejecting = json!({ "max-length": 50, "overflow": "reject-publish" });
    let sites = [
        (adopted("classic", &[]).await, None, true),
        (adopted("quorum", &[]).await, Some(rejecting), true),
        (
            adopted("classic", &[]).await,
            Some(json!({ "max-length": 50 })),
            false,
        ),
        (
            adopted("quorum", &[]).await,
            Some(json!({ "message-ttl": 9000 })),
            false,
        ),
        (Site::new().await, Some(drop_head), false),
        (
            Site::new().await,
            Some(json!({ "expires": 600_000 })),
            false,
        ),
    ];
    let replay = async |(site, policy, is_safe): (Site, Option<Value>, bool)| {
        site.park(0..5).await;
        if let Some(policy) = policy {
            set_policy(&site, policy).await;
        }
        let ran = site.managed("replay Q --all --yes").await;
        if is_safe {
            ran.exits(0);
        } else {
            ran.exits(1).says("has no consumer");
        }
        assert_eq!(site.depth("Q").await, if is_safe { 5 } else { 0 });
    };
    join_all(sites.map(replay)).await;
}
