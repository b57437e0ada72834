//! A parked message that lapin alone could not parse.

use dlx_retry::lapin::{BasicProperties, Connection};
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::site::Site;

/// Relays one connection, and turns each `~` in a message's properties into a byte that lapin
/// cannot send.
async fn garble(listener: TcpListener, broker: u16) -> io::Result<()> {
    const PROPERTIES: u8 = 2;
    let (mut from_client, mut to_client) = listener.accept().await?.0.into_split();
    let (mut from_broker, mut to_broker) = TcpStream::connect(("127.0.0.1", broker))
        .await?
        .into_split();
    tokio::spawn(async move { io::copy(&mut from_broker, &mut to_client).await });
    to_broker.write_u64(from_client.read_u64().await?).await?;
    loop {
        let mut start = [0; 7];
        from_client.read_exact(&mut start).await?;
        let [kind, _, _, size @ ..] = start;
        let mut rest = vec![0; u32::from_be_bytes(size) as usize + 1];
        from_client.read_exact(&mut rest).await?;
        for byte in rest
            .iter_mut()
            .filter(|byte| kind == PROPERTIES && **byte == b'~')
        {
            *byte = 0xff;
        }
        to_broker.write_all(&[&start[..], &rest].concat()).await?;
    }
}

#[tokio::test]
async fn its_cause_and_its_removal_are_named_and_its_neighbours_are_unharmed() {
    let site = Site::new().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("amqp://{}", listener.local_addr().unwrap());
    tokio::spawn(garble(listener, site.broker.port()));
    let connection = Connection::connect(&url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    let properties = BasicProperties::default()
        .with_correlation_id("a~b".into())
        .with_expiration("1".into());
    channel
        .basic_publish(
            "".into(),
            site.name("Q").into(),
            Default::default(),
            b"9",
            properties,
        )
        .await
        .unwrap();
    site.await_depth("Q.parked", 1).await;
    site.park(0..3).await;

    let list = site
        .dlx("list Q")
        .await
        .exits(0)
        .says("correlation")
        .says("not valid UTF-8");
    let removal = format!(
        "purge {} --reason unreadable --save unreadable.jsonl",
        site.queue
    );
    let list = list.says(&removal);
    site.dlx(&format!("show Q {}", list.row("unreadable")[4]))
        .await
        .exits(0)
        .says("a?b")
        .says(&removal);
    site.dlx("replay Q --all --yes")
        .await
        .exits(5)
        .says("Replayed 3 of 4");

    site.dlx(&format!("{removal} --yes")).await.exits(0);
    assert_eq!(site.depth("Q.parked").await, 0);
    site.dlx("replay Q --from unreadable.jsonl --yes")
        .await
        .exits(0);
    assert_eq!(site.take_numbers("Q").await, [0, 1, 2, 9]);
}
