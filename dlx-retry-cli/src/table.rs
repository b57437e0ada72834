//! Aligned columns.

use std::fmt;
use std::ops::Range;

use console::{Alignment, Term, measure_text_width, pad_str, style, truncate_str};

use crate::words;

/// A narrow terminal wraps the last column, rather than showing less of it than this.
const LEAST_LAST_WIDTH: usize = 80;

/// Every cell is made safe for a terminal.
pub(crate) struct Table {
    rows: Vec<Vec<String>>,
    numbers: Range<usize>,
}

impl Table {
    pub(crate) fn new(heading: &[&str]) -> Self {
        Self {
            rows: vec![heading.iter().map(ToString::to_string).collect()],
            numbers: 0..0,
        }
    }

    /// Aligns these columns to the right.
    pub(crate) fn numbers(mut self, columns: Range<usize>) -> Self {
        self.numbers = columns;
        self
    }

    pub(crate) fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        let cells = cells.into_iter().map(|cell| words::safe(&cell));
        self.rows.push(cells.collect());
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widths: Vec<_> = (0..self.rows[0].len())
            .map(|column| {
                let cells = self.rows.iter().map(|row| measure_text_width(&row[column]));
                cells.max().unwrap_or(0)
            })
            .collect();
        let before_last: usize = widths.iter().rev().skip(1).map(|width| width + 2).sum();
        let limit = Term::stdout()
            .size_checked()
            .map_or(usize::MAX, |(_, columns)| {
                usize::from(columns).max(before_last + LEAST_LAST_WIDTH)
            });
        for (index, row) in self.rows.iter().enumerate() {
            let cells = row.iter().zip(&widths).enumerate();
            let cells = cells.map(|(column, (cell, width))| {
                let alignment = if self.numbers.contains(&column) {
                    Alignment::Right
                } else {
                    Alignment::Left
                };
                pad_str(cell, *width, alignment, None)
            });
            let line = cells.collect::<Vec<_>>().join("  ");
            let line = truncate_str(line.trim_end(), limit, "…");
            match index {
                0 => write!(f, "{}", style(line).bold())?,
                _ => write!(f, "\n{line}")?,
            }
        }
        Ok(())
    }
}
