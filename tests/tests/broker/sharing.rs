//! Many consumers in one worker.

use crate::prelude::*;

/// Starts a worker with this many classic queues, whose failures are moves, and gives their names.
async fn start(scene: &Scene, url: String, count: usize, calls: &Calls) -> (Running, Vec<String>) {
    let queues = Vec::from_iter((0..count).map(|number| format!("{}-{number}", scene.queue)));
    let consumer = |queue| calls.failing(Queue::new(queue).classic(), policy("20ms"));
    let worker = (queues.iter().map(consumer)).fold(Worker::new(url), Worker::consume);
    (Running::ready(worker).await, queues)
}

async fn park_one_in_each(scene: &Scene, queues: &[String]) {
    for queue in queues {
        (scene.publish_to("", queue, b"bad", BasicProperties::default())).await;
    }
    for queue in queues {
        scene.take(&format!("{queue}.parked")).await;
    }
}

#[tokio::test]
async fn consumers_share_connections_and_a_deleted_queue_interrupts_no_other() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let proxy = Proxy::to(scene.broker.port()).await;
    let (worker, queues) = start(&scene, proxy.url(), 12, &calls).await;
    park_one_in_each(&scene, &queues).await;

    scene.delete_queue(&queues[0]).await;
    let made_again = || async {
        scene
            .inspect(&queues[0])
            .await
            .filter(|it| it.consumer_count() == 1)
    };
    until("the queue to be made again", made_again).await;
    park_one_in_each(&scene, &queues).await;
    // Three to consume, three to publish, the spare one, and perhaps one that renews leases.
    assert!(
        proxy.open_connections() <= 8,
        "{}",
        proxy.open_connections()
    );
    worker.stop().await;
    assert_eq!(
        (scene.logs("will keep trying").len(), calls.count()),
        (1, 48)
    );
}

#[tokio::test]
async fn a_low_limit_on_channels_is_met_with_more_connections() {
    let (scene, calls) = (Scene::new().await, Calls::default());
    let url = format!("{}?channel_max=6", scene.broker.url());
    let (worker, queues) = start(&scene, url, 20, &calls).await;
    park_one_in_each(&scene, &queues).await;
    worker.stop().await;
}
