//! `list --bodies` and `replay --from`.

use serde_json::{Value, json};

use crate::site::Site;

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
