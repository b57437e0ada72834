//! Delays of minutes to a month, which no broker test could wait for.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use tokio::time::sleep;

use super::hosts::Host;
use super::network::{Faulty, Life, Network};
use super::on_a_paused_clock;
use super::scenario::{ms, someone_elses_queue};
use crate::handler::{Failure, Message, Publisher};
use crate::model::{Policy, Queue};
use crate::service::{ConnectOptions, Consumer, HealthSender};
use crate::support::lock;
use crate::transport::memory::MemoryBroker;
use crate::transport::{Lifetime, Link, Request, Transport, Version};

const DAY: Duration = Duration::from_secs(86_400);

/// A call of the handler: its routing key, its attempt and its time.
type Call = (String, u32, SystemTime);

/// Sends a message with each delay, which its handler then asks for twice more. Checks all three.
/// For a lone message, the broker's clock skips each wait.
fn check(host: Host, is_adopted: bool, is_ordered: bool, delays: &[Duration]) {
    on_a_paused_clock(0, async {
        let network = Network::new(MemoryBroker::new(Version([4, 2, 5])), 0, 0);
        let calls = Arc::<Mutex<Vec<Call>>>::default();
        if is_adopted {
            let link = Link::new(Arc::new(network.broker.clone()), String::new());
            let queue = someone_elses_queue("q", "quorum", 1);
            let declare = Request::DeclareQueue(&queue, Lifetime::default());
            link.connection().await.unwrap().ask(declare).await.unwrap();
        }
        let consumers = |_: &Arc<Life>| {
            let queue = if is_adopted {
                Queue::existing("q")
            } else {
                Queue::new("q")
            };
            let (calls, broker) = (calls.clone(), network.broker.clone());
            let handler = move |message| std::future::ready(handle(&message, &calls, broker.now()));
            let consumer = Consumer::new(queue, Policy::default(), handler);
            vec![match is_ordered {
                true => consumer.ordered_by(|it| it.body().clone()).erased(),
                false => consumer.erased(),
            }]
        };
        let options = ConnectOptions::new(Arc::new(Faulty(network.start_process())));
        let publisher = Publisher::beside(HealthSender::default().health(), &options);
        let send_all = async {
            sleep(Duration::from_secs(10)).await;
            // A worker's first delivery changes how it reads the aside queue.
            publisher.send("", "q", "at once").await.unwrap();
            let mut sent = Vec::new();
            for delay in delays {
                let key = delay.as_millis().to_string();
                sent.push(network.broker.now());
                (publisher.send_after(*delay, "q", &key, key.clone()).await).unwrap();
            }
            while network.broker.totals(&[]) != (0, 0) {
                sleep(ms(1000)).await;
            }
            sent
        };
        let sent = tokio::select! {
            biased;
            never = network.broker.expire_on_time(), if delays.len() > 1 => never,
            never = network.broker.expire_at_once(), if delays.len() == 1 => never,
            never = host.keep_running(&network, consumers) => never,
            sent = send_all => sent,
        };
        for (delay, mut since) in delays.iter().zip(sent) {
            let (key, calls) = (delay.as_millis().to_string(), lock(&calls));
            let calls = Vec::from_iter(calls.iter().filter(|call| call.0 == key));
            assert_eq!(Vec::from_iter(calls.iter().map(|call| call.1)), [1, 1, 2]);
            for (.., at) in calls {
                let waited = at
                    .duration_since(std::mem::replace(&mut since, *at))
                    .unwrap();
                let latest = *delay + ms(1000).max(*delay / 100);
                let shape = (host, is_adopted, is_ordered);
                assert!(
                    (*delay..=latest).contains(&waited),
                    "{waited:?} for {delay:?}, {shape:?}"
                );
            }
        }
    });
}

fn handle(message: &Message, calls: &Mutex<Vec<Call>>, now: SystemTime) -> Result<(), Failure> {
    let (key, mut calls) = (message.routing_key(), lock(calls));
    calls.push((key.into(), message.attempt().number(), now));
    let Ok(delay) = key.parse().map(ms) else {
        return Ok(());
    };
    match calls.iter().filter(|call| call.0 == key).count() {
        1 => Err(Failure::postpone(delay, "not yet")),
        2 => Err(Failure::retry_after(delay, "declined")),
        _ => Ok(()),
    }
}

#[test]
fn a_delay_is_never_early_and_at_most_a_second_or_a_hundredth_late() {
    let mut rng = fastrand::Rng::with_seed(1);
    let random = (0..12).map(|_| rng.u64(1000..120_000));
    let delays = Vec::from_iter(
        [0, 480, 1001, 99_000, 600_000]
            .into_iter()
            .chain(random)
            .map(ms),
    );
    for host in [Host::OneWorker, Host::LoopEach] {
        for (is_adopted, is_ordered) in [(false, false), (true, false), (false, true), (true, true)]
        {
            check(host, is_adopted, is_ordered, &delays);
        }
    }
}

#[test]
fn so_is_a_delay_of_up_to_thirty_days() {
    let mut rng = fastrand::Rng::with_seed(1);
    let random = (0..40).map(|_| (DAY * 30).mul_f64(rng.f64().powi(4)));
    for delay in [DAY, DAY * 30].into_iter().chain(random) {
        for is_adopted in [false, true] {
            check(
                Host::OneWorker,
                is_adopted,
                false,
                &[ms(delay.as_millis() as u64)],
            );
        }
    }
}
