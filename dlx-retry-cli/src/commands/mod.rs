//! One module for each command.

mod change;
pub(crate) mod check;
pub(crate) mod list;
pub(crate) mod plan;
pub(crate) mod purge;
pub(crate) mod replay;
pub(crate) mod show;
pub(crate) mod status;
