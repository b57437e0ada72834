//! A holding queue that has only just been declared keeps its messages when the broker is killed.

use std::time::Duration;

use anyhow::{Context, Result};
use dlx_retry::testing::{Broker, Node};
use dlx_retry::{Attempt, Consumer, Failure, Outcome, Policy, Publisher, Worker};
use tokio::sync::mpsc;
use tokio::time::timeout;

const ONE_WAIT: Duration = Duration::from_millis(3300);
/// Ten seconds, and then 1.5.
const TWO_WAITS: Duration = Duration::from_millis(11_500);

struct Scene {
    node: Node,
    publisher: Publisher,
    outcomes: mpsc::UnboundedReceiver<(String, Outcome)>,
}

impl Scene {
    /// On the first attempt, its handler asks for the delay that a body gives in milliseconds.
    async fn start() -> Result<Self> {
        let cookie = format!("{:X}", fastrand::u128(..));
        let mut node = Node::new("alone", &cookie, &Broker::builder()).await?;
        node.boot().await?;
        let handler = async |body: String, attempt: Attempt| match body.parse() {
            Ok(millis) if attempt.number() == 1 => {
                Err(Failure::retry_after(Duration::from_millis(millis), "429"))
            }
            _ => Ok(()),
        };
        let (report, outcomes) = mpsc::unbounded_channel();
        let consumer = Consumer::new("q", Policy::default(), handler);
        let consumer = consumer.on_outcome(move |message, outcome, _| {
            let _ = report.send((String::from_utf8_lossy(message.body()).into(), outcome));
        });
        let worker = Worker::new(format!("amqp://127.0.0.1:{}", node.port())).consume(consumer);
        let (health, publisher) = (worker.health(), worker.publisher());
        tokio::spawn(worker.run_until(std::future::pending::<()>()));
        assert!(timeout(Duration::from_secs(60), health.ready()).await?);
        Ok(Self {
            node,
            publisher,
            outcomes,
        })
    }

    async fn reach(&mut self, body: &str, outcome: Outcome) -> Result<()> {
        let wanted = Some((body.into(), outcome));
        let reached = async { while self.outcomes.recv().await != wanted {} };
        let reached = timeout(Duration::from_secs(90), reached).await;
        reached.with_context(|| format!("waiting for {wanted:?}"))
    }

    /// Kills the node straight after this outcome, and waits until the message is handled.
    async fn survives_a_kill_after(&mut self, body: &str, outcome: Outcome) -> Result<()> {
        self.reach(body, outcome).await?;
        // An original that came back would hide a loss, so let the queue store its ack first.
        for _ in 0..2 {
            self.publisher.send("", "q", "behind the ack").await?;
        }
        self.node.boot().await?;
        self.reach(body, Outcome::Handled).await
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ outside Docker: rabbitmq-server or micromamba on PATH"]
async fn the_first_retry_after_of_a_delay_outlives_a_kill() -> Result<()> {
    let (mut scene, body) = (Scene::start().await?, ONE_WAIT.as_millis().to_string());
    scene.publisher.send("", "q", body.clone()).await?;
    (scene.survives_a_kill_after(&body, Outcome::Retrying(ONE_WAIT))).await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ outside Docker: rabbitmq-server or micromamba on PATH"]
async fn a_message_that_has_just_begun_its_second_wait_outlives_a_kill() -> Result<()> {
    let mut scene = Scene::start().await?;
    (scene.publisher.send_after(TWO_WAITS, "q", "", "order 7")).await?;
    (scene.survives_a_kill_after("order 7", Outcome::Requeued)).await
}
