//! One command for several work queues.

use dlx_retry::DeadLetterLayer;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::site::{DEADLINE, Site, policy, until};

/// In a vhost of its own. `Q.a` has six parked messages, `Q.b` has nine, and `Q` has three.
async fn three_queues() -> Site {
    let mut site = Site::in_own_vhost().await;
    let name = site.queue.clone();
    for (suffix, numbers) in [(".a", 0..6), (".b", 6..15), ("", 15..18)] {
        site.queue = format!("{name}{suffix}");
        let declared = DeadLetterLayer::declare(&site.url, site.queue.as_str(), policy());
        declared.await.unwrap();
        site.park(numbers).await;
    }
    site
}

fn column(lines: &[Value], field: &str) -> Value {
    lines.iter().map(|line| line[field].clone()).collect()
}

#[tokio::test]
async fn one_outage_across_queues_is_one_group_and_one_replay() {
    let site = three_queues().await;
    let list = site.managed("list Q.*").await.exits(0);
    let list = list.says("2 queues hold 15 messages.");
    let [group, count, _, _, example, queues, ..] = list.row("gateway timed out")[..] else {
        panic!("{}", list.out);
    };
    assert_eq!(count, "5");
    assert_eq!(queues, format!("{0}.a,{0}.b", site.queue));
    let shown = site.managed(&format!("show Q.* {example}")).await;
    shown.exits(0).says("after 0 ms");

    let replay = format!("replay Q.* Q.a --group {group}");
    let asked = site.managed(&format!("{replay} --dry-run")).await.exits(0);
    asked.says(&format!("5 messages to {0}.a (2), {0}.b (3)", site.queue));
    let replayed = site.managed(&format!("{replay} --yes --json")).await;
    let lines = replayed.exits(0).json_lines();
    assert_eq!(column(&lines, "done"), json!([2, 3]));
    assert_eq!(lines[1]["queue"], site.name("Q.b"));
    assert_eq!(site.take_numbers("Q.a").await, [0, 3]);
    assert_eq!(site.take_numbers("Q.b").await, [6, 9, 12]);
    assert_eq!(site.depth("Q.parked").await, 3);

    let checked = site.managed("check Q.* --json").await.exits(0);
    assert_eq!(column(&checked.json_lines(), "dangers"), json!([0, 0]));
    site.govern_lot(json!({ "message-ttl": 600_000 })).await;
    let checked = site.managed("check Q Q.a").await.exits(6);
    let checked = checked.says(&format!("Found 1 danger for {}.", site.queue));
    checked.says(&format!("no danger to the messages of {}.a.", site.queue));

    site.dlx("list Q.*").await.exits(3).says("--management");
    let none = site.managed("purge Q.z* --all --yes").await;
    none.exits(3).says("no work queue matches");
}

#[tokio::test]
async fn a_purge_of_several_has_one_limit_and_one_file_that_goes_back_to_each() {
    let site = three_queues().await;
    let mistyped = site.dlx("purge Q.a Q.c --all --yes").await;
    mistyped.exits(3).never_says("Deleted");
    let purge = "purge Q.a Q.b Q --all --limit 8 --save saved.jsonl --yes --json";
    let lines = site.dlx(purge).await.exits(0).json_lines();
    assert_eq!(column(&lines, "done"), json!([6, 2, 0]));

    let one = site.dlx("replay Q.a --from saved.jsonl --yes").await;
    one.exits(2).says("line 7").says("belongs to the queue");
    let both = site.dlx("replay Q.a Q.b --from saved.jsonl --yes").await;
    both.exits(0);
    assert_eq!(site.take_numbers("Q.a").await, [0, 1, 2, 3, 4, 5]);
    assert_eq!(site.take_numbers("Q.b").await, [6, 7]);

    // One that fails doesn't keep the next from its turn.
    let deleted = (site.channel).queue_delete(site.name("Q.b").into(), Default::default());
    deleted.await.unwrap();
    let replayed = site.dlx("replay Q.b Q --all --yes").await.exits(3);
    replayed.says("Replayed 3 messages").says("Replayed 0 of 7");
    assert_eq!(site.depth("Q.b.parked").await, 7);
}

#[tokio::test]
async fn a_queue_with_a_star_in_its_name_is_taken_for_itself() {
    let site = three_queues().await;
    let declared = DeadLetterLayer::declare(&site.url, site.name("Q.*"), policy());
    declared.await.unwrap();
    let purged = site.managed("purge Q.* --all --yes").await;
    purged.exits(0).says("nothing to delete");
    assert_eq!(site.depth("Q.a.parked").await, 6);
}

#[tokio::test]
async fn status_has_a_row_for_each_queue_with_the_worst_first_and_a_trend() {
    let site = three_queues().await;
    let rows = |text: &str, count| -> Vec<String> {
        let rows = text.lines().skip(1).take_while(|line| !line.is_empty());
        let cells = |row: &str| Vec::from_iter(row.split_whitespace().take(count)).join(" ");
        Vec::from_iter(rows.map(|row| cells(row).replace(&site.queue, "Q")))
    };
    until("the broker has counted them", async || {
        rows(&site.managed("status").await.exits(0).out, 2) == ["Q.b 9", "Q.a 6", "Q 3"]
    })
    .await;

    let mut watch = site.spawn("status Q Q.b --watch --interval 100ms");
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut next_first_row = async || {
        while !lines.next_line().await.unwrap().unwrap().contains("TREND") {}
        lines.next_line().await.unwrap().unwrap()
    };
    let first = next_first_row().await;
    assert!(
        first.starts_with(&site.name("Q.b")) && first.ends_with("±0"),
        "{first}"
    );
    site.park(18..19).await;
    let grown = tokio::time::timeout(DEADLINE, async {
        loop {
            let row = next_first_row().await;
            if row.starts_with(&site.name("Q ")) {
                return row;
            }
        }
    });
    assert!(grown.await.unwrap().ends_with("▁█ +1"));
}
