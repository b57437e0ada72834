//! The proxy's faults are real, or the tests that rely on them would prove nothing.

use std::time::{Duration, Instant};

use dlx_retry::testing::Broker;
use dlx_retry_tests::proxy::Proxy;
use lapin::options::{BasicGetOptions, QueueDeclareOptions};
use lapin::{Channel, Connection, ConnectionProperties};
use tokio::time::timeout;

async fn connect(url: &str) -> lapin::Result<(Connection, Channel)> {
    let connection = Connection::connect(url, ConnectionProperties::default()).await?;
    let channel = connection.create_channel().await?;
    Ok((connection, channel))
}

async fn round_trip(channel: &Channel) -> lapin::Result<()> {
    channel.basic_qos(1, Default::default()).await
}

async fn proxy() -> Proxy {
    Proxy::to(Broker::shared().await.unwrap().port()).await
}

#[tokio::test]
async fn cut_ends_old_connections_and_refuse_ends_new_ones() {
    let proxy = proxy().await;
    let (_connection, channel) = connect(&proxy.url()).await.unwrap();
    proxy.refuse(true);
    connect(&proxy.url()).await.unwrap_err();
    round_trip(&channel).await.unwrap();

    proxy.refuse(false);
    proxy.cut();
    round_trip(&channel).await.unwrap_err();
    connect(&proxy.url()).await.unwrap();
    assert_eq!(proxy.connections(), 3);
}

#[tokio::test]
async fn a_stall_holds_old_connections_until_it_ends() {
    let proxy = proxy().await;
    let (_connection, channel) = connect(&proxy.url()).await.unwrap();
    proxy.stall();
    let mut held = Box::pin(round_trip(&channel));
    timeout(Duration::from_millis(300), &mut held)
        .await
        .unwrap_err();
    connect(&proxy.url()).await.unwrap();

    proxy.resume();
    held.await.unwrap();
}

#[tokio::test]
async fn latency_applies_both_ways() {
    let proxy = proxy().await;
    let (_connection, channel) = connect(&proxy.url()).await.unwrap();
    proxy.latency(Duration::from_millis(100));
    let began = Instant::now();
    round_trip(&channel).await.unwrap();
    assert!(began.elapsed() >= Duration::from_millis(200));
}

#[tokio::test]
async fn cut_on_publish_delivers_the_message_but_not_its_confirm() {
    let proxy = proxy().await;
    let (_bystander, reader) = connect(&proxy.url()).await.unwrap();
    let options = QueueDeclareOptions {
        exclusive: true,
        ..Default::default()
    };
    let queue = reader
        .queue_declare("".into(), options, Default::default())
        .await
        .unwrap();

    // No body frame at all, and several.
    for body in [vec![], vec![7; 400_000]] {
        let (_connection, channel) = connect(&proxy.url()).await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        proxy.cut_on_publish();
        let key = queue.name().clone();
        let publish = channel.basic_publish(
            "".into(),
            key,
            Default::default(),
            &body,
            Default::default(),
        );
        publish.await.unwrap().await.unwrap_err();

        let arrival = async {
            loop {
                let get = reader.basic_get(queue.name().clone(), BasicGetOptions { no_ack: true });
                if let Some(message) = get.await.unwrap() {
                    break message;
                }
            }
        };
        let message = timeout(Duration::from_secs(30), arrival).await.unwrap();
        assert!(message.delivery.data == body);
    }
}

#[tokio::test]
async fn lose_publish_delivers_nothing_and_cuts_only_that_connection() {
    let proxy = proxy().await;
    let (_bystander, reader) = connect(&proxy.url()).await.unwrap();
    let options = QueueDeclareOptions::exclusive();
    let queue = reader
        .queue_declare("".into(), options, Default::default())
        .await
        .unwrap();
    let (_connection, channel) = connect(&proxy.url()).await.unwrap();
    channel.confirm_select(Default::default()).await.unwrap();

    proxy.lose_publish();
    let key = queue.name().clone();
    let publish =
        channel.basic_publish("".into(), key, Default::default(), b"", Default::default());
    publish.await.unwrap().await.unwrap_err();
    let got = reader.basic_get(queue.name().clone(), Default::default());
    assert!(got.await.unwrap().is_none());
}
