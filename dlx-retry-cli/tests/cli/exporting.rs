//! `list --bodies` and `replay --from`.

use dlx_retry::lapin::BasicProperties;
use dlx_retry::lapin::types::{AMQPValue, DecimalValue};
use serde_json::{Value, json};

use crate::site::{Site, table};

fn lines(messages: &[Value]) -> String {
    messages
        .iter()
        .map(|message| format!("{message}\n"))
        .collect()
}

#[tokio::test]
async fn an_export_edited_on_windows_replaces_its_originals() {
    let site = Site::new().await;
    site.park(0..4).await;
    let mut export = site.export().await;
    export[1]["body"] = json!("101");
    site.write(
        "edited.jsonl",
        format!("\u{feff}{}\r\n\r\n  \r\n{}", export[1], export[3]),
    );

    site.dlx("replay Q --from edited.jsonl --yes")
        .await
        .exits(0)
        .says("Replayed 2 messages");
    assert_eq!(site.take_numbers("Q").await, [101, 3]);
    assert_eq!(site.take_numbers("Q.parked").await, [0, 2]);
}

#[tokio::test]
async fn an_export_that_was_pretty_printed_or_given_local_times_reads_the_same() {
    let site = Site::new().await;
    site.park(0..3).await;
    let mut export = site.export().await;
    export[0]["parked_at"] = json!("2020-01-01T05:30:00+05:30");
    export[1]["parked_at"] = json!("2020-01-01 00:00:00Z");
    let pretty = Vec::from_iter(export.iter().map(|line| format!("{line:#}\n")));
    let pretty = format!("\u{feff}{}", pretty.concat().replace('\n', "\r\n"));
    site.write("bad.jsonl", format!("{pretty}{{}}"));
    let refused = site.dlx("replay Q --from bad.jsonl --yes").await.exits(2);
    refused.says(&format!("line {}:", pretty.lines().count() + 1));

    site.write("pretty.jsonl", pretty);
    let times = "--since 2020-01-01T00:00Z --until 2020-01-01T00:00:01Z";
    let replay = format!("replay Q --from pretty.jsonl {times} --yes");
    site.dlx(&replay).await.exits(0);
    assert_eq!(site.take_numbers("Q").await, [0, 1, 2]);
}

#[tokio::test]
async fn a_bad_line_is_named_before_anything_is_sent() {
    let site = Site::new().await;
    site.park(0..2).await;
    let export = site.export().await;
    let with = |field: &str, value: Value| {
        let mut line = export[1].clone();
        line[field] = value;
        line.to_string().into_bytes()
    };
    for (bad, cause) in [
        (b"{\"format\":1,\"id\"".to_vec(), "EOF"),
        (b"caf\xe9".to_vec(), "save the file as UTF-8"),
        (with("body", Value::Null), "export with --bodies"),
        (
            with("routing-key", json!("typo")),
            "unknown field `routing-key`",
        ),
        (
            with("queue", json!("refunds")),
            "belongs to the queue 'refunds'",
        ),
        (with("format", json!(2)), "format 2"),
        (with("body", json!({ "id": 7 })), "body is not a string"),
        (with("attempts", json!("3")), "attempts: invalid type"),
        (with("parked_at", json!("2020-01-01 09:30")), "parked_at is"),
        (json!(export).to_string().into(), "it is an array"),
        (format!("{:#}", json!(export)).into(), "it is an array"),
        (
            with(
                "properties",
                json!({"headers": {"big": "x".repeat(200_000)}}),
            ),
            "too large",
        ),
    ] {
        site.write(
            "bad.jsonl",
            [format!("{}\n\n", export[0]).into_bytes(), bad].concat(),
        );
        site.dlx("replay Q --from bad.jsonl --yes")
            .await
            .exits(2)
            .says("bad.jsonl, line 3")
            .says(cause);
    }
    assert_eq!(
        (site.depth("Q.parked").await, site.depth("Q").await),
        (2, 0)
    );
}

#[tokio::test]
async fn a_half_replayed_file_is_not_sent_twice_by_accident() {
    let site = Site::new().await;
    site.park(0..6).await;
    site.write("all.jsonl", lines(&site.export().await));
    site.dlx("replay Q --from all.jsonl --limit 2 --yes")
        .await
        .exits(0);

    site.dlx("replay Q --from all.jsonl --yes")
        .await
        .exits(2)
        .says("no longer parked: 2 of 6");
    site.dlx("replay Q --from all.jsonl --missing skip --yes")
        .await
        .exits(0);
    assert_eq!(site.take_numbers("Q").await, [0, 1, 2, 3, 4, 5]);
}

#[tokio::test]
async fn purged_and_parked_messages_can_be_sent_together() {
    let site = Site::new().await;
    site.park(0..4).await;
    site.write("all.jsonl", lines(&site.export().await));
    site.dlx("purge Q --routing-key even --yes").await.exits(0);

    site.dlx("replay Q --from all.jsonl --missing send --yes")
        .await
        .exits(0)
        .says("Replayed 4 messages");
    assert_eq!(site.take_numbers("Q").await, [1, 3, 0, 2]);
    assert_eq!(site.depth("Q.parked").await, 0);
}

fn nested(levels: usize) -> AMQPValue {
    let wrap = |inner, _| AMQPValue::FieldTable(table([("in", inner)]));
    let decimal = DecimalValue { scale: 1, value: 5 };
    (0..levels).fold(AMQPValue::DecimalValue(decimal), wrap)
}

#[tokio::test]
async fn the_deepest_headers_that_can_be_read_come_back_from_an_export() {
    let site = Site::new().await;
    let properties = BasicProperties::default().with_headers(table([("deep", nested(63))]));
    site.publish("", "Q.parked", properties.clone(), b"").await;
    site.dlx("purge Q --all --yes --save deep.jsonl")
        .await
        .exits(0);
    site.dlx("replay Q --from deep.jsonl --yes").await.exits(0);
    let seen = site.work(|_| Ok(())).seen(1).await;
    assert_eq!(seen[0].properties(), &properties);
}

#[tokio::test]
async fn headers_nested_any_deeper_are_refused_before_anything_is_sent() {
    let site = Site::new().await;
    site.park(0..2).await;
    let mut export = site.export().await;
    export[1]["properties"] = json!({ "headers": { "deep": "HERE" } });
    for (open, close) in [("[", "]"), (r#"{"table":{"in":"#, "}}")] {
        for levels in [64, 100, 1_000_000] {
            let deep = format!("{}1{}", open.repeat(levels), close.repeat(levels));
            site.write("deep.jsonl", lines(&export).replace("\"HERE\"", &deep));
            let ran = site.dlx("replay Q --from deep.jsonl --yes").await;
            ran.exits(2).says("line 2").says("limit of 64 levels");
        }
    }
    assert_eq!(site.depth("Q").await, 0);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_line_too_long_for_the_limits_or_for_memory_is_refused_before_anything_is_sent() {
    let site = Site::new().await;
    site.park(0..1).await;
    let good = lines(&site.export().await);
    for (start, mebibytes, cause) in [
        ("", 1000, "limit of 16 MiB"),
        (r#"{"body":""#, 1000, "limit of 512 MiB"),
        (r#"{"body":""#, 500, "MiB of memory"),
    ] {
        site.write("long.jsonl", good.clone() + start);
        // The rest is a hole, which takes no disk.
        let path = site.folder.path().join("long.jsonl");
        let file = std::fs::File::options().write(true).open(path).unwrap();
        file.set_len(mebibytes << 20).unwrap();

        let dlx = site.command("replay Q --from long.jsonl --yes");
        let (dlx, mut capped) = (dlx.as_std(), tokio::process::Command::new("sh"));
        capped
            .args(["-c", r#"ulimit -d 400000 && exec "$@""#, "sh"])
            .arg(dlx.get_program())
            .args(dlx.get_args())
            .env_clear()
            .env("TOKIO_WORKER_THREADS", "2")
            .current_dir(&site.folder)
            .stdout(std::process::Stdio::piped())
            .stderr(std::process::Stdio::piped());
        let ran = crate::site::Ran::of(capped.spawn().unwrap()).await;
        ran.exits(2).says("line 2").says(cause);
    }
    assert_eq!(site.depth("Q").await, 0);
}
