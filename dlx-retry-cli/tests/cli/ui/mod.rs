//! `dlx ui`, over plain HTTP here and through a browser in [`in_a_browser`].

mod browser;
mod in_a_browser;

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;
use ureq::http::{Request, Response};

use crate::site::{DEADLINE, Ran, Site, id, until};

struct Served {
    process: Child,
    /// With the token, and a slash at its end.
    url: String,
}

impl Served {
    async fn start(site: &Site, options: &str) -> Self {
        let mut process = site.spawn(&format!("ui --json {options}"));
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let line = tokio::time::timeout(DEADLINE, lines.next_line()).await;
        let Some(line) = line.unwrap().unwrap() else {
            panic!("{:?}", Ran::of(process).await);
        };
        let printed: Value = serde_json::from_str(&line).unwrap();
        let url = printed["url"].as_str().unwrap().into();
        Self { process, url }
    }

    fn origin(&self) -> &str {
        self.url.rsplitn(3, '/').last().unwrap()
    }

    /// Loads a page until it no longer reloads itself.
    async fn page(&self, path: &str) -> Response<String> {
        let mut page = None;
        until(&format!("{path} has loaded"), async || {
            let loaded = page.insert(send("GET", &format!("{}{path}", self.url), &[], "").await);
            !loaded.body().contains("http-equiv=\"refresh\"")
        })
        .await;
        page.unwrap()
    }

    async fn post(&self, path: &str, form: &str) -> Response<String> {
        let url = format!("{}{path}", self.url);
        send("POST", &url, &[("origin", self.origin())], form).await
    }
}

async fn send(method: &str, url: &str, headers: &[(&str, &str)], body: &str) -> Response<String> {
    let request = Request::builder().method(method).uri(url);
    let request = (headers.iter()).fold(request, |request, (name, value)| {
        request.header(*name, *value)
    });
    let request = request.body(body.to_owned()).unwrap();
    let sent = tokio::task::spawn_blocking(|| {
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0);
        let config = config
            .http_status_as_error(false)
            .timeout_global(Some(DEADLINE));
        let response = ureq::Agent::from(config.build()).run(request).unwrap();
        response.map(|mut body| body.read_to_string().unwrap())
    });
    sent.await.unwrap()
}

/// The field by which a form says which count it was shown.
fn count_in(page: &Response<String>) -> String {
    let (_, rest) = page.body().split_once("name=\"look\" value=\"").unwrap();
    format!("look={}", rest.split('"').next().unwrap())
}

#[tokio::test]
async fn only_the_operators_own_form_changes_anything_and_only_what_it_counted() {
    let site = Site::new().await;
    site.park(0..6).await;
    let served = Served::start(&site, "Q").await;
    let (origin, url) = (served.origin(), &served.url);
    assert!(origin.starts_with("http://127.0.0.1:"));
    let purge = format!("purge?queue={}&error=gateway", site.queue);
    let counted = served.page(&purge).await;
    assert!(counted.body().contains("Purge 2 messages from"));
    let policy = counted.headers()["content-security-policy"]
        .to_str()
        .unwrap();
    assert!(policy.starts_with("default-src 'none';") && !policy.contains("script"));
    let form = count_in(&counted) + "&export=no";

    let (own, target) = (("origin", origin), format!("{url}purge"));
    let wrong_token = format!("{origin}/{}/purge", "0".repeat(32));
    for (method, url, headers) in [
        ("GET", &format!("{origin}/"), &[][..]),
        ("GET", url, &[("host", "example.org")]),
        ("GET", url, &[("origin", "http://example.org")]),
        ("POST", &wrong_token, &[own]),
        ("POST", &target, &[]),
        ("POST", &target, &[("origin", "null")]),
        ("POST", &target, &[("origin", "http://127.0.0.1:1")]),
    ] {
        let body = if method == "POST" { &form } else { "" };
        let answer = send(method, url, headers, body).await;
        assert_eq!(answer.status(), 403, "{method} {url} {headers:?}");
    }
    assert_eq!(served.page(&format!("{purge}&{form}")).await.status(), 400);
    assert_eq!(served.page("list?queue=another").await.status(), 404);
    assert_eq!(served.post("replay", &form).await.status(), 409);
    // No page holds the lock, or any message.
    assert_eq!(site.export().await.len(), 6);

    site.park(6..7).await;
    let started = served.post("purge", &form).await;
    assert_eq!(served.post("purge", &form).await.status(), 409);
    let job = served
        .page(started.headers()["location"].to_str().unwrap())
        .await;
    assert!(job.body().contains("Purged 2 messages"), "{}", job.body());
    assert_eq!(site.take_numbers("Q.parked").await, [1, 2, 4, 5, 6]);
}

#[tokio::test]
async fn an_edit_that_is_sent_twice_takes_one_of_two_identical_messages() {
    let site = Site::new().await;
    site.park(0..1).await;
    site.park(0..1).await;
    let served = Served::start(&site, "Q").await;
    let place = format!("?queue={}&id={}", site.queue, id(0));
    let form = count_in(&served.page(&format!("show{place}")).await) + "&body=7";
    for _ in 0..2 {
        let started = served.post(&format!("edit{place}"), &form).await;
        assert_eq!(started.headers()["location"], "job?number=1");
        served.page("job?number=1").await;
    }
    assert_eq!(site.take_numbers("Q").await, [7]);
    assert_eq!(site.take_numbers("Q.parked").await, [0]);
}

#[tokio::test]
async fn read_only_shows_messages_and_offers_and_takes_no_change() {
    let site = Site::new().await;
    site.park(0..3).await;
    let served = Served::start(&site, "Q --read-only").await;
    let place = format!("?queue={}&id={}", site.queue, id(1));
    for path in ["list", "show"] {
        let page = served.page(&format!("{path}{place}")).await.into_body();
        assert!(page.contains("card_19 was declined"), "{page}");
        assert!(
            !page.contains("Replay") && !page.contains("Purge"),
            "{page}"
        );
    }
    for path in ["replay", "purge", "edit"].map(|path| format!("{path}{place}")) {
        let posted = served.post(&path, "look=0&export=no&body=7").await;
        assert_eq!(posted.status(), 403, "{path}");
    }
    assert_eq!(site.take_numbers("Q.parked").await, [0, 1, 2]);
}

#[cfg(unix)]
#[tokio::test]
async fn ending_the_process_stops_a_replay_with_no_duplicate() {
    let site = Site::new().await;
    site.park(0..600).await;
    let served = Served::start(&site, "Q").await;
    let counted = served.page(&format!("replay?queue={}", site.queue)).await;
    served
        .post("replay", &(count_in(&counted) + "&rate=5"))
        .await;
    site.await_any("Q").await;
    let mut kill = tokio::process::Command::new("sh");
    kill.args(["-c", &format!("kill {}", served.process.id().unwrap())]);
    assert!(kill.status().await.unwrap().success());
    Ran::of(served.process).await.exits(5);
    assert_eq!(site.surplus(0..600).await, 0);
}
