//! What the library aims for, and whether the medians bear it out.

use crate::contenders::Contender::{Queuey, Shove};
use crate::results::Metric::{self, *};
use crate::results::Results;
use crate::scenarios;

enum Goal {
    AtLeast(f64),
    AtMost(f64),
}

/// Leaves out the targets whose rows didn't run.
pub fn targets(results: &Results) -> String {
    use Goal::{AtLeast, AtMost};
    let median = |scenario: &str, row: &str, metric: Metric| {
        Some(results.tables.get(scenario)?.spread(row, metric)?.median)
    };
    let to_lapin = |scenario, path: &str, metric| {
        let of = |name| median(scenario, &format!("{name}{path}"), metric);
        Some(of("dlx-retry")? / of("lapin")?)
    };
    let to_rivals = |name, ours, metric| {
        let scenario = scenarios::all()
            .into_iter()
            .find(|scenario| scenario.name == name)?;
        let rivals = scenario
            .rows
            .iter()
            .filter(|row| matches!(row.contender, Queuey { .. } | Shove { .. }));
        let rates: Option<Vec<_>> = rivals.map(|row| median(name, &row.name, metric)).collect();
        Some(median(name, ours, metric)? / rates?.into_iter().reduce(f64::max)?)
    };
    let memory = |metric| median("memory", "dlx-retry", metric);
    let growth = memory(MemoryAtAll).zip(memory(MemoryAtTenth));

    #[rustfmt::skip]
    let targets = [
        ("Successes/s ÷ the lapin loop's", AtLeast(0.9), to_lapin("success", "", Handled)),
        ("Successes/s ÷ the best rival's per-message handler", AtLeast(1.5), to_rivals("success", "dlx-retry", Handled)),
        ("Client CPU per success ÷ the lapin loop's", AtMost(1.3), to_lapin("success", "", Cpu)),
        ("Nacks/s leaving the consumer ÷ the lapin loop's", AtLeast(0.85), to_lapin("fail", ", nack", Handled)),
        ("Nacks/s into holding ÷ the lapin loop's", AtLeast(0.85), to_lapin("fail", ", nack", Arrived)),
        ("Moves/s ÷ the lapin loop's", AtLeast(0.85), to_lapin("fail", ", move", Arrived)),
        ("Parks/s ÷ the lapin loop's", AtLeast(0.85), to_lapin("park", "", Arrived)),
        ("Nacks/s into holding ÷ the best rival's failures/s", AtLeast(1.0), to_rivals("fail", "dlx-retry, nack", Arrived)),
        ("p99 lateness at 1,000 failures/s, in ms", AtMost(50.0), median("lateness", "dlx-retry, nack", LatenessP99)),
        ("Memory with 1,000,000 waiting ÷ with 100,000", AtMost(1.1), growth.map(|(all, tenth)| all / tenth)),
    ];
    let mut text = String::from("| | target | measured | |\n|---|--:|--:|---|\n");
    for (name, goal, value) in targets {
        let Some(value) = value else { continue };
        let (goal, met) = match goal {
            AtLeast(least) => (format!("≥ {least}"), value >= least),
            AtMost(most) => (format!("≤ {most}"), value <= most),
        };
        let verdict = if met { "met" } else { "**missed**" };
        text += &format!("| {name} | {goal} | {value:.2} | {verdict} |\n");
    }
    text
}
