//! What is measured, and who takes part.

use anyhow::{Result, ensure};

use crate::contenders::Contender::{self, *};
use crate::contenders::Kind::{Classic, Quorum};
use crate::handler::Work;
use crate::results::Metric::{self, *};

/// The broker's default `dead_letter_worker_consumer_prefetch`.
pub const STOCK_WINDOW: u32 = 32;

#[derive(Clone, Copy)]
pub enum Supply {
    Prefilled,
    PerSecond(u32),
    /// A tenth and then the rest, with the worker's memory read after each.
    InTwoSteps,
}

#[derive(Clone)]
pub struct Scenario {
    pub name: &'static str,
    pub work: Work,
    pub supply: Supply,
    pub body_size: usize,
    pub added_latency: bool,
    pub rounds: u16,
    pub columns: &'static [Metric],
    pub rows: Vec<Row>,
}

#[derive(Clone)]
pub struct Row {
    pub name: String,
    pub contender: Contender,
    /// Slower rows get fewer, so that each takes about a second.
    pub messages: u32,
    pub window: u32,
}

fn row(name: &str, contender: Contender, messages: u32) -> Row {
    Row {
        name: name.into(),
        contender,
        messages,
        window: STOCK_WINDOW,
    }
}

fn queuey(channels: u16, messages: u32) -> Row {
    row(
        &format!("queuey, {channels} channels"),
        Queuey { channels },
        messages,
    )
}

fn shove(consumers: u16, messages: u32) -> Row {
    row(
        &format!("shove, {consumers} consumers"),
        Shove { consumers },
        messages,
    )
}

pub fn all() -> Vec<Scenario> {
    let success = Scenario {
        name: "success",
        work: Work::Succeed,
        supply: Supply::Prefilled,
        body_size: 256,
        added_latency: false,
        rounds: 3,
        columns: &[Handled, Cpu],
        rows: Vec::new(),
    };
    let fail = Scenario {
        name: "fail",
        work: Work::Fail,
        columns: &[Handled, Arrived, Cpu],
        ..success.clone()
    };
    let window = |name, window| Row {
        window,
        ..row(name, Ours(Quorum), 20_000)
    };
    vec![
        Scenario {
            rounds: 7,
            rows: vec![
                row("lapin", Plain(Quorum), 51_200),
                row("dlx-retry", Ours(Quorum), 51_200),
                row("lapin, classic", Plain(Classic), 51_200),
                row("dlx-retry, classic", Ours(Classic), 51_200),
                row("queuey", Queuey { channels: 8 }, 25_600),
                shove(4, 25_600),
                shove(8, 25_600),
                row("shove, batch handler", ShoveBatches, 51_200),
            ],
            ..success.clone()
        },
        Scenario {
            name: "success-64k",
            body_size: 64 << 10,
            rows: vec![
                row("lapin", Plain(Quorum), 3_000),
                row("dlx-retry", Ours(Quorum), 3_000),
                row("dlx-retry, classic", Ours(Classic), 3_000),
                row("queuey", Queuey { channels: 8 }, 3_000),
                shove(4, 3_000),
            ],
            ..success.clone()
        },
        Scenario {
            name: "success-1ms",
            added_latency: true,
            rows: vec![
                row("lapin", Plain(Quorum), 25_000),
                row("dlx-retry", Ours(Quorum), 25_000),
                row("queuey", Queuey { channels: 8 }, 25_000),
                shove(16, 25_000),
            ],
            ..success.clone()
        },
        Scenario {
            name: "success-defaults",
            rows: vec![
                row("dlx-retry", OursDefaults, 10_000),
                row("queuey", QueueyDefaults, 10_000),
                row("shove", ShoveDefaults, 10_000),
            ],
            ..success.clone()
        },
        Scenario {
            rounds: 5,
            rows: vec![
                row("lapin, nack", Plain(Quorum), 20_000),
                row("dlx-retry, nack", Ours(Quorum), 20_000),
                row("lapin, move", Plain(Classic), 20_000),
                row("dlx-retry, move", Ours(Classic), 20_000),
                queuey(32, 3_000),
                queuey(256, 3_000),
                shove(64, 10_000),
                shove(128, 10_000),
            ],
            ..fail.clone()
        },
        Scenario {
            name: "fail-64k",
            body_size: 64 << 10,
            rows: vec![
                row("dlx-retry, nack", Ours(Quorum), 2_000),
                row("dlx-retry, move", Ours(Classic), 2_000),
                queuey(32, 2_000),
                shove(64, 2_000),
            ],
            ..fail.clone()
        },
        Scenario {
            name: "fail-1ms",
            added_latency: true,
            rows: vec![
                row("dlx-retry, nack", Ours(Quorum), 10_000),
                row("dlx-retry, move", Ours(Classic), 10_000),
                queuey(32, 500),
                shove(128, 10_000),
            ],
            ..fail.clone()
        },
        Scenario {
            name: "fail-defaults",
            rows: vec![
                row("dlx-retry, nack", OursDefaults, 5_000),
                row("queuey", QueueyDefaults, 2_000),
                row("shove", ShoveDefaults, 1_000),
            ],
            ..fail.clone()
        },
        Scenario {
            name: "window",
            rows: vec![
                window("window of 32", STOCK_WINDOW),
                window("window of 256", 256),
                window("window of 2048", 2048),
            ],
            ..fail.clone()
        },
        Scenario {
            name: "park",
            work: Work::Park,
            rounds: 5,
            columns: &[Arrived, Cpu],
            rows: vec![
                row("lapin", Plain(Quorum), 15_000),
                row("lapin, with headers", PlainWithHeaders, 15_000),
                row("dlx-retry", Ours(Quorum), 15_000),
                queuey(256, 10_000),
                shove(8, 15_000),
            ],
            ..success.clone()
        },
        Scenario {
            name: "fail-once",
            work: Work::FailOnce,
            columns: &[Seconds],
            rows: vec![
                row("lapin", Plain(Quorum), 10_000),
                row("dlx-retry", Ours(Quorum), 10_000),
                queuey(32, 10_000),
                shove(64, 10_000),
            ],
            ..success.clone()
        },
        Scenario {
            name: "lateness",
            work: Work::FailOnce,
            supply: Supply::PerSecond(1_000),
            columns: &[LatenessP50, LatenessP99],
            rows: vec![
                row("dlx-retry, nack", Ours(Quorum), 4_000),
                row("dlx-retry, move", Ours(Classic), 4_000),
            ],
            ..success
        },
        Scenario {
            name: "memory",
            supply: Supply::InTwoSteps,
            rounds: 1,
            columns: &[MemoryAtTenth, MemoryAtAll],
            // The wide window only shortens the wait.
            rows: vec![Row {
                window: 2048,
                ..row("dlx-retry", Ours(Quorum), 1_000_000)
            }],
            ..fail
        },
    ]
}

/// An empty filter lets everything through.
pub fn select(names: &[String], rows: &[String]) -> Result<Vec<Scenario>> {
    let mut scenarios = all();
    let known: Vec<_> = scenarios.iter().map(|scenario| scenario.name).collect();
    for name in names {
        let choices = known.join(", ");
        ensure!(known.contains(&&**name), "'{name}' is none of: {choices}");
    }
    scenarios.retain_mut(|scenario| {
        let wanted = |row: &Row| rows.is_empty() || rows.contains(&row.name);
        scenario.rows.retain(wanted);
        let named = names.is_empty() || names.iter().any(|name| name == scenario.name);
        named && !scenario.rows.is_empty()
    });
    ensure!(!scenarios.is_empty(), "no row matches");
    Ok(scenarios)
}
