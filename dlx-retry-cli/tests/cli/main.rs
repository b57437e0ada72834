//! The `dlx` binary against a real broker.

mod broker_limits;
mod checking;
mod exporting;
mod looking;
mod planning;
mod purging;
mod replaying;
mod site;
#[cfg(target_os = "linux")]
mod terminal;
mod unreadable;
