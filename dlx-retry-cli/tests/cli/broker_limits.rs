//! A broker with TLS, a short consumer timeout, and at last an alarm.

use std::sync::Arc;

use dlx_retry::testing::Broker;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::replay_limits::a_message_over_the_size_limit_stays_parked_and_the_rest_go_once;
use crate::site::{Ran, Site, id};

/// One test, because a broker of its own takes longer to start than all of this takes to run.
#[tokio::test]
async fn dlx_copes_with_a_strict_broker() {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let certificate = identity.cert.pem();
    let broker = Broker::builder()
        .file("cert.pem", certificate.clone())
        .file("key.pem", identity.signing_key.serialize_pem())
        .config("ssl_options.certfile = {cert.pem}\nssl_options.keyfile = {key.pem}")
        .config("consumer_timeout = 3000")
        .tls_listener()
        .start();
    let broker = Arc::new(broker.await.unwrap());
    let site = async || Site::on(broker.clone(), |queue| queue).await;
    tokio::join!(
        a_slow_filtered_replay_outlasts_the_consumer_timeout(site().await),
        holding_too_long_is_explained_and_loses_nothing(site().await),
        tls_trusts_the_given_ca(site().await, &certificate),
    );
    an_alarm_is_named_and_waited_out(site().await).await;
    a_message_over_the_size_limit_stays_parked_and_the_rest_go_once(broker).await;
}

async fn a_slow_filtered_replay_outlasts_the_consumer_timeout(site: Site) {
    site.park(0..150).await;
    site.dlx("replay Q --error declined --rate 10 --hold 200ms --yes")
        .await
        .exits(0)
        .says("Replayed 50 messages");
    assert_eq!(
        site.take_numbers("Q").await,
        Vec::from_iter((1..150).step_by(3))
    );
    assert_eq!(site.depth("Q.parked").await, 100);
}

async fn holding_too_long_is_explained_and_loses_nothing(site: Site) {
    site.park(0..150).await;
    site.dlx("replay Q --error declined --rate 2 --yes")
        .await
        .exits(1)
        .says("consumer timeout");
    assert!(site.surplus(0..150).await <= 1);
}

async fn an_alarm_is_named_and_waited_out(site: Site) {
    site.park(0..36).await;
    let watermark = async |share| {
        site.broker
            .ctl(&["set_vm_memory_high_watermark", share])
            .await
            .unwrap()
    };
    site.broker
        .ctl(&[
            "eval",
            "application:set_env(rabbit, consumer_timeout, 600000).",
        ])
        .await
        .unwrap();
    watermark("0").await;
    for _ in 0..2 {
        site.dlx("list Q").await.exits(0).says("holds 36 messages");
    }
    let last = Vec::from_iter((30..36).map(id)).join(",");
    site.dlx(&format!("purge Q --id {last} --yes"))
        .await
        .exits(0)
        .says("Deleted 6 messages");

    let mut child = site.spawn("replay Q --all --yes");
    let mut notes = BufReader::new(child.stderr.take().unwrap()).lines();
    let note = tokio::time::timeout(crate::site::DEADLINE, notes.next_line()).await;
    assert!(note.unwrap().unwrap().unwrap().contains("alarm"));

    watermark("0.6").await;
    Ran::of(child).await.exits(0).says("Replayed 30 messages");
    assert_eq!(site.surplus(0..30).await, 0);
}

async fn tls_trusts_the_given_ca(site: Site, certificate: &str) {
    site.write("ca.pem", certificate);
    let list = format!(
        "list Q --url amqps://127.0.0.1:{}",
        site.broker.tls_port().unwrap()
    );
    site.dlx(&list).await.exits(1).says("TLS failed");
    site.dlx(&format!("{list} --ca ca.pem"))
        .await
        .exits(0)
        .says("holds 0 messages");
    site.dlx(&format!("{list} --ca absent.pem"))
        .await
        .exits(2)
        .says("absent.pem");
}
