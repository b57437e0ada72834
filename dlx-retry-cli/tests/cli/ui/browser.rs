//! Headless Chromium, through the few WebDriver calls that the test needs.

use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::send;
use crate::site::until;

pub(super) const TAB: &str = "\u{e004}";
pub(super) const ENTER: &str = "\u{e007}";

pub(super) struct Browser {
    session: String,
    _driver: Child,
}

impl Browser {
    pub(super) async fn start() -> Self {
        let mut command = Command::new("chromedriver");
        command.arg("--port=0").stdout(Stdio::piped());
        let spawned = command.kill_on_drop(true).spawn();
        let mut driver = spawned.expect("chromedriver, as in Debian's chromium-driver, is on PATH");
        let mut lines = BufReader::new(driver.stdout.as_mut().unwrap()).lines();
        let port = loop {
            let line = lines.next_line().await.unwrap().unwrap();
            if let Some((_, port)) = line.split_once("successfully on port ") {
                break port.trim_end_matches('.').to_owned();
            }
        };
        let args = [
            "--headless",
            // It doesn't run as root otherwise, and it loads only our own pages.
            "--no-sandbox",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            // So that it ends with its driver, if the test fails.
            "--remote-debugging-pipe",
            "--window-size=1200,960",
        ];
        let options = json!({ "goog:chromeOptions": { "args": args }, "goog:loggingPrefs": { "browser": "ALL" } });
        let mut browser = Self {
            session: format!("http://127.0.0.1:{port}/session"),
            _driver: driver,
        };
        let wanted = json!({ "capabilities": { "alwaysMatch": options } });
        let started = browser.call("", wanted).await.unwrap();
        browser.session += &format!("/{}", started["sessionId"].as_str().unwrap());
        browser
    }

    pub(super) async fn open(&self, url: &str) {
        self.call("/url", json!({ "url": url })).await.unwrap();
    }

    /// Null while the page is being replaced.
    pub(super) async fn value(&self, expression: &str) -> Value {
        let script = json!({ "script": format!("return {expression}"), "args": [] });
        self.call("/execute/sync", script).await.unwrap_or_default()
    }

    /// Waits for a page that has this text, and gives all its text.
    pub(super) async fn sees(&self, wanted: &str) -> String {
        let mut text = String::new();
        until(&format!("the page says `{wanted}`"), async || {
            let loaded = "document.readyState == 'complete' && document.body.innerText";
            text = self.value(loaded).await.as_str().unwrap_or_default().into();
            text.contains(wanted)
        })
        .await;
        text
    }

    pub(super) async fn press(&self, keys: &str) {
        let strokes = keys.chars().flat_map(|key| {
            ["keyDown", "keyUp"].map(|action| json!({ "type": action, "value": key }))
        });
        let keyboard = json!({ "type": "key", "id": "keys", "actions": Vec::from_iter(strokes) });
        (self
            .call("/actions", json!({ "actions": [keyboard] }))
            .await)
            .unwrap();
    }

    /// Presses Tab until the link, button or field whose name starts so has the focus.
    pub(super) async fn tab_to(&self, name: &str) {
        for _ in 0..200 {
            if self.focus().await.starts_with(name) {
                return;
            }
            self.press(TAB).await;
        }
        panic!("Tab never reaches `{name}` in:\n{}", self.sees("").await);
    }

    pub(super) async fn focus(&self) -> String {
        let name = "(it => it == document.body ? '' : (it.labels?.[0] ?? it).innerText)(document.activeElement)";
        self.value(name).await.as_str().unwrap_or_default().into()
    }

    pub(super) async fn choose(&self, name: &str) {
        self.tab_to(name).await;
        self.press(ENTER).await;
    }

    pub(super) async fn use_colours(&self, scheme: &str) {
        let features = [json!({ "name": "prefers-color-scheme", "value": scheme })];
        let command =
            json!({ "cmd": "Emulation.setEmulatedMedia", "params": { "features": features } });
        self.call("/goog/cdp/execute", command).await.unwrap();
    }

    /// Into the folder `screenshots` of cargo's temporary one, for a person to look at.
    pub(super) async fn save_screenshot(&self, name: &str) {
        let answer = send("GET", &format!("{}/screenshot", self.session), &[], "").await;
        let answer: Value = serde_json::from_str(answer.body()).unwrap();
        let image = BASE64_STANDARD.decode(answer["value"].as_str().unwrap());
        let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("screenshots");
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join(format!("{name}.png")), image.unwrap()).unwrap();
    }

    /// Gives what the content security policy has blocked, and closes the browser.
    pub(super) async fn end(self) -> Vec<Value> {
        let log = self.call("/se/log", json!({ "type": "browser" })).await;
        send("DELETE", &self.session, &[], "").await;
        let entries = log.unwrap().as_array().unwrap().clone().into_iter();
        Vec::from_iter(entries.filter(|entry| entry["source"] == "security"))
    }

    async fn call(&self, path: &str, body: Value) -> Result<Value, String> {
        let url = format!("{}{path}", self.session);
        let answer = send("POST", &url, &[], &body.to_string()).await;
        let mut parsed: Value = serde_json::from_str(answer.body()).unwrap();
        match answer.status().is_success() {
            true => Ok(parsed["value"].take()),
            false => Err(answer.into_body()),
        }
    }
}
