//! Turns results into the tables and the chart of `docs/performance.md`.

mod chart;
mod table;
mod targets;

use std::fs;

use anyhow::{Context, Result};

pub use self::table::table;
pub use self::targets::targets;
use crate::results::{Results, Table};
use crate::scenarios;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/performance.md");
const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/performance.svg");

pub fn write(results: &Results) -> Result<()> {
    let mut page = fs::read_to_string(PAGE)?;
    let setting = format!("Measured with {}.\n", results.setting);
    replace(&mut page, "setting", &setting)?;
    replace(&mut page, "targets", &targets(results))?;
    let unmeasured = Table::default();
    for scenario in scenarios::all() {
        let measured = results.tables.get(scenario.name).unwrap_or(&unmeasured);
        replace(&mut page, scenario.name, &table(&scenario, measured))?;
    }
    fs::write(PAGE, page)?;
    Ok(fs::write(CHART, chart::chart(results)?)?)
}

fn replace(page: &mut String, name: &str, text: &str) -> Result<()> {
    let marker = format!("<!-- bench: {name} -->\n");
    let missing = || format!("the page has no place for '{name}'");
    let start = page.find(&marker).with_context(missing)? + marker.len();
    let length = page[start..].find("<!-- end -->").with_context(missing)?;
    page.replace_range(start..start + length, &format!("\n{text}\n"));
    Ok(())
}

/// About three significant digits, since no run repeats more closely than that.
fn number(value: f64) -> String {
    let to_step = |step: f64| ((value / step).round() * step) as u64;
    let whole = match value {
        ..100.0 => return format!("{value:.1}"),
        ..1_000.0 => to_step(1.0),
        ..10_000.0 => to_step(10.0),
        _ => to_step(100.0),
    };
    match whole {
        ..1_000 => whole.to_string(),
        _ => format!("{},{:03}", whole / 1_000, whole % 1_000),
    }
}
