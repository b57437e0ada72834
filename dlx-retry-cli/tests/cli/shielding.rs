//! The policies that `check` and `plan` print, and that `check --fix` sets.

use dlx_retry::{DeadLetterLayer, Policy};
use serde_json::{Value, json};

use crate::admin::encoded;
use crate::site::{Ran, Site, dlx, until};

fn waiting(backoff: &str) -> Policy {
    Policy::default().backoff(backoff.parse().unwrap())
}

/// The policies that have the work queue's name in theirs.
fn policies(site: &Site) -> Vec<Value> {
    let all = site.look_up("policies/%2f");
    let mut all = all.as_array().unwrap().clone();
    all.retain(|policy| policy["name"].as_str().unwrap().contains(&site.queue));
    all.sort_by_key(Value::to_string);
    all
}

async fn survives_broad_limits(layer: &str) {
    let site = Site::new().await;
    site.declare(waiting("1h")).await;
    let limits = |expires: u32| json!({ "message-ttl": 300, "max-length": 2, "delivery-limit": 1, "expires": expires });
    site.impose(layer, "", 7, limits(600_000)).await;
    site.managed("check Q").await.exits(6);
    site.fix().await;

    site.declare(waiting("2h").jitter(0.25)).await;
    let declared = site.look_up("queues/%2f?columns=name");
    let names = declared.as_array().unwrap().iter();
    let mut names = names.map(|queue| queue["name"].as_str().unwrap());
    let later = names
        .find(|name| name.starts_with(&site.name("Q.wait.")))
        .unwrap();
    let ours = [
        "Q.parked",
        "Q.suspects",
        "Q.retry.1.1h",
        "Q.retry.1.2h",
        later,
    ];
    for queue in ours {
        site.fill(queue, 5).await;
    }
    for _ in 0..12 {
        assert!(site.reject_one("Q.parked", true).await);
    }

    // Someone else's queue is still under the policy, and shows when its times have passed.
    site.add_queue("Q.eu", json!({ "x-queue-type": "quorum" }))
        .await;
    site.fill("Q.eu", 1).await;
    site.await_depth("Q.eu", 0).await;
    site.impose(layer, "", 7, limits(1000)).await;
    let path = "queues/%2f?columns=name";
    let is_gone = async || !site.look_up(path).to_string().contains(&site.name("Q.eu"));
    until("the other queue expires", is_gone).await;

    for queue in ours {
        assert_eq!(site.depth(queue).await, 5, "{queue}");
    }
    assert_eq!(site.depth("Q").await, 0);
}

#[tokio::test]
async fn after_a_fix_a_broad_policy_deletes_nothing_parked_or_waiting() {
    survives_broad_limits("policies").await;
}

#[tokio::test]
async fn after_a_fix_a_broad_operator_policy_deletes_nothing_parked_or_waiting() {
    survives_broad_limits("operator-policies").await;
}

#[tokio::test]
async fn after_a_fix_what_a_full_parking_lot_had_refused_arrives() {
    let site = Site::new().await;
    site.declare(waiting("1h")).await;
    site.impose("policies", ".parked", 0, json!({ "max-length": 0 }))
        .await;
    site.impose("policies", "$", 1, json!({ "message-ttl": 0 }))
        .await;
    // A quorum queue takes one more than its limit.
    site.fill("Q", 1).await;
    site.await_depth("Q.parked", 1).await;
    site.fill("Q", 4).await;
    site.await_depth("Q", 0).await;
    assert_eq!(site.depth("Q.parked").await, 1);

    site.fix().await;
    site.await_depth("Q.parked", 5).await;
}

#[tokio::test]
async fn only_an_administrator_can_outrank_an_operator_policy() {
    let site = Site::new().await;
    site.impose(
        "operator-policies",
        ".parked",
        0,
        json!({ "message-ttl": 100 }),
    )
    .await;
    site.impose(
        "policies",
        ".parked",
        99,
        json!({ "overflow": "reject-publish" }),
    )
    .await;
    site.park(0..1).await;
    site.await_depth("Q.parked", 0).await;

    let url = site.account(["^$", "^$", "^$"]);
    let refused = site.managed(&format!("check Q --fix -y --url {url}")).await;
    refused.exits(1).says("needs the `administrator` tag");
    site.paste(site.managed("check Q").await.command("set_operator_policy"))
        .await;
    site.is_sound().await;
}

#[tokio::test]
async fn each_queue_keeps_its_harmless_keys_and_a_second_fix_changes_nothing() {
    let site = Site::new().await;
    site.declare(waiting("50ms,1h")).await;
    site.add_queue("Q.forward", json!({})).await;
    let with_ttl = |place| json!({ "message-ttl": 60_000, "queue-leader-locator": place });
    let broad = json!({ "message-ttl": 60_000, "dead-letter-exchange": "audit" });
    site.impose("policies", "", 0, broad.clone()).await;
    site.impose("policies", ".parked", 3, with_ttl("balanced"))
        .await;
    site.impose("policies", ".*1h$", 4, with_ttl("client-local"))
        .await;

    assert_eq!(site.fix().await["applied"].as_array().unwrap().len(), 3);
    for (queue, definition) in [
        ("Q.parked", json!({ "queue-leader-locator": "balanced" })),
        (
            "Q.retry.2.1h",
            json!({ "queue-leader-locator": "client-local" }),
        ),
        ("Q.retry.1.50ms", json!({ "dead-letter-exchange": "audit" })),
        ("Q.suspects", json!({ "dead-letter-exchange": "audit" })),
        ("Q.forward", broad.clone()),
        ("Q", broad),
    ] {
        site.await_policy("/", queue, definition).await;
    }
    let before = policies(&site);
    assert_eq!(site.fix().await["applied"], json!([]));
    assert_eq!(policies(&site), before);

    site.impose("policies", ".suspects", 5000, json!({ "expires": 600_000 }))
        .await;
    site.managed("check Q").await.exits(6);
    site.fix().await;
    site.await_policy("/", "Q.suspects", json!({ "overflow": "reject-publish" }))
        .await;
}

#[tokio::test]
async fn the_printed_commands_work_in_a_shell_whatever_the_names() {
    let site = Site::new().await;
    let vhost = format!("-{} it's $HOME/\t", site.queue);
    let url = site.add_vhost(&vhost);
    let broad = json!({ "message-ttl": 60_000, "dead-letter-exchange": "it's \"$é🙂\"" });
    let policy = json!({ "pattern": "", "definition": broad });
    site.put_policy(
        &format!("policies/{}/all%0Aof%20it", encoded(&vhost)),
        policy,
    )
    .await;
    let management = ["--url", &url, "--management", site.broker.management_url()];
    let run = async |options: &[&str], queue: &str| {
        Ran::of(dlx().args(options).args(["--", queue]).spawn().unwrap()).await
    };
    let check = [&["check"], &management[..]].concat();
    let declare = async |queue: &str| {
        drop(
            DeadLetterLayer::declare(url.as_str(), queue, waiting("1h"))
                .await
                .unwrap(),
        );
    };
    let kept = json!({ "dead-letter-exchange": broad["dead-letter-exchange"] });

    let checked = "-a.b|c (d)+ 'é' \"$(e)\" \\f!\u{202e}";
    declare(checked).await;
    let report = run(&check, checked).await.exits(6).out;
    let commands = report
        .lines()
        .filter(|line| line.starts_with("rabbitmqctl"));
    site.paste(&commands.collect::<Vec<_>>().join("\n")).await;

    let plan = [&["plan", "--format=policies"], &management[..]].concat();
    site.paste(&run(&plan, "a.*").await.exits(0).out).await;
    let blind = ["plan", "--format=policies", &format!("--vhost={vhost}")];
    site.paste(&run(&blind, "[a]").await.exits(0).out).await;

    let idle = json!({ "overflow": "reject-publish" });
    for (queue, definition) in [
        (checked, &kept),
        ("a.*", &kept),
        ("[a]", &idle),
        ("a", &broad),
    ] {
        declare(queue).await;
        let lot = format!("{queue}.parked");
        site.await_policy(&vhost, &lot, definition.clone()).await;
        site.await_policy(&vhost, queue, broad.clone()).await;
        run(&check, queue)
            .await
            .exits(if *definition == broad { 6 } else { 0 });
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_fix_is_shown_and_waits_for_a_yes() {
    let site = Site::new().await;
    site.impose("policies", ".parked", 0, json!({ "expires": 600_000 }))
        .await;
    let before = policies(&site);
    site.managed("check Q --fix").await.exits(2).says("--yes");
    site.managed("check Q --yes").await.exits(2).says("--fix");

    let line = format!(
        "check {} --fix --management {}",
        site.queue,
        site.broker.management_url()
    );
    let answer = async |typed| {
        let _lock = dlx_retry_tests::policy_lock::acquire(&site.broker, site.vhost()).await;
        crate::terminal::on_terminal(&site, &line, &[], typed).await
    };
    answer("\n")
        .await
        .exits(5)
        .says("rabbitmqctl set_policy")
        .says("Set this policy? [y/N]");
    assert_eq!(policies(&site), before);
    answer("y\n").await.exits(0).says("Found no danger");
    site.is_sound().await;
}
