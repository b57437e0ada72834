//! A copy is as good as the original, and reaches nobody else.

use dlx_retry_tests::raw::PLACEHOLDER;

use crate::prelude::*;

#[apply(on_both_hosts)]
async fn queues_named_in_cc_and_bcc_get_one_copy_ever(host: Host) {
    let scene = Scene::new().await;
    for queue in both_paths(&scene) {
        let calls = Calls::default();
        let cc = scene
            .listener(&format!("{}.cc", queue.name()), "", "")
            .await;
        let bcc = scene
            .listener(&format!("{}.bcc", queue.name()), "", "")
            .await;
        let worker = scene
            .start_in(host, calls.failing(queue.clone(), quick()))
            .await;
        let properties = with_headers([("CC", array([text(&cc)])), ("BCC", array([text(&bcc)]))]);
        scene.publish_to("", queue.name(), b"bad", properties).await;

        let parked = scene.take(&parking_lot(&queue)).await;
        worker.stop().await;
        assert_eq!([scene.depth(&cc).await, scene.depth(&bcc).await], [1, 1]);
        assert_eq!(raw_header(&parked, "CC"), None);
        assert_eq!(
            raw_header(&parked, "dlx-retry-original-CC"),
            Some(&array([text(&cc)]))
        );
        assert_eq!(calls.count(), 4);
        assert!(
            calls
                .messages()
                .iter()
                .all(|message| *message.properties() == with_headers([("CC", array([text(&cc)]))]))
        );
    }
}

#[tokio::test]
async fn another_accounts_user_id_survives_retries_and_parking() {
    let scene = Scene::new().await;
    let url = scene.account(&scene.queue, "secret", [".*"; 3]).await;
    for queue in both_paths(&scene) {
        let calls = Calls::default();
        let worker =
            Running::ready(Worker::new(&url).consume(calls.failing(queue.clone(), quick()))).await;
        let properties = BasicProperties::default().with_user_id("guest".into());
        scene
            .publish_to("", queue.name(), b"bad", properties.clone())
            .await;

        assert_eq!(
            note(&scene.take(&parking_lot(&queue)).await, "original-user-id"),
            "guest"
        );
        worker.stop().await;
        assert_eq!(calls.count(), 4);
        assert!(
            calls
                .messages()
                .iter()
                .all(|message| *message.properties() == properties)
        );
    }
}

#[apply(on_both_hosts)]
async fn a_publisher_cannot_pose_as_another_user_through_our_headers(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let worker = scene
        .start_in(host, calls.failing(&scene.queue, quick()))
        .await;
    let forged = ("dlx-retry-original-user-id", text("admin"));
    for headers in [
        vec![forged.clone()],
        vec![forged, ("dlx-retry-queue", text(&scene.queue))],
    ] {
        scene.publish_with("bad", with_headers(headers)).await;
        scene.parked().await;
    }
    scene.finish(worker).await;
    assert_eq!(calls.count(), 8);
    assert!(
        calls
            .messages()
            .iter()
            .all(|message| message.properties().user_id().is_none())
    );
}

#[apply(on_both_hosts)]
async fn an_expiration_shorter_than_the_delay_cuts_nothing_short(host: Host) {
    let scene = Scene::new().await;
    for queue in both_paths(&scene) {
        let calls = Calls::default();
        let worker = scene
            .start_in(host, calls.failing(queue.clone(), policy("1500ms")))
            .await;
        scene
            .publish_to(
                "",
                queue.name(),
                b"bad",
                BasicProperties::default().with_expiration("1000".into()),
            )
            .await;

        let parked = scene.take(&parking_lot(&queue)).await;
        worker.stop().await;
        assert_waited(calls.gaps()[0], ms(1500));
        assert_eq!(parked.properties.expiration(), &None);
        assert_eq!(
            [
                note(&parked, "reason"),
                note(&parked, "original-expiration")
            ],
            ["exhausted", "1000"]
        );
    }
}

const FRAME_MAX: usize = 131_072;

#[apply(on_both_hosts)]
async fn a_huge_error_is_cut_to_fit_beside_the_publishers_headers(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let consumer = calls.consumer(&scene.queue, quick(), |_| async {
        bail!("\x1b[2J{}", "é".repeat(500_000))
    });
    let worker = scene.start_in(host, consumer).await;
    for (padding, error_bytes) in [(0, 4090..=4096), (FRAME_MAX - 2000, 1000..=2000)] {
        let padding = text(&"p".repeat(padding));
        scene
            .publish_with("bad", with_headers([("padding", padding.clone())]))
            .await;
        let parked = scene.parked().await;
        let error = note(&parked, "error");
        assert!(error.starts_with(r"\u{1b}[2Jé") && error.ends_with("é…"));
        assert!(error_bytes.contains(&error.len()), "{} bytes", error.len());
        assert!(raw_header(&parked, "padding") == Some(&padding));
    }
    scene.finish(worker).await;
    assert_eq!(
        scene.logs("will keep trying").len() + scene.logs("cannot publish").len(),
        0
    );
}

#[apply(on_both_hosts)]
async fn headers_that_cannot_be_published_again_are_named_on_the_parked_copy(host: Host) {
    let scene = Scene::new().await;
    let properties = with_headers([
        ("padding", text(&"p".repeat(FRAME_MAX - 100))),
        ("small", text("kept")),
    ]);
    for (queue, nacks) in both_paths(&scene)
        .into_iter()
        .zip([scene.has_ladder(), false])
    {
        let worker = scene
            .start_in(host, Calls::default().failing(queue.clone(), quick()))
            .await;
        scene
            .publish_to("", queue.name(), b"bad", properties.clone())
            .await;
        let parked = scene.take(&parking_lot(&queue)).await;
        worker.stop().await;
        assert_eq!(
            note(&parked, "reason"),
            if nacks { "exhausted" } else { "unmovable" }
        );
        assert_eq!(
            [note(&parked, "dropped-headers"), note(&parked, "error")],
            ["padding", "declined"]
        );
        assert_eq!(raw_header(&parked, "small"), Some(&text("kept")));
    }
}

#[apply(on_both_hosts)]
async fn a_nul_in_a_property_survives_moves(host: Host) {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let worker = scene
        .start_in(
            host,
            calls.failing(Queue::new(&scene.queue).classic(), quick()),
        )
        .await;
    let properties = BasicProperties::default().with_correlation_id(PLACEHOLDER.into());
    scene
        .publish_raw("", &scene.queue, "bad", properties, *b"a\0bc")
        .await;

    assert_eq!(
        note(&scene.parked().await, "original-correlation-id"),
        "a\0bc"
    );
    scene.finish(worker).await;
    let ids = calls
        .messages()
        .into_iter()
        .map(|message| message.properties().correlation_id().clone());
    assert_eq!(Vec::from_iter(ids), vec![Some("a\0bc".into()); 4]);
}

#[tokio::test]
async fn a_message_that_is_not_utf8_is_parked_alone_and_named_in_the_log() {
    let scene = Scene::new().await;
    let bytes = [0xff, 0xfe, b'o', b'k'];
    let plain = BasicProperties::default;
    for queue in both_paths(&scene) {
        let (exchange, calls) = (format!("{}.events", queue.name()), Calls::default());
        let queue = queue.bind(Exchange::fanout(&exchange), "");
        let worker = scene.start(calls.failing(queue.clone(), quick())).await;
        for (key, properties, cause, kept_in) in [
            (
                "k",
                plain().with_correlation_id(PLACEHOLDER.into()),
                "the correlation id",
                "x-unreadable-properties",
            ),
            (
                "k",
                with_headers([(PLACEHOLDER, text("value"))]),
                "a header's name",
                "x-unreadable-properties",
            ),
            (
                PLACEHOLDER,
                plain(),
                "the exchange or routing key",
                "x-unreadable-route",
            ),
        ] {
            scene
                .publish_raw(&exchange, key, "strange", properties, bytes)
                .await;
            scene.publish_to(&exchange, "k", b"good", plain()).await;
            let parked = scene.take(&parking_lot(&queue)).await;
            assert_eq!(
                (note(&parked, "reason").as_str(), &parked.data[..]),
                ("unreadable", &b"strange"[..])
            );
            assert_eq!(
                note(&parked, "error"),
                format!("{cause} is not valid UTF-8")
            );
            let original = raw_header(&parked, kept_in)
                .and_then(AMQPValue::as_byte_array)
                .unwrap();
            assert!(original.as_slice().windows(4).any(|window| window == bytes));
            scene.logged(cause).await;
        }
        calls.reach(3).await;
        worker.stop().await;
        assert_eq!(calls.bodies(), ["good"; 3]);
    }
    assert_eq!(scene.logs("will keep trying").len(), 0);
}

#[tokio::test]
async fn a_cut_between_publish_and_confirm_doubles_the_copy_at_worst() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let proxy = Proxy::to(scene.broker.port()).await;
    let worker = Running::ready(
        Worker::new(proxy.url()).consume(calls.failing(&scene.queue, quick().retries(0))),
    )
    .await;
    proxy.cut_on_publish();
    scene.publish("bad").await;

    scene.logged("moves go through again").await;
    worker.stop().await;
    assert_eq!(scene.logs("cannot publish").len(), 1);
    assert_eq!(calls.count(), 1);
    assert!((1..=2).contains(&scene.depth(&scene.name("parked")).await));
    assert_eq!(scene.depth(&scene.queue).await, 0);
}

#[tokio::test]
async fn a_copy_that_was_never_confirmed_is_never_acked() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let proxy = Proxy::to(scene.broker.port()).await;
    let worker = Running::ready(
        Worker::new(proxy.url()).consume(calls.failing(&scene.queue, quick().retries(0))),
    )
    .await;
    proxy.refuse(true);
    scene.publish("bad").await;

    scene.logged("a move is waiting").await;
    worker.stop().await;
    scene.reach_depth(&scene.queue, 1).await;
    assert_eq!(scene.depth(&scene.name("parked")).await, 0);
}
