//! The real service on the broker in memory, on a paused clock, with faults at any step.
//!
//! Each seed makes one scenario, and the same seed makes the same run.
//!
//! | variable | effect |
//! |---|---|
//! | `DLX_RETRY_SEEDS` | how many seeds to run, from 0; 300 by default |
//! | `DLX_RETRY_SEED` | the one seed to run, with its story printed |

mod cases;
mod delays;
mod hosts;
mod network;
mod promises;
mod scenario;
mod script;
mod story;

use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering};

use self::scenario::Scenario;
use self::story::Story;

fn on_a_paused_clock<T>(seed: u64, run: impl Future<Output = T>) -> T {
    // The library draws its jitter from this.
    fastrand::seed(seed);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(run)
}

fn run(seed: u64) -> (Scenario, Story) {
    let scenario = Scenario::from_seed(seed);
    let story = on_a_paused_clock(seed, scenario.run(seed));
    (scenario, story)
}

fn number_in(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(text.trim().parse().expect(variable))
}

#[test]
fn the_five_promises_hold_for_every_seed() {
    let seeds = match number_in("DLX_RETRY_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..number_in("DLX_RETRY_SEEDS").unwrap_or(300),
    };
    let check = |seed| {
        let (scenario, story) = run(seed);
        let kept = promises::check(&scenario, &story);
        if kept.is_err() || seeds.end - seeds.start == 1 {
            println!("{scenario:#?}\n{story}");
        }
        kept
    };
    let next = AtomicU64::new(seeds.start);
    let first_failure = || {
        let mut seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|seed| *seed < seeds.end);
        seeds.find_map(|seed| {
            let kept = catch_unwind(|| check(seed)).unwrap_or(Err("it panicked".into()));
            Some(format!("DLX_RETRY_SEED={seed}: {}", kept.err()?))
        })
    };
    let failures: Vec<_> = std::thread::scope(|scope| {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = Vec::from_iter((0..threads).map(|_| scope.spawn(first_failure)));
        (threads.into_iter().filter_map(|it| it.join().unwrap())).collect()
    });
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_seed_gives_the_same_run_each_time() {
    for seed in 0..40 {
        let [first, second] = [(); 2].map(|()| run(seed).1.to_string());
        assert_eq!(first, second, "seed {seed}");
    }
}
