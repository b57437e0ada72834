//! An incident from beginning to end, with nothing but the keyboard.

use serde_json::json;

use super::Served;
use super::browser::{Browser, ENTER};
use crate::dead_letter_queues::{a_teams_queues, billing_rejects};
use crate::site::{Site, id, until};

const MARKUP: &str = "</textarea><script>document.title='run'</script><img src=x>";

#[tokio::test]
#[ignore = "needs Chromium, and chromedriver on PATH"]
async fn an_operator_works_through_an_incident() {
    let site = a_teams_queues(json!({ "x-queue-type": "quorum" })).await;
    billing_rejects(&site, 0..2).await;
    site.park(0..900).await;
    let body = format!("\n{}\n", json!({ "note": MARKUP, "cents": "12" }));
    let error = format!("{MARKUP}\u{202e}");
    site.park_one(900, &error, body.as_bytes()).await;
    let served = Served::start(&site, "Q --dlq Q.dead --interval 100ms").await;
    let browser = Browser::start().await;

    see_every_queue(&site, &served, &browser).await;
    search_read_and_edit(&site, &browser, &body).await;
    replay_and_stop(&site, &browser).await;
    purge_with_an_export(&site, &browser).await;

    browser.choose("All queues").await;
    browser.sees("Replays and purges").await;
    browser.choose(&site.name("Q.dead")).await;
    browser.sees("rejected by a consumer").await;
    browser.choose("Replay all").await;
    (browser.sees(&format!("Replay 2 messages to {}?", site.name("Q.billing")))).await;
    browser.choose("Replay 2 messages").await;
    browser.sees("has no consumer").await;
    // The tab is open, and holds nothing.
    assert_eq!(site.find("Q.dead").await.unwrap().consumer_count(), 0);
    assert!(site.find("Q.dead.lock").await.is_none());
    assert_eq!(site.depth("Q.dead").await, 2);
    assert_eq!(browser.end().await, [json!(null); 0]);
}

async fn see_every_queue(site: &Site, served: &Served, browser: &Browser) {
    browser.open(&served.url).await;
    browser.sees("903 messages parked").await;
    browser.save_screenshot("overview").await;
    browser.choose(&site.queue).await;
    browser.sees("What went wrong").await;
    assert_eq!(
        browser
            .value("document.querySelectorAll('.bars rect').length")
            .await,
        1
    );
    let mut backgrounds = Vec::new();
    for scheme in ["dark", "light"] {
        browser.use_colours(scheme).await;
        backgrounds.push(
            browser
                .value("getComputedStyle(document.body).backgroundColor")
                .await,
        );
        browser.save_screenshot(&format!("queue-{scheme}")).await;
    }
    assert_eq!(backgrounds, ["rgb(18, 21, 27)", "rgb(246, 247, 249)"]);
    browser.choose("Next").await;
    assert!(browser.sees("Page 2 of 19").await.contains(&id(50)));
}

async fn search_read_and_edit(site: &Site, browser: &Browser, body: &str) {
    browser.tab_to("Body has").await;
    browser.press(&format!(" <script> {ENTER}")).await;
    browser.sees("1 of 901 messages").await;
    browser.choose(&id(900)).await;
    browser.sees("History").await;
    let url = browser.value("location.href").await;
    browser.open("about:blank").await;
    browser.open(url.as_str().unwrap()).await;
    let text = browser.sees("History").await;
    assert!(text.contains(&format!("{MARKUP}\\u{{202e}}")), "{text}");
    assert_eq!(
        browser
            .value("document.querySelectorAll('script, img').length")
            .await,
        0
    );

    browser.choose("Edit the body").await;
    browser.save_screenshot("message").await;
    let type_at = async |place: usize, keys| {
        browser.tab_to("New body").await;
        let caret = format!("document.activeElement.setSelectionRange({place}, {place})");
        browser.value(&caret).await;
        browser.press(keys).await;
        browser.choose("Replay with this body").await;
    };
    let place = body.find("12").unwrap();
    type_at(place, "é\"").await;
    browser.sees("The body was JSON").await;
    type_at(place + 1, "\\").await;
    browser.sees("Replayed 1 message").await;
    let got = (site.channel).basic_get(site.name("Q").into(), Default::default());
    let got = got.await.unwrap().unwrap().delivery;
    got.ack(Default::default()).await.unwrap();
    assert_eq!(got.data, body.replace("12", "é\\\"12").as_bytes());
    browser.choose("Back to").await;
    browser.sees("900 messages parked").await;
}

async fn replay_and_stop(site: &Site, browser: &Browser) {
    browser.choose("gateway timed out").await;
    browser.sees("300 of 900 messages").await;
    browser.choose("Replay these").await;
    browser.sees("Replay 300 messages to").await;
    browser.tab_to("Messages a second").await;
    browser.save_screenshot("replay").await;
    browser.press(&format!("2{ENTER}")).await;
    until("the page shows progress by itself", async || {
        let done = browser
            .value("document.querySelector('progress')?.value")
            .await;
        done.as_u64() >= Some(4)
    })
    .await;
    browser.save_screenshot("progress").await;
    // A key that is pressed just as the page reloads reaches no button.
    until("the replay is stopping", async || {
        if browser.focus().await == "Stop" {
            browser.press(" ").await;
        }
        !browser.sees("Replay").await.contains("It goes on")
    })
    .await;
    let text = browser.sees("the rest are untouched").await;
    let replayed = site.take_numbers("Q").await;
    assert!(
        text.contains(&format!("Replayed {} of 300", replayed.len())),
        "{text}"
    );
    assert!(replayed.len() < 300 && replayed.iter().all(|number| number % 3 == 0));
    assert_eq!(site.depth("Q.parked").await as usize, 900 - replayed.len());
    browser.choose("Back to").await;
    browser.sees("What went wrong").await;
}

async fn purge_with_an_export(site: &Site, browser: &Browser) {
    let before = site.depth("Q.parked").await;
    browser.choose("customer * not found").await;
    browser.sees("300 of").await;
    browser.choose("Purge these").await;
    browser.sees("Export them first").await;
    browser.save_screenshot("purge").await;
    browser.choose("Purge 300 messages").await;
    let text = browser.sees("Purged 300 messages").await;
    assert_eq!(site.depth("Q.parked").await, before - 300);
    let command = text
        .lines()
        .find_map(|line| line.strip_prefix("dlx replay "));
    let restored = site
        .dlx(&format!("replay {} --yes", command.unwrap()))
        .await;
    restored.exits(0);
    let expected = Vec::from_iter((2..900).step_by(3));
    assert_eq!(site.take_numbers("Q").await, expected);
}
