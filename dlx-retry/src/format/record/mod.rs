//! What a message's headers record: reading a delivery's past, and writing it onto a copy.
//!
//! Nothing here does I/O or reads the clock.

pub(crate) mod copy;
mod death;
mod delivery;
mod history;
mod original;
#[cfg(test)]
mod tests;

pub use self::death::Death;
pub(crate) use self::delivery::{Delivery, Received};
pub(crate) use self::history::{Arrival, Envelope, History};
pub(crate) use self::original::{EXPIRATION, USER_ID, bare_properties, original_properties};
