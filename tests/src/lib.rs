//! What the broker tests share.

pub mod proxy;
