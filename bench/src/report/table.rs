//! One scenario as a Markdown table.

use super::number;
use crate::contenders::{Contender, Kind};
use crate::handler::Work;
use crate::results::{Metric, Spread, Table};
use crate::scenarios::Scenario;

pub fn table(scenario: &Scenario, table: &Table) -> String {
    let mut text = String::from("| | queues |");
    for &metric in scenario.columns {
        text += &format!(" {} |", heading(metric, scenario.work));
    }
    text += &format!("\n|---|---|{}\n", "--:|".repeat(scenario.columns.len()));
    for row in &scenario.rows {
        let queues = queues(row.contender, scenario.work);
        text += &format!("| {} | {queues} |", row.name);
        for &metric in scenario.columns {
            let spread = table.spread(&row.name, metric);
            text += &format!(" {} |", spread.map_or("not measured".into(), cell));
        }
        text.push('\n');
    }
    text
}

fn cell(spread: Spread) -> String {
    let [low, median, high] = [spread.low, spread.median, spread.high].map(number);
    if low == high {
        median
    } else {
        format!("{median} ({low}–{high})")
    }
}

fn heading(metric: Metric, work: Work) -> &'static str {
    match (metric, work) {
        (Metric::Handled, Work::Succeed) => "successes/s",
        (Metric::Handled, _) => "failures/s, leaving the consumer",
        (Metric::Arrived, Work::Park) => "parks/s",
        (Metric::Arrived, _) => "failures/s, into holding",
        (Metric::Cpu, _) => "client CPU, µs each",
        (Metric::Seconds, _) => "seconds",
        (Metric::LatenessP50, _) => "median, ms",
        (Metric::LatenessP99, _) => "p99, ms",
        (Metric::MemoryAtTenth, _) => "MiB with 100,000 waiting",
        (Metric::MemoryAtAll, _) => "MiB with 1,000,000 waiting",
    }
}

/// The work queue's type, and then the holding queue's if that differs.
pub fn queues(contender: Contender, work: Work) -> &'static str {
    use Contender::{Ours, OursDefaults, Plain, PlainWithHeaders};
    match contender {
        Plain(Kind::Quorum) | Ours(Kind::Quorum) | OursDefaults | PlainWithHeaders => "quorum",
        Plain(_) | Ours(_) if work != Work::Succeed => "classic → quorum",
        _ => "classic",
    }
}
