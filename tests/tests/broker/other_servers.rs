//! A server that isn't RabbitMQ, or doesn't word its refusals as RabbitMQ does.

use crate::prelude::*;
use dlx_retry_tests::disguise::Disguise;

#[tokio::test]
async fn another_server_is_named_once_and_its_version_is_not_read_as_rabbitmqs() {
    Host::each(async |host| {
        for existing in [false, true] {
            let (scene, calls) = (Scene::new().await, Calls::default());
            let server = Disguise::new(scene.broker.port(), "OtherMQ", "9.1.0").await;
            if existing {
                scene.declare(&scene.queue, table([])).await;
            }
            let running = host
                .start(&server.url(), &scene.queue, quick(), &calls)
                .await
                .unwrap();
            scene.delete_queue(&scene.name("parked")).await;
            scene.publish("bad").await;
            scene.reach_depth(&scene.name("parked"), 1).await;
            running.stop().await;

            assert_eq!(calls.attempts(), [1, 2, 3, 4]);
            let named = scene.logs("untested");
            assert!(
                named.len() == 1 && named[0].contains("OtherMQ 9.1.0"),
                "{named:?}"
            );
            assert!(!scene.exchanges().await.contains(&scene.name("retry")));
        }
    })
    .await;
}

#[tokio::test]
async fn refusals_are_read_by_their_reply_code() {
    let scene = Scene::new().await;
    scene.declare(&scene.name("clash.parked"), table([])).await;
    scene
        .declare_exchange(&scene.name("events"), ExchangeKind::Direct)
        .await;
    scene.account(&scene.queue, "pw", [""; 3]).await;
    let new = |suffix| Queue::new(scene.name(suffix));
    for product in ["OtherMQ", "RabbitMQ"] {
        let server = Disguise::new(scene.broker.port(), product, "2.4.0").await;
        let url = server.url();
        let as_user = |password| url.replace("guest:guest", &format!("{}:{password}", scene.queue));
        let misfit = new("misfit").bind(Exchange::topic(scene.name("events")), "#");
        for (url, queue, kind) in [
            (
                url.clone(),
                Queue::existing(&scene.queue),
                ErrorKind::NotFound,
            ),
            (url.clone(), new("clash"), ErrorKind::Conflict),
            (url.clone(), misfit, ErrorKind::Conflict),
            (url.replace("%2f", "nowhere"), new("a"), ErrorKind::Vhost),
            (as_user("wrong"), new("a"), ErrorKind::Credentials),
            (as_user("pw"), new("a"), ErrorKind::Permission),
        ] {
            for host in [Host::Worker, Host::Layer] {
                let started = host
                    .start(&url, queue.clone(), quick(), &Calls::default())
                    .await;
                let error = started.unwrap_err();
                assert_eq!(error.kind(), kind, "{error}");
            }
        }
        let error = ParkingLot::open(&url, &scene.queue).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound, "{error}");
    }
}
