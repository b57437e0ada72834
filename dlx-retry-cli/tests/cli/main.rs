//! The `dlx` binary against a real broker.

mod broker_limits;
mod checking;
mod exporting;
mod format_1;
mod looking;
mod pacing;
mod planning;
mod purging;
mod replay_limits;
mod replaying;
mod site;
#[cfg(target_os = "linux")]
mod terminal;
mod unreadable;
