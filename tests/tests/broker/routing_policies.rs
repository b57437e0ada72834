//! A policy that changes the routing key of what the work queue dead-letters.

use crate::prelude::*;

#[tokio::test]
async fn delays_stay_right_under_a_dead_letter_routing_key() {
    let run = async |host: Host, own_name: bool| {
        let (scene, calls) = (Scene::new().await, Calls::default());
        // With the key that the message has anyway, the first nack shows nothing.
        let key = if own_name { &scene.queue } else { "dead" };
        let replaced = json!({ "dead-letter-routing-key": key });
        scene.set_policy(&scene.queue, replaced).await;
        let (queue, delays) = (Queue::new(&scene.queue), [100, 600, 900, 1200]);
        let policy = Policy::default().backoff(Backoff::new(delays.map(ms)));
        let failing = |_| async { bail!("declined") };
        let running = host
            .run(scene.broker.url(), queue, policy, 4, &calls, failing)
            .await;
        scene.publish("bad").await;

        let parked = scene.parked().await;
        running.stop().await;
        assert_eq!(note(&parked, "original-routing-key"), scene.queue);
        assert_eq!(calls.attempts(), [1, 2, 3, 4, 5]);
        for (gap, delay) in calls.gaps().into_iter().zip(delays) {
            assert_waited(gap, ms(delay));
        }
        let named = scene.logs("dead-letter-routing-key").len();
        assert_eq!(named, usize::from(scene.has_ladder()));
    };
    tokio::join!(
        run(Host::Worker, false),
        run(Host::Worker, true),
        run(Host::Layer, false)
    );
}
