//! `check`.

use dlx_retry::{DeadLetterLayer, Policy, Queue};
use serde_json::json;

use crate::site::{Site, policy, until};

#[tokio::test]
async fn a_fresh_topology_is_sound_even_to_an_account_that_can_only_look() {
    let site = Site::new().await;
    let url = site.account(["^$", "^$", "^$"]);
    let result = site
        .managed(&format!("check Q --json --url {url}"))
        .await
        .exits(0)
        .json();
    let findings = result["findings"].as_array().unwrap();
    assert_eq!(*findings, Vec::<serde_json::Value>::new());
    site.dlx("check Q").await.exits(2).says("--management");
}

#[tokio::test]
async fn policies_that_override_our_arguments_are_dangers() {
    let site = Site::new().await;
    let policy = async |kind: &str, suffix: &str, objects: &str, definition| {
        let pattern = format!("^{}{suffix}$", site.queue);
        let body = json!({ "pattern": pattern, "apply-to": objects, "definition": definition });
        site.put_policy(&format!("{kind}/%2f/{}-{objects}", site.queue), body)
            .await;
    };
    policy(
        "operator-policies",
        ".parked",
        "queues",
        json!({ "message-ttl": 60_000 }),
    )
    .await;
    policy("policies", "", "queues", json!({ "overflow": "drop-head" })).await;
    policy(
        "policies",
        ".move",
        "exchanges",
        json!({ "alternate-exchange": "elsewhere" }),
    )
    .await;

    site.managed("check Q")
        .await
        .exits(6)
        .says("Found 3 dangers")
        .says(".parked: a policy sets message-ttl to 60000")
        .says("remedy: remove message-ttl from the operator policy")
        .says("dead-lettering is at most once")
        .says("gives it an alternate exchange");
}

#[tokio::test]
async fn missing_pieces_are_dangers() {
    let site = Site::new().await;
    site.channel
        .exchange_delete(site.name("Q.return").into(), Default::default())
        .await
        .unwrap();
    site.channel
        .queue_delete(site.name("Q.retry.1.50ms").into(), Default::default())
        .await
        .unwrap();
    let checked = site.managed("check Q --backoff 50ms").await.exits(6);
    checked
        .says(".return: the exchange is missing")
        .says(".50ms: the holding queue is missing");
}

#[tokio::test]
async fn a_drained_holding_queue_of_an_old_schedule_is_only_a_note() {
    let site = Site::new().await;
    site.declare(Policy::default().backoff("1s".parse().unwrap()))
        .await;
    let noted = async || {
        site.managed("check Q --backoff 1s")
            .await
            .exits(0)
            .contains(".50ms: it belongs to an old")
    };
    until("it is noted", noted).await;

    let found = site.managed("check Q --backoff 1s").await;
    site.paste(found.command("delete_queue")).await;
    assert!(site.find("Q.retry.1.50ms").await.is_none());
    site.is_sound().await;
}

#[tokio::test]
async fn the_aside_queue_and_the_ways_to_it_are_shown_and_checked() {
    let site = Site::new().await;
    let existing = Queue::existing(&site.queue);
    let declared = DeadLetterLayer::declare(site.broker.url(), existing, policy());
    drop(declared.await.unwrap());
    for status in [
        site.dlx("status Q --backoff 50ms").await,
        site.managed("status Q").await,
    ] {
        (status.exits(0).says(".retry.1.50ms.aside")).says(".wait.aside");
    }
    let checked = site.managed("check Q --backoff 50ms").await.exits(0);
    assert!(!checked.contains("aside"));

    let exchange = site.name("Q.return.aside").into();
    let deleted = site.channel.exchange_delete(exchange, Default::default());
    deleted.await.unwrap();
    let checked = site.managed("check Q").await.exits(6);
    checked.says(".return.aside: the exchange is missing");
}

#[tokio::test]
async fn a_broker_without_statistics_can_be_checked_and_fixed() {
    // The first is how the official image without `-management` runs the plugin.
    tokio::join!(
        check_and_fix_with("management_agent.disable_metrics_collector = true"),
        check_and_fix_with(
            "management.disable_stats = true\nmanagement.enable_queue_totals = true"
        ),
    );
}

async fn check_and_fix_with(config: &str) {
    let broker = dlx_retry::testing::Broker::builder().config(config);
    let site = Site::on(broker.start().await.unwrap().into(), |queue| queue).await;
    site.park(0..7).await;
    site.govern_lot(json!({ "expires": 600_000 })).await;
    // Such a broker ends its list early, without saying so, if a queue takes a second to answer.
    for (line, code, words) in [
        ("status Q", 0, "parking lot"),
        ("status --json", 0, r#""parked":7"#),
        ("check Q --json", 6, r#""dangers":1,"#),
        ("check Q", 6, "a policy sets expires"),
        ("check Q --fix --yes", 0, "Found no danger"),
    ] {
        let succeeds = async || {
            let ran = site
                .managed(line)
                .await
                .never_says("not the management API's");
            ran.code == Some(code) && ran.contains(words)
        };
        until(&format!("`{line}` sees every queue"), succeeds).await;
    }
}

#[tokio::test]
async fn a_passing_fault_of_the_management_api_is_asked_about_again_and_a_lasting_one_is_named() {
    use axum::http::StatusCode;
    for (faults, code, words) in [(2, 0, "No queue"), (usize::MAX, 1, "500")] {
        let asked = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
        let answer = move || {
            std::future::ready(
                match asked.fetch_add(1, std::sync::atomic::Ordering::SeqCst) {
                    earlier if earlier < faults => (StatusCode::INTERNAL_SERVER_ERROR, ""),
                    _ => (StatusCode::OK, "[]"),
                },
            )
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let api = axum::Router::new().fallback(answer);
        tokio::spawn(axum::serve(listener, api).into_future());
        let mut status = crate::site::dlx();
        let status = status.args(["status", "--management", &url]).spawn();
        let ran = crate::site::Ran::of(status.unwrap()).await;
        ran.exits(code).says(words);
    }
}
