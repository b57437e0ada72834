//! What the broker tests share.

mod admin;
pub mod calls;
pub mod logs;
pub mod proxy;
pub mod raw;
pub mod scene;
pub mod wait;
