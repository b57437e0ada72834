//! Keeps what is logged, for tests to search. A failing test prints its own lines.

use std::io::Write;
use std::sync::{Mutex, Once};

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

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
    let lines = LINES.lock().unwrap();
    lines
        .iter()
        .filter(|line| words.iter().all(|word| line.contains(word)))
        .cloned()
        .collect()
}
