//! Keeps what is logged, for tests to search. A failing test prints its own lines.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::{Mutex, Once};

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Searches are polled on the thread that also runs the test's worker. Reading every test's lines
/// at each poll would starve that worker, so each search goes on from where it stopped.
static SEARCHES: Mutex<BTreeMap<Vec<String>, Search>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Search {
    lines_read: usize,
    found: Vec<String>,
}

struct Keeper;

impl Write for Keeper {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        LINES
            .lock()
            .unwrap()
            .push(String::from_utf8_lossy(line).into_owned());
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub(crate) fn install() {
    static INSTALLED: Once = Once::new();
    let subscriber = tracing_subscriber::fmt()
        .with_env_filter("info,dlx_retry=debug")
        .with_ansi(false);
    INSTALLED.call_once(|| subscriber.with_writer(|| Keeper).init());
}

/// The lines, from any test, that contain all of these words.
pub fn containing(words: &[&str]) -> Vec<String> {
    let mut searches = SEARCHES.lock().unwrap();
    let key = words.iter().map(ToString::to_string).collect();
    let search = searches.entry(key).or_default();
    let lines = LINES.lock().unwrap();
    let found = lines[search.lines_read..]
        .iter()
        .filter(|line| words.iter().all(|word| line.contains(word)));
    search.found.extend(found.cloned());
    search.lines_read = lines.len();
    search.found.clone()
}
