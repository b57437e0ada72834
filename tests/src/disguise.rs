//! A proxy that makes RabbitMQ look like another server, with its own name and its own wording.

use lapin::protocol::{AMQPClass, channel, connection};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};

use crate::scene::{table, text};

const METHOD: u8 = 1;

/// It stops when it is dropped.
pub struct Disguise {
    port: u16,
    task: JoinHandle<()>,
}

impl Disguise {
    /// In front of the broker on this local port. Every refusal keeps only its reply code.
    pub async fn new(broker: u16, product: &'static str, version: &'static str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let task = tokio::spawn(async move {
            let mut relays = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                relays.spawn(relay(client, broker, product, version));
            }
        });
        Self { port, task }
    }

    /// For the guest account and the default vhost.
    pub fn url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}/%2f", self.port)
    }
}

impl Drop for Disguise {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn relay(client: TcpStream, port: u16, product: &str, version: &str) -> std::io::Result<u64> {
    let broker = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true)?;
    broker.set_nodelay(true)?;
    let (mut from_client, mut to_client) = client.into_split();
    let (mut from_broker, mut to_broker) = broker.into_split();
    let rewrite = async {
        loop {
            let mut start = [0; 3];
            from_broker.read_exact(&mut start).await?;
            let mut payload = vec![0; from_broker.read_u32().await? as usize];
            from_broker.read_exact(&mut payload).await?;
            let end = from_broker.read_u8().await?;
            if start[0] == METHOD {
                payload = disguised(&payload, product, version).unwrap_or(payload);
            }
            let size = (payload.len() as u32).to_be_bytes();
            let frame = [&start[..], &size, &payload, &[end]].concat();
            to_client.write_all(&frame).await?;
        }
    };
    tokio::select! {
        ended = rewrite => ended,
        ended = tokio::io::copy(&mut from_client, &mut to_broker) => ended,
    }
}

fn disguised(method: &[u8], product: &str, version: &str) -> Option<Vec<u8>> {
    let (_, mut method) = lapin::protocol::parse_class(method).ok()?;
    match &mut method {
        AMQPClass::Connection(connection::AMQPMethod::Start(start)) => {
            start.server_properties =
                table([("product", text(product)), ("version", text(version))]);
        }
        AMQPClass::Connection(connection::AMQPMethod::Close(close)) => {
            close.reply_text = "no".into()
        }
        AMQPClass::Channel(channel::AMQPMethod::Close(close)) => close.reply_text = "no".into(),
        _ => return None,
    }
    let written = lapin::protocol::gen_class(&method)(Vec::new().into());
    Some(written.unwrap().write)
}
