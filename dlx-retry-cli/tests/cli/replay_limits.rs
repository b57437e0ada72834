//! `replay` at the broker's limits on connections and on a message's size.

use std::sync::Arc;

use dlx_retry::lapin::Connection;
use dlx_retry::testing::Broker;
use serde_json::json;

use crate::site::{Site, until};

#[tokio::test]
async fn one_connection_is_enough() {
    let site = Site::new().await;
    site.park(0..300).await;
    let operator = site.account([".*"; 3]);
    let limit = format!("user-limits/{}/max-connections", site.queue);
    site.put(&limit, json!({ "value": 1 }));
    site.dlx(&format!("replay Q --all --yes --url {operator}"))
        .await
        .exits(0);
    assert_eq!(site.take_numbers("Q").await, Vec::from_iter(0..300));

    let connect = || Connection::connect(&operator, Default::default());
    let mut only = None;
    until("the account has no connection", async || {
        only = connect().await.ok();
        only.is_some()
    })
    .await;
    let ran = site
        .dlx(&format!("replay Q --all --yes --url {operator}"))
        .await;
    ran.exits(1).says("connection limit");
}

/// It lowers the limit of the whole broker, which must not be the shared one.
pub(crate) async fn a_message_over_the_size_limit_stays_parked_and_the_rest_go_once(
    broker: Arc<Broker>,
) {
    let site = async || Site::on(broker.clone(), |queue| queue).await;
    let (fast, paced) = (site().await, site().await);
    let large = format!("{:0>5000}", 150);
    for site in [&fast, &paced] {
        site.park(0..150).await;
        site.park_one(150, "too large", large.as_bytes()).await;
        site.park(151..300).await;
    }
    // Versions differ in where they keep it.
    let lower = "application:set_env(rabbit, max_message_size, 4096), \
                 persistent_term:put(max_message_size, 4096).";
    broker.ctl(&["eval", lower]).await.unwrap();

    let worker = paced.work(|_| Ok(()));
    let consuming = async || paced.find("Q").await.unwrap().consumer_count() > 0;
    until("the worker consumes", consuming).await;
    let operator = paced.account(["^$", ".*", ".*"]);
    for (site, url) in [(&fast, broker.url()), (&paced, &operator)] {
        let ran = site
            .dlx(&format!("replay Q --all --yes --json --url {url}"))
            .await;
        let result = ran.exits(5).says("max_message_size").json();
        assert_eq!(
            (&result["done"], &result["too_large"]),
            (&json!(299), &json!(1))
        );
        assert_eq!(result["paced"], url == operator);
        assert_eq!(site.take_numbers("Q.parked").await, [150]);
    }
    assert_eq!(fast.depth("Q").await, 299);
    assert_eq!(worker.seen(299).await.len(), 299);
}
