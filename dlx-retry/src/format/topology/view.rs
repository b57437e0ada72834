//! A topology for people to read.

use lapin::types::FieldTable;

use super::{Binding, Role, Topology};
use crate::format::headers::{as_integer, as_text, field};

impl Topology {
    /// The queues, exchanges and bindings, as three aligned tables.
    pub fn table(&self) -> String {
        let all = self.all();
        let queues = all.queues.iter().map(|queue| {
            let role = Role::of(&self.names.work, &queue.name);
            let role = role.map(|role| role.to_string()).unwrap_or_default();
            [queue.name.clone(), role, settings(&queue.arguments)]
        });
        let exchanges = all.exchanges.iter().map(|exchange| {
            let alternate = exchange.alternate.clone().unwrap_or_default();
            [exchange.name.clone(), exchange.kind.into(), alternate]
        });
        let bindings = all.bindings.iter().map(|binding| {
            let (source, destination) = (binding.source.clone(), binding.destination.clone());
            [source, destination, condition(binding)]
        });
        [
            aligned(["QUEUE", "ROLE", "ARGUMENTS"], queues),
            aligned(["EXCHANGE", "TYPE", "ALTERNATE"], exchanges),
            aligned(["FROM", "TO", "ON"], bindings),
        ]
        .join("\n\n")
    }

    /// A [Mermaid](https://mermaid.js.org) flowchart of the ways that a message can take.
    ///
    /// ```
    /// use dlx_retry::{Policy, Topology};
    ///
    /// let chart = Topology::new("orders", &Policy::default())?.mermaid();
    /// assert!(chart.starts_with("flowchart LR"));
    /// # Ok::<(), dlx_retry::Error>(())
    /// ```
    pub fn mermaid(&self) -> String {
        let all = self.all();
        let mut chart = Chart::default();
        for queue in &all.queues {
            let from = chart.node(&queue.name, false);
            let exchange = field(&queue.arguments, "x-dead-letter-exchange").and_then(as_text);
            if let Some(exchange) = exchange {
                let delay = Role::of(&self.names.work, &queue.name).and_then(Role::delay);
                let label = delay.map_or("dead letter".into(), |delay| {
                    format!("after {}", dlx_retry_syntax::format_duration(delay))
                });
                let to = chart.node(exchange, true);
                chart.edge(from, "-.->", &label, to);
            }
        }
        for exchange in &all.exchanges {
            let from = chart.node(&exchange.name, true);
            if let Some(alternate) = &exchange.alternate {
                let to = chart.node(alternate, true);
                chart.edge(from, "-.->", "otherwise", to);
            }
        }
        for binding in &all.bindings {
            let from = chart.node(&binding.source, true);
            let to = chart.node(&binding.destination, binding.to_exchange);
            let label = Some(condition(binding)).filter(|label| *label != binding.destination);
            chart.edge(from, "-->", &label.unwrap_or_default(), to);
        }
        format!("flowchart LR\n    {}", chart.lines.join("\n    "))
    }
}

#[derive(Default)]
struct Chart<'a> {
    /// Each name, and whether it is an exchange's.
    nodes: Vec<(&'a str, bool)>,
    lines: Vec<String>,
}

impl<'a> Chart<'a> {
    fn node(&mut self, name: &'a str, exchange: bool) -> usize {
        let known = self.nodes.iter().position(|node| *node == (name, exchange));
        known.unwrap_or_else(|| {
            let (open, close) = if exchange { ("{{", "}}") } else { ("[", "]") };
            let index = self.nodes.len();
            self.nodes.push((name, exchange));
            self.lines
                .push(format!("n{index}{open}{}{close}", quoted(name)));
            index
        })
    }

    fn edge(&mut self, from: usize, arrow: &str, label: &str, to: usize) {
        self.lines.push(match label {
            "" => format!("n{from} {arrow} n{to}"),
            _ => format!("n{from} {arrow}|{}| n{to}", quoted(label)),
        });
    }
}

fn quoted(text: &str) -> String {
    let escaped = text.chars().map(|character| match character {
        '"' | '#' | '<' | '>' | '&' | '`' => format!("#{};", u32::from(character)),
        _ => character.into(),
    });
    format!("\"{}\"", escaped.collect::<String>())
}

fn condition(binding: &Binding) -> String {
    if let Some(reason) = field(&binding.arguments, "x-last-death-reason").and_then(as_text) {
        return reason.into();
    }
    let arguments = settings(&binding.arguments);
    // By itself, the way of matching selects nothing.
    let arguments = arguments.lines().filter(|line| *line != "x-match=all");
    let key = Some(binding.key.as_str()).filter(|key| !key.is_empty());
    Vec::from_iter(key.into_iter().chain(arguments)).join(" ")
}

fn settings(arguments: &FieldTable) -> String {
    let settings = arguments.into_iter().map(|(name, value)| {
        let text = as_text(value).map(String::from);
        let shown = text
            .or_else(|| as_integer(value).map(|number| number.to_string()))
            .or_else(|| value.as_bool().map(|flag| flag.to_string()));
        format!("{name}={}", shown.unwrap_or_else(|| format!("{value:?}")))
    });
    settings.collect::<Vec<_>>().join("\n")
}

/// Only the last cell may have several lines.
fn aligned(heading: [&str; 3], rows: impl Iterator<Item = [String; 3]>) -> String {
    let rows: Vec<_> = [heading.map(String::from)]
        .into_iter()
        .chain(rows)
        .collect();
    let [first, second] = [0, 1].map(|column| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        widths.max().unwrap_or(0)
    });
    let indent = format!("\n{}", " ".repeat(first + second + 4));
    let lines = rows.iter().map(|[one, two, rest]| {
        let line = format!(
            "{one:first$}  {two:second$}  {}",
            rest.replace('\n', &indent)
        );
        line.trim_end().to_owned()
    });
    lines.collect::<Vec<_>>().join("\n")
}
