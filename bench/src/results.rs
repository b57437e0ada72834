//! The samples, and the file that keeps them.

use std::collections::BTreeMap;
use std::{fs, io};

use anyhow::Result;
use serde::{Deserialize, Serialize};

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/results.json");

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Metric {
    /// Calls of the handler per second.
    Handled,
    /// Messages per second into the holding queue or the parking lot.
    Arrived,
    /// Microseconds per message, on all threads, user and system.
    Cpu,
    Seconds,
    /// Milliseconds.
    LatenessP50,
    LatenessP99,
    /// Resident MiB.
    MemoryAtTenth,
    MemoryAtAll,
}

pub type Sample = BTreeMap<Metric, f64>;

/// Every round's value, by row and metric.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Table(BTreeMap<String, BTreeMap<Metric, Vec<f64>>>);

#[derive(Clone, Copy)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Table {
    pub fn add(&mut self, row: &str, sample: Sample) {
        let row = self.0.entry(row.into()).or_default();
        for (metric, value) in sample {
            let rounded = (value * 100.0).round() / 100.0;
            row.entry(metric).or_default().push(rounded);
        }
    }

    pub fn spread(&self, row: &str, metric: Metric) -> Option<Spread> {
        let values = self.0.get(row)?.get(&metric)?;
        Some(Spread {
            low: percentile(values, 0.0)?,
            median: percentile(values, 0.5)?,
            high: percentile(values, 1.0)?,
        })
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Results {
    /// The broker and the hardware.
    pub setting: String,
    pub tables: BTreeMap<String, Table>,
}

impl Results {
    pub fn load() -> Result<Self> {
        match fs::read(FILE) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            read => Ok(serde_json::from_slice(&read?)?),
        }
    }

    /// Keeps the other scenarios' samples, unless they come from another setting.
    pub fn save(setting: String, scenario: &str, table: &Table) -> Result<Self> {
        let mut saved = Self::load()?;
        if saved.setting != setting {
            saved.setting = setting;
            saved.tables.clear();
        }
        saved.tables.insert(scenario.into(), table.clone());
        fs::write(FILE, serde_json::to_string(&saved)? + "\n")?;
        Ok(saved)
    }
}

/// The value nearest to that share of the way from the lowest to the highest.
pub fn percentile(values: &[f64], share: f64) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let last = sorted.len().checked_sub(1)?;
    Some(sorted[(last as f64 * share).round() as usize])
}
