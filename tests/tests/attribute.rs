//! What `#[dead_letter]` accepts.

use std::time::Duration;

use dlx_retry::testing::{MessageBuilder, published};
use dlx_retry::{Backoff, Cancellation, Failure, Json, Policy, Publisher, State, dead_letter};

#[dead_letter(
    retries = 5,
    backoff = "1s, 1m30s",
    jitter = "10%",
    timeout = "2 min",
    crashes = 1
)]
async fn everything() -> Result<(), String> {
    Ok(())
}

#[dead_letter(retries = 2, backoff = "exponential(1s, 2x, 5s)", jitter = true)]
async fn growing() -> Result<(), std::io::Error> {
    Ok(())
}

/// Named like the variables in the expansion.
#[dead_letter]
async fn queue(
    message: Result<Json<u32>, serde_json::Error>,
    State(offset): State<u32>,
    publisher: Publisher,
) -> Result<(), Failure> {
    let Json(number) = message.map_err(Failure::discard)?;
    publisher
        .send("sums", "key", (number + offset).to_string())
        .await
}

mod message {
    #[dlx_retry::dead_letter(retries = 0)]
    pub(crate) async fn message(_: dlx_retry::Message) -> Result<(), tower::BoxError> {
        Ok(())
    }
}

macro_rules! handler {
    ($name:ident, $retries:expr, $backoff:literal) => {
        #[dead_letter(retries = $retries, backoff = $backoff)]
        async fn $name(_: String) -> anyhow::Result<()> {
            Ok(())
        }
    };
}

handler!(generated, 7, "1d");

#[test]
fn the_policy_is_what_the_attribute_says() {
    let backoff = |text: &str| Policy::default().backoff(text.parse().unwrap());
    let full = backoff("1s,90s")
        .retries(5)
        .jitter(0.1)
        .timeout(Duration::from_secs(120))
        .crashes(1);
    assert_eq!(everything::policy(), full);
    assert_eq!(
        growing::policy(),
        backoff("1s,2s,4s,5s").retries(2).jitter(0.25)
    );
    assert_eq!(queue::policy(), backoff("5s,30s,5m"));
    assert_eq!(message::message::policy(), Policy::default().retries(0));
    assert_eq!(generated::policy(), backoff("24h").retries(7));
    assert!(
        format!("{:?}", message::message::on("orders")).contains("attribute::message::message")
    );
}

#[test]
fn configuration_reads_the_same_text() {
    let backoff: Backoff = serde_json::from_str(r#""1.5s, 2 min""#).unwrap();
    assert_eq!(serde_json::to_string(&backoff).unwrap(), r#""1s500ms,2m""#);
    assert!(
        serde_json::from_str::<Backoff>(r#""5""#)
            .unwrap_err()
            .to_string()
            .contains("needs a unit")
    );
}

#[tokio::test]
async fn the_function_can_be_called_in_a_unit_test() -> Result<(), tower::BoxError> {
    let message = MessageBuilder::new("40")
        .state(2u32)
        .route("events", "sum")
        .cancelled()
        .build();
    queue(message.extract()?, message.extract()?, message.extract()?).await?;
    assert_eq!(published(&message)[0].message.body, "42");
    assert_eq!(
        (message.routing_key(), message.attempt().number()),
        ("sum", 1)
    );
    assert!(message.extract::<Cancellation>()?.is_cancelled());
    assert!(
        queue(
            MessageBuilder::new("{").build().extract()?,
            State(0),
            message.extract()?
        )
        .await
        .is_err()
    );
    Ok(())
}
