//! `status`, `list` and `show`.

use std::time::Duration;

use dlx_retry::lapin::BasicProperties;
use dlx_retry::{Failure, ParkingLot, Publisher, Route, Router, Worker};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::site::{Ran, Site, id, table, text, until};

#[tokio::test]
async fn an_incident_takes_three_commands() {
    let site = Site::new().await;
    // More than a quorum queue gives one consumer, and more than one channel holds here.
    site.park(0..4500).await;

    let sample = site.dlx("list Q --sample 1000").await.exits(0);
    sample.says("sample of the first 1,000").says("SAMPLED");
    let list = site.dlx("list Q").await.exits(0);
    let list = list.says("holds 4,500 messages").never_says("sample");
    assert_eq!(list.out.matches("exhausted").count(), 3, "{}", list.out);
    assert_eq!(list.row("* was declined")[1], "1,500");
    let [group, _, _, _, example, ..] = list.row("gateway timed out after * ms")[..] else {
        panic!("{}", list.out);
    };
    site.dlx(&format!("show Q {example}"))
        .await
        .exits(0)
        .says("after 0 ms")
        .says(group);
    let replay = site.dlx(&format!("replay Q --group {group} --yes")).await;
    replay.exits(0).says("Replayed 1,500 messages");

    let (replayed, kept): (Vec<_>, Vec<_>) = (0..4500).partition(|number| number % 3 == 0);
    assert_eq!(site.take_numbers("Q").await, replayed);
    assert_eq!(site.take_numbers("Q.parked").await, kept);
}

#[tokio::test]
async fn a_route_is_listed_shown_exported_and_filtered_by() {
    let site = Site::new().await;
    let fails = || {
        Route::new(crate::site::policy(), async || {
            Err(Failure::permanent("declined"))
        })
    };
    let router = Router::by_type()
        .route("order.*", fails())
        .route("refund", fails());
    let worker = Worker::new(site.broker.url()).consume(router.on(&site.queue));
    let parked = async {
        for kind in ["order.paid", "refund", "stranger"] {
            let properties = BasicProperties::default().with_type(kind.into());
            site.publish("", "Q", properties, kind.as_bytes()).await;
        }
        site.await_depth("Q.parked", 3).await;
    };
    worker.run_until(parked).await.unwrap();

    let list = site.dlx("list Q").await.exits(0).says("ROUTE");
    assert_eq!(list.row("declined")[5], "order.*,refund");
    // A look replaces each message with a fresh copy, which keeps the route.
    let refunds = site.dlx("list Q --json --route refund").await.exits(0);
    let [refund] = &refunds.json_lines()[..] else {
        panic!("{}", refunds.out);
    };
    assert_eq!(refund["route"], "refund");
    let shown = site
        .dlx(&format!("show Q {}", refund["id"].as_str().unwrap()))
        .await;
    assert_eq!(shown.exits(0).row("route "), ["route", "refund"]);
    let strangers = site.dlx("list Q --reason unrouted").await.exits(0);
    strangers
        .says("no route matches its type, stranger")
        .never_says("ROUTE");
}

#[tokio::test]
async fn looking_25_times_changes_no_message_id_or_order() {
    let site = Site::with(|queue| queue.ttl(Duration::ZERO)).await;
    site.park(0..40).await;
    site.publish("", "Q", BasicProperties::default(), b"parked by the broker")
        .await;
    site.await_depth("Q.parked", 41).await;

    let first = site.export().await;
    assert_eq!(first.len(), 41);
    for _ in 0..25 {
        assert_eq!(site.export().await, first);
    }
}

#[tokio::test]
async fn what_a_worker_parked_is_grouped_by_kind_and_shown_with_its_history() {
    let site = Site::new().await;
    let _worker = site.work(|message| {
        let error = format!("no stock of {}", String::from_utf8_lossy(message.body()));
        Err(Failure::retry(error).kind("stock"))
    });
    let properties = BasicProperties::default().with_headers(table([("tenant", text("acme"))]));
    for body in [r#"{"item":"pears"}"#, r#"{"item":"figs"}"#] {
        site.publish("", "Q", properties.clone(), body.as_bytes())
            .await;
    }
    site.await_depth("Q.parked", 2).await;

    let list = site.dlx("list Q").await.exits(0).never_says("sample");
    let row = list.row("[stock] different errors");
    assert_eq!(row[1], "2");
    let shown = site.dlx(&format!("show Q {}", row[4])).await.exits(0);
    assert_eq!(shown.row("failed attempts")[2], "2");
    assert_eq!(shown.row("routing key")[2], site.queue);
    assert_eq!(shown.row("header tenant")[2], "acme");
    shown
        .says("Body (JSON")
        .says("    \"item\": ")
        .never_says("dlx-retry-");
}

#[tokio::test]
async fn a_publisher_cannot_forge_the_record_of_what_the_broker_parked() {
    let site = Site::new().await;
    let forged = table([
        ("dlx-retry-id", text(&id(7))),
        ("dlx-retry-kind", text("forged")),
    ]);
    let properties = BasicProperties::default()
        .with_headers(forged)
        .with_expiration("1".into());
    site.publish("", "Q", properties, b"\xff\x00late").await;
    site.await_depth("Q.parked", 1).await;

    let list = site.dlx("list Q").await.exits(0).never_says("forged");
    let row = list.row("expired in the work queue");
    assert_eq!(row[3], "expired");
    assert_ne!(row[4], id(7));
    let shown = site.dlx(&format!("show Q {}", row[4])).await.exits(0);
    assert_eq!(shown.row("expiration")[1], "1");
    shown.says("ff 00 6c 61 74 65").says("dead-lettered");
}

#[tokio::test]
async fn filters_combine() {
    let site = Site::new().await;
    site.park(0..12).await;
    for (filters, expected) in [
        ("--routing-key odd --error declined", &[1, 7][..]),
        (
            "--error declined --error gateway --routing-key even",
            &[0, 4, 6, 10],
        ),
        ("--error -- customer * not", &[2, 5, 8, 11]),
        ("--error -- customer 11", &[11]),
        (&format!("--id {},{}", id(3), id(9)), &[3, 9]),
        ("--reason permanent", &[]),
        ("--kind timeout", &[]),
        ("--since 1h", &[]),
        ("--until 2020-01-01T00:00Z", &[]),
        (
            "--since 2020-01-01T01:00+01:00 --until 1h --reason exhausted --sample 2",
            &[0, 1],
        ),
    ] {
        let lines = site
            .dlx(&format!("list Q --json {filters}"))
            .await
            .exits(0)
            .json_lines();
        let ids = Vec::from_iter(lines.iter().map(|line| line["id"].as_str().unwrap()));
        assert_eq!(
            ids,
            Vec::from_iter(expected.iter().copied().map(id)),
            "{filters}"
        );
        assert!(lines.iter().all(|line| line.get("body").is_none()));
    }
}

#[tokio::test]
async fn no_control_character_reaches_the_terminal() {
    let site = Site::new().await;
    let hostile = "a\x1b[2J\x07\r\u{9b}\x7f\u{202e}z";
    site.park_one(1, hostile, hostile.as_bytes()).await;
    let show = format!("show Q {}", id(1));
    for line in [
        "list Q",
        "list Q --bodies",
        "replay Q --all -n",
        &show,
        &format!("{show} --json"),
    ] {
        let ran = site.dlx(line).await.exits(0);
        let obeyed = |character: char| character != '\n' && character.is_control();
        assert!(
            !ran.out.contains(obeyed) && !ran.contains("\u{202e}"),
            "{:?}",
            ran.out
        );
    }
    assert_eq!(site.export().await[0]["body"], hostile);
}

#[tokio::test]
async fn a_closed_pipe_is_quiet_and_costs_nothing() {
    let site = Site::new().await;
    site.park(0..1500).await;
    let mut child = site.spawn("list Q --bodies");
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.next_line().await.unwrap().is_some());
    drop(lines);
    assert_eq!(Ran::of(child).await.exits(0).err, "");
    assert_eq!(site.depth("Q.parked").await, 1500);
}

#[tokio::test]
async fn a_second_operator_is_told_so() {
    let site = Site::new().await;
    site.park(0..3).await;
    let first = ParkingLot::open(site.broker.url(), &site.queue)
        .await
        .unwrap();
    let second = site
        .dlx("list Q")
        .await
        .exits(4)
        .says("someone else is working on");
    assert_eq!(second.out, "");
    site.dlx("status Q").await.exits(0);

    first.close().await;
    site.dlx("list Q").await.exits(0).says("holds 3 messages");
}

#[tokio::test]
async fn another_tool_that_holds_messages_is_noticed() {
    let site = Site::new().await;
    site.park(0..1).await;
    let held = site
        .channel
        .basic_get(site.name("Q.parked").into(), Default::default());
    assert!(held.await.unwrap().is_some());
    site.dlx("list Q")
        .await
        .exits(4)
        .says("someone else is reading");
}

#[tokio::test]
async fn a_mistyped_name_is_an_error_and_creates_nothing() {
    let site = Site::new().await;
    let show = format!("show Qx {}", id(1));
    for line in [
        "status Qx",
        "list Qx",
        &show,
        "replay Qx --all -y",
        "purge Qx --all -y",
    ] {
        site.dlx(line).await.exits(3).says("there is no queue");
    }
    site.managed("status Qx").await.exits(3);
    site.managed("check Qx").await.exits(3);
    site.dlx("list Q.parked")
        .await
        .exits(3)
        .says("name the work queue");
    site.dlx(&format!("show Q {}", id(1)))
        .await
        .exits(3)
        .says("has the id");
    for queue in ["Qx", "Qx.parked", "Qx.parked.lock"] {
        assert!(site.find(queue).await.is_none());
    }
}

#[tokio::test]
async fn status_over_amqp_says_what_it_cannot_see() {
    let site = Site::new().await;
    site.park(0..2).await;
    site.publish("", "Q", BasicProperties::default(), b"").await;

    let status = site
        .dlx("status Q --backoff 50ms")
        .await
        .exits(0)
        .says("AMQP shows no unacked");
    assert_eq!(status.row("work queue")[3..], ["1", "0"]);
    assert_eq!(status.row("holding queue")[0], site.name("Q.retry.1.50ms"));
    assert_eq!(status.row("parking lot")[3], "2");
    site.dlx("status").await.exits(2).says("--management");
}

#[tokio::test]
async fn status_finds_a_delayed_message_with_no_option() {
    let site = Site::new().await;
    let publisher = Publisher::connect(&site.url).await.unwrap();
    let sent = publisher.send_after(Duration::from_secs(600), &site.queue, "", "order 7");
    sent.await.unwrap();
    let status = site.dlx("status Q").await.exits(0);
    assert_eq!(status.row("wait.9m20s")[3], "1");
}

#[tokio::test]
async fn show_decodes_a_body_as_a_handler_would_and_the_stored_one_stays() {
    // zlib's format, of `"é"` in ISO-8859-1.
    const STORED: &[u8] = b"\x78\x9c\x53\x7a\xa9\x04\x00\x02\x5d\x01\x2e";
    let site = Site::new().await;
    let properties = BasicProperties::default()
        .with_content_type("application/json; charset=ISO-8859-1".into())
        .with_content_encoding("deflate".into())
        .with_headers(table([("dlx-retry-id", text(&id(7)))]));
    site.publish("Q.move", "Q.parked", properties, STORED).await;
    let show = async |options| {
        site.dlx(&format!("show Q {}{options}", id(7)))
            .await
            .exits(0)
    };
    show("")
        .await
        .says("Body (JSON, 4 bytes, decoded from 11)")
        .says("\"é\"");
    show(" --hex")
        .await
        .says("78 9c 53 7a a9 04 00 02 5d 01 2e");
}

#[tokio::test]
async fn a_watch_follows_the_depth() {
    let site = Site::new().await;
    let mut child = site.spawn("status Q --watch --interval 50ms --json");
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut parked = async || {
        let status: serde_json::Value = lines.next_line().await.unwrap().unwrap().parse().unwrap();
        status["queues"].as_array().unwrap().last().unwrap()["ready"].clone()
    };
    assert_eq!(parked().await, 0);
    site.park(0..2).await;
    until("the watch shows them", async || parked().await == 2).await;
}

#[tokio::test]
async fn status_with_management_finds_the_queues_and_counts_held_messages() {
    let site = Site::with(|queue| queue.ttl(Duration::ZERO)).await;
    site.channel
        .exchange_delete(site.name("Q.dlx").into(), Default::default())
        .await
        .unwrap();
    site.publish("", "Q", BasicProperties::default(), b"has nowhere to go")
        .await;

    until("the message is counted as held", async || {
        let status = site.managed("status --json").await.exits(0).json();
        let queues = status["queues"].as_array().unwrap().iter();
        let ours = Vec::from_iter(queues.filter(|queue| queue["work_queue"] == site.queue));
        let roles = Vec::from_iter(ours.iter().map(|queue| &queue["role"]));
        assert_eq!(
            roles,
            ["work queue", "holding queue", "suspects", "parking lot"]
        );
        ours[0]["held"] == 1 && ours[0]["ready"] == 0
    })
    .await;
}

#[tokio::test]
async fn no_password_is_ever_shown() {
    let site = Site::new().await;
    let url = site.broker.url().replace("guest:guest", "guest:hunter2");
    let management = |account: &str| {
        site.broker
            .management_url()
            .replace("://", &format!("://{account}@"))
    };
    for (line, code, cause) in [
        (format!("list Q --url {url}"), 1, "refused"),
        (
            format!("status --management {}", management("guest:hunter2")),
            1,
            "refused",
        ),
        (
            format!("status --management {}", management("guest:1/hunter2")),
            2,
            "percent-encode",
        ),
        (
            "status --management guest:hunter2@127.0.0.1".into(),
            2,
            "http://",
        ),
        (
            format!(
                "status --url {} --management {}",
                url.replace("amqp:", "amqps:"),
                site.broker.management_url()
            ),
            2,
            "unencrypted",
        ),
    ] {
        site.dlx(&line)
            .await
            .exits(code)
            .says(cause)
            .never_says("hunter2");
    }
    let mut help = site.command("list --help");
    help.env("AMQP_ADDR", &url)
        .env("DLX_MANAGEMENT_URL", management("guest:hunter2"));
    Ran::of(help.spawn().unwrap())
        .await
        .exits(0)
        .says("AMQP_ADDR")
        .never_says("hunter2");
}

#[tokio::test]
async fn an_account_that_may_not_read_is_told_so() {
    let site = Site::new().await;
    site.park(0..3).await;
    let url = site.account([".*", ".*", "^$"]);
    for command in ["list Q", "purge Q --all --yes", "replay Q --all --yes"] {
        let ran = site.dlx(&format!("{command} --url {url}")).await.exits(1);
        ran.says("ACCESS_REFUSED").never_says("took back");
    }
}
