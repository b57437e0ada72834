//! From what an operator knows of a message to the message.

use dlx_retry::Failure;
use dlx_retry::lapin::BasicProperties;

use crate::site::{Site, table, text};

#[tokio::test]
async fn ids_headers_and_the_body_find_a_message_and_one_kind_shows_its_different_errors() {
    let site = Site::new().await;
    let worker = site.work(|message| {
        let error = match message.body().ends_with(b"2") {
            true => "card 2 was stolen",
            false => "card 1 has expired",
        };
        Err(Failure::permanent(error).kind("declined"))
    });
    for (number, tenant) in [(0i32, "acme"), (1, "acme"), (2, "a=b")] {
        let properties = BasicProperties::default()
            .with_message_id(format!("m{number}").into())
            .with_correlation_id(format!("c{}", number / 2).into())
            .with_headers(table([("tenant", text(tenant)), ("n", number.into())]));
        let body = [b"\xff order ", number.to_string().as_bytes()].concat();
        site.publish("", "Q", properties, &body).await;
    }
    site.await_depth("Q.parked", 3).await;
    drop(worker);
    for (filter, expected) in [
        ("--message-id m1", "m1"),
        ("--message-id m", ""),
        ("--correlation-id c0", "m0 m1"),
        ("--header tenant=a=b", "m2"),
        ("--header tenant=acme --header n=1 --header n=2", "m1"),
        ("--body -- order 2", "m2"),
        ("--error -- card * has", "m0 m1"),
    ] {
        let listed = site.dlx(&format!("list Q --json {filter}")).await;
        let lines = listed.exits(0).json_lines();
        let ids = lines
            .iter()
            .map(|it| it["properties"]["message_id"].as_str().unwrap());
        let mut ids = Vec::from_iter(ids);
        ids.sort();
        assert_eq!(ids.join(" "), expected, "{filter}");
    }
    let no_value = site.dlx("list Q --header tenant").await;
    no_value.exits(2).says("tenant=acme");

    let each = site.dlx("list Q --each").await.exits(0);
    assert_eq!(each.out.lines().count(), 4, "{}", each.out);
    let shown = site.dlx(&format!("show Q {}", each.row("stolen")[0])).await;
    shown.exits(0).says("m2");

    let list = site.dlx("list Q").await.exits(0);
    let purge = format!("purge Q --group {} --dry-run", list.row("[declined]")[0]);
    let asked = site.dlx(&purge).await.exits(0).says("different errors");
    asked
        .says("2 × card * has expired")
        .says("1 × card * was stolen");
}

#[tokio::test]
async fn another_queues_dead_letter_in_a_parking_lot_has_its_cause_and_route() {
    let site = Site::new().await;
    let arguments = serde_json::json!({
        "x-dead-letter-exchange": "", "x-dead-letter-routing-key": site.name("Q.parked"),
    });
    site.add_queue("Q.other", arguments).await;
    site.fill("Q.other", 1).await;
    site.await_any("Q.other").await;
    assert!(site.reject_one("Q.other", false).await);
    site.await_any("Q.parked").await;
    let first = site.export().await.remove(0);
    assert_eq!(first["reason"], "rejected");
    assert_eq!(first["routing_key"], site.name("Q.other"));
    assert_eq!(first["deaths"][0]["queue"], site.name("Q.other"));
    assert!(first["parked_at"].is_string());
    assert_eq!(site.export().await, [first]);
}
