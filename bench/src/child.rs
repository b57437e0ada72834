//! Runs a contender in a process of its own, so that the CPU time and the memory are its own.
//!
//! The child prints its [`Timing`] after the last message, answers each line on its input with its
//! memory, and exits when that input closes.

use std::process::Stdio;

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{ChildStdin, ChildStdout, Command};

use crate::contenders::Contender;
use crate::handler::{Handler, Timing, Work};

#[derive(Serialize, Deserialize)]
pub struct Task {
    pub url: String,
    pub contender: Contender,
    pub work: Work,
    pub messages: u32,
}

pub async fn serve(task: Task) -> Result<()> {
    let handler: &Handler = Box::leak(Box::new(Handler::new(task.work, task.messages)));
    std::thread::spawn(|| {
        for _ in std::io::stdin().lines() {
            let memory = memory_stats::memory_stats().expect("a supported system");
            println!("{}", memory.physical_mem);
        }
        std::process::exit(0);
    });
    tokio::spawn(async {
        println!("{}", serde_json::json!(handler.timing.wait().await));
    });
    task.contender.consume(&task.url, handler).await?;
    bail!("the contender stopped by itself")
}

pub struct Child {
    process: tokio::process::Child,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
}

impl Child {
    pub fn start(task: &Task) -> Result<Self> {
        let mut process = Command::new(std::env::current_exe()?)
            .args(["--child", &serde_json::to_string(task)?])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        Ok(Self {
            input: process.stdin.take().context("no input")?,
            output: BufReader::new(process.stdout.take().context("no output")?).lines(),
            process,
        })
    }

    /// Waits until the handler has seen the last message.
    pub async fn timing(&mut self) -> Result<Timing> {
        self.read().await
    }

    pub async fn resident_bytes(&mut self) -> Result<u64> {
        self.input.write_all(b"\n").await?;
        self.read().await
    }

    pub async fn stop(mut self) -> Result<()> {
        Ok(self.process.kill().await?)
    }

    async fn read<T: DeserializeOwned>(&mut self) -> Result<T> {
        let line = self.output.next_line().await?;
        Ok(serde_json::from_str(
            &line.context("the child has exited")?,
        )?)
    }
}
