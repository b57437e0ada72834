//! A `Publisher` outside a handler.

use futures_util::future::{join_all, try_join_all};

use crate::prelude::*;

fn kind(failure: &Failure) -> ErrorKind {
    failure.broker_error().unwrap().kind()
}

#[tokio::test(flavor = "multi_thread")]
async fn more_calls_than_fit_in_flight_all_arrive_once_over_one_connection() {
    let scene = Scene::new().await;
    let (out, proxy) = (
        scene.listener("out", "", "").await,
        Proxy::to(scene.broker.port()).await,
    );
    let publisher = Publisher::connect(proxy.url()).await.unwrap();
    let sends = (0..6000).map(|number| {
        let (publisher, out) = (publisher.clone(), out.clone());
        tokio::spawn(async move { publisher.send("", &out, number.to_string()).await.unwrap() })
    });
    try_join_all(sends).await.unwrap();
    assert_eq!((scene.depth(&out).await, proxy.connections()), (6000, 1));
    assert_eq!(*scene.take(&out).await.properties.delivery_mode(), Some(2));
    drop(publisher);
    until_true("the connection to close", || proxy.open_connections() == 0).await;
}

#[tokio::test]
async fn no_route_can_be_matched_and_publish_needs_none() {
    let scene = Scene::new().await;
    let publisher = Publisher::connect(scene.broker.url()).await.unwrap();
    let (events, missing) = (scene.name("events"), scene.name("missing"));
    scene.declare_exchange(&events, ExchangeKind::Topic).await;

    publisher
        .publish(&events, "order.noted", "7")
        .await
        .unwrap();
    let failure = publisher
        .send(&events, "order.paid", "7")
        .await
        .unwrap_err();
    assert!(failure.is_no_route() && !failure.may_have_arrived());
    let wrapped = anyhow::Error::from(failure).context("paying");
    assert!(Failure::find(wrapped.as_ref()).unwrap().is_no_route());

    for _ in 0..2 {
        let failure = publisher.publish(&missing, "key", "7").await.unwrap_err();
        assert_eq!(kind(&failure), ErrorKind::NotFound);
        assert!(!failure.is_no_route() && !failure.may_have_arrived());
    }
    assert!(publisher.reply("7").await.unwrap_err().is_permanent());
}

#[tokio::test]
async fn on_a_headers_exchange_only_the_message_with_no_route_is_told_so() {
    let scene = Scene::new().await;
    let (exchange, out) = (scene.name("headers"), scene.listener("out", "", "").await);
    scene
        .declare_exchange(&exchange, ExchangeKind::Headers)
        .await;
    let (queue, source) = (out.as_str().into(), exchange.as_str().into());
    let wanted = table([("is-even", true.into())]);
    let bound = (scene.channel).queue_bind(queue, source, "".into(), Default::default(), wanted);
    bound.await.unwrap();

    let publisher = Publisher::connect(scene.broker.url()).await.unwrap();
    let sends = (0..200).map(|number: usize| {
        // The longest take several frames.
        let body = format!("{number:03}")
            .repeat(1 + number / 190 * 100_000)
            .into();
        let properties = with_headers([("is-even", number.is_multiple_of(2).into())]);
        publisher.send(&exchange, "", Outgoing { body, properties })
    });
    for (number, sent) in join_all(sends).await.into_iter().enumerate() {
        assert_eq!(
            sent.map_err(|it| it.is_no_route()).err(),
            (number % 2 == 1).then_some(true)
        );
    }
    assert_eq!(scene.depth(&out).await, 100);
}

#[tokio::test]
async fn it_fails_over_to_the_next_host_of_its_address() {
    let scene = Scene::new().await;
    let out = scene.listener("out", "", "").await;
    let (first, second) = (
        Proxy::to(scene.broker.port()).await,
        Proxy::to(scene.broker.port()).await,
    );
    let host = format!(":{}", first.port());
    let address = (first.url()).replace(&host, &format!("{host},127.0.0.1:{}", second.port()));
    let publisher = Publisher::connect(&address).await.unwrap();
    publisher.send("", &out, "one").await.unwrap();
    assert_eq!(second.connections(), 0);

    first.refuse(true);
    first.cut();
    publisher.send("", &out, "two").await.unwrap();
    assert_eq!((scene.depth(&out).await, second.connections()), (2, 1));

    second.refuse(true);
    let error = Publisher::connect(&address).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
}

#[tokio::test]
async fn after_a_timeout_the_failure_says_whether_the_message_may_have_arrived() {
    let scene = Scene::new().await;
    let (out, proxy) = (
        scene.listener("out", "", "").await,
        Proxy::to(scene.broker.port()).await,
    );
    let patient = Publisher::connect(proxy.url()).await.unwrap();
    let hasty = patient.timeout(ms(300));
    patient.send("", &out, "first").await.unwrap();

    proxy.stall();
    let failure = hasty.send("", &out, "written").await.unwrap_err();
    assert!(failure.may_have_arrived(), "{failure}");
    assert!(
        failure.to_string().ends_with("may have arrived"),
        "{failure}"
    );
    proxy.resume();
    scene.reach_depth(&out, 2).await;

    proxy.refuse(true);
    proxy.cut();
    // A call that is made before the cut is noticed is written too.
    let noticed = || async {
        let failure = hasty.send("", &out, "unsent").await.unwrap_err();
        (!failure.may_have_arrived()).then_some(failure)
    };
    assert_eq!(
        kind(&until("a sure failure", noticed).await),
        ErrorKind::Unreachable
    );
    proxy.refuse(false);
    patient.send("", &out, "last").await.unwrap();
    assert_eq!(scene.depth(&out).await, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn while_the_broker_is_silent_calls_past_the_limit_are_refused_unsent() {
    let scene = Scene::new().await;
    let (out, proxy) = (
        scene.listener("out", "", "").await,
        Proxy::to(scene.broker.port()).await,
    );
    let publisher = Publisher::connect(proxy.url()).await.unwrap();
    publisher.send("", &out, "first").await.unwrap();
    proxy.stall();
    // Callers that give up leave their messages in the connection's buffers, which count too.
    let (hasty, body) = (publisher.timeout(ms(200)), Bytes::from(vec![0; 1 << 20]));
    let mut written = 0;
    for _ in 0..3 {
        let failures = join_all((0..50).map(|_| hasty.send("", &out, body.clone()))).await;
        written += (failures
            .iter()
            .filter(|it| it.as_ref().unwrap_err().may_have_arrived()))
        .count();
    }
    // With its properties, each is a little over a MiB.
    assert_eq!(written, 63);
    let failure = publisher.send("", &out, body.clone()).await.unwrap_err();
    assert!(
        failure.to_string().contains("64 MiB") && !failure.may_have_arrived(),
        "{failure}"
    );

    proxy.resume();
    scene.reach_depth(&out, 64).await;
    let has_room = || async { publisher.send("", &out, "last").await.ok() };
    until("room", has_room).await;
    assert_eq!(scene.depth(&out).await, 65);
}

#[tokio::test]
async fn a_workers_publisher_waits_for_its_start_and_outlives_it() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let events = scene.name("events");
    let queue = Queue::new(&scene.queue).bind(Exchange::topic(&events), "#");
    let worker = scene.worker().consume(calls.failing(queue, quick()));
    let publisher = worker.publisher();
    let (sent, delayed, running) = tokio::join!(
        publisher.send(&events, "order.paid", "good"),
        publisher.send_after(ms(100), &scene.queue, "order.remind", "good"),
        Running::ready(worker)
    );
    sent.and(delayed).unwrap();
    calls.reach(2).await;
    assert!(
        publisher
            .send("", &scene.name("none"), "7")
            .await
            .unwrap_err()
            .is_no_route()
    );
    scene.finish(running).await;
    publisher.send(&events, "order.paid", "good").await.unwrap();
    assert_eq!(scene.depth(&scene.queue).await, 1);
}
