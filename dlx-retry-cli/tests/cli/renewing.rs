//! `check --fix` copies what was parked under a `message-ttl`, which would still expire.

use dlx_retry::lapin::options::BasicConsumeOptions;
use futures_util::StreamExt;
use serde_json::json;

use crate::site::Site;

impl Site {
    /// Empties the parking lot, and asserts that it held a copy of each of these, in order.
    async fn has_only_copies(&self, count: u32) {
        self.await_depth("Q.parked", count).await;
        let options = BasicConsumeOptions {
            no_ack: true,
            ..Default::default()
        };
        let lot = self.name("Q.parked").into();
        let consuming = (self.channel).basic_consume(lot, "".into(), options, Default::default());
        let mut deliveries = consuming.await.unwrap();
        for number in 0..count {
            let delivery = deliveries.next().await.unwrap().unwrap();
            assert_eq!(delivery.data, number.to_string().as_bytes());
            let headers = delivery.properties.headers().as_ref().unwrap();
            assert!(headers.contains_key("dlx-retry-copied-by"), "{number}");
        }
    }
}

#[tokio::test]
async fn a_fix_also_saves_what_was_already_parked_under_a_ttl() {
    let site = Site::in_own_vhost().await;
    site.impose(
        "policies",
        ".(parked|eu)",
        0,
        json!({ "message-ttl": 10_000 }),
    )
    .await;
    site.add_queue("Q.eu", json!({ "x-queue-type": "quorum" }))
        .await;
    site.park(0..3).await;
    site.managed("check Q --fix --yes")
        .await
        .exits(0)
        .says("keeps its deadline");
    // This expires later than they would have.
    site.fill("Q.eu", 1).await;
    site.await_depth("Q.eu", 0).await;
    assert_eq!(site.take_numbers("Q.parked").await, [0, 1, 2]);
}

#[tokio::test]
async fn a_parking_lot_too_long_for_a_look_to_copy_is_renewed_too() {
    let site = Site::in_own_vhost().await;
    site.govern_lot(json!({ "message-ttl": 600_000 })).await;
    site.park(0..10_001).await;
    site.fix().await;
    site.has_only_copies(10_001).await;
}

#[tokio::test]
async fn a_fix_that_may_not_renew_is_a_danger_and_the_next_one_renews() {
    for read in ["^$", ".*"] {
        let site = Site::new().await;
        site.govern_lot(json!({ "message-ttl": 600_000 })).await;
        site.park(0..3).await;
        let url = site.account(["^$", "^$", read]);
        let policymaker = json!({ "password": "secret", "tags": "policymaker" });
        site.put(&format!("users/{}", site.queue), policymaker);

        let fix = format!("check Q --fix --yes --url {url}");
        let refused = site.managed(&fix).await.exits(6);
        refused.says("could not be renewed").says("ACCESS_REFUSED");
        site.fix().await;
        site.has_only_copies(3).await;
    }
}
