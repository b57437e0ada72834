//! What the broker tests share.

mod admin;
pub mod calls;
pub mod disguise;
pub mod hosts;
pub mod logs;
pub mod policy_lock;
pub mod proxy;
pub mod raw;
pub mod scene;
pub mod wait;
mod wiring;

/// The Rust in the README and the docs compiles, and runs unless it says `no_run`.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    struct Readme;
    #[doc = include_str!("../../docs/adopting.md")]
    struct Adopting;
    #[doc = include_str!("../../docs/handlers.md")]
    struct Handlers;
    #[doc = include_str!("../../docs/routes.md")]
    struct Routes;
    #[doc = include_str!("../../docs/order.md")]
    struct Order;
    #[doc = include_str!("../../docs/batches.md")]
    struct Batches;
    #[doc = include_str!("../../docs/publishing.md")]
    struct Publishing;
}
