//! Puts what the first release stored on a broker, with nothing but a plain AMQP client.

use base64::prelude::{BASE64_STANDARD, Engine};
use dlx_retry::lapin::options::{BasicGetOptions, BasicNackOptions};
use dlx_retry::lapin::protocol::basic::parse_properties;
use dlx_retry::lapin::types::{AMQPValue, FieldTable};
use dlx_retry::lapin::{BasicProperties, Channel, Connection};
use serde::Deserialize;
use serde_json::json;

use crate::site::{Site, table, until};

/// The files of one folder.
pub(super) struct Stored {
    pub(super) definitions: &'static str,
    pub(super) messages: &'static str,
    pub(super) export: &'static str,
}

#[derive(Deserialize)]
struct Line {
    queue: String,
    exchange: String,
    routing_key: String,
    properties: String,
    body: String,
}

/// Fills a new vhost, so that the stored names need no change. Gives its URL.
pub(super) async fn restore(site: &Site, stored: &Stored) -> String {
    let vhost = &site.queue;
    site.put(&format!("vhosts/{vhost}"), json!({}));
    let everything = json!({ "configure": ".*", "write": ".*", "read": ".*" });
    site.put(&format!("permissions/{vhost}/guest"), everything);
    let management = site.broker.management_url();
    ureq::post(format!("{management}/api/definitions/{vhost}"))
        .config()
        .proxy(None)
        .build()
        .header("authorization", "Basic Z3Vlc3Q6Z3Vlc3Q=")
        .content_type("application/json")
        .send(stored.definitions)
        .unwrap();

    let url = site.broker.url().replace("%2f", vhost);
    let connection = Connection::connect(&url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.confirm_select(Default::default()).await.unwrap();
    for line in stored.messages.lines() {
        let line: Line = serde_json::from_str(line).unwrap();
        let encoded = BASE64_STANDARD.decode(&line.properties).unwrap();
        let (_, properties) = parse_properties(encoded.as_slice()).unwrap();
        if line.exchange == "orders.dlx" && line.queue != "orders.parked" {
            nack_again(&channel, &line, &properties).await;
        } else {
            // The broker adds this one as it delivers.
            let properties = without_headers(&properties, "x-delivery-count");
            let route = (line.exchange.as_str(), line.routing_key.as_str());
            publish(&channel, route, properties, &line.body).await;
        }
    }
    connection.close(200, "done".into()).await.unwrap();
    url
}

/// RabbitMQ 4 forgets a publisher's `x-death` at the next death, so a nacked message cannot simply
/// be published. This repeats the publish and the nacks that its `x-death` records.
async fn nack_again(channel: &Channel, line: &Line, properties: &BasicProperties) {
    let headers = properties.headers().as_ref().unwrap();
    let deaths = field(headers, "x-death").as_array().unwrap();
    let text = |value: &AMQPValue| value.as_long_string().unwrap().to_string();
    let nacks = (deaths.as_slice().iter())
        .filter_map(AMQPValue::as_field_table)
        .find(|death| text(field(death, "reason")) == "rejected")
        .unwrap();
    let exchange = text(field(nacks, "exchange"));
    let key = text(&field(nacks, "routing-keys").as_array().unwrap().as_slice()[0]);
    let original = without_headers(properties, "x-")
        .with_expiration(text(field(nacks, "original-expiration")).into());
    publish(channel, (&exchange, &key), original, &line.body).await;

    for _ in 0..field(nacks, "count").as_long_long_int().unwrap() {
        until("the message is in the work queue", async || {
            let got = channel.basic_get("orders".into(), BasicGetOptions::default());
            match got.await.unwrap() {
                Some(got) => got.nack(BasicNackOptions::default()).await.unwrap(),
                None => false,
            }
        })
        .await;
    }
}

async fn publish(
    channel: &Channel,
    (exchange, key): (&str, &str),
    properties: BasicProperties,
    body: &str,
) {
    let (exchange, key, body) = (exchange.into(), key.into(), body.as_bytes());
    let sent = channel.basic_publish(exchange, key, Default::default(), body, properties);
    assert!(sent.await.unwrap().await.unwrap().is_ack());
}

fn field<'a>(table: &'a FieldTable, name: &str) -> &'a AMQPValue {
    &table.inner()[name]
}

fn without_headers(properties: &BasicProperties, prefix: &str) -> BasicProperties {
    let headers = properties.headers().iter().flat_map(FieldTable::inner);
    let kept = headers
        .filter(|(name, _)| !name.as_str().starts_with(prefix))
        .map(|(name, value)| (name.as_str(), value.clone()));
    properties.clone().with_headers(table(kept))
}
