//! An extractor of your own, for protobuf bodies.

use dlx_retry::{FromMessage, Message, Worker, dead_letter};
use dlx_retry_examples::Stage;
use prost::Message as _;

const QUEUE: &str = "dlx-protobuf";

struct Protobuf<T>(T);

impl<T: prost::Message + Default> FromMessage for Protobuf<T> {
    type Rejection = prost::DecodeError;

    fn from_message(message: &Message) -> Result<Self, Self::Rejection> {
        // Cloning `Bytes` copies nothing.
        T::decode(message.body().clone()).map(Self)
    }
}

#[derive(prost::Message)]
struct Payment {
    #[prost(string, tag = "1")]
    account: String,
    #[prost(uint64, tag = "2")]
    cents: u64,
}

#[dead_letter]
async fn pay(Protobuf(payment): Protobuf<Payment>) -> anyhow::Result<()> {
    println!("paid {} cents to {}", payment.cents, payment.account);
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let stage = Stage::set().await?;
    let worker = Worker::new(&stage.url).consume(pay::on(QUEUE));
    let script = async {
        stage
            .publish(
                QUEUE,
                Payment {
                    account: "acme".into(),
                    cents: 1250,
                }
                .encode_to_vec(),
            )
            .await?;
        // No retry would decode this, so it is parked at once.
        stage.publish(QUEUE, "not protobuf").await?;
        anyhow::ensure!(stage.show_parked(QUEUE).await?.data == b"not protobuf");
        Ok(())
    };
    stage.run(worker, script).await
}
