//! A real TLS listener, with a private CA, that wants client certificates.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::prelude::*;

type Authority = CertifiedIssuer<'static, KeyPair>;

fn authority(name: &str) -> Authority {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// A certificate and its key, in PEM.
fn issue(authority: &Authority, name: &str) -> (String, String) {
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new([name.into()])
        .unwrap()
        .signed_by(&key, authority)
        .unwrap();
    (certificate.pem(), key.serialize_pem())
}

#[tokio::test]
async fn amqps_works_with_a_private_ca_and_a_client_certificate_and_names_a_wrong_one() {
    let (ours, stranger) = (authority("ours"), authority("stranger"));
    let (certificate, key) = issue(&ours, "127.0.0.1");
    let broker = Broker::builder()
        .file("ca.pem", ours.pem())
        .file("server.pem", certificate)
        .file("server.key", key)
        .config(
            "ssl_options.cacertfile = {ca.pem}
             ssl_options.certfile = {server.pem}
             ssl_options.keyfile = {server.key}
             ssl_options.verify = verify_peer
             ssl_options.fail_if_no_peer_cert = true",
        )
        .tls_listener();
    let (scene, calls) = (
        Scene::on(broker.start().await.unwrap()).await,
        Calls::default(),
    );
    let url = format!("amqps://127.0.0.1:{}", scene.broker.tls_port().unwrap());
    let trusting = || Address::from(&url).ca_pem(ours.pem());
    let with_identity = |address: Address, (certificate, key): (String, String)| {
        address.identity_pem(certificate, key)
    };

    let address = with_identity(trusting(), issue(&ours, "worker"));
    let worker = Worker::connect_with(move || std::future::ready(anyhow::Ok(address.clone())));
    let worker = Running::ready(worker.consume(calls.failing(&scene.queue, quick()))).await;
    scene.publish(&"bad".repeat(200_000)).await;
    assert_eq!(scene.parked().await.data.len(), 600_000);
    scene.finish(worker).await;
    assert_eq!(calls.attempts(), [1, 2, 3, 4]);

    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, text: String| {
        let path = folder.path().join(name);
        std::fs::write(&path, text).unwrap();
        path.display().to_string().replace(' ', "%20")
    };
    let (certificate, key) = issue(&ours, "publisher");
    let (ca, certificate, key) = (
        file("our ca.pem", ours.pem()),
        file("tls.crt", certificate),
        file("tls.key", key),
    );
    let with_files = format!("{url}?cacertfile={ca}&certfile={certificate}&keyfile={key}");
    let publisher = Publisher::connect(&with_files).await.unwrap();
    publisher.send("", &scene.queue, "over TLS").await.unwrap();
    assert_eq!(scene.take(&scene.queue).await.data, b"over TLS");
    let error = Publisher::connect(format!("{with_files}.gone"))
        .await
        .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("tls.key.gone', the address's `keyfile`"),
        "{error}"
    );

    // With nothing but the URL, the system's certificates decide whether the broker is trusted.
    for (system, failure) in [(&ours, "alert"), (&stranger, "UnknownIssuer")] {
        let store = folder.path().join("store.pem");
        std::fs::write(&store, system.pem()).unwrap();
        let mut worker = tokio::process::Command::new(env!("CARGO_BIN_EXE_fragile_worker"));
        worker
            .args([&url, &scene.queue, "quorum", "journal"])
            .env("SSL_CERT_FILE", store)
            .kill_on_drop(true);
        let said =
            String::from_utf8(within("the worker", worker.output()).await.unwrap().stderr).unwrap();
        // The broker's alert asks for a client certificate, after we have accepted its own.
        assert!(said.contains(failure), "{said}");
    }

    for wrong in [
        with_identity(Address::from(&url), issue(&ours, "worker")),
        trusting(),
        with_identity(trusting(), issue(&stranger, "worker")),
        trusting().identity_pem("not a certificate", "not a key"),
        Address::from(format!("amqps://127.0.0.1:{}", scene.broker.port())),
    ] {
        let error = refusal(Worker::new(wrong).consume(calls.failing(&scene.queue, quick()))).await;
        assert_eq!(error.kind(), ErrorKind::Certificate, "{error}");
    }
}
