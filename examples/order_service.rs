//! Three kinds of event on one queue. Each order's events take effect in order, through retries.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use dlx_retry::{Exchange, Json, Message, Queue, Router, State, Worker, dead_letter};
use dlx_retry_examples::Stage;

const QUEUE: &str = "dlx-orders";

#[derive(serde::Deserialize)]
struct Event {
    order: u32,
}

#[dead_letter(backoff = "1s,5s,1m")]
async fn created(Json(event): Json<Event>, State(orders): State<Orders>) -> Result<()> {
    orders.advance(event.order, Step::Created)
}

#[dead_letter(backoff = "2s", retries = 10, timeout = "20s")]
async fn paid(Json(event): Json<Event>, State(orders): State<Orders>) -> Result<()> {
    ask_the_bank()?;
    orders.advance(event.order, Step::Paid)
}

#[dead_letter]
async fn shipped(Json(event): Json<Event>, State(orders): State<Orders>) -> Result<()> {
    orders.advance(event.order, Step::Shipped)
}

#[tokio::main]
async fn main() -> Result<()> {
    let (stage, orders) = (Stage::set().await?, Orders::default());
    let consumer = Router::new()
        .route("order.created", created::route())
        .route("order.paid", paid::route())
        .route("order.shipped", shipped::route())
        .on(Queue::new(QUEUE).bind(Exchange::topic("dlx-events"), "order.#"))
        .ordered_by(|message: &Message| message.extract::<Json<Event>>().ok().map(|it| it.order))
        .state(orders.clone());
    let script = async {
        for order in [1, 2] {
            // No route takes the last of these.
            for step in ["created", "paid", "shipped", "reviewed"] {
                let (key, body) = (format!("order.{step}"), format!(r#"{{"order":{order}}}"#));
                stage.publish_to("dlx-events", &key, body).await?;
            }
        }
        orders.until_shipped(2).await;
        stage.show_parked(QUEUE).await?;
        stage.show_parked(QUEUE).await.map(drop)
    };
    let worker = Worker::new(&stage.url).consume(consumer);
    stage.run(worker, script).await
}

// The business logic.

/// It fails once, so that one order waits for a retry while the other goes on.
fn ask_the_bank() -> Result<()> {
    static IS_UP: AtomicBool = AtomicBool::new(false);
    ensure!(IS_UP.swap(true, Ordering::Relaxed), "the bank timed out");
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Step {
    Created,
    Paid,
    Shipped,
}

#[derive(Clone, Default)]
struct Orders(Arc<Mutex<BTreeMap<u32, Step>>>);

impl Orders {
    /// A repeat of an earlier step changes nothing, and a step that skips one is an error.
    fn advance(&self, order: u32, step: Step) -> Result<()> {
        let mut orders = self.0.lock().unwrap();
        let next = orders.get(&order).map_or(0, |last| *last as u8 + 1);
        ensure!(step as u8 <= next, "order {order} cannot be {step:?} yet");
        if step as u8 == next {
            println!("order {order}: {step:?}");
            orders.insert(order, step);
        }
        Ok(())
    }

    async fn until_shipped(&self, count: usize) {
        let is_shipped = |step: &&Step| **step == Step::Shipped;
        while self.0.lock().unwrap().values().filter(is_shipped).count() < count {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    }
}
