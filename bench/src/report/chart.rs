//! A bar chart of the two main scenarios, as SVG.

use std::fmt::{self, Write};

use super::number;
use super::table::queues;
use crate::contenders::Contender;
use crate::results::{Metric, Results};
use crate::scenarios;

const PANELS: [(&str, Metric, &str); 2] = [
    ("success", Metric::Handled, "Successes per second"),
    ("fail", Metric::Arrived, "Failures per second, into holding"),
];
const WIDTH: f64 = 800.0;
const BARS_LEFT: f64 = 290.0;
const LONGEST_BAR: f64 = 440.0;
const LINE: f64 = 26.0;

pub fn chart(results: &Results) -> Result<String, fmt::Error> {
    let mut svg = String::new();
    let mut y = 0.0;
    for scenario in scenarios::all() {
        let panel = PANELS.iter().find(|(name, ..)| *name == scenario.name);
        let Some((&(_, metric, title), table)) = panel.zip(results.tables.get(scenario.name))
        else {
            continue;
        };
        let rows = scenario.rows.iter();
        let bars: Vec<_> = rows
            .filter_map(|row| Some((row, table.spread(&row.name, metric)?)))
            .collect();
        let highest = bars.iter().map(|bar| bar.1.high).fold(0.0, f64::max);
        y += LINE * 1.3;
        writeln!(
            svg,
            r#"<text x="16" y="{y:.0}" font-weight="bold" font-size="15">{title}</text>"#
        )?;
        for (row, spread) in bars {
            y += LINE;
            let [low, median, high] =
                [spread.low, spread.median, spread.high].map(|value| value / highest * LONGEST_BAR);
            let colour = match row.contender {
                Contender::Ours(_) => "#e8590c",
                Contender::Plain(_) => "#adb5bd",
                _ => "#4c8dc9",
            };
            let (name, queues) = (&row.name, queues(row.contender, scenario.work));
            let value = number(spread.median);
            writeln!(
                svg,
                r##"<g transform="translate({BARS_LEFT} {y:.0})">
<text x="-274">{name}</text><text x="-10" text-anchor="end" fill="#6c757d">{queues}</text>
<rect y="-14" width="{median:.0}" height="18" fill="{colour}"/>
<path d="M{low:.0} -9v8m0 -4H{high:.0}m0 -4v8" stroke="#212529" fill="none"/>
<text x="{high:.0}" dx="8">{value}</text></g>"##
            )?;
        }
        y += LINE / 2.0;
    }
    let (note, height) = (y + LINE * 0.7, y + LINE * 1.3);
    Ok(format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height:.0}" font-family="sans-serif" font-size="13" fill="#212529">
<rect width="100%" height="100%" fill="#fff"/>
{svg}<text x="16" y="{note:.0}" fill="#6c757d">Median, lowest and highest run. 256-byte bodies, prefetch 256. Each panel has its own scale.</text>
</svg>
"##
    ))
}
