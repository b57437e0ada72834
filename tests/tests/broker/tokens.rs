//! OAuth tokens that expire under a running worker.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};

use crate::prelude::*;

const LIFETIME_SECONDS: u64 = 5;

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

fn token(key: &rcgen::KeyPair, expires: u64) -> String {
    let header = json!({ "alg": "ES256", "typ": "JWT", "kid": "test" });
    let scope = ["configure", "write", "read"].map(|right| format!("rabbitmq.{right}:*/*"));
    let claims = json!({ "sub": "worker", "aud": ["rabbitmq"], "exp": expires, "scope": scope });
    let parts = [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
    let (signed, random) = (parts.join("."), SystemRandom::new());
    let key = EcdsaKeyPair::from_pkcs8(
        &ECDSA_P256_SHA256_FIXED_SIGNING,
        key.serialized_der(),
        &random,
    );
    let signature = key.unwrap().sign(&random, signed.as_bytes()).unwrap();
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

#[tokio::test]
async fn an_expired_token_is_replaced_and_messages_are_parked_again() {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let broker = Broker::builder()
        .plugin("rabbitmq_auth_backend_oauth2")
        .file("key.pem", key.public_key_pem())
        .config(
            "auth_backends.1 = internal
             auth_backends.2 = rabbit_auth_backend_oauth2
             auth_oauth2.resource_server_id = rabbitmq
             auth_oauth2.signing_keys.test = {key.pem}",
        );
    let scene = Scene::on(broker.start().await.unwrap()).await;
    let (calls, expiries) = (
        Calls::default(),
        Arc::new(std::sync::Mutex::new(Vec::new())),
    );
    let consumer = || {
        calls.consumer(&scene.queue, quick().retries(1), |message| async move {
            // Each needs a holding queue that has yet to be declared.
            let delay = ms(body(&message).parse()?);
            Err(Failure::retry_after(delay, "declined").into())
        })
    };
    scene.start(consumer()).await.stop().await;
    let (port, issued) = (scene.broker.port(), expiries.clone());
    let worker = Worker::connect_with(move || {
        let expires = now() + LIFETIME_SECONDS;
        issued.lock().unwrap().push(expires);
        let url = format!(
            "amqp://worker:{}@127.0.0.1:{port}/%2f",
            token(&key, expires)
        );
        std::future::ready(anyhow::Ok(url))
    });
    let worker = Running::ready(worker.consume(consumer())).await;
    scene.publish("100").await;
    scene.parked().await;

    let last = *expiries.lock().unwrap().last().unwrap();
    until_true("the tokens to expire", || now() > last + 1).await;
    scene.publish("220").await;
    assert_eq!(scene.parked().await.data, b"220");
    worker.stop().await;
    let asked = expiries.lock().unwrap().len();
    assert!((4..=12).contains(&asked), "it asked {asked} times");
}

#[tokio::test]
async fn a_permission_that_stays_missing_brings_few_new_connections() {
    let (scene, asked) = (Scene::new().await, Arc::new(AtomicUsize::new(0)));
    let own = format!("^{}", scene.queue);
    let url = scene.account(&scene.queue, "secret", [&own; 3]).await;
    let counted = asked.clone();
    let worker = Worker::connect_with(move || {
        counted.fetch_add(1, SeqCst);
        std::future::ready(anyhow::Ok(url.clone()))
    });
    let consumer = Consumer::new(
        &scene.queue,
        policy("50ms").retries(30),
        |publisher: Publisher| async move { publisher.send("amq.topic", "forbidden", "").await },
    );
    let began = SystemTime::now();
    let worker = Running::ready(worker.consume(consumer)).await;
    scene.publish("order").await;
    assert_eq!(note(&scene.parked().await, "kind"), "publish");
    worker.stop().await;
    // One to consume and one to publish, which is replaced after 1 s, 2 s more, 4 s more and so on.
    let seconds = began.elapsed().unwrap().as_secs() as usize;
    let renewals = (seconds + 1).ilog2() as usize;
    // And one for each round of keeping the queues in use: after 3 s, and then every 30 s.
    let rounds = (seconds + 27) / 30;
    assert!(
        (3..=2 + renewals + rounds).contains(&asked.load(SeqCst)),
        "{asked:?}"
    );
}
