//! What the commands and the page both do. Nothing here prints or asks.

pub(crate) mod body;
pub(crate) mod choice;
pub(crate) mod depths;
pub(crate) mod details;
pub(crate) mod ending;
pub(crate) mod export_file;
pub(crate) mod filter;
pub(crate) mod groups;
pub(crate) mod lot;
pub(crate) mod pacing;
pub(crate) mod reading;
pub(crate) mod session;
pub(crate) mod summary;
