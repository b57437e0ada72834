//! Three orders: one succeeds, one recovers on a retry, and one is parked.

use std::time::Instant;

use dlx_retry::{Attempt, Json, State, Worker, dead_letter};
use dlx_retry_examples::Stage;

const QUEUE: &str = "dlx-quickstart";

#[derive(serde::Deserialize)]
struct Order {
    id: u32,
    card: String,
}

#[dead_letter(retries = 3, backoff = "1s,2s,3s")]
async fn charge(
    Json(order): Json<Order>,
    attempt: Attempt,
    State(began): State<Instant>,
) -> anyhow::Result<()> {
    let result = match (order.card.as_str(), attempt.number()) {
        ("flaky", 1) => Err(anyhow::anyhow!("the bank timed out")),
        ("expired", _) => Err(anyhow::anyhow!("the card was declined")),
        _ => Ok(()),
    };
    let what = match &result {
        Ok(()) => "charged".into(),
        Err(error) if attempt.is_last() => format!("{error}; parking it"),
        Err(error) => format!("{error}; will retry"),
    };
    println!(
        "{:4.1}s  order {}  attempt {}  {what}",
        began.elapsed().as_secs_f32(),
        order.id,
        attempt.number()
    );
    result
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let stage = Stage::set().await?;
    let worker = Worker::new(&stage.url).consume(charge::on(QUEUE).state(Instant::now()));
    let script = async {
        stage.publish(QUEUE, r#"{"id":1,"card":"good"}"#).await?;
        stage.publish(QUEUE, r#"{"id":2,"card":"flaky"}"#).await?;
        stage.publish(QUEUE, r#"{"id":3,"card":"expired"}"#).await?;
        stage.show_parked(QUEUE).await.map(drop)
    };
    stage.run(worker, script).await
}
