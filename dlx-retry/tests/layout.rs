//! Holds the library's modules to the order in `docs/development.md`.

use std::fs;
use std::path::{Path, PathBuf};

const MODULES: [&str; 10] = [
    "testing",
    "worker",
    "service",
    "parking_lot",
    "handler",
    "transport",
    "engine",
    "format",
    "model",
    "support",
];

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path());
    let within = |path: PathBuf| {
        if path.is_dir() {
            files(&path)
        } else {
            vec![path]
        }
    };
    paths.flat_map(within).collect()
}

/// The lines of a module that are neither comments nor unit tests, each with its file.
fn code(module: &str) -> Vec<(PathBuf, String)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("src")
        .join(module);
    let lines = |file: PathBuf| {
        let text = fs::read_to_string(&file).unwrap();
        let before_tests = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let code = before_tests
            .lines()
            .filter(|it| !it.trim().starts_with("//"));
        Vec::from_iter(code.map(|line| (file.clone(), line.to_owned())))
    };
    let files = files(&folder)
        .into_iter()
        .filter(|it| !it.ends_with("tests.rs"));
    files.flat_map(lines).collect()
}

#[test]
fn a_module_uses_only_those_below_it_and_never_the_crate_root() {
    for (index, module) in MODULES.iter().enumerate() {
        for (file, line) in code(module) {
            for path in line.split("crate::").skip(1) {
                let is_below = MODULES[index..].iter().any(|it| path.starts_with(it));
                assert!(is_below, "{}: {line}", file.display());
            }
        }
    }
}

#[test]
fn the_engine_reads_no_clock_and_never_waits() {
    for (file, line) in code("engine") {
        let words = [
            "tokio",
            "async ",
            "now()",
            ".elapsed()",
            "tracing",
            "fastrand",
        ];
        let is_pure = !words.iter().any(|word| line.contains(word));
        assert!(is_pure, "{}: {line}", file.display());
    }
}
