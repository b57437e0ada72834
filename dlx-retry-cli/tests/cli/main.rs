//! The `dlx` binary against a real broker.

mod admin;
mod broker_limits;
mod checking;
mod dead_letter_queues;
mod exporting;
mod finding;
mod format_1;
mod looking;
mod looking_harmlessly;
mod many_queues;
mod other_servers;
mod pacing;
mod planning;
mod purging;
mod remedies;
mod renewing;
mod replay_limits;
mod replaying;
mod shielding;
mod simultaneous_policies;
mod site;
#[cfg(target_os = "linux")]
mod terminal;
mod ui;
mod unreadable;
