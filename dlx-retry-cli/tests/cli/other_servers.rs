//! A server that isn't RabbitMQ.

use dlx_retry_tests::disguise::Disguise;

use crate::site::Site;

#[tokio::test]
async fn another_server_is_named_once_and_a_missing_queue_there_is_no_outage() {
    let site = Site::new().await;
    site.park(0..3).await;
    let server = Disguise::new(site.broker.port(), "OtherMQ", "2.4.0").await;
    let url = server.url();
    for command in ["list", "status"] {
        let ran = site.dlx(&format!("{command} Q --url {url}")).await.exits(0);
        assert_eq!(ran.err.matches("OtherMQ 2.4.0").count(), 1, "{ran:?}");
        site.dlx(&format!("{command} Q"))
            .await
            .exits(0)
            .never_says("untested");

        let direct = site.dlx(&format!("{command} Q.none")).await;
        let disguised = site.dlx(&format!("{command} Q.none --url {url}")).await;
        assert_eq!(disguised.says("there is no queue").code, direct.code);
    }
}
