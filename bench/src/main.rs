//! Measures dlx-retry beside plain lapin loops, queuey and shove. See `docs/performance.md`.

mod child;
mod contenders;
mod handler;
mod queues;
mod relay;
mod report;
mod results;
mod scenarios;
mod trial;

use anyhow::{Result, ensure};
use clap::Parser;
use dlx_retry::testing::Broker;

use crate::results::{Results, Table};
use crate::scenarios::Scenario;
use crate::trial::Rig;

/// Starts a private broker, runs the scenarios and prints their tables.
#[derive(Parser)]
struct Options {
    /// The scenarios to run, such as `success` or `fail-64k`. The default is all.
    scenarios: Vec<String>,
    /// Runs only the row of this name. It can be repeated.
    #[arg(long = "row", conflicts_with = "write")]
    rows: Vec<String>,
    /// How often each row runs, in place of the scenario's own number.
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// Updates results.json, and the tables and the chart in docs/.
    #[arg(long)]
    write: bool,
    /// Only rewrites the tables and the chart, from results.json.
    #[arg(long, exclusive = true)]
    report: bool,
    #[arg(long, hide = true)]
    child: Option<String>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(task) = &options.child {
        return child::serve(serde_json::from_str(task)?).await;
    }
    if options.report {
        return report::write(&Results::load()?);
    }
    ensure!(!cfg!(debug_assertions), "build with --release");
    let scenarios = scenarios::select(&options.scenarios, &options.rows)?;
    // The test broker collects statistics ten times as often as a stock one.
    let builder = Broker::builder().config("collect_statistics_interval = 5000");
    let mut rig = Rig::new(builder.stock_timers().start().await?).await?;
    let mut results = Results::default();
    for scenario in &scenarios {
        let table = measure(&mut rig, scenario, options.rounds).await?;
        println!("{}\n\n{}", scenario.name, report::table(scenario, &table));
        if options.write {
            report::write(&Results::save(rig.describe(), scenario.name, &table)?)?;
        }
        results.tables.insert(scenario.name.into(), table);
    }
    println!("{}", report::targets(&results));
    Ok(())
}

async fn measure(rig: &mut Rig, scenario: &Scenario, rounds: Option<u16>) -> Result<Table> {
    let mut table = Table::default();
    let rows = &scenario.rows;
    for round in 0..usize::from(rounds.unwrap_or(scenario.rounds)) {
        // Each round starts one row later, so that no row always follows the same clean-up.
        for row in rows.iter().cycle().skip(round).take(rows.len()) {
            let sample = rig.run(scenario, row).await?;
            eprintln!("{} {}: {sample:.1?}", scenario.name, row.name);
            table.add(&row.name, sample);
        }
    }
    Ok(table)
}
