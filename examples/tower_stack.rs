//! Tower layers around a handler: a timeout on each call, quick retries, and a rate limit.

use std::time::Duration;

use dlx_retry::{Attempt, QuickRetryLayer, Worker, dead_letter};
use dlx_retry_examples::Stage;
use tower::ServiceBuilder;

const QUEUE: &str = "dlx-tower-stack";

#[dead_letter(retries = 1, backoff = "1s")]
async fn look_up(name: String, attempt: Attempt) -> anyhow::Result<()> {
    println!("looking up {name}, attempt {}", attempt.number());
    let answer_takes = if name == "tarpit" { 60_000 } else { 10 };
    tokio::time::sleep(Duration::from_millis(answer_takes)).await;
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let stage = Stage::set().await?;
    // From the outside in. Each attempt is up to three calls, and each call has 200 ms.
    let layers = ServiceBuilder::new()
        .rate_limit(10, Duration::from_secs(1))
        .layer(QuickRetryLayer::new(2, Duration::from_millis(50)))
        .timeout(Duration::from_millis(200));
    let worker = Worker::new(&stage.url).consume(look_up::on(QUEUE).layer(layers));
    let script = async {
        stage.publish(QUEUE, "example").await?;
        stage.publish(QUEUE, "tarpit").await?;
        anyhow::ensure!(stage.show_parked(QUEUE).await?.data == b"tarpit");
        Ok(())
    };
    stage.run(worker, script).await
}
