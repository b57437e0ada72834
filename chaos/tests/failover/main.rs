//! A worker carries on when a node dies under it.
#![cfg(unix)]

mod new_queues;

use std::time::{Duration, Instant};

use anyhow::Result;
use dlx_retry::{Attempt, Consumer, Policy, Publisher, Queue, Status, Worker};
use dlx_retry_chaos::client::Client;
use dlx_retry_chaos::cluster::{Cluster, Timers};
use dlx_retry_chaos::wait;
use dlx_retry_tests::proxy::Proxy;
use tokio::sync::mpsc;
use tokio::time::timeout;

/// Starts a worker that fails each first attempt, and reports each second one.
async fn start_worker(queue: Queue, urls: Vec<String>) -> Result<mpsc::UnboundedReceiver<String>> {
    let (report, handled) = mpsc::unbounded_channel();
    let handler = move |body: String, attempt: Attempt| {
        let report = report.clone();
        async move {
            anyhow::ensure!(attempt.number() > 1, "not yet");
            Ok(report.send(body)?)
        }
    };
    let policy = Policy::default().backoff("100ms".parse()?);
    let worker = Worker::new(urls).consume(Consumer::new(queue, policy, handler));
    let health = worker.health();
    tokio::spawn(worker.run_until(std::future::pending::<()>()));
    assert!(timeout(Duration::from_secs(60), health.ready()).await?);
    Ok(handled)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ outside Docker: rabbitmq-server or micromamba on PATH"]
async fn consuming_and_retrying_resume_when_the_leaders_node_dies() -> Result<()> {
    let mut cluster = Cluster::start(Timers::Short).await?;
    let ports = cluster.ports();

    // This worker loses its connection with the leader, and must try another address.
    let proxies = [Proxy::to(ports[0]).await, Proxy::to(ports[1]).await];
    proxies[1].refuse(true);
    let fails_over = start_worker(
        Queue::new("fails-over"),
        proxies.iter().map(Proxy::url).collect(),
    )
    .await?;
    proxies[1].refuse(false);

    // This one keeps its connection, and loses only the leader.
    Client::connect(ports[0])
        .await?
        .declare_plain_quorum("stays")
        .await?;
    let follower = Proxy::to(ports[2]).await;
    let stays = start_worker(Queue::existing("stays"), vec![follower.url()]).await?;

    let leaders = cluster.queues().await?;
    assert_eq!((leaders["fails-over"], leaders["stays"]), (0, 0));
    cluster.node(0).kill().await?;

    for (queue, mut handled) in [("fails-over", fails_over), ("stays", stays)] {
        let publish = || async {
            let client = Client::connect(ports[1]).await?;
            client.publish(queue, &[b"after".to_vec()]).await?;
            Ok(true)
        };
        wait::until("there is a new leader", publish).await?;
        let body = timeout(Duration::from_secs(90), handled.recv()).await?;
        assert_eq!(body.as_deref(), Some("after"), "{queue}");
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ outside Docker: rabbitmq-server or micromamba on PATH"]
async fn a_delayed_message_outlives_its_publisher_and_sigkill_of_every_node() -> Result<()> {
    // Ten seconds and then one.
    const DELAY: Duration = Duration::from_secs(11);
    let mut cluster = Cluster::start(Timers::Short).await?;
    let urls = Vec::from_iter(
        cluster
            .ports()
            .iter()
            .map(|port| format!("amqp://127.0.0.1:{port}")),
    );
    let mut handled = start_worker(Queue::new("reminders"), urls.clone()).await?;
    let (publisher, sent) = (Publisher::connect(urls).await?, Instant::now());
    (publisher.send_after(DELAY, "reminders", "", "order 7")).await?;
    drop(publisher);
    cluster.restart().await?;

    let body = timeout(Duration::from_secs(90), handled.recv()).await?;
    assert_eq!(body.as_deref(), Some("order 7"));
    assert!(sent.elapsed() >= DELAY);
    Ok(())
}

/// A quorum queue goes on counting a consumer whose node is down, unless it has a single active one.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ outside Docker: rabbitmq-server or micromamba on PATH"]
async fn a_standby_takes_over_in_order_when_the_active_workers_node_stays_down() -> Result<()> {
    let mut cluster = Cluster::start(Timers::Short).await?;
    let ports = cluster.ports();
    let proxies = [Proxy::to(ports[0]).await, Proxy::to(ports[1]).await];
    let single = Queue::new("single").argument("x-single-active-consumer", true);
    let bodies = |numbers: std::ops::Range<u32>| {
        Vec::from_iter(numbers.map(|it| it.to_string().into_bytes()))
    };
    let mut standbys = Vec::new();
    for queue in [single, Queue::new("plain")] {
        let mut reports = Vec::new();
        for (proxy, hangs) in proxies.iter().zip([true, false]) {
            let (report, handled) = mpsc::unbounded_channel();
            let handler = move |body: String| {
                let sent = report.send(body);
                async move {
                    if hangs {
                        std::future::pending::<()>().await;
                    }
                    sent
                }
            };
            let consumer = Consumer::new(queue.clone(), Policy::default(), handler);
            let worker = Worker::new(proxy.url()).consume(consumer.ordered_by(|_| ()));
            let health = worker.health();
            tokio::spawn(worker.run_until(std::future::pending::<()>()));
            assert!(timeout(Duration::from_secs(60), health.ready()).await?);
            reports.push(handled);
        }
        // More than the first worker's prefetch.
        let client = Client::connect(ports[1]).await?;
        client.publish(queue.name(), &bodies(0..300)).await?;
        assert_eq!(reports[0].recv().await.as_deref(), Some("0"));
        standbys.extend(reports.pop());
    }
    cluster.node(0).kill().await?;

    for mut handled in standbys {
        for body in bodies(0..300) {
            let next = timeout(Duration::from_secs(180), handled.recv()).await?;
            assert_eq!(next.map(String::into_bytes), Some(body));
        }
    }
    Ok(())
}

/// Its node keeps its connections, and has them back on the work queue once the partition ends.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ outside Docker: rabbitmq-server or micromamba on PATH"]
async fn an_active_worker_that_is_cut_off_gives_up_the_turn_before_a_standby_takes_it() -> Result<()>
{
    let cluster = Cluster::start(Timers::Short).await?;
    let (ports, mut healths, mut proxies) = (cluster.ports(), Vec::new(), Vec::new());
    for port in &ports[..2] {
        let proxy = Proxy::to(*port).await;
        let consumer = Consumer::new("cut-off", Policy::default(), async || anyhow::Ok(()));
        let worker = Worker::new(proxy.url()).consume(consumer.ordered_by(|_| ()));
        let health = worker.health();
        tokio::spawn(worker.run_until(std::future::pending::<()>()));
        assert!(timeout(Duration::from_secs(60), health.ready()).await?);
        healths.push(health);
        proxies.push(proxy);
    }
    let consumes = |worker: usize| healths[worker].consumers()[0].1 == Status::Consuming;
    assert!(consumes(0) && !consumes(1));
    let given_up = wait::until("it gives up", || async { Ok(!consumes(0)) });
    tokio::select! {
        ended = cluster.partition(0, Duration::from_secs(600)) => anyhow::bail!("{ended:?}"),
        given_up = given_up => given_up?,
    }
    assert!(!consumes(1));
    Ok(())
}
