//! Groups as a table for a terminal.

use std::time::SystemTime;

use crate::table::Table;
use crate::words;
use crate::work::groups::Groups;

const GROUPS_SHOWN: usize = 30;

/// The largest groups first.
pub(crate) fn text(all: &Groups, is_a_sample: bool, now: SystemTime) -> String {
    let groups = all.largest(GROUPS_SHOWN);
    let has_routes = groups.iter().any(|group| !group.routes.is_empty());
    let count = if is_a_sample { "SAMPLED" } else { "COUNT" };
    let mut columns = vec!["GROUP", count, "AGE", "REASON", "EXAMPLE"];
    columns.extend(all.names_queues().then_some("QUEUE"));
    columns.extend(has_routes.then_some("ROUTE").into_iter().chain(["ERROR"]));
    let mut table = Table::new(&columns).numbers(1..2);
    for group in &groups {
        let mut row = vec![
            group.id().to_string(),
            words::number(group.count),
            group.ages(now),
            group.reasons(),
            group.example.to_string(),
        ];
        row.extend(all.names_queues().then(|| group.queues.to_string()));
        row.extend(has_routes.then(|| group.routes.to_string()));
        row.push(group.title());
        table.row(row);
        for (error, count) in group.different_errors() {
            let blanks = vec![String::new(); columns.len() - 1];
            table.row(
                blanks
                    .into_iter()
                    .chain([format!("  {} × {error}", words::number(count))]),
            );
        }
    }
    let shown: u64 = groups.iter().map(|group| group.count).sum();
    match all.total - shown {
        0 => table.to_string(),
        rest => format!(
            "{table}\nand {} in other groups; narrow the list with a filter",
            words::messages(rest)
        ),
    }
}
