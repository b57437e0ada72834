//! A broker that is seconds behind, as on a busy disk, is no fault: nothing is repeated or doubled.

use crate::prelude::*;

/// Longer than a shutdown needs on a quick broker, and well within its grace.
const STALL: Duration = Duration::from_secs(7);

/// Makes one quorum queue stand still for a while, from now on. It loses nothing meanwhile.
async fn stall(scene: &Scene, queue: &str) {
    let (process, millis) = (format!("'%2F_{queue}'"), STALL.as_millis());
    let call =
        format!("sys:suspend({process}), timer:apply_after({millis}, sys, resume, [{process}]).");
    scene.broker.ctl(&["eval", &call]).await.unwrap();
}

/// Shuts the worker down while `queue` stands still, and lets its handlers finish as it does.
async fn stop_during_stall(scene: &Scene, worker: Running, queue: &str, gate: &Semaphore) {
    stall(scene, queue).await;
    let health = worker.health.clone();
    tokio::join!(worker.stop(), async {
        until_true("the shutdown to begin", || !health.is_ready()).await;
        gate.add_permits(1);
    });
    consumer_is_forgotten(scene).await;
}

/// By then the broker has dealt with all that the worker sent.
async fn consumer_is_forgotten(scene: &Scene) {
    until("the consumer to go", || async {
        let work = scene.inspect(&scene.queue).await;
        work.filter(|work| work.consumer_count() == 0)
    })
    .await;
}

/// Starts a worker and `count` handlers, which give `result` once the gate opens.
async fn held_handlers(
    scene: &Scene,
    host: Host,
    count: usize,
    result: fn() -> anyhow::Result<()>,
) -> (Running, Arc<Semaphore>) {
    let (calls, gate) = (Calls::default(), Arc::new(Semaphore::new(0)));
    let held = gate.clone();
    let consumer = calls.consumer(&scene.queue, policy("1h"), move |_| {
        let held = held.clone();
        async move {
            drop(held.acquire().await?);
            result()
        }
    });
    let worker = scene.start_in(host, consumer.concurrency(count)).await;
    scene.publish_many("order", count).await;
    calls.reach(count).await;
    (worker, gate)
}

/// The bodies that a new worker would be given.
async fn left_over(scene: &Scene) -> Vec<String> {
    scene.publish("last").await;
    let mut bodies = Vec::new();
    loop {
        match String::from_utf8(scene.take(&scene.queue).await.data).unwrap() {
            body if body == "last" => return bodies,
            body => bodies.push(body),
        }
    }
}

#[tokio::test]
async fn a_shutdown_waits_for_a_slow_queue_to_take_its_acks() {
    let check = async |count| {
        let scene = Scene::new().await;
        let (worker, gate) = held_handlers(&scene, Host::Worker, count, || Ok(())).await;
        stop_during_stall(&scene, worker, &scene.queue, &gate).await;
        assert_eq!(left_over(&scene).await.len(), 0, "of {count}");
    };
    futures_util::future::join_all([8, 200].map(check)).await;
}

#[apply(on_both_hosts)]
async fn a_queue_that_turns_slow_after_the_cancel_still_takes_every_ack(host: Host) {
    let scene = Scene::new().await;
    let (worker, gate) = held_handlers(&scene, host, 200, || Ok(())).await;
    let health = worker.health.clone();
    tokio::join!(worker.stop(), async {
        until_true("the drain to begin", || !health.is_ready()).await;
        stall(&scene, &scene.queue).await;
        gate.add_permits(1);
    });
    consumer_is_forgotten(&scene).await;
    assert_eq!(left_over(&scene).await.len(), 0);
}

#[tokio::test]
async fn a_shutdown_waits_for_the_confirm_of_a_copy_that_it_has_sent() {
    let scene = Scene::new().await;
    let (worker, gate) = held_handlers(&scene, Host::Worker, 4, || {
        Err(Failure::permanent("no").into())
    })
    .await;
    stop_during_stall(&scene, worker, &scene.name("parked"), &gate).await;
    assert_eq!(left_over(&scene).await.len(), 0);
    scene.reach_depth(&scene.name("parked"), 4).await;
}

#[tokio::test]
async fn a_copy_that_is_slow_to_be_confirmed_is_not_nacked_as_well() {
    let scene = Scene::new().await;
    let parked = scene.name("parked");
    let (worker, gate) = held_handlers(&scene, Host::Worker, 8, || {
        Err(Failure::permanent("no").into())
    })
    .await;
    stall(&scene, &parked).await;
    gate.add_permits(1);

    scene.reach_depth(&parked, 8).await;
    worker.stop().await;
    assert_eq!(scene.depth(&scene.name("retry.1.1h")).await, 0);
}
