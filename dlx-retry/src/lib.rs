//! Retries with backoff and a parking lot for RabbitMQ consumers.

#[cfg(feature = "testing")]
pub mod testing;
