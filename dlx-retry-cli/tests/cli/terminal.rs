//! On a terminal, which util-linux's `script` provides.

use std::process::Stdio;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::site::{Ran, Site};

pub(crate) async fn on_terminal(site: &Site, line: &str, env: &[(&str, &str)], typed: &str) -> Ran {
    let line = format!(
        "'{}' {line} --url {}",
        env!("CARGO_BIN_EXE_dlx"),
        site.broker.url()
    );
    let mut child = Command::new("script")
        .args(["--quiet", "--return", "--command", &line, "/dev/null"])
        .env_clear()
        .env("TERM", "xterm")
        .envs(env.iter().copied())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .expect("`script` is installed");
    let mut keyboard = child.stdin.take().unwrap();
    keyboard.write_all(typed.as_bytes()).await.unwrap();
    Ran::of(child).await
}

#[tokio::test]
async fn it_shows_the_count_and_asks() {
    let site = Site::new().await;
    site.park(0..6).await;
    let purge = format!("purge {} --all", site.queue);
    on_terminal(&site, &purge, &[], "\n")
        .await
        .exits(5)
        .says("Delete 6 messages")
        .says("[y/N]");
    assert_eq!(site.depth("Q.parked").await, 6);

    let replay = format!("replay {} --error declined", site.queue);
    on_terminal(&site, &replay, &[], "y\n")
        .await
        .exits(0)
        .says("Replay 2 messages")
        .says("Replaying [");
    assert_eq!(site.take_numbers("Q").await, [1, 4]);
}

#[tokio::test]
async fn no_color_turns_styles_off() {
    const BOLD: &str = "\x1b[1m";
    let site = Site::new().await;
    let status = format!("status {}", site.queue);
    on_terminal(&site, &status, &[], "")
        .await
        .exits(0)
        .says(BOLD);
    on_terminal(&site, &status, &[("NO_COLOR", "1")], "")
        .await
        .exits(0)
        .never_says(BOLD);
}
