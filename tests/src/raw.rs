//! Publishes bytes that lapin refuses to write, as clients in other languages do.

use lapin::{BasicProperties, Connection};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::scene::Scene;

/// Stands for the bytes that go on the wire in its place.
pub const PLACEHOLDER: &str = "@@@@";

impl Scene {
    /// Publishes with every [`PLACEHOLDER`] in the routing key and properties replaced by `bytes`.
    pub async fn publish_raw(
        &self,
        exchange: &str,
        key: &str,
        body: &str,
        properties: BasicProperties,
        bytes: [u8; 4],
    ) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("amqp://{}/%2f", listener.local_addr().unwrap());
        let port = self.broker.port();
        let rewriter = tokio::spawn(async move {
            let (mut from_client, mut to_client) = listener.accept().await?.0.into_split();
            let (mut from_broker, mut to_broker) =
                TcpStream::connect(("127.0.0.1", port)).await?.into_split();
            let rewrite = async {
                to_broker.write_u64(from_client.read_u64().await?).await?;
                loop {
                    let mut frame = vec![0; 7];
                    from_client.read_exact(&mut frame).await?;
                    frame.resize(
                        8 + u32::from_be_bytes([frame[3], frame[4], frame[5], frame[6]]) as usize,
                        0,
                    );
                    from_client.read_exact(&mut frame[7..]).await?;
                    while let Some(at) = frame
                        .windows(4)
                        .position(|window| window == PLACEHOLDER.as_bytes())
                    {
                        frame[at..at + 4].copy_from_slice(&bytes);
                    }
                    to_broker.write_all(&frame).await?;
                }
            };
            tokio::select! {
                ended = rewrite => ended,
                ended = tokio::io::copy(&mut from_broker, &mut to_client) => ended,
            }
        });
        let connection = Connection::connect(&url, Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        let sent = channel.basic_publish(
            exchange.into(),
            key.into(),
            Default::default(),
            body.as_bytes(),
            properties,
        );
        assert!(sent.await.unwrap().await.unwrap().is_ack());
        connection.close(200, "done".into()).await.unwrap();
        rewriter.abort();
    }
}
