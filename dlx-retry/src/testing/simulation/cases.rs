//! Whole incidents, at the sizes and lengths of time that would make a broker test too slow.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use anyhow::ensure;
use bytes::Bytes;
use futures_util::TryFutureExt;
use futures_util::future::try_join_all;
use tokio::time::{sleep, timeout};

use super::hosts::Host;
use super::network::{Fault, Life, Network};
use super::on_a_paused_clock;
use super::scenario::{ms, someone_elses_queue};
use super::story::Entry;
use crate::format::record::Delivery;
use crate::handler::{Batch, Failure, Inner, Message};
use crate::model::{Policy, Queue};
use crate::service::Consumer;
use crate::support::lock;
use crate::transport::memory::MemoryBroker;
use crate::transport::{Consume, Lifetime, Link, Request, Version};

const JOB: Duration = Duration::from_secs(8);
const HOSTS: [Host; 3] = [Host::OneWorker, Host::WorkerEach, Host::LoopEach];

/// A broker with no faults of its own. A body says what its handler does.
struct Site {
    network: Arc<Network>,
    process: std::sync::Mutex<Option<Arc<Life>>>,
    is_down: Arc<AtomicBool>,
    /// The bodies that have succeeded.
    handled: Arc<std::sync::Mutex<BTreeSet<Bytes>>>,
}

impl Site {
    /// Runs `incident` beside consumers of these queues, for at most an hour. A queue whose name
    /// begins with `adopted` is someone else's, with a delivery limit of one. `batched` has batches,
    /// and in one that ends with `ordered` all messages have the same key.
    fn run(host: Host, queues: &[&str], outage: Option<usize>, incident: impl AsyncFnOnce(&Site)) {
        on_a_paused_clock(0, async {
            let site = Site {
                network: Network::new(MemoryBroker::new(Version([4, 2, 5])), 0, 0),
                process: None.into(),
                is_down: Arc::default(),
                handled: Arc::default(),
            };
            let link = Link::new(Arc::new(site.network.broker.clone()), String::new());
            for name in queues.iter().filter(|name| name.starts_with("adopted")) {
                let queue = someone_elses_queue(name, "quorum", 1);
                let declare = Request::DeclareQueue(&queue, Lifetime::default());
                link.connection().await.unwrap().ask(declare).await.unwrap();
            }
            let consumers = |life: &Arc<Life>| {
                *lock(&site.process) = Some(life.clone());
                (queues
                    .iter()
                    .map(|queue| site.consumer(queue, outage, life)))
                .collect()
            };
            let incident = async {
                sleep(ms(500)).await;
                timeout(Duration::from_secs(3600), incident(&site)).await
            };
            tokio::select! {
                biased;
                never = site.network.broker.expire_on_time() => never,
                never = host.keep_running(&site.network, consumers) => never,
                ended = incident => assert!(ended.is_ok(), "{host:?} took over an hour"),
            }
        });
    }

    fn consumer(&self, queue: &str, outage: Option<usize>, life: &Arc<Life>) -> Consumer<Inner> {
        let shared = (life.clone(), self.is_down.clone(), self.handled.clone());
        let handler = move |message: Message| {
            let (life, is_down, handled) = shared.clone();
            async move {
                let says = |word| str::from_utf8(message.body()).unwrap().contains(word);
                if says("once") && message.attempt().number() == 1 {
                    return Err(Failure::retry_after(ms(100), "so that it publishes").into());
                }
                sleep(if says("long") { JOB } else { ms(1) }).await;
                if says("abort") && !life.killed.is_cancelled() {
                    life.kill(Fault::Abort);
                }
                ensure!(!says("bad") && !is_down.load(SeqCst) && !life.killed.is_cancelled());
                life.network
                    .journal
                    .note(Entry::Done(usize::from(says("long"))));
                lock(&handled).insert(message.body().clone());
                Ok(())
            }
        };
        let consumer = match queue.starts_with("adopted") {
            true => Consumer::new(Queue::existing(queue), Policy::default(), handler).prefetch(200),
            false if queue == "batched" => {
                let each = move |batch: Batch<Message>| {
                    try_join_all(batch.into_iter().map(&handler)).map_ok(drop)
                };
                // So that a single crash that is charged to the wrong message parks it.
                Consumer::new(queue, Policy::default().batch(20).crashes(1), each)
            }
            false => Consumer::new(queue, Policy::default(), handler),
        };
        let consumer = match queue.ends_with("ordered") {
            true => consumer.ordered_by(|_| ()).erased(),
            false => consumer.erased(),
        };
        outage.into_iter().fold(consumer, Consumer::pause_on_outage)
    }

    fn publish(&self, queue: &str, words: &str, count: usize) {
        for _ in 0..count {
            let body = format!("{words} {}", fastrand::u64(..)).into();
            self.network.broker.put(
                queue,
                Delivery {
                    body,
                    ..Delivery::default()
                },
            );
        }
    }

    fn deploy(&self) {
        lock(&self.process).as_ref().unwrap().told_to_stop.cancel();
    }

    fn kill(&self) {
        lock(&self.process).as_ref().unwrap().kill(Fault::Crash);
    }

    /// When the short handlers, or the long ones, succeeded.
    fn successes(&self, long: bool) -> Vec<Duration> {
        let entries = self.network.journal.entries().into_iter();
        let done = entries.filter(|(_, entry)| *entry == Entry::Done(long.into()));
        done.map(|(at, _)| at).collect()
    }

    fn parked(&self, queue: &str) -> Vec<String> {
        let (parked, _) = &self.network.broker.contents()[&format!("{queue}.parked")];
        let word = |it: &Delivery| {
            str::from_utf8(&it.body)
                .unwrap()
                .rsplit_once(' ')
                .unwrap()
                .0
                .into()
        };
        parked.iter().map(word).collect()
    }

    /// Publishes a quick message five times a second until nothing else is left. Gives how long in
    /// all they stood still for over a second.
    async fn standstill_of(&self, queue: &str) -> Duration {
        loop {
            self.publish(queue, "quick", 1);
            sleep(ms(200)).await;
            if self.network.broker.totals(&["slow.parked", "quick.parked"]) == (0, 0) {
                break;
            }
        }
        let times = self.successes(false);
        let gaps = times.windows(2).map(|pair| pair[1] - pair[0]);
        gaps.filter(|gap| *gap > ms(1000)).sum()
    }
}

#[test]
fn one_message_that_aborts_stops_another_queue_for_at_most_four_job_lengths() {
    for host in HOSTS {
        for (queue, culprit) in [
            ("slow", "abort"),
            ("slow", "long abort"),
            ("quick", "abort"),
        ] {
            Site::run(host, &["slow", "quick"], None, async |site| {
                site.publish("slow", "long", 10);
                site.publish(queue, culprit, 1);
                site.publish("slow", "long", 300);
                let standstill = site.standstill_of("quick").await;
                assert!(
                    standstill <= JOB * 4,
                    "{host:?}, {culprit} in {queue}: {standstill:?}"
                );
                assert_eq!(
                    [site.parked("slow"), site.parked("quick")].concat(),
                    [culprit]
                );
            });
        }
    }
}

#[test]
fn two_kills_with_no_bad_message_cause_no_standstill() {
    for host in HOSTS {
        Site::run(host, &["slow", "quick"], None, async |site| {
            site.publish("slow", "long", 100);
            for _ in 0..2 {
                sleep(ms(2000)).await;
                site.kill();
            }
            assert_eq!(
                site.standstill_of("quick").await,
                Duration::ZERO,
                "{host:?}"
            );
            assert_eq!(site.successes(true).len(), 100);
        });
    }
}

#[test]
fn messages_that_abort_get_no_job_of_another_worker_or_layer_parked() {
    for host in HOSTS {
        Site::run(host, &["slow", "quick"], None, async |site| {
            site.publish("slow", "long", 3);
            site.publish("quick", "abort", 3);
            site.standstill_of("quick").await;
            assert_eq!(site.parked("quick"), ["abort"; 3], "{host:?}");
            assert_eq!(site.parked("slow"), [""; 0], "{host:?}");
        });
    }
}

#[test]
fn items_that_abort_get_no_other_item_of_their_batches_parked() {
    for host in [Host::OneWorker, Host::LoopEach] {
        Site::run(host, &["batched"], None, async |site| {
            // Slowly enough that new culprits meet suspects that have been interrupted once.
            for _ in 0..30 {
                site.publish("batched", "good", 19);
                site.publish("batched", "abort", 1);
                sleep(ms(2500)).await;
            }
            while site.network.broker.totals(&["batched.parked"]) != (0, 0) {
                sleep(ms(200)).await;
            }
            let parked = site.parked("batched");
            assert!(
                parked.iter().all(|it| it == "abort"),
                "{host:?}: {parked:?}"
            );
            assert_eq!(lock(&site.handled).len(), 570, "{host:?}");
        });
    }
}

#[test]
fn a_run_of_bad_messages_delays_good_ones_by_seconds_and_is_parked_while_they_succeed() {
    for host in [Host::OneWorker, Host::LoopEach, Host::AwaitingLoopEach] {
        Site::run(host, &["quick", "slow"], Some(10), async |site| {
            site.publish("quick", "bad", 200);
            site.publish("quick", "good", 200);
            sleep(Duration::from_secs(10)).await;
            assert_eq!(site.successes(false).len(), 200, "{host:?}");
            // With no success for a while they might be victims of an outage, but hold up nothing.
            sleep(Duration::from_secs(900)).await;
            assert_eq!(site.parked("quick").len(), 0);
            site.standstill_of("quick").await;
            let times = site.successes(false);
            assert!(times[200..].windows(2).all(|it| it[1] - it[0] < ms(1000)));
            assert!(times[200] < Duration::from_secs(911));
            assert_eq!(site.parked("quick"), ["bad"; 200]);
        });
    }
}

#[test]
fn a_full_outage_parks_nothing_even_if_it_lifts_for_a_moment() {
    for host in [Host::OneWorker, Host::LoopEach, Host::AwaitingLoopEach] {
        Site::run(host, &["quick", "slow"], Some(10), async |site| {
            site.is_down.store(true, SeqCst);
            site.publish("quick", "good", 400);
            for successes in [1, 30, 60] {
                sleep(Duration::from_secs(600)).await;
                site.is_down.store(false, SeqCst);
                while site.successes(false).len() < successes {
                    sleep(ms(1)).await;
                }
                site.is_down.store(true, SeqCst);
            }
            sleep(Duration::from_secs(600)).await;
            site.is_down.store(false, SeqCst);
            site.standstill_of("slow").await;
            assert_eq!(site.parked("quick"), [""; 0], "{host:?}");
        });
    }
}

#[test]
fn restarts_in_a_full_outage_park_nothing() {
    for host in [Host::OneWorker, Host::LoopEach] {
        Site::run(host, &["quick"], Some(5), async |site| {
            site.is_down.store(true, SeqCst);
            site.publish("quick", "good", 8);
            for _ in 0..60 {
                sleep(Duration::from_secs(20)).await;
                site.deploy();
            }
            assert_eq!(site.parked("quick"), [""; 0], "{host:?}");
        });
    }
}

#[test]
fn a_lone_bad_message_is_still_parked_after_a_restart() {
    Site::run(Host::OneWorker, &["quick"], Some(5), async |site| {
        site.publish("quick", "bad", 1);
        sleep(Duration::from_secs(100)).await;
        site.deploy();
        while site.parked("quick").is_empty() {
            sleep(Duration::from_secs(5)).await;
        }
    });
}

#[test]
fn a_queue_that_was_often_missing_is_kept_in_use_as_soon_as_it_is_back() {
    Site::run(Host::OneWorker, &["quick"], None, async |site| {
        let link = Link::new(Arc::new(site.network.broker.clone()), String::new());
        let connection = link.connection().await.unwrap();
        for _ in 0..6000 {
            let delete = Request::DeleteQueue("quick.retry.1.5s");
            connection.ask(delete).await.unwrap();
            sleep(ms(250)).await;
        }
        // One round for the repair, and one for the visit.
        sleep(Duration::from_secs(61)).await;
        let last_visit = lock(&site.network.visits).get("quick.retry.1.5s").copied();
        assert!(last_visit.is_some_and(|at| at.elapsed() <= Duration::from_secs(30)));
    });
}

#[test]
fn three_hundred_idle_consumers_share_six_connections_and_ask_little() {
    let queues = Vec::from_iter((0..300).map(|number| format!("q{number}")));
    let names = Vec::from_iter(queues.iter().map(String::as_str));
    Site::run(Host::OneWorker, &names, None, async |site| {
        for queue in &queues {
            site.publish(queue, "once", 1);
        }
        sleep(Duration::from_secs(100)).await;
        assert_eq!(site.network.connections.load(SeqCst), 6);
        let before = site.network.calls.load(SeqCst);
        // Long enough for each to have its turn at visiting its empty queues.
        sleep(Duration::from_secs(1140)).await;
        let each_second = (site.network.calls.load(SeqCst) - before) / 1140;
        assert!(each_second <= 30, "{each_second}");
        for (queue, last_visit) in &*lock(&site.network.visits) {
            assert!(last_visit.elapsed() <= Duration::from_secs(1140), "{queue}");
        }
    });
}

#[test]
fn an_idle_consumer_in_a_large_worker_still_keeps_a_queue_with_messages_in_use() {
    let queues = Vec::from_iter((0..60).map(|number| format!("q{number}")));
    let names = Vec::from_iter(queues.iter().map(String::as_str));
    Site::run(Host::OneWorker, &names, None, async |site| {
        sleep(Duration::from_secs(100)).await;
        site.publish("q0", "long bad", 1);
        while site.parked("q0").is_empty() {
            sleep(Duration::from_secs(5)).await;
        }
        sleep(Duration::from_secs(31)).await;
        for _ in 0..30 {
            let last_visit = lock(&site.network.visits)["q0.parked"];
            assert!(last_visit.elapsed() <= Duration::from_secs(31));
            sleep(Duration::from_secs(10)).await;
        }
    });
}

#[test]
fn an_idle_consumer_keeps_in_use_what_another_worker_has_left() {
    let queues = Vec::from_iter((0..100).map(|number| format!("q{number}")));
    let names = Vec::from_iter(queues.iter().map(String::as_str));
    Site::run(Host::OneWorker, &names, None, async |site| {
        let link = Link::new(Arc::new(site.network.broker.clone()), String::new());
        sleep(Duration::from_secs(100)).await;
        for queue in &names[..5] {
            let other_worker = link.connection().await.unwrap().channel().await.unwrap();
            let consume = Consume {
                queue,
                prefetch: 1,
                ..Consume::default()
            };
            let _deliveries = other_worker.consume(consume).await.unwrap();
            sleep(Duration::from_secs(100)).await;
            let parked = format!("{queue}.parked");
            site.publish(&parked, "theirs", 1);
            other_worker.request(Request::Close).await.unwrap();
            for _ in 0..3 {
                sleep(Duration::from_secs(31)).await;
                let last_visit = lock(&site.network.visits)[&parked];
                assert!(last_visit.elapsed() <= Duration::from_secs(30), "{queue}");
            }
        }
    });
}

#[test]
fn retries_on_an_adopted_queue_are_on_time_after_a_large_worker_restarts() {
    let queues = Vec::from_iter((0..100).map(|number| format!("adopted {number}")));
    let names = Vec::from_iter(queues.iter().map(String::as_str));
    Site::run(Host::OneWorker, &names, None, async |site| {
        sleep(Duration::from_secs(10)).await;
        site.is_down.store(true, SeqCst);
        for queue in &names[..5] {
            site.publish(queue, "good", 1);
        }
        // They fail now and in 5 seconds, and so are due in 35.
        sleep(Duration::from_secs(10)).await;
        site.is_down.store(false, SeqCst);
        site.deploy();
        sleep(Duration::from_secs(27)).await;
        assert_eq!(lock(&site.handled).len(), 5);
    });
}

#[test]
fn a_message_that_aborts_gets_none_deleted_at_a_delivery_limit_in_any_queue_of_the_process() {
    for host in HOSTS.into_iter().chain([Host::AwaitingLoopEach]) {
        for culprits_queue in ["adopted", "adopted too"] {
            Site::run(host, &["adopted too", "adopted"], None, async |site| {
                site.publish(culprits_queue, "abort", 1);
                site.publish("adopted", "counted", 400);
                let parked = format!("{culprits_queue}.parked");
                while site.network.broker.totals(&[&parked]) != (0, 0) {
                    sleep(ms(1000)).await;
                }
                assert_eq!(site.parked(culprits_queue), ["abort"]);
                assert_eq!(lock(&site.handled).len(), 400, "{host:?}, {culprits_queue}");
            });
        }
    }
}

#[test]
fn restarts_in_an_alarm_get_no_ordered_message_deleted_at_a_delivery_limit() {
    for host in [Host::OneWorker, Host::LoopEach, Host::AwaitingLoopEach] {
        for restart in [Site::kill, Site::deploy] {
            Site::run(host, &["adopted ordered"], None, async |site| {
                sleep(Duration::from_secs(10)).await;
                site.network.raise_alarm(Duration::from_secs(1500));
                site.publish("adopted ordered", "once", 1);
                site.publish("adopted ordered", "good", 299);
                for _ in 0..25 {
                    sleep(Duration::from_secs(50)).await;
                    restart(site);
                }
                while site.network.broker.totals(&[]) != (0, 0) {
                    sleep(ms(1000)).await;
                }
                assert_eq!(lock(&site.handled).len(), 300, "{host:?}");
            });
        }
    }
}

/// Waits for the next process to be given the work queue's messages.
async fn until_it_has_subscribed(site: &Site, queue: &str) {
    while site.network.broker.contents()[queue].1 == 0 {
        sleep(ms(1)).await;
    }
}

#[test]
fn kills_soon_after_an_ordered_worker_has_subscribed_neither_delete_nor_park_a_message() {
    for host in [Host::OneWorker, Host::LoopEach] {
        let queue = "adopted ordered";
        Site::run(host, &[queue], None, async |site| {
            site.publish(queue, "long", 1);
            site.publish(queue, "good", 2000);
            for _ in 0..10 {
                until_it_has_subscribed(site, queue).await;
                // Time for a few round trips, and not for one for each message.
                sleep(ms(30)).await;
                site.kill();
            }
            while site.network.broker.totals(&["adopted ordered.parked"]) != (0, 0) {
                sleep(ms(1000)).await;
            }
            assert_eq!(site.parked(queue), [""; 0], "{host:?}");
            assert_eq!(lock(&site.handled).len(), 2001, "{host:?}");
        });
    }
}

#[test]
fn restarts_of_an_ordered_consumer_in_an_alarm_hold_up_no_other() {
    Site::run(Host::OneWorker, &["ordered", "quick"], None, async |site| {
        site.publish("ordered", "bad", 4);
        sleep(Duration::from_secs(3)).await;
        site.network.raise_alarm(Duration::from_secs(1500));
        for _ in 0..4 {
            site.deploy();
            sleep(Duration::from_secs(40)).await;
        }
        site.publish("quick", "good", 100);
        sleep(Duration::from_secs(5)).await;
        assert_eq!(lock(&site.handled).len(), 100);
    });
}

#[test]
fn an_outage_parks_none_of_several_messages_that_look_alike() {
    for host in [Host::OneWorker, Host::LoopEach, Host::AwaitingLoopEach] {
        Site::run(host, &["quick"], Some(3), async |site| {
            site.is_down.store(true, SeqCst);
            for _ in 0..4 {
                site.network.broker.put("quick", Delivery::default());
            }
            sleep(Duration::from_secs(1800)).await;
            assert_eq!(
                site.network.broker.totals(&[]),
                site.network.broker.totals(&["quick.parked"]),
                "{host:?}"
            );
        });
    }
}
